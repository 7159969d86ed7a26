"""A tensor that shows its whole shape and holds one rank's part.

Note [Two ways for a gradient]
Rules compute on the parts, which carry the ordinary autograd history. But a custom autograd
function or a hook sees only the split tensor itself, and deals in whole gradients. So each split
tensor is also a node of its own, whose backward cuts a whole gradient down to the part. A split
tensor that something else has given a history or a hook is used through that node, in reverse.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._errors import ShardwiseError
from shardwise._tensor import collectives
from shardwise._tensor.split import Split
from shardwise._torch import tensors
from shardwise._torch.observation import is_observed, write_counter
from shardwise._torch.tensors import ignoring_subclasses

Function = Callable[..., Any]

_UNREADABLE = (
    "This tensor is split across ranks by Shardwise, and was read by code that bypasses "
    "torch's operators. Leave the parameters around that code unsplit, or use them inside "
    "`with shardwise.gathered(param):`."
)


class SplitTensor(Tensor):
    sharding: Split
    part: Tensor  # use `local`, which also sees to the gradient
    bridge: object  # the autograd node that leads from this tensor to its part

    # Set by the dispatcher, which needs this class.
    dispatch: Callable[[Function, str, tuple[Any, ...], dict[str, Any]], Any]

    @classmethod
    def __torch_function__(
        cls, func: Function, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = operators.name_of(func)
        if name in operators.METADATA and func is not torch.autograd.grad:
            with ignoring_subclasses():
                return func(*args, **(kwargs or {}))
        return SplitTensor.dispatch(func, name, args, kwargs or {})

    @property
    def local(self) -> Tensor:
        with ignoring_subclasses():
            direct = not self.requires_grad or not torch.is_grad_enabled() or self._leads_to_part()
        return self.part if direct else _ToPart.apply(self)

    def _leads_to_part(self) -> bool:
        node = self.grad_fn
        return node is not None and node is self.bridge and not is_observed(self)

    def whole(self) -> Tensor:
        return collectives.join(self.local, self.sharding)

    @property
    def data(self) -> Tensor:
        return wrap(self.part.data, self.sharding)

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape:
            raise ShardwiseError(
                f"A split tensor of shape {tuple(self.shape)} cannot take the shape "
                f"{tuple(value.shape)}. Resize parameters before splitting them."
            )
        if not isinstance(value, SplitTensor) or value.part is not self.part:
            with torch.no_grad():
                local = part_of(value, self.sharding)
                self.part.data = local if isinstance(value, SplitTensor) else local.clone()
        self.follow_part()

    def follow_part(self) -> None:
        """Show the dtype and device that the part has now."""
        with ignoring_subclasses():
            tensors.write_data(self, placeholder(self.part, self.sharding))

    def __repr__(self, **_: Any) -> str:
        group = self.sharding.group
        return (
            f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, split along "
            f"{self.sharding.dim}; rank {group.rank} of {group.size} holds {tuple(self.part.shape)})"
        )

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise refusal("Pickling")


tensors.accept_in_foreach(SplitTensor)


def refusal(what: str) -> ShardwiseError:
    return ShardwiseError(
        f"{what} needs the whole of a tensor that is split across ranks. Do it inside "
        "`with shardwise.gathered(param_or_module):` on every rank, or on the copies that "
        "shardwise.full_state_dict(model) returns."
    )


def placeholder(local: Tensor, split: Split) -> Tensor:
    nothing = tensors.unreadable_scalar(local.dtype, local.device, _UNREADABLE)
    return nothing.expand(split.whole_shape(local.shape)).detach()


def wrap(local: Tensor, split: Split) -> SplitTensor:
    tracked = local.requires_grad and torch.is_grad_enabled()
    tensor: SplitTensor = _FromPart.apply(local, split) if tracked else placeholder(local, split)
    tensor.bridge, tensor.part, tensor.sharding = tensor.grad_fn, local, split
    tensor.__class__ = SplitTensor
    return tensor


def whole_of(tensor: Tensor) -> Tensor:
    return tensor.whole() if isinstance(tensor, SplitTensor) else tensor


def part_of(tensor: Tensor, split: Split) -> Tensor:
    """This rank's part under `split`, however the tensor is split now."""
    if isinstance(tensor, SplitTensor) and tensor.sharding == split:
        return tensor.local
    return collectives.take(whole_of(tensor), split)


def shared(tensor: Tensor, split: Split) -> Tensor:
    """All of a tensor, as an operand of this rank's part of the work."""
    return collectives.share(whole_of(tensor), split.group)


def broadcast_part(tensor: Tensor, split: Split, ndim: int) -> Tensor:
    """An operand's part, where it broadcasts to a result of `ndim` dimensions that is split so."""
    dim = split.dim - (ndim - tensor.dim())
    if dim < 0 or (tensor.shape[dim] == 1 and split.ownership.size != 1):
        return shared(tensor, split)
    if tensor.shape[dim] != split.ownership.size:
        raise ShardwiseError(
            f"The size of a tensor of shape {tuple(tensor.shape)} must match {split.ownership.size} "
            f"at dimension {dim}. Split tensors combine with whole tensors, not with one rank's part."
        )
    return part_of(tensor, split.at(dim))


class _FromPart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, split: Split) -> Tensor:
        ctx.split, ctx.writes = split, write_counter(local)
        return placeholder(local, split)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if ctx.writes():
            raise ShardwiseError(
                "A split activation was edited in place, and also went to a custom autograd "
                "function or a hook. Use the out-of-place form of the operator."
            )
        return part_of(grad, ctx.split), None


class _ToPart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: SplitTensor) -> Tensor:
        ctx.split = tensor.sharding
        return tensor.part.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return collectives.join(grad, ctx.split)
