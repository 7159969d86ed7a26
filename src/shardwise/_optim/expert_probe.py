"""Finds out whether an optimizer steps each expert of a stacked weight by itself.

Then a rank can step the experts that it holds. Two things are tried apart: that the other experts'
values change nothing, and that their number changes nothing. Only the first is exact, since a
kernel may round differently on another shape. A step that branches on the values fails, since a
trial may never take the branch that couples the experts.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from shardwise._memory.elements import master_dtype
from shardwise._optim.captured_state import OWN_FORMAT, capture, tables_of
from shardwise._optim.probe import Probe, is_close
from shardwise._optim.swap import State, with_wrapped
from shardwise._torch.tensors import flatten_subclass, leaves

_SIDE, _ELEMENTS = 256, 3 * 256 * 256
_IDLE_STEP = 2  # in which the observed expert, the last, has had no token
_ROUNDING = 0.1  # of a tensor's norm; Muon computes in bf16
_READS = frozenset({"item", "tolist", "__bool__", "__float__", "__int__", "equal", "allclose"})

Shapes = dict[Tensor, tuple[int, ...]]


def separable(optimizer: Optimizer, device: torch.device, params: list[Tensor]) -> set[Tensor]:
    """Those of these stacked weights whose update and state can be cut along dimension 0."""
    if not params or len(with_wrapped(optimizer)) > 1:
        return set()
    params = [p for p in params if _fits(p.shape, optimizer.state.get(p) or {})]
    groups = {p: id(group) for group in optimizer.param_groups for p in group["params"]}
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            # A rule may pick the longest or the shortest sides, or begin at some size.
            passed = _passing(optimizer, device, {p: _narrow(p.shape) for p in params})
            kinds = {(groups[p], p.shape): p for p in passed}
            wide = set(_passing(optimizer, device, {p: _wide(p.shape) for p in kinds.values()}))
    except Exception:
        return set()
    return {param for param in passed if kinds[groups[param], param.shape] in wide}


def _fits(shape: torch.Size, state: State) -> bool:
    """Whether state that is there already can be imitated in another shape."""
    return _is_flat(state) and all(v.shape in ((), shape) for v in leaves(state) if _is_tensor(v))


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def _is_flat(state: State) -> bool:
    return all(isinstance(each, Tensor | int | float | str | None) for each in state.values())


def _narrow(shape: torch.Size) -> tuple[int, ...]:
    return shape[0], *(min(size, 2 + dim % 2) for dim, size in enumerate(shape[1:]))


def _wide(shape: torch.Size) -> tuple[int, ...]:
    sides = [min(size, _SIDE) for size in shape[1:]]
    return min(shape[0], max(3, _ELEMENTS // math.prod(sides))), *sides


def _passing(optimizer: Optimizer, device: torch.device, shapes: Shapes) -> list[Tensor]:
    if not (params := list(shapes)):
        return []

    def agree(probe: _Experts, compare: Callable[[Tensor, Tensor], bool]) -> set[Tensor]:
        def same(param: Tensor, some: Tensor, whole: Tensor) -> bool:
            if not whole.dim():
                return is_close(some, whole)
            fits = some.shape == (probe.count(param), *whole.shape[1:])
            return fits and len(whole) == shapes[param][0] and compare(some[-1], whole[-1])

        found = probe.run(params, seed=0)
        return {
            param
            for param in probe.plain
            if len(found[param]) == len(expected[param])
            and all(same(param, *pair) for pair in zip(found[param], expected[param], strict=True))
        }

    expected = _Experts(optimizer, device, shapes).run(params, seed=0)
    passed = agree(_Experts(optimizer, device, shapes, disturbed=True), is_close)
    for share in 0.5, 0:
        if passed:
            passed &= agree(_Experts(optimizer, device, shapes, share), _is_near)
    return [param for param in params if param in passed]


def _is_near(first: Tensor, second: Tensor) -> bool:
    first, second = first.float(), second.float()
    return bool((first - second).norm() <= _ROUNDING * second.norm())


class _NoReads(TorchFunctionMode):
    """Raises if Python reads what depends on weights or gradients. It may read a step count."""

    def __init__(self) -> None:
        self._derived: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = filter(_is_tensor, leaves((args, kwargs)))
        if any(each.numel() > 1 or id(each) in self._derived for each in given):
            if getattr(func, "__name__", None) in _READS:
                raise ValueError("the step may branch on its values")
            single = (each for each in leaves(result) if _is_tensor(each) and each.numel() == 1)
            self._derived.update((id(each), each) for each in single)
        return result


class _Experts(Probe):
    """Steps the last `share` of the experts. `disturbed` changes all but the very last."""

    def __init__(
        self,
        optimizer: Optimizer,
        device: torch.device,
        shapes: Shapes,
        share: float = 1,
        disturbed: bool = False,
    ) -> None:
        super().__init__(optimizer, device, 8, ())
        self._shapes, self._share, self._disturbed = shapes, share, disturbed
        self.plain: set[Tensor] = set()  # those whose state a checkpoint can cut

    def count(self, param: Tensor) -> int:
        return max(1, int(self._shapes[param][0] * self._share))

    def _tiny(self, param: Tensor, draw: int) -> Tensor:
        if param not in self._shapes:
            return super()._tiny(param, draw)
        values = self._random(param, draw, self._shapes[param])
        if not draw:
            values.view(-1)[1::2] = 0  # here even the smallest update keeps all its bits
        if self._disturbed:
            values[:-1] = values[:-1].flip(-1) * (300 if draw > 1 else -100)
        return values[-self.count(param) :].clone()

    def _start(self, param: Tensor) -> Tensor:
        return self._tiny(param, 0)

    def _clone(self) -> Optimizer:
        clone = super()._clone()
        for param in self._shapes:
            for name, value in (state := clone.state.get(param) or {}).items():
                if _is_tensor(value) and value.dim():
                    state[name] = self._start(param).abs().to(master_dtype(value.dtype))
        return clone

    def _give_gradients(self, params: list[Tensor], step: int) -> None:
        super()._give_gradients(params, step)
        for param in params if step == _IDLE_STEP else ():
            assert param.grad is not None
            param.grad[0 if self._disturbed else -1 :] = 0

    def _step(self, clone: Optimizer) -> None:
        with _NoReads():
            super()._step(clone)

    def _finished(self, clone: Optimizer, params: list[Tensor]) -> None:
        captured = capture(clone, set(params))
        if len(tables_of(clone)) == 1 and OWN_FORMAT not in captured.rest:
            for param in params:
                state = clone.state.get(param) or {}
                is_plain = _is_flat(state) and not any(map(flatten_subclass, state.values()))
                if is_plain and (param in captured.verbatim or not state):
                    self.plain.add(param)
