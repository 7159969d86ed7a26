"""Finds out whether an optimizer steps each expert of a stacked weight by itself.

Then a rank can step the experts that it holds. Two things are tried apart: that the other experts'
values change nothing, and that their number changes nothing. Only the first is exact, since a
kernel may round differently on another shape. A step that branches on the values fails, since a
trial may never take the branch that couples the experts. One that branches on its count is seen,
since the trial ends with two late steps.

If that fails, it is tried again with `Totals`. The parts are then given the totals of the whole,
and their own must add up to those.
"""

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from shardwise import _operators as operators
from shardwise._memory.elements import master_dtype
from shardwise._optim.captured_state import OWN_FORMAT, capture, tables_of
from shardwise._optim.expert_totals import Combine, Totals
from shardwise._optim.probe import Probe, is_close
from shardwise._optim.swap import State, with_wrapped
from shardwise._torch.tensors import flatten_subclass, leaves

_SIDE, _ELEMENTS = 256, 3 * 256 * 256
_IDLE_STEP = 2  # in which the observed expert, the last, has had no token
_ROUNDING = 0.1  # of a tensor's norm; Muon computes in bf16
_LATE_STEP = 120_000  # after any warm-up, and a multiple of the usual periods
_READS = operators.READS - operators.MEMORY

Shapes = dict[Tensor, tuple[int, ...]]
Uses = dict[Tensor, frozenset[str] | None]  # the operators that `Totals` noted; None without it
Part = Callable[[int], range]  # of so many experts


def separable(optimizer: Optimizer, device: torch.device, params: list[Tensor]) -> Uses:
    """Those of these stacked weights whose update and state can be cut along dimension 0."""
    if len(with_wrapped(optimizer)) > 1:
        return {}
    params = [p for p in params if _fits(p.shape, optimizer.state.get(p) or {})]
    found = _in_two_sizes(optimizer, device, params, with_totals=False)
    rest = [param for param in params if param not in found]
    return found | _in_two_sizes(optimizer, device, rest, with_totals=True)


def _in_two_sizes(
    optimizer: Optimizer, device: torch.device, params: list[Tensor], with_totals: bool
) -> Uses:
    """A rule may pick the longest or the shortest sides, or begin at some size."""
    groups = {p: id(group) for group in optimizer.param_groups for p in group["params"]}
    passing = functools.partial(_passing, optimizer, device, with_totals)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            shapes: Shapes = {p: _narrow(p.shape) for p in params}
            if with_totals and shapes:  # that is slow, so try one of those that are stepped alike
                uses = _Experts(optimizer, device, shapes, True, range, False, None).uses
                kinds = {p: (groups[p], p.shape, frozenset(uses[p])) for p in params}
            else:
                kinds = {p: (groups[p], p.shape, frozenset()) for p in passing(shapes)}
            tried = {kind: param for param, kind in kinds.items()}
            passed = passing({p: _wide(p.shape) for p in tried.values()})
            if with_totals:
                narrow = passing({p: shapes[p] for p in passed})
                passed = {p: passed[p] | narrow[p] for p in narrow}
    except Exception:
        return {}
    twins = {p: tried[kind] for p, kind in kinds.items() if tried[kind] in passed}
    return {p: passed[twin] if with_totals else None for p, twin in twins.items()}


def _fits(shape: torch.Size, state: State) -> bool:
    """Whether state that is there already can be imitated in another shape."""
    return _is_flat(state) and all(v.shape in ((), shape) for v in leaves(state) if _is_tensor(v))


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def _is_number(value: object) -> bool:
    return type(value) in (int, float) or (isinstance(value, Tensor) and not value.dim())


def _numbers_in(optimizer: Optimizer) -> Iterator[tuple[State, str, float]]:
    for table in vars(optimizer), *optimizer.param_groups, *optimizer.state.values():
        for name, value in table.items() if isinstance(table, dict) else ():
            if _is_number(value):
                yield table, name, float(value)


def _is_flat(state: State) -> bool:
    return all(isinstance(each, Tensor | int | float | str | None) for each in state.values())


def _narrow(shape: torch.Size) -> tuple[int, ...]:
    return shape[0], *(min(size, 2 + dim % 2) for dim, size in enumerate(shape[1:]))


