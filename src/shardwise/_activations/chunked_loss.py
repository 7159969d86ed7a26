"""`chunked_loss=True`: the output layer and its loss run in chunks of rows.

While the output layer runs, its matrix product returns a stand-in; see logits/tensor.py. The
layer's own `forward` still runs, so its hooks, adapters and scales apply as they always do.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise._activations.logits import losses  # noqa: F401 (registers the rules)
from shardwise._activations.logits.formula import Projection
from shardwise._activations.logits.labels import Labels, follow_labels, label_arguments
from shardwise._activations.logits.output_layer import find_output_layers
from shardwise._activations.logits.tensor import Logits
from shardwise._activations.logits.usage import Usage
from shardwise._log import warn_once
from shardwise._params.param import stored_param
from shardwise._params.stage3.runtime import runtime
from shardwise._params.stage3.unit import unit_of
from shardwise._params.stage3.unsharded import UnshardedView
from shardwise._tensor.casting import autocast_dtype
from shardwise._tensor.collectives import tracked
from shardwise._tensor.rules.operands import local_operand, replicated
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import (
    SplitTensor,
    in_context,
    local_of,
    splits_features,
    splits_of,
    whole_of,
    wrap,
)
from shardwise._torch.autograd import in_backward, in_function_transform
from shardwise._torch.compiler import (
    compiled_only_inline,
    hide_from_compiler,
    not_compiled_alone,
    run_while_tracing,
    under_compiler,
)
from shardwise._torch.fake import is_fake
from shardwise._torch.hooks import Hooks, ModeStack
from shardwise._torch.stand_ins import has_own_kernels
from shardwise._torch.tensors import ignoring_subclasses, map_only, view_base

_LAYER, _MODEL, _LABELS = "shardwise.output_layer", "shardwise.logits", "shardwise.labels"
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm)
_NOT_FOUND = (
    "chunked_loss=True saves nothing here: {}. The output layer must be an `nn.Linear`, or a "
    "product with the embedding's weight. A model can name it in `get_output_embeddings()`."
)


class ChunkedLoss:
    """Puts the hooks on a model. It keeps neither the model nor its weights alive."""

    def __init__(self, model: nn.Module, required: bool) -> None:
        remove_from(model)
        self._model, self._usage = weakref.ref(model), Usage(required)
        scripted = isinstance(model, torch.jit.ScriptModule)
        if scripted or not (layers := find_output_layers(model)):
            if required:
                warn_once(_NOT_FOUND.format("the model has no output layer that can be hooked"))
            return
        hide_from_compiler(Logits, Labels)
        weight = layers[0].weight
        self._usage.layer = layers[0].classes, weight.shape[1], weight.is_cpu
        for layer in layers:
            enter = functools.partial(_enter, self._usage, layer.classes)
            for module in layer.modules:
                Hooks(_LAYER, enter, _leave, dispensable=True).add_to(module)
        begin, end = (functools.partial(hook, self._usage) for hook in (_begin, _end))
        # A loop may call an inner module and never the model, as Lightning's steps do.
        heads = {module for layer in layers for module in layer.modules}
        around = (m for m in model.modules() if m not in heads and heads.intersection(m.modules()))
        for module in dict.fromkeys([model, *around]):
            Hooks(_MODEL, begin, end, outermost=True, dispensable=True).add_to(module)
            if not (weight.is_cpu or weight.is_meta):
                follow = functools.partial(follow_labels, label_arguments(module))
                Hooks(_LABELS, follow, with_kwargs=True, dispensable=True).add_to(module)

    @property
    def chunk_bytes(self) -> int:
        """The most working memory, with a weight gradient that forward has formed."""
        return self._usage.chunk_bytes

    @chunk_bytes.setter
    def chunk_bytes(self, value: int) -> None:
        self._usage.limit = value

    @property
    def logits_bytes(self) -> int:
        """The size that the latest forward pass's logits had, or would have had."""
        return self._usage.logits_bytes

    @property
    def was_built(self) -> bool:
        return self._usage.was_built

    def call_before_build(self, callback: Callable[[int], object]) -> None:
        """It gets the bytes, in fp32, of logits that are about to be built."""
        self._usage.before_build = callback

    def remove(self) -> None:
        if (model := self._model()) is not None:
            hook = Hooks(_MODEL, _begin).found_on(model)
            if hook and hook.args[0] is self._usage:  # and not those of a later `shard`
                remove_from(model)


def remove_from(model: nn.Module) -> None:
    """Whoever put them there: a copy of a model has its hooks too."""
    for module in model.modules():
        for key in _LAYER, _MODEL, _LABELS:
            Hooks(key, _begin).remove_from(module)


@compiled_only_inline
def _begin(usage: Usage, module: nn.Module, _args: object) -> None:
    if torch.compiler.is_compiling() or in_backward():
        return
    if usage.outermost in (None, id(module)):  # torch calls no hook after a KeyboardInterrupt
        usage.outermost, usage.logits_bytes, usage.was_built = id(module), 0, False
        for snapshot in list(usage.snapshots.values()):
            snapshot.release_if_stale()  # the last step's output may still be held


@compiled_only_inline
def _end(usage: Usage, module: nn.Module, _args: object, output: object) -> None:
    if torch.compiler.is_compiling() or usage.outermost != id(module):
        return
    usage.outermost = None
    if usage.required and output is not None and not usage.has_run:
        warn_once(_NOT_FOUND.format("the forward pass did not use the layer that was found"))


_modes = ModeStack()


