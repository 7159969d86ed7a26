"""What the autograd engine offers only under private names."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle, unserializable_hook

Key = TypeVar("Key")
HookTable = dict[int, Any]
SavedTensorHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

# Unlike `torch.compiler.disable`, this does not import the compiler until it is called.
never_compiled = torch._disable_dynamo  # type: ignore[attr-defined]
running_node: Callable[[], Node | None] = torch._C._current_autograd_node


def backward_number() -> int:
    """Of the running backward pass. Later ones, and those nested in it, have higher numbers."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_custom_function() -> bool:
    """Whether the `forward` of a `torch.autograd.Function` is running."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_function_transform() -> bool:
    """Whether `torch.func`, forward-mode differentiation or a tracer is at work."""
    transformed = torch._C._are_functorch_transforms_active()
    return transformed or torch.autograd.forward_ad._current_level >= 0 or torch._C._is_tracing()


@contextlib.contextmanager
def _trainable(param: Tensor) -> Iterator[None]:
    with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(False), torch.enable_grad():
        before = param.requires_grad
        param.requires_grad_(True)
        yield
        param.requires_grad_(before)


def accumulator(param: Tensor) -> Node:
    """The node that writes `param.grad`. It exists for as long as someone holds it."""
    with _trainable(param):
        return get_gradient_edge(param).node


def quick_apply(function: Any) -> Callable[..., Tensor]:
    """Its `apply`, without the Python preamble that serves `torch.func` and `setup_context`."""
    bare, transforming = super(Function, function).apply, torch._C._are_functorch_transforms_active
    return lambda *args: (function.apply if transforming() else bare)(*args)


def will_run(node: Node) -> bool | None:
    """Whether this backward pass runs an accumulator; None if `autograd.grad` takes its input."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        return None


def observe_gradient(param: Tensor, hook: Callable[..., object]) -> RemovableHandle:
    """Register a hook that ignores the gradient's values, also on a frozen parameter."""
    vars(hook)["ignores_values"] = True
    with _trainable(param):
        handle: RemovableHandle = param.register_hook(unserializable_hook(hook))
    return handle


class HooksOff:
    """Takes parameters' tables of hooks away for a while. An empty one would still call Python."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self.params = params
        with torch._C.DisableTorchFunctionSubclass():
            self._tables = [param._backward_hooks for param in params]

    def take_off(self) -> None:
        """From those that have a single hook and no gradient."""
        with torch._C.DisableTorchFunctionSubclass():
            for param, table in zip(self.params, self._tables, strict=True):
                is_single = table and len(table) == 1 and not param._post_accumulate_grad_hooks
                if is_single and param.grad is None:
                    param._backward_hooks = None

    def put_back(self) -> tuple[list[int], list[int]]:
        """The positions of those put back, and of those that a newly registered hook displaced."""
        put_back, displaced = [], []
        with torch._C.DisableTorchFunctionSubclass():
            for index, (param, table) in enumerate(zip(self.params, self._tables, strict=True)):
                if (present := param._backward_hooks) is None:
                    param._backward_hooks = table
                    put_back.append(index)
                elif present is not table:
                    displaced.append(index)
        return put_back, displaced


def reads_values(hook: object) -> bool:
    """Whether it was not registered by `observe_gradient`."""
    return not hasattr(hook, "ignores_values")


def has_gradient_hooks(param: Tensor) -> bool:
    """Whether some hook expects autograd to deliver the gradient's values."""
    hooks = (param._backward_hooks or {}).values()
    return any(map(reads_values, hooks)) or bool(param._post_accumulate_grad_hooks)


def users_gradient_hooks(
    params: Mapping[Key, Tensor],
) -> list[tuple[Key, HookTable, int, bool]]:
    """Where each is registered, and whether it runs after accumulation. It is fast if none is."""
    with torch._C.DisableTorchFunctionSubclass():
        return [
            (name, table, key, table is not before)
            for name, param in params.items()
            if len(before := param._backward_hooks or {}) > 1 or param._post_accumulate_grad_hooks
            for table in (before, param._post_accumulate_grad_hooks or {})
            for key, hook in table.items()
            if reads_values(hook)
        ]


def innermost_saved_tensor_hooks() -> SavedTensorHooks | None:
    hooks: SavedTensorHooks | None = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks


def when_backward_is_over(method: Callable[[], None]) -> None:
    """Call it when the engine drops the innermost running pass, also one that has raised."""

    def held_by_the_engine() -> None:
        pass

    weakref.finalize(held_by_the_engine, method).atexit = False
    torch.autograd.Variable._execution_engine.queue_callback(held_by_the_engine)


class AfterBackward:
    """Calls a function when the running backward pass ends, however deeply it is nested."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._queue()

    @property
    def failed(self) -> bool:
        """Whether backward raised, so that the function will never be called.

        A device's thread may still hold the failed pass when `backward()` has raised in the
        caller's. It lets go before it runs any hook of the next pass.
        """
        return self._queued() is None or not in_backward()

    def _queue(self) -> None:
        callback = self._run
        # Only the engine holds this object, and drops it together with a pass that failed.
        self._queued: Callable[[], object] = weakref.ref(callback)
        torch.autograd.Variable._execution_engine.queue_callback(callback)

    @never_compiled
    def _run(self) -> None:
        outer = running_node()
        if outer is None:
            self._function()
            return

        # Reentrant checkpointing runs a whole backward pass inside one node of the outer pass.
        def queue_in_outer_pass(*_: object) -> None:
            hook.remove()
            self._queue()

        hook = outer.register_hook(queue_in_outer_pass)
        self._queued = weakref.ref(queue_in_outer_pass)