def _wide(shape: torch.Size) -> tuple[int, ...]:
    """The longer of two sides stays the longer, since a step may transpose a tall matrix."""
    sides = [min(size, _SIDE - 8 * sum(each > size for each in shape[1:])) for size in shape[1:]]
    return min(shape[0], max(3, _ELEMENTS // math.prod(sides))), *sides


def _last_half(experts: int) -> range:
    return range(experts - experts // 2, experts)


def _first_half(experts: int) -> range:
    return range(experts - experts // 2)


def _last(experts: int) -> range:
    return range(experts - 1, experts)


def _passing(
    optimizer: Optimizer, device: torch.device, with_totals: bool, shapes: Shapes
) -> dict[Tensor, frozenset[str]]:
    if not shapes:
        return {}
    run = functools.partial(_Experts, optimizer, device, shapes, with_totals)
    whole = run(range, False, None)
    passed = run(range, True, whole).agreeing(is_close)
    for part in (_last,) if with_totals else (_last_half, _last):
        if passed:
            passed &= run(part, False, whole).agreeing(_is_near)
    # Large values too, since a total may count only where it reaches a limit.
    wholes = [whole, run(range, True, None)] if passed and with_totals else []
    for each in wholes:
        first, last = (run(part, each.disturbed, each) for part in (_first_half, _last_half))
        passed = {param for param in passed & last.agreeing(_is_near) if last.adds_up(first, param)}
    uses = {p: frozenset().union(*(each.uses[p] for each in wholes)) for p in shapes if p in passed}
    return {param: each for param, each in uses.items() if not each & operators.READS}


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
            if operators.name_of(func) in _READS:
                raise ValueError("the step may branch on its values")
            single = (each for each in leaves(result) if _is_tensor(each) and each.numel() == 1)
            self._derived.update((id(each), each) for each in single)
        return result


class _Replayed(Totals):
    def __init__(self, optimizer: Optimizer, trial: "_Experts") -> None:
        super().__init__(optimizer, trial.shares)
        self._trial = trial

    def complete(self, weight: Tensor, part: Tensor, combine: Combine) -> Tensor:
        own, whole = self._trial.totals[weight], self._trial.whole
        own.append((part.clone(), combine))
        known = whole.totals[weight] if whole else own
        return known[len(own) - 1][0].clone() if len(own) <= len(known) else part

    def note(self, weight: Tensor, use: str) -> None:
        self._trial.uses[weight].add(use)


class _Experts(Probe):
    """Steps a `part` of the experts, to compare with `whole`. `disturbed` spares only the last."""

    gradient_scales = (*Probe.gradient_scales, 1.0, 1.0)

    def __init__(
        self,
        optimizer: Optimizer,
        device: torch.device,
        shapes: Shapes,
        with_totals: bool,
        part: Part,
        disturbed: bool,
        whole: "_Experts | None",
    ) -> None:
        super().__init__(optimizer, device, 8, ())
        self._shapes, self._with_totals, self._part = shapes, with_totals, part
        self.disturbed, self.whole = disturbed, whole
        self.shares = {param: (len(part(shape[0])), shape[0]) for param, shape in shapes.items()}
        self.totals: dict[Tensor, list[tuple[Tensor, Combine]]] = {param: [] for param in shapes}
        self.uses: dict[Tensor, set[str]] = {param: set() for param in shapes}
        self.plain: set[Tensor] = set()  # those whose state a checkpoint can cut
        self._steps = 0
        self.outcome = self.run(list(shapes), seed=0)

    def agreeing(self, compare: Callable[[Tensor, Tensor], bool]) -> set[Tensor]:
        """The weights whose last expert has fared as in the whole."""
        assert self.whole
        found, expected = self.outcome, self.whole.outcome

        def same(param: Tensor, some: Tensor, whole: Tensor) -> bool:
            if not whole.dim():
                return is_close(some, whole)
            held, experts = self.shares[param]
            fits = some.shape == (held, *whole.shape[1:]) and len(whole) == experts
            return fits and compare(some[-1], whole[-1])

        return {
            param
            for param in self.plain
            if len(found[param]) == len(expected[param])
            and all(same(param, *pair) for pair in zip(found[param], expected[param], strict=True))
        }

    def adds_up(self, rest: "_Experts", param: Tensor) -> bool:
        """Whether its totals and those of the other experts give the whole's."""
        assert self.whole
        logs = [each.totals[param] for each in (self, rest, self.whole)]
        return len(set(map(len, logs))) == 1 and all(
            torch.allclose(combine(torch.stack([own, other])), whole, rtol=1e-3, atol=0)
            for (own, combine), (other, _), (whole, _) in zip(*logs, strict=True)
        )

    def _tiny(self, param: Tensor, draw: int) -> Tensor:
        if param not in self._shapes:
            return super()._tiny(param, draw)
        values = self._random(param, draw, self._shapes[param])
        if not draw:
            values.view(-1)[1::2] = 0  # here even the smallest update keeps all its bits
        if self.disturbed:
            values[:-1] = values[:-1].flip(-1) * (300 if draw > 1 else -100)
        own = self._part(len(values))
        return values[own.start : own.stop].clone()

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
            experts = self._shapes[param][0]
            param.grad[0 if self.disturbed else experts - 1 - self._part(experts).start :] = 0

    def _step(self, clone: Optimizer) -> None:
        self._steps += 1
        before = list(_numbers_in(clone)) if self._steps == len(Probe.gradient_scales) else []
        with _Replayed(clone, self) if self._with_totals else _NoReads():
            super()._step(clone)
        for table, name, old in before:
            if _is_number(table.get(name)) and float(table[name]) == old + 1:  # it counts steps
                table[name] += _LATE_STEP - 2 - int(old)

    def _finished(self, clone: Optimizer, params: list[Tensor]) -> None:
        captured = capture(clone, set(params))
        if len(tables_of(clone)) == 1 and OWN_FORMAT not in captured.rest:
            for param in params:
                state = clone.state.get(param) or {}
                is_plain = _is_flat(state) and not any(map(flatten_subclass, state.values()))
                if is_plain and (param in captured.verbatim or not state):
                    self.plain.add(param)
