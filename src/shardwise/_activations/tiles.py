"""In a recomputed block of a very long sequence, per-token modules run in tiles of rows.

Note [Tiles]
Backward holds all activations of the block that it has recomputed, and most are those of the MLP
and the norms. Such a module is first run on two tokens, without effects, and its operators are
recorded. If each works on one token at a time, and the module never asked how many there are, the
record is replayed on tiles in its place. That saves only the input, and backward repeats one tile
at a time. It costs one more forward pass of the module, which is little once attention dominates.

The trial must leave no trace. What it changes in the module is thrown away, and such a module runs
as usual. A global cannot be put back, so made-up tensors that were left in one raise when used.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import TorchFunctionMode

from shardwise import _operators as operators
from shardwise._activations.blocks import is_checkpointed
from shardwise._activations.plain import has_values, is_plain
from shardwise._activations.snapshot import Trial
from shardwise._errors import ShardwiseError
from shardwise._log import warn_once
from shardwise._params.packed import format_of
from shardwise._params.param import ParamState, stored_param
from shardwise._tensor.collectives import TypedFunction
from shardwise._tensor.rules.operands import replicated, wide
from shardwise._tensor.tensor import ContextTensor, SplitTensor, wrap
from shardwise._torch.autograd import in_custom_function, in_function_transform
from shardwise._torch.compiler import not_compiled_alone, under_compiler
from shardwise._torch.hooks import has_foreign_hooks
from shardwise._torch.random_state import random_states, set_random_states
from shardwise._torch.replay import (
    AutocastStates,
    autocast_states,
    autocasting,
    eagerly,
    has_own_call,
)
from shardwise._torch.subclasses import set_class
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


_Found = tuple[_Record, list[Tensor], Tensor]  # with its weights, and an empty row of its output


class _Recorder(TorchFunctionMode):
    def __init__(self, tokens: Tensor, weights: list[Tensor]) -> None:
        """Any tensor but `weights` may come from the tokens, through code that is not seen."""
        super().__init__()
        self._known, self._lead = {id(tokens), *map(id, weights)}, tokens.shape[:-1]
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
        is_usual &= self._known.issuperset(map(id, given))
        self._require(is_usual and _is_per_token(name, args, kwargs, tokens, weights))
        operands = map_only(Tensor, self.slot, (args, kwargs))
        with torch.no_grad():
            result = func(*args, **kwargs)
        made, first = leaves(result), len(self.tensors)
        self._require(all(isinstance(each, Tensor) for each in made))
        self.tensors += made
        self._known.update(map(id, made))
        if id(given[0]) in self.of_tokens if name in operators.CONVERSIONS else tokens:
            self.of_tokens.update(map(id, made))
            self._require(all(each.shape[:-1] == self._lead for each in made))
        self.steps.append((func, *operands, list(range(first, len(self.tensors)))))
        return result

    def run(self, forward: Callable[..., Any]) -> _Found | None:
        try:
            with self:
                output = forward(self.tensors[0])
        except Exception:  # if it is the module's own, the ordinary call raises it again
            return None
        if self.refused or id(output) not in self.of_tokens or len(self.steps) < 2:
            return None
        record = _Record(self.steps, self.inputs, self.slot(output).index, self._autocast)
        weights = [self.tensors[index] for index in self.inputs[1:]]
        return record, weights, output.new_empty(0, output.shape[-1])

    def survivors(self) -> list[Tensor]:
        """Lets go of the made-up tensors, and returns those that something else holds."""
        made = {id(each): weakref.ref(each) for each in self.tensors if id(each) in self.of_tokens}
        self.tensors.clear()
        return [each for ref in made.values() if (each := ref()) is not None]

    def _require(self, condition: bool) -> None:
        if not condition:
            self.refused = True  # the module may catch the exception
            raise NotImplementedError("The module cannot run in tiles.")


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
        return bool(keeps and argument(_LAST_DIMENSION[name], "dim") == -1)
    if name in ("layer_norm", "rms_norm"):
        return len(argument(1, "normalized_shape")) == 1
    if name == "dropout":
        return not (argument(1, "p") and argument(2, "training") is not False)
    return name == "linear" and bool(argument(1, "weight").dim() == 2)


class _MadeUp(Tensor):
    """One that a module has left outside of itself in its trial."""

    module: str

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = next(each.module for each in leaves((args, kwargs)) if isinstance(each, _MadeUp))
        raise ShardwiseError(
            f"{name} keeps tensors outside of itself, such as in a global. This one has made-up "
            "values: on so long a sequence, recompute= and memory= try each module on two tokens "
            "to see whether it can run in tiles. Return such tensors, or keep them in an attribute."
        )


def _record(module: nn.Module, forward: Callable[..., Any], local: Tensor) -> _Found | None:
    draws = random_states(torch.device("cpu"), ("python", "numpy"))  # torch's are refused
    with Trial(module) as trial, eagerly():
        recorder = _Recorder(
            local.new_ones(*[1] * (local.dim() - 2), 2, local.shape[-1]),
            [*module.parameters(), *filter(is_plain, trial.tensors)],
        )
        found = recorder.run(forward)
        found = None if trial.may_have_effects() else found
    for kept in recorder.survivors():
        found = None
        if has_values(kept):
            vars(kept)["module"] = type(module).__name__
            set_class(kept, _MadeUp)
    if found is None:
        set_random_states(draws, torch.device("cpu"))
    return found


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
        sums: list[Tensor | None] = [None] * len(wanted)
        for_tokens, start = tokens.new_zeros(tokens.shape), 0
        for tile, its_grad in zip(map(source, _tiles(tokens)), _tiles(grad), strict=True):
            with torch.enable_grad():
                output = ctx.record.replay(tile, weights)
            if not output.requires_grad:  # as after a comparison
                break
            for_tile, *terms = torch.autograd.grad(
                output, [tile, *wanted], its_grad, create_graph=keeps_graph, allow_unused=True
            )
            if for_tile is not None:
                for_tokens.flatten(0, -2)[start : start + _TILE_ROWS] = for_tile.flatten(0, -2)
            start += _TILE_ROWS
            sums = list(map(_plus, sums, terms))
        totals = iter(sums)
        return None, None, for_tokens, *(next(totals) if on else None for on in needs)


def _plus(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    if term is None:
        return total
    if total is None:
        return term.to(wide(term.dtype), copy=True)
    return total.add_(term)


def _has_dense_weights(module: nn.Module) -> bool:
    """A quantised one may scale all tokens together, and bitsandbytes moves state in forward."""
    return not any(
        isinstance(each, SplitTensor)
        or format_of(each)
        or hasattr(type(each), "__tensor_flatten__")
        for each in module.parameters()
    )


def _candidates(parent: nn.Module) -> Iterator[nn.Module]:
    """Nothing in or around a module that is compiled, scripted or has had its forward replaced."""
    for module in (each for each in parent.children() if not has_own_call(each)):
        inside = list(module.modules())
        is_usual = not any(has_own_call(each) or is_parametrized(each) for each in inside)
        if is_usual and not any(map(has_foreign_hooks, inside[1:])) and _has_dense_weights(module):
            yield module
        yield from _candidates(module)


def _is_eligible(module: nn.Module, tokens: Tensor) -> bool:
    if isinstance(tokens, ContextTensor):
        if tokens.sharding.dim == tokens.dim() - 1:
            return False
    elif not is_plain(tokens):
        return False
    # A checkpoint inside the block would run the module again without tiles.
    if not torch.is_grad_enabled() or is_checkpointed() or in_function_transform():
        return False
    sparams = filter(None, map(stored_param, module.parameters()))
    is_whole = all(each.state is not ParamState.SHARDED for each in sparams)
    return is_whole and tokens.dim() > 1 and tokens.is_floating_point()


@not_compiled_alone
def _in_tiles(
    module: nn.Module, forward: Callable[..., Any], busy: list[object], *args: Any, **kwargs: Any
) -> Any:
    tokens = args[0] if len(args) == 1 and not (kwargs or busy or under_compiler()) else None
    if not (isinstance(tokens, Tensor) and _is_eligible(module, tokens)):
        return forward(*args, **kwargs)
    local = tokens.local if isinstance(tokens, ContextTensor) else tokens
    busy.append(module)
    try:
        found = _record(module, forward, local)
    finally:
        busy.clear()
    if found is None:
        return forward(tokens)
    warn_once(
        f"The sequence is so long that {type(module).__name__} runs in tiles, which saves its "
        "activations at the cost of one more forward pass."
    )
    record, weights, row = found
    if not isinstance(tokens, ContextTensor):
        return _Tiled.apply(record, row, local, *weights)
    weights = [replicated(each, tokens.sharding) for each in weights]
    return wrap(_Tiled.apply(record, row, local, *weights), tokens.sharding)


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
    modules = set(_candidates(block) if hidden is not None and _is_long(hidden) else ())
    busy: list[object] = []  # the module that is being recorded
    for module in modules:
        vars(module)["forward"] = functools.partial(_in_tiles, module, module.forward, busy)
    try:
        yield
    finally:
        for module in modules:
            vars(module).pop("forward", None)
