"""Hooks on a layer that has quantised weights. They hold no state, so a copy can keep them."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from shardwise._errors import ShardwiseError
from shardwise._params.packed import format_of, is_quantised, parts_of, tables_of, take_weight_apart
from shardwise._params.param import ParamState, stored_param
from shardwise._params.quantised import wrappers
from shardwise._params.quantised.saving import Dequantising, save_attributes
from shardwise._params.stage3.saved import WeightHooks
from shardwise._torch.autograd import innermost_saved_tensor_hooks
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.conversion import intercept_conversion, with_parameters
from shardwise._torch.hooks import Hooks
from shardwise._torch.node_order import next_node_number
from shardwise._torch.recording import nodes_since
from shardwise._torch.tensors import (
    ignoring_subclasses,
    leaves,
    own_parameters,
    rewrap_in_place,
    storage_id,
)


def watch(module: nn.Module) -> None:
    if not _HOOKS.are_on(module):
        module.register_load_state_dict_pre_hook(wrappers.load_parts)
    _HOOKS.add_to(module)
    intercept_conversion(module, _convert)
    if hasattr(module, "support_avx512bf16_for_cpu"):
        # In eval mode bitsandbytes would repack the weight in place, and round its scales.
        vars(module)["support_avx512bf16_for_cpu"] = False


def move(module: nn.Module, weight: Tensor, device: torch.device) -> None:
    """Part by part, so that each keeps its identity and its bits."""
    for part in parts_of(weight).values():
        if part.device != device:
            part.data = part.data.to(device)
    for table in tables_of(weight).values():
        table.set(table.get().to(device))
    if weight.device != device:
        rewrap_in_place(weight)
    follow_parts(module, weight)


def follow_parts(module: nn.Module, weight: Tensor) -> None:
    """After they have been sharded, made whole or moved."""
    take_weight_apart(module, weight)  # the module may still point to their old memory
    wrappers.guard(weight)


def _convert(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> list[str]:
    """For `Module.to`, which would replace the parts. Returns the weights that are seen to."""
    done = []
    for name, weight in module.named_parameters(recurse=False):
        if not is_quantised(weight):
            continue
        target = convert(torch.empty(0, dtype=weight.dtype, device=weight.device))
        if target.dtype == weight.dtype and not target.is_meta:
            move(module, weight, target.device)
            done.append(name)
        elif any(map(stored_param, parts_of(weight).values())):
            raise ShardwiseError(
                f"{type(module).__name__}.{name} is quantised and sharded, and cannot become "
                f"{target.dtype} on {target.device}. Choose the dtype when you load the model."
            )
    return done


def _tensors(tree: object) -> list[Tensor]:
    return [each for each in leaves(tree) if isinstance(each, Tensor)]


@contextlib.contextmanager
def _saving(weights: list[Tensor], inputs: list[Tensor], outputs: list[Tensor]) -> Iterator[None]:
    """See Note [Weights that the saved-tensor hooks miss]. The caller fills `outputs`."""
    sparams = [stored_param(part) for weight in weights for part in parts_of(weight).values()]
    with ignoring_subclasses():
        storages = {storage_id(s.param) for s in sparams if s and s.state is ParamState.UNSHARDED}
    hooks, first = innermost_saved_tensor_hooks(), next_node_number()
    if not (storages and hooks and WeightHooks.made(hooks)):
        yield
        return
    if all(map(format_of, weights)):
        yield
    else:
        with Dequantising(storages, hooks) as mode, saved_tensors_hooks(*mode.hooks()):
            yield
        mode.forget()
    with ignoring_subclasses():
        nodes = list(nodes_since(first, outputs, inputs))
    for node in nodes:
        save_attributes(node, storages, hooks)


def _cast_bias(module: Any, inputs: list[Tensor]) -> dict[str, Tensor]:
    """bitsandbytes would change the dtype of the parameter itself, which its bucket cannot."""
    if (bias := getattr(module, "bias", None)) is None or not inputs:
        return {}
    dtype = getattr(module, "compute_dtype", None) or inputs[0].dtype
    return {} if bias.dtype == dtype else {"bias": bias.to(dtype)}


class _Running(threading.local):
    def __init__(self) -> None:
        self.calls: dict[nn.Module, tuple[contextlib.ExitStack, list[Tensor]]] = {}


_running = _Running()


@compiled_only_inline
def _before(module: nn.Module, args: object, kwargs: object) -> None:
    if torch.compiler.is_compiling():
        return
    _after(module, args, None)  # torch calls no hook after a KeyboardInterrupt
    stack, outputs = _running.calls[module] = contextlib.ExitStack(), []
    weights: list[Tensor] = list(filter(is_quantised, own_parameters(module)))
    inputs = _tensors((args, kwargs))
    if any(map(format_of, weights)):
        stack.enter_context(with_parameters(module, _cast_bias(module, inputs)))
    if torch.is_grad_enabled():
        stack.enter_context(_saving(weights, inputs, outputs))


@compiled_only_inline
def _after(module: nn.Module, _args: object, output: object) -> None:
    if not torch.compiler.is_compiling() and module in _running.calls:
        stack, outputs = _running.calls.pop(module)
        outputs += _tensors(output)
        stack.close()


_HOOKS = Hooks("shardwise.quantised", _before, _after, with_kwargs=True)