@run_while_tracing
def _warn_of_compiler() -> bool:
    warn_once(
        "The output layer is inside compiled code or a function transform, so the chunked loss "
        "builds its logits. Compile the blocks instead of the model, with `block.compile()`."
    )
    return True


@not_compiled_alone
def _enter(usage: Usage, classes: int, module: nn.Module, _args: object) -> None:
    if under_compiler() or in_function_transform():
        if usage.required:
            _warn_of_compiler()
        usage.has_run = usage.was_built = True
    else:
        _modes.enter(module, _Defer(usage, classes))


@compiled_only_inline
def _leave(module: nn.Module, _args: object, _output: object) -> None:
    if not torch.compiler.is_compiling():
        _modes.leave(module)


@compiled_only_inline
class _Defer(TorchFunctionMode):
    def __init__(self, usage: Usage, classes: int) -> None:
        super().__init__()
        self._usage, self._classes = usage, classes

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: Any = None,
    ) -> Any:
        kwargs, result = kwargs or {}, None
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if func is F.linear:
            result = self._linear(*args, **kwargs)
        elif func in _MATMULS and not kwargs and self._has_classes(args[1], dim=1):
            result = self._linear(args[0], _transposed(args[1]))
        return func(*args, **kwargs) if result is None else result

    def _has_classes(self, weight: object, dim: int) -> bool:
        return (
            isinstance(weight, Tensor) and weight.dim() == 2 and weight.shape[dim] == self._classes
        )

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if not self._has_classes(weight, dim=0) or input.is_nested or not input.dim():
            return None
        is_decoding = _is_decoding(input)
        if in_context(input):
            input = input.whole() if splits_features(input) else input
            split = splits_of(input)[0]
            if split.dim < input.dim() - 1:  # a stand-in for the logits of this rank's tokens
                weight, bias = map_only(Tensor, lambda t: _with_tokens(t, split), (weight, bias))
                local = self._stand_in(local_of(input, split), weight, bias, is_decoding)
                return None if local is None else wrap(local, split)
        return self._stand_in(input, weight, bias, is_decoding)

    def _stand_in(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, is_decoding: bool
    ) -> Tensor | None:
        usage = self._usage
        dtype = autocast_dtype(input.device) if input.dtype != torch.float64 else None
        rows = input.shape[:-1].numel()
        nbytes = rows * self._classes * (dtype or input.dtype).itemsize
        usage.has_run, usage.logits_bytes = True, max(usage.logits_bytes, nbytes)
        if is_decoding:
            return None
        # Even without rows: the plain layer would gather again in backward, on this rank alone.
        if self._classes > 1:
            if layer := _projection(usage, input, weight, bias, dtype):
                usage.layer = layer.most_columns, usage.layer[1], input.is_cpu
                return Logits.of(layer, input.shape[:-1])
            if usage.required:
                warn_once(
                    "The chunked loss builds the logits, since the output layer's operands are not "
                    "ordinary floating tensors. Leave that layer out of quantisation."
                )
        usage.was_built = True
        return None


def _with_tokens(operand: Tensor, split: Split) -> Tensor:
    return operand if splits_features(operand) else replicated(operand, split)


def _is_decoding(input: Tensor) -> bool:
    """One position of a few sequences. Such logits are smaller than the weight they would hold."""
    is_one_position = input.dim() > 2 and input.shape[1:-1].numel() == 1
    return is_one_position and len(input) <= input.shape[-1] and not torch.is_grad_enabled()


def _transposed(matrix: Tensor) -> Tensor:
    """The parameter itself for `param.T`, whose gradient can then go straight to its bucket."""
    with ignoring_subclasses():
        base = view_base(matrix)
        sparam = stored_param(base) if base is not matrix else None
        follows = matrix.grad_fn is not None or not tracked(base)
        layout = matrix.shape[::-1], matrix.stride()[::-1]
        if sparam and follows and layout == (sparam.shape, sparam.strides):
            return base
    return matrix.t()


def _is_ordinary(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or not tensor.is_floating_point():
        return False
    known = type(tensor) in (Tensor, UnshardedView) or isinstance(
        tensor, nn.Parameter | SplitTensor
    )
    return is_fake(tensor) or (known and not has_own_kernels(tensor))


def _projection(
    usage: Usage, input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None
) -> Projection | None:
    input = input.real_values("A second layer") if isinstance(input, Logits) else input
    operands = [each for each in (input, weight, bias) if each is not None]
    if not all(map(_is_ordinary, operands)) or input.shape[-1] != weight.shape[1]:
        return None
    if dtype is None and len({each.dtype for each in operands}) > 1:
        return None  # torch will raise
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    if isinstance(weight, SplitTensor) and weight.sharding.dim == 0:
        split = weight.sharding
        if not all(map(split.ownership.count, range(split.group.size))):
            return None
        input, weight = replicated(input, split), weight.local
        bias = None if bias is None else local_operand(bias, split, 1)
    else:
        if isinstance(weight, SplitTensor):
            warn_once(
                "The chunked loss gathers the output layer, which is split along its inputs. Split "
                "it along the vocabulary instead."
            )
        split, input, weight = None, whole_of(input), whole_of(weight)
        bias = None if bias is None else whole_of(bias)
    # A weight that is used away from its module is still sharded.
    units = [unit for each in (weight, bias) if each is not None and (unit := unit_of(each))]
    with runtime.using(units) if any(not unit.use_count for unit in units) else nullcontext():
        if dtype is not None:
            input, weight, bias = map_only(Tensor, lambda t: t.to(dtype), (input, weight, bias))
        return Projection(usage, input, weight, bias, split)
