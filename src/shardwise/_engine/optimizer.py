"""The optimizer that a training loop sees.

Note [Who keeps whom alive]
A discarded model must leave memory at once, so no reference forms a cycle. The model holds the
sharded optimizer, which holds the user's original ones, and each of them holds the engine. The
references back are weak. A program may keep only an original, and a sharded optimizer is then made
again when needed. An original that nobody holds is never stepped again, and the engine drops it.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._comm.agreement import failing_together
from shardwise._comm.world import current_mesh
from shardwise._engine import torch_clipping
from shardwise._engine.build import add_group, assemble
from shardwise._engine.engine import Engine
from shardwise._engine.join_names import EngineNames
from shardwise._engine.summary import summarise
from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._grads.join import Join
from shardwise._grads.reducer import Reducer
from shardwise._log import warn_once
from shardwise._optim import state_dict as states
from shardwise._optim.state_view import JointState
from shardwise._optim.swap import REWRITING, parameters
from shardwise._optim.updater import OptimizerAdapter, cut_whole_state
from shardwise._params import stock_accelerate
from shardwise._params.param import each_sharded_param
from shardwise._settings import Settings
from shardwise._torch.autograd import never_compiled
from shardwise._torch.optim import (
    adopt_hooks,
    known_to_schedulers,
    leave_scaling_to_the_scaler,
    tell_schedulers_of_step,
)
from shardwise._torch.tensors import ignoring_subclasses

Params = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]


class ShardedOptimizer(Optimizer):
    """Any optimizer, with its state divided among the ranks. It also averages the gradients.

    Args:
        params: Parameters or groups, as for `optimizer_class`. Rank 0's values win.
        optimizer_class: A `torch.optim.Optimizer` class.
        stage: 1 keeps whole gradients; 2 keeps only this rank's shard of them.
        average_gradients: False if something else averages them, as a DDP wrapper does.
        defaults: Passed to `optimizer_class`.
    """

    _engine: Engine

    def __init__(
        self,
        params: Params,
        optimizer_class: Callable[..., Optimizer],
        *,
        stage: int = 1,
        average_gradients: bool = True,
        **defaults: Any,
    ) -> None:
        _require_flag("average_gradients", average_gradients)
        if stage == 2 and not average_gradients:
            warn_once("With average_gradients=False gradients stay whole, as at stage 1.")
        self._shard(build(optimizer_class, params, defaults), Settings(stage, average_gradients))

    def _shard(self, optimizer: Optimizer, settings: Settings, process_group: Any = None) -> None:
        first = next(iter(parameters(optimizer)), None)
        device = first.device if first is not None and not first.is_meta else None
        mesh = current_mesh(device)
        group = mesh.sharding(process_group)
        self._attach(assemble(mesh, group, None, settings, [optimizer]))

    @classmethod
    def _of(cls, engine: Engine) -> Self:
        optimizer = object.__new__(cls)
        optimizer._attach(engine)
        return optimizer

    def _attach(self, engine: Engine) -> None:
        self._wrap_originals(engine)
        torch_clipping.install(engine.mesh)
        stock_accelerate.install(engine.mesh)
        link = _Link(self)
        for adapter in engine.adapters:
            _redirect(link, adapter, alone=len(engine.adapters) == 1)

    def _wrap_originals(self, engine: Engine) -> None:
        # The user's optimizers keep the groups and the state, so schedulers on either side agree.
        self._engine = engine
        self._stepping: list[OptimizerAdapter] | None = None  # during an original's own `step`
        self._originals = originals = [adapter.optimizer for adapter in engine.adapters]
        self._joint_state = JointState(originals)
        self.defaults = originals[0].defaults
        adopt_hooks(self, originals)
        for name in REWRITING:
            if having := [each for each in originals if getattr(type(each), name, None)]:
                vars(self)[name] = functools.partial(_call_on_each, having, name)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        first, *others = (adapter.optimizer.param_groups for adapter in self._engine.adapters)
        return [*first, *(group for groups in others for group in groups)] if others else first

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        if not isinstance(groups, Sequence) or not all(map(_is_group, groups)):
            raise ArgumentError('param_groups must be a list of dicts that each have "params".')
        self._only_original("Replacing param_groups").param_groups = groups

    @property
    def state(self) -> Any:
        """Each parameter's state on this rank: a shard of it, or all of it at its owner."""
        if type(self).state_dict is ShardedOptimizer.state_dict:
            states.refuse_state_dict_helpers()  # before they take a step to fill it
        return self._joint_state if len(self._originals) > 1 else self._originals[0].state

    @state.setter
    def state(self, state: Any) -> None:
        if not isinstance(state, Mapping):
            raise ArgumentError(
                f"The state must be a dict by parameter, not {type(state).__name__}. To reset it, "
                "call optimizer.state.clear()."
            )
        self._only_original("Replacing the state").state = state  # type: ignore[assignment]

    def _only_original(self, what: str) -> Optimizer:
        if len(self._engine.adapters) > 1:
            raise ShardwiseError(
                f"{what} is ambiguous with several optimizers. Do it on the one you mean."
            )
        return self._engine.adapters[0].optimizer

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights. Every rank calls it."""
        return self._step(closure)

    @never_compiled
    def _step(self, closure: Callable[[], Any] | None) -> Any:
        """For subclasses: torch wraps each class's `step`, so `super().step` runs hooks twice."""
        loss = None
        if closure is not None:
            if not callable(closure):
                raise ArgumentError(
                    f"step() takes a function that computes the loss, not {type(closure).__name__}"
                    ". Call loss.backward(), and then step() with no argument."
                )
            with torch.enable_grad():
                loss = closure()
        adapters = self._stepping or self._engine.adapters
        self._engine.step(adapters)
        for adapter in adapters:
            tell_schedulers_of_step(adapter.optimizer)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._zero_grad(self._engine.adapters, set_to_none)

    @never_compiled
    def _zero_grad(self, adapters: list[OptimizerAdapter], set_to_none: bool = True) -> None:
        _require_flag("set_to_none", set_to_none)
        self._engine.gradients.before_zeroing()
        held = [each for adapter in adapters for each in parameters(adapter.optimizer)]
        with ignoring_subclasses():
            for outer, sparam in zip(held, each_sharded_param(held), strict=True):
                param = sparam.param if sparam and sparam.split else outer
                if set_to_none:
                    param.grad = None
                elif param.grad is not None:
                    param.grad.detach().zero_()
        self._engine.gradients.tidy()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every rank calls it."""
        self._only_original("add_param_group").add_param_group(param_group)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Backward passes in the block keep whole local gradients and send nothing.

        Stage 3 reduces them all the same, so that it never holds a whole gradient.
        """
        settings = self._engine.settings
        if settings.stage == 3 and not settings.step_in_backward:
            return contextlib.nullcontext()
        return self._engine.gradients.no_sync()

    def join(self, *followers: Any) -> contextlib.AbstractContextManager[None]:
        """A block around a loop in which ranks have different numbers of batches.

        A rank that leaves it early waits there, with gradients of zero, and steps with the others.

        Args:
            followers: Schedulers and scalers, which then take the state of the last rank's.
        """
        self._engine.require_current()
        gradients = self._engine.gradients
        if not isinstance(gradients, Reducer):
            raise ShardwiseError(
                "join() works only where Shardwise averages the gradients. Shard that way, or "
                "give every rank the same number of batches."
            )
        for each in followers:
            has_state = hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
            if not has_state or isinstance(each, Optimizer | nn.Module | type):
                raise ArgumentError(f"join() takes schedulers and scalers, not {type(each)}.")
        return Join(gradients, self.param_groups, EngineNames(self._engine)).block(followers)

    @never_compiled
    def clip_grad_norm_(
        self, max_norm: float, norm_type: float | str = 2.0, error_if_nonfinite: bool = False
    ) -> Tensor:
        """Clip by the norm over all parameters and ranks, and return it. Every rank calls it."""
        try:
            limit, order = float(max_norm), float(norm_type)
        except (TypeError, ValueError, RuntimeError):
            raise ArgumentError(
                "clip_grad_norm_(max_norm, norm_type) takes numbers, and no parameters."
            ) from None
        _require_flag("error_if_nonfinite", error_if_nonfinite)
        return self._engine.clip(limit, order, error_if_nonfinite)

    def state_dict(self) -> dict[str, Any]:
        """This rank's shards of the state. It needs no other rank."""
        self._engine.require_current()
        states.refuse_state_dict_helpers()
        for adapter in self._engine.adapters:
            cut_whole_state(adapter.optimizer, adapter.strategy)
        return states.save_local(self._engine.group, self._engine.adapters)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what the same rank of the same layout saved."""
        self._engine.require_current()
        states.refuse_state_dict_helpers()
        states.check_local(self._engine.group, self._engine.adapters, state_dict)
        self._engine.gradients.before_load()
        states.load_local(self._engine.adapters, state_dict)

    def stats(self) -> dict[str, float]:
        """Bytes that this rank holds now, by kind; and its traffic and waiting so far."""
        self._engine.require_current()
        return self._engine.stats()

    def __repr__(self) -> str:
        if self._engine.retired:
            return f"{type(self).__name__}(replaced by a later call of shard)"
        return "\n  ".join([f"{type(self).__name__}(", *summarise(self._engine)]) + "\n)"

    def __getstate__(self) -> dict[str, Any]:
        raise ShardwiseError(
            "A sharded optimizer cannot be copied or pickled. Use its state_dict()."
        )


class _Link:
    """Leads from an original to the sharded optimizer; see Note [Who keeps whom alive]."""

    def __init__(self, sharded: ShardedOptimizer) -> None:
        self.engine, self._sharded = sharded._engine, weakref.ref(sharded)

    def __call__(self) -> ShardedOptimizer:
        if (sharded := self._sharded()) is None:
            sharded = object.__new__(ShardedOptimizer)
            sharded._wrap_originals(self.engine)
            self._sharded = weakref.ref(sharded)
        return sharded


def _redirect(link: _Link, adapter: OptimizerAdapter, alone: bool) -> None:
    """Calls on the original go to the sharded optimizer, since it holds only shards of state."""

    @known_to_schedulers
    def step(closure: Callable[[], Any] | None = None) -> Any:
        sharded = link()
        sharded._stepping = [adapter]
        try:
            return sharded.step(closure)
        finally:
            sharded._stepping = None

    def zero_grad(set_to_none: bool = True) -> None:
        link()._zero_grad([adapter], set_to_none)

    def save_or_load(name: str, *args: Any, **kwargs: Any) -> Any:
        if not alone:
            raise ShardwiseError(
                "Save and load the optimizer that `shard` returned, not its parts."
            )
        sharded = link()
        return getattr(type(sharded), name)(sharded, *args, **kwargs)

    original = adapter.optimizer
    methods: dict[str, Callable[..., Any]] = {
        "step": step,
        "zero_grad": zero_grad,
        "add_param_group": functools.partial(_add_group, link.engine, adapter),
        "state_dict": functools.partial(save_or_load, "state_dict"),
        "load_state_dict": functools.partial(save_or_load, "load_state_dict"),
    }
    for name in REWRITING:
        if method := getattr(type(original), name, None):
            methods[name] = functools.partial(link.engine.rewrite, adapter, name, method)
    vars(original).update(methods, _sharded=link)
    leave_scaling_to_the_scaler(original)


def _call_on_each(optimizers: list[Optimizer], name: str) -> None:
    for optimizer in optimizers:
        getattr(optimizer, name)()


def _require_flag(name: str, value: object) -> None:
    """Any text or container would count as true, "false" too."""
    if isinstance(value, Iterable) and not (isinstance(value, Tensor) and value.numel() == 1):
        raise ArgumentError(f"{name} must be True or False, not {value!r}.")


def _is_group(group: object) -> bool:
    return isinstance(group, dict) and "params" in group


def _add_group(engine: Engine, adapter: OptimizerAdapter, param_group: dict[str, Any]) -> None:
    with failing_together(engine.group, "add_param_group"):
        if not _is_group(param_group):
            raise ArgumentError(
                'add_param_group takes a dict with "params", as in {"params": layer.parameters()}.'
            )
    add_group(engine, adapter, param_group)


def build(
    optimizer_class: Callable[..., Optimizer], params: Params, defaults: dict[str, Any]
) -> Optimizer:
    try:
        optimizer = optimizer_class(params, **defaults)
    except (TypeError, ValueError, KeyError) as error:
        name = getattr(optimizer_class, "__name__", repr(optimizer_class))
        raise ArgumentError(f"{name} cannot be built with these arguments: {error}") from error
    if not isinstance(optimizer, Optimizer):
        raise ArgumentError(
            f"optimizer_class must make a torch.optim.Optimizer, not {type(optimizer).__name__}."
        )
    return optimizer


def sharded_form(optimizer: object) -> ShardedOptimizer | None:
    """The optimizer itself if it is sharded, or the sharded one that stands for it."""
    if isinstance(optimizer, ShardedOptimizer):
        return optimizer
    link = getattr(optimizer, "_sharded", None)
    return link() if isinstance(link, _Link) else None
