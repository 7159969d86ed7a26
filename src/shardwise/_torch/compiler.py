"""How hooks and tensor subclasses get along with `torch.compile`, which is slow to import."""

import functools
import importlib
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.utils import _python_dispatch

from shardwise._errors import ShardwiseError
from shardwise._torch.autograd import never_compiled

Function = TypeVar("Function", bound=Callable[..., Any])

_frames: Any = torch._C._dynamo.eval_frame
_WRAPPED = "_orig_mod"


def compiled_only_inline(function: Function) -> Function:
    """The compiler may inline it into a caller, and otherwise skips it and its callees.

    A hook would otherwise be compiled by itself, once for each kind of module and input.
    """
    return _skip(function, callees=_frames._FrameAction.SKIP)


def _skip(function: Function, callees: object) -> Function:
    """Given a class, it marks every method and property that the class defines."""
    strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, callees)
    for member in vars(function).values() if isinstance(function, type) else [function]:
        accessors = (member.fget, member.fset) if isinstance(member, property) else (member,)
        for plain in (getattr(each, "__func__", each) for each in accessors):
            if isinstance(plain, FunctionType):
                _frames.set_code_exec_strategy(plain.__code__, strategy)
    return function


def not_compiled_alone(function: Function) -> Function:
    """Like `compiled_only_inline`, but the compiler keeps watching what it calls."""
    return _skip(function, callees=_frames._FrameAction.DEFAULT)


def run_while_tracing(function: Function) -> Function:
    """The tracer calls it instead of tracing it, as with `assume_constant_result`."""
    vars(function)["_dynamo_marked_constant"] = True
    return compiled_only_inline(function)


@not_compiled_alone
def compiler_at_work() -> bool:
    """Whether `torch.compile` traces, runs or watches this code. It rejects unknown subclasses."""
    return under_compiler() or _python_dispatch.is_in_torch_dispatch_mode()


@not_compiled_alone
def under_compiler() -> bool:
    """Whether `torch.compile` traces this code, or will compile what it calls."""
    return torch.compiler.is_compiling() or _frames.get_eval_frame_callback() is not None


class _OneGraphError(ShardwiseError, AssertionError):
    """The compiler lets assertions through, and reports other exceptions as faults of its own."""


def break_graph(refusal: str) -> None:
    """For traced code: end the graph here, or raise `refusal` where that is forbidden."""
    _refuse_in_one_graph(refusal)
    _outside_graph()


@run_while_tracing
def _refuse_in_one_graph(refusal: str) -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    if tracer.f_globals.get("__name__") == "torch.nn.attention.flex_attention":
        raise _OneGraphError(  # it compiles itself, so the usual remedy is none
            "flex_attention cannot take tensors that are split across ranks. Use "
            'scaled_dot_product_attention, as attn_implementation="sdpa" does, or eager attention.'
        )
    if tracer.one_graph or tracer.error_on_graph_break:
        raise _OneGraphError(refusal)
    return True


@never_compiled
def _outside_graph() -> None:
    pass


@functools.cache
def hide_from_compiler(*kinds: type[torch.Tensor]) -> None:
    """Operators on such tensors then run eagerly. No undo: the tensors may outlive the world."""
    importlib.import_module("torch._dynamo").config.nontraceable_tensor_subclasses.update(kinds)


def _callbacks() -> Any:
    return importlib.import_module("torch._dynamo.callback").callback_handler


def before_compiling(listener: Callable[[Any], None]) -> Callable[[], object]:
    """Call `listener` whenever the compiler starts to trace. Idempotent; returns its undo."""
    listeners = _callbacks().start_callbacks
    if listener not in listeners:
        listeners.append(listener)
    return lambda: listener in listeners and listeners.remove(listener)  # a reset empties it


_ordinary: dict[Any, object] = {}  # each class with its own `__torch_function__`


def trace_as_ordinary(kind: type[torch.Tensor]) -> None:
    """Disable the class's `__torch_function__` whenever the compiler traces.

    Call it for each use, since a reset drops the callbacks. No undo: tensors may outlive the world.
    """
    _ordinary.setdefault(kind, vars(kind)["__torch_function__"])
    if _disable not in (handler := _callbacks()).start_callbacks:
        handler.register_start_callback(_disable)
        handler.register_end_callback(_restore)


def _disable(_reason: object) -> None:
    for kind in _ordinary:
        kind.__torch_function__ = torch._C._disabled_torch_function_impl


def _restore(_reason: object) -> None:
    for kind, function in _ordinary.items():
        kind.__torch_function__ = function


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module inside, if this is what `torch.compile(module)` returns."""
    return module._modules.get(_WRAPPED)


def on_wrapping(listener: Callable[[nn.Module, nn.Module], None]) -> Callable[[], object]:
    """Call `listener(wrapper, module)` in `torch.compile(module)`. Idempotent; returns its undo."""

    def on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if name == _WRAPPED and child is not None:
            listener(parent, child)

    hooks: dict[Any, Any] = module_hooks._global_module_registration_hooks
    hooks.setdefault(listener, on_registration)
    return lambda: hooks.pop(listener, None)
