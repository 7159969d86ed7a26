"""In a recomputed block of a very long sequence, per-token modules run in tiles of rows.

Note [Tiles]
Backward holds all activations of the block that it has recomputed, and most are those of the MLP
and the norms. Such a module is first run on two tokens, without effects, and its operators are
recorded. If each works on one token at a time, and the module never asked how many there are, the
record is replayed on tiles in its place. That saves only the input, and backward repeats one tile
at a time. It costs one more forward pass of the module, which is little once attention dominates.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise import _operators as operators
from shardwise._activations.plain import is_plain
from shardwise._activations.snapshot import Snapshot
from shardwise._log import warn_once
from shardwise._params.param import ParamState, stored_param
from shardwise._params.stage3.saved import hooks_in_force
from shardwise._tensor.collectives import TypedFunction
from shardwise._tensor.tensor import ContextTensor, SplitTensor, wrap
from shardwise._torch.autograd import in_custom_function
from shardwise._torch.hooks import has_foreign_hooks
from shardwise._torch.replay import AutocastStates, autocast_states, autocasting
from shardwise._torch.tensors import leaves, map_only

_TILE_ROWS, _FEWEST_TILES = 16384, 4
_TOKENS_PER_FEATURE = 24  # from here on attention is two thirds of a block's arithmetic

_WITHOUT_LENGTH = frozenset({"dtype", "device", "dim", "ndim", "is_cuda", "is_floating_point"})
_LAST_DIMENSION = {"mean": 1, "sum": 1, "var": 1, "chunk": 2, "split": 2}  # the place of `dim`


class _Slot:
    """Stands for a tensor in a record."""

    def __init__(self, index: int) -> None:
        self.index = index


class _Record(NamedTuple):
    steps: list[tuple[Callable[..., Any], Any, Any, list[int]]]  # and the slots of the results
    inputs: list[int]  # the tokens, and then the weights
    output: int
    autocast: AutocastStates

    def replay(self, rows: Tensor, weights: list[Tensor]) -> Tensor:
        values = dict(zip(self.inputs, [rows, *weights], strict=True))
        with autocasting(self.autocast):
            for func, *operands, results in self.steps:
                args, kwargs = map_only(_Slot, lambda slot: values[slot.index], operands)
                values.update(zip(results, leaves(func(*args, **kwargs)), strict=True))
        return values[self.output]


class _Recorder(TorchFunctionMode):
    def __init__(self, tokens: Tensor) -> None:
        super().__init__()
        self.tensors, self.inputs, self.of_tokens = [tokens], [0], {id(tokens)}
        self.steps: list[Any] = []
        self.refused, self._autocast = False, autocast_states(tokens.device)

    def slot(self, tensor: Tensor) -> _Slot:
        known = (index for index, each in enumerate(self.tensors) if each is tensor)
        if (index := next(known, len(self.tensors))) == len(self.tensors):
            self.tensors.append(tensor)
            self.inputs.append(index)
        return _Slot(index)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = operators.name_of(func), kwargs or {}
        given = [each for each in leaves((args, kwargs)) if isinstance(each, Tensor)]
        tokens = [each for each in given if id(each) in self.of_tokens]
        if name in _WITHOUT_LENGTH or (name in operators.METADATA and not tokens):
            return func(*args, **kwargs)
        weights = [each for each in given if id(each) not in self.of_tokens]
        is_usual = torch.is_grad_enabled() and not in_custom_function()
        is_usual &= autocast_states(self.tensors[0].device) == self._autocast
        if not (is_usual and _is_per_token(name, args, kwargs, tokens, weights)):
            self.refused = True
            raise NotImplementedError(name)
        operands = map_only(Tensor, self.slot, (args, kwargs))
        with torch.no_grad():
            result = func(*args, **kwargs)
        made, first = leaves(result), len(self.tensors)
        self.tensors += made
        self.of_tokens.update(map(id, made if tokens else ()))
        self.steps.append((func, *operands, list(range(first, len(self.tensors)))))
        return result


def _is_per_token(
    name: str, args: Any, kwargs: dict[str, Any], tokens: list[Tensor], weights: list[Tensor]
) -> bool:
    def argument(place: int, keyword: str) -> Any:
        return args[place] if len(args) > place else kwargs.get(keyword)

    if operators.writes_first_argument(name, kwargs) or "out" in kwargs:
        return False
    if name in operators.CONVERSIONS:
        return True
    if operators.acts_elementwise(name):
        return all(each.dim() < 2 for each in weights) and (name != "where" or len(args) == 3)
    if not (args and len(tokens) == 1 and tokens[0] is args[0]):
        return False
    if name in _LAST_DIMENSION:
        keeps = name in ("chunk", "split") or kwargs.get("keepdim", False)
        return keeps and argument(_LAST_DIMENSION[name], "dim") == -1
    if name in ("layer_norm", "rms_norm"):
        return len(argument(1, "normalized_shape")) == 1
    if name == "dropout":
        return not (argument(1, "p") and argument(2, "training") is not False)
    return name == "linear" and bool(argument(1, "weight").dim() == 2)


def _attributes(module: nn.Module) -> list[object]:
    values = (value for each in module.modules() for value in vars(each).values())
    return [(id(value), len(value) if isinstance(value, list | dict) else 0) for value in values]


def _record(
    module: nn.Module, forward: Callable[..., Any], sample: Tensor
) -> tuple[_Record, list[Tensor], Tensor] | None:
    """The record, its weights, and an empty row of its output."""
    snapshot, recorder = Snapshot(module, ((), {}), hooks_in_force(), {}), _Recorder(sample.clone())
    snapshot.finish()
    with snapshot.restored():
        before = _attributes(module)
        try:
            with recorder:
                output = forward(recorder.tensors[0])
        except Exception:  # if it is the module's own, the ordinary call raises it again
            return None
        if recorder.refused or id(output) not in recorder.of_tokens or len(recorder.steps) < 2:
            return None
        slot, autocast = recorder.slot(output).index, autocast_states(sample.device)
        weights = [recorder.tensors[index] for index in recorder.inputs[1:]]
        row = output.new_empty(0, output.shape[-1])
        made = [weakref.ref(each) for each in recorder.tensors if id(each) in recorder.of_tokens]
        del output, recorder.tensors[:]
        if _attributes(module) != before or any(each() is not None for each in made):
            return None  # it keeps something
    return _Record(recorder.steps, recorder.inputs, slot, autocast), weights, row


def _tiles(tensor: Tensor) -> Iterator[Tensor]:
    """With as many dimensions as the tensor."""
    for rows in tensor.reshape(-1, tensor.shape[-1]).split(_TILE_ROWS):
        yield rows[(None,) * (tensor.dim() - 2)]


class _Tiled(TypedFunction):
    @staticmethod
    def forward(ctx: Any, record: _Record, row: Tensor, tokens: Tensor, *weights: Tensor) -> Tensor:
        ctx.record = record
        ctx.save_for_backward(tokens, *weights)
        output = row.new_empty(*tokens.shape[:-1], row.shape[1])
        for target, tile in zip(_tiles(output), _tiles(tokens), strict=True):
            target.copy_(record.replay(tile, list(weights)))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (tokens, *weights), needs = ctx.saved_tensors, ctx.needs_input_grad[3:]
        keeps_graph = torch.is_grad_enabled()

        def source(tensor: Tensor) -> Tensor:
            is_linked = keeps_graph and tensor.requires_grad
            return tensor.view_as(tensor) if is_linked else tensor.detach().requires_grad_()

        weights = [source(each) if on else each for each, on in zip(weights, needs, strict=True)]
        wanted = [each for each, on in zip(weights, needs, strict=True) if on]
        wide = (torch.promote_types(each.dtype, torch.float32) for each in wanted)
        sums = [torch.zeros_like(each, dtype=t) for each, t in zip(wanted, wide, strict=True)]
        for_tokens, start = tokens.new_empty(tokens.shape), 0
        for tile, its_grad in zip(map(source, _tiles(tokens)), _tiles(grad), strict=True):
            with torch.enable_grad():
                output = ctx.record.replay(tile, weights)
            for_tile, *terms = torch.autograd.grad(
                output, [tile, *wanted], its_grad, create_graph=keeps_graph, materialize_grads=True
            )
            for_tokens.flatten(0, -2)[start : start + _TILE_ROWS] = for_tile.flatten(0, -2)
            start += _TILE_ROWS
            for total, term in zip(sums, terms, strict=True):
                total += term
        totals = iter(sums)
        return None, None, for_tokens, *(next(totals) if on else None for on in needs)


def _is_eligible(module: nn.Module, tokens: Tensor) -> bool:
    if isinstance(tokens, ContextTensor):
        if tokens.sharding.dim == tokens.dim() - 1:
            return False
    elif not is_plain(tokens):
        return False
    for param in module.parameters():
        sparam = stored_param(param)
        if isinstance(param, SplitTensor) or (sparam and sparam.state is ParamState.SHARDED):
            return False
    is_watched = any(has_foreign_hooks(each) for each in module.modules() if each is not module)
    return not is_watched and tokens.dim() > 1 and tokens.is_floating_point()


def _in_tiles(
    module: nn.Module, forward: Callable[..., Any], busy: list[object], *args: Any, **kwargs: Any
) -> Any:
    tokens = args[0] if len(args) == 1 and not kwargs else None
    if busy or not (isinstance(tokens, Tensor) and _is_eligible(module, tokens)):
        return forward(*args, **kwargs)
    local = tokens.local if isinstance(tokens, ContextTensor) else tokens
    busy.append(module)
    try:
        sample = local.new_ones(*[1] * (local.dim() - 2), 2, local.shape[-1])
        found = _record(module, forward, sample) if torch.is_grad_enabled() else None
    finally:
        busy.clear()
    if found is None:
        return forward(tokens)
    warn_once(
        f"The sequence is so long that {type(module).__name__} runs in tiles, which saves its "
        "activations at the cost of one more forward pass."
    )
    record, weights, row = found
    output = _Tiled.apply(record, row, local, *weights)
    return wrap(output, tokens.sharding) if isinstance(tokens, ContextTensor) else output


def _is_long(hidden: Tensor) -> bool:
    """The same on all ranks of a context group."""
    ranks = hidden.sharding.group.size if isinstance(hidden, ContextTensor) else 1
    *rows, width = hidden.shape
    has_many = math.prod(rows) >= ranks * _FEWEST_TILES * _TILE_ROWS
    return has_many and max(rows) >= _TOKENS_PER_FEATURE * width


@contextlib.contextmanager
def tiling(block: nn.Module, call: object) -> Iterator[None]:
    """Around a call of a block, with these arguments. See Note [Tiles]."""
    tensors = (each for each in leaves(call) if isinstance(each, Tensor) and not each.is_nested)
    hidden = next((each for each in tensors if each.is_floating_point() and each.dim() > 1), None)
    modules = list(block.modules())[1:] if hidden is not None and _is_long(hidden) else []
    own = {module: vars(module).get("forward") for module in modules}
    busy: list[object] = []  # the module that is being recorded
    for module in modules:
        vars(module)["forward"] = functools.partial(_in_tiles, module, module.forward, busy)
    try:
        yield
    finally:
        for module, forward in own.items():
            vars(module).pop("forward", None)
            vars(module).update({"forward": forward} if forward else {})
