"""The interface of an update strategy: which rank keeps an optimizer's state, and who steps it."""

import abc
import weakref
from collections.abc import Callable
from typing import ClassVar

from torch import Tensor
from torch.optim import Optimizer

from shardwise._errors import ShardwiseError
from shardwise._grads.gradients import Gradients
from shardwise._memory.elements import master_dtype
from shardwise._optim.functional_step import FunctionalStep
from shardwise._optim.swap import Groups, State, Tensors
from shardwise._params.param import ShardedParam
from shardwise._tensor.split import Split

Method = Callable[[Optimizer], object]


class UpdateStrategy(abc.ABC):
    description: ClassVar[str]  # of what is stepped, for `print(optimizer)`
    shards_state: ClassVar[bool]  # per-element state is flat, and cut like the local shard

    def __init__(self, optimizer: Optimizer, functional: FunctionalStep | None) -> None:
        self.optimizer_ref = weakref.ref(optimizer)  # see Note [Who keeps whom alive]
        self._functional = functional

    @property
    def optimizer(self) -> Optimizer:
        if (optimizer := self.optimizer_ref()) is None:
            raise ShardwiseError(
                "This optimizer no longer exists. Keep the one that `shard` returned, not only "
                "one of its methods."
            )
        return optimizer

    @abc.abstractmethod
    def update(self, groups: Groups, gradients: Gradients, step: Method) -> list[ShardedParam]:
        """Update the masters, and round them into the model's shards. Returns what was written."""

    def run(self, method: Method, grads: Tensors) -> list[ShardedParam]:
        """Like `update`, for another method that changes the weights."""
        raise ShardwiseError(f"Only step() can change weights when it steps {self.description}.")

    def check(self) -> None:  # noqa: B027
        """Refuse an optimizer that this strategy cannot step."""

    def add(self, sparams: list[ShardedParam]) -> None:  # noqa: B027
        """Take on new parameters. Every rank calls it."""

    def elsewhere(self) -> set[Tensor]:
        """The parameters that other ranks own."""
        return set()

    def steps_own_experts(self, sparam: ShardedParam) -> bool:
        """Whether it steps whole tensors, yet sees only this rank's experts of this one."""
        return False

    def state_split(self, sparam: ShardedParam) -> Split | None:
        """How each state tensor is cut, but for single numbers, if this rank has some experts."""
        split = sparam.split if self.steps_own_experts(sparam) else None
        return split if split and len(split.ownership.runs) > 1 else None

    @abc.abstractmethod
    def keeps_state(self, sparam: ShardedParam) -> bool: ...

    @abc.abstractmethod
    def layout_of(self, sparam: ShardedParam) -> object:
        """Which state this rank keeps. It goes into the layout digest of `state_dict()`."""

    @abc.abstractmethod
    def local_state(self, sparam: ShardedParam, state: State) -> State:
        """From a whole parameter's state, on a rank that `keeps_state`."""

    @abc.abstractmethod
    def gather(self, sparam: ShardedParam, entries: State, to: int) -> State:
        """Make `entries_of` a parameter whole on rank `to` of its bucket's group. All call it."""


def like_master(sparam: ShardedParam, value: Tensor) -> Tensor:
    dtype = master_dtype(sparam.bucket.dtype) if value.is_floating_point() else value.dtype
    return value.to(sparam.bucket.update_device, dtype, copy=True)


def local_grads(gradients: Gradients, sparams: list[ShardedParam]) -> tuple[Tensors, Tensor | None]:
    """With the factor that 16-bit gradients still need; see `scaled`."""
    shards, factor = gradients.unscaled_shards(sparams) if sparams else ([], None)
    if factor is not None and all(shard.itemsize > 2 for shard in shards):
        shards, factor = gradients.local_shards(sparams), None
    return dict(zip(sparams, shards, strict=True)), factor


def scaled(grad: Tensor, factor: Tensor | None) -> Tensor:
    """16-bit gradients are widened before they are unscaled, or small ones would vanish."""
    return grad if factor is None else grad.to(master_dtype(grad.dtype)) * factor
