"""Stages 1 and 2 on an accelerator: the all-gather of new weights runs behind the next forward.

Note [Waiting at first use]
After a step, a bucket's all-gather is awaited only when one of its parameters is used. Three things
notice that: a hook on the module, which also covers kernels that torch does not dispatch; a
parameter class, which sees Python's uses such as `data_ptr`; and a dispatch key, which sees native
ones such as `torch.tensor(param)`. Where none would, the step waits as it does on the host: if some
tensor shares a parameter's memory, if a parameter's module was not called in this step, and once
a CUDA graph has captured a module or `torch.compile` has been at work.
"""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from shardwise import _operators as operators
from shardwise._comm.transport import Work
from shardwise._log import warn_once
from shardwise._params.param import Bucket, ParamState, ShardedParam, sharded_params, stored_param
from shardwise._torch.compiler import before_compiling, compiled_only_inline
from shardwise._torch.fake import faking
from shardwise._torch.hooks import Hooks
from shardwise._torch.subclasses import CopiedAsPlain
from shardwise._torch.tensors import (
    called_by_parameter_constructor,
    ignoring_subclasses,
    is_aliased,
    leaves,
    own_parameters,
)
from shardwise._torch.unreadable import not_reporting, reporting


@compiled_only_inline
class AwaitedParameter(CopiedAsPlain):
    """Some of its elements are still on their way. Its first use gives it its own class back."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operators.name_of(func) in operators.METADATA:
            with ignoring_subclasses():
                return func(*args, **(kwargs or {}))
        if awaited := [each for each in leaves((args, kwargs)) if isinstance(each, cls)]:
            for param in awaited:
                _wait_for(param)
        else:  # it is in a container of the user's own
            wait_for_all()
        return func(*args, **(kwargs or {}))

    def detach(self) -> Tensor:
        _wait_for(self)
        if called_by_parameter_constructor():
            return self.detach().as_subclass(type(self))
        return self.detach()


class WatchedView:
    """A parameter's memory, and the alias that it holds while an all-gather writes there."""

    def __init__(self, plain: Tensor) -> None:
        self.plain = plain
        self.watched = plain if faking() else reporting(plain, wait_for_all)

    def is_only_in(self, param: Tensor) -> bool:
        return faking() or (param.is_set_to(self.plain) and not is_aliased(self.plain, known=2))


class DeferredGather:
    """A bucket's parameter all-gather, in flight for as long as its parameters are not used."""

    pending: ClassVar["weakref.WeakSet[DeferredGather]"] = weakref.WeakSet()
    given_up = False

    def __init__(self, bucket: Bucket, work: Work, views: dict[ShardedParam, WatchedView]) -> None:
        self._bucket, self._work, self._views = bucket, work, dict(views)
        self._stream = _current_stream(bucket.device)
        with not_reporting():
            for sparam, view in views.items():
                sparam.set_state(ParamState.IN_FLIGHT, view.watched)
        bucket.in_flight = self
        self.pending.add(self)

    def wait(self) -> None:
        if self not in self.pending:
            return
        self.pending.discard(self)
        self._bucket.in_flight = None
        with not_reporting():
            for sparam, view in self._views.items():
                if sparam.state is ParamState.IN_FLIGHT:
                    sparam.set_state(ParamState.REPLICATED, view.plain)
        self._work.wait()
        if self._stream and self._stream != (now := _current_stream(self._bucket.device)):
            self._stream.wait_stream(now)  # the first use was on a stream of the user's


def can_defer(sparams: list[ShardedParam]) -> bool:
    """Whether the module of each has run in this step. It resets that record."""
    undo = before_compiling(_give_up)  # again, since `torch.compiler.reset` forgets it
    sparams[0].bucket.mesh.install_once(_give_up, lambda: undo)
    called = all(sparam.module_called for sparam in sparams)
    for sparam in sparams:
        sparam.module_called = False
    return called and not DeferredGather.given_up


def wait_for_all() -> None:
    for gather in list(DeferredGather.pending):
        gather.wait()


def watch(model: nn.Module) -> None:
    """The hooks hold no state, so a copy of the model can keep them."""
    for sparam in sharded_params(model.parameters())[:1]:
        sparam.bucket.mesh.install_once(_give_up, lambda: before_compiling(_give_up))
    for module in model.modules():
        if own_parameters(module) and not isinstance(module, torch.jit.ScriptModule):
            _HOOKS.add_to(module)


def _give_up(_reason: object) -> None:
    """Compiled code is valid only for the parameter classes that it was traced with."""
    wait_for_all()
    DeferredGather.given_up = True
    warn_once(
        "With torch.compile, stages 1 and 2 finish the all-gather of the weights in step(), not "
        "behind the next forward pass. Stage 3 with compiled blocks overlaps it."
    )


def _give_up_if_capturing(device: torch.device) -> None:
    """A replay calls no module and no operator."""
    capturing = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    if capturing and capturing():
        DeferredGather.given_up = True
        warn_once(
            "With CUDA graphs, stages 1 and 2 finish the all-gather of the weights in step(), not "
            "behind the next forward pass."
        )


def _current_stream(device: torch.device) -> Any:
    return None if device.type == "cpu" else torch.accelerator.current_stream(device)


def _wait_for(param: Tensor) -> None:
    if sparam := stored_param(param):
        sparam.bucket.wait_for_weights()


@compiled_only_inline
def _before_forward(module: nn.Module, _args: object) -> None:
    if torch.compiler.is_compiling():
        return
    sparams = [sparam for param in own_parameters(module) if (sparam := stored_param(param))]
    for sparam in sparams:
        sparam.module_called = True
        sparam.bucket.wait_for_weights()
    if sparams:
        _give_up_if_capturing(sparams[0].bucket.device)


_HOOKS = Hooks("shardwise.await", _before_forward, outermost=True, dispensable=True)
