"""A plain run, its rounding noise, and the first place where another run leaves it.

Note [Tolerance]
Reruns with other last bits show how far rounding alone moves each tensor. A few reruns are a small
sample, so a tensor's noise is taken as at least that of a typical tensor of its step, and a narrow
miss earns more reruns. Adam turns a gradient that is only noise into a full-sized update of either
sign, so the updates of those elements are not compared; their gradients are.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise._tools.verify.job import Trace

START, GRADIENT, NORM, UPDATE = "initial value", "gradient", "norm", "update"
_MARGIN = 5
_RERUNS, _MOST_RERUNS = 2, 8
_NARROW_MISS = 30  # times the tolerance


@dataclass(frozen=True)
class Gap:
    """How far one tensor is from the reference's. All sizes are Euclidean norms."""

    step: int
    kind: str
    parameter: str | None
    distance: float
    size: float  # of the reference's
    tolerance: float
    factor: float | None  # if the tensor is the reference's times this

    @property
    def excess(self) -> float:
        return self.distance / max(self.tolerance, 1e-300)


class Reference:
    def __init__(self, run: Callable[[int], Trace]) -> None:
        """`run(0)` is the plain run, and other arguments give it other rounding."""
        self._run = run
        self.trace = run(0)
        self._reruns: list[Trace] = []

    def first_difference(self, traces: list[Trace]) -> tuple[int, Gap] | None:
        """The earliest gap beyond rounding noise, and the index of the trace that has it."""
        wanted = _RERUNS
        while True:
            while len(self._reruns) < wanted:
                self._reruns.append(self._run(len(self._reruns) + 1))
            found = next(filter(None, map(_worst, self._gaps(traces))), None)
            if not found or len(self._reruns) >= _MOST_RERUNS:
                return found
            # An update's noise comes in rare jumps, so there no miss is surely wide.
            if found[1].excess > _NARROW_MISS and found[1].kind != UPDATE:
                return found
            wanted = len(self._reruns) + _RERUNS

    def closeness(self, traces: list[Trace]) -> tuple[float, float]:
        """The typical gradient's relative distance and tolerance, in the step where it is most."""
        kind = GRADIENT if any(step.gradients for step in traces[0].steps) else UPDATE
        groups = [[g for _, g in gaps if g.kind == kind and g.size] for gaps in self._gaps(traces)]
        medians = [
            [statistics.median(getattr(g, name) / g.size for g in gaps) for gaps in groups if gaps]
            for name in ("distance", "tolerance")
        ]
        return max(medians[0], default=0.0), max(medians[1], default=0.0)

    def _gaps(self, traces: list[Trace]) -> Iterator[list[tuple[int, Gap]]]:
        """For each step and kind in the order of their effects, the gaps of all traces."""
        yield [
            (i, _gap(0, START, name, each.start.get(name), want, self.trace.coarsest * _norm(want)))
            for i, each in enumerate(traces)
            for name, want in self.trace.start.items()
        ]
        unsure: dict[str, Tensor] = {}
        earlier: defaultdict[tuple[str, str | None], float] = defaultdict(float)
        stepped = any(step.gradients for trace in traces for step in trace.steps)
        for index in range(len(self.trace.steps)):
            self._mark_unsure(index, traces, unsure)
            for kind in (GRADIENT, NORM, UPDATE) if stepped else (NORM, UPDATE):
                wanted = _values(self.trace, index, kind, unsure)
                tolerances = self._tolerances(index, kind, wanted, unsure, earlier)
                yield [
                    (i, _gap(index, kind, name, got.get(name), wanted.get(name), tolerances[name]))
                    for i, got in enumerate(_values(each, index, kind, unsure) for each in traces)
                    for name in wanted | got
                    if kind != NORM or (name in got and name in wanted)
                ]

    def _mark_unsure(self, index: int, traces: list[Trace], unsure: dict[str, Tensor]) -> None:
        """The traces count as reruns here: their gradients have to pass before their updates."""
        runs = [*self._reruns, *traces]
        for name, want in self.trace.steps[index].gradients.items():
            others = [each.steps[index].gradients.get(name, want) for each in runs]
            noise = torch.stack([(other - want).abs() for other in others]).amax(0)
            typical = noise.square().mean().sqrt()
            near_zero = want.abs() < _MARGIN * noise.clamp(min=typical)
            near_zero &= (noise > 0) | (want != 0)  # a row that no sample uses is surely zero
            unsure[name] = near_zero | unsure.get(name, False)

    def _tolerances(
        self,
        index: int,
        kind: str,
        wanted: dict[str | None, Tensor],
        unsure: dict[str, Tensor],
        earlier: defaultdict[tuple[str, str | None], float],
    ) -> defaultdict[str | None, float]:
        reruns = [_values(each, index, kind, unsure) for each in self._reruns]
        noise = {
            name: max(_distance(each.get(name), want) for each in reruns)
            for name, want in wanted.items()
        }
        noise = {name: value if math.isfinite(value) else 0.0 for name, value in noise.items()}
        sizes = {name: _norm(want) for name, want in wanted.items()}
        relative = [noise[name] / size for name, size in sizes.items() if size]
        typical = statistics.median_low(relative) if relative else 0.0
        if kind == GRADIENT:
            earlier[NORM, None] = typical  # a norm is one number, too few to show its own noise
        elif kind == NORM:
            typical = earlier[NORM, None]
        tolerances: defaultdict[str | None, float] = defaultdict(float)
        for name, size in sizes.items():
            if kind != NORM:
                noise[name] = earlier[kind, name] = max(noise[name], earlier[kind, name] / 2)
            # An update is only as exact as the weight that it is added to.
            stored = self.trace.steps[index].weights[name or ""] if kind == UPDATE else wanted[name]
            last_bit = torch.finfo(stored.dtype).eps * _norm(stored)
            tolerances[name] = _MARGIN * max(noise[name], typical * size, last_bit)
        return tolerances


def _values(
    trace: Trace, index: int, kind: str, unsure: dict[str, Tensor]
) -> dict[str | None, Tensor]:
    step = trace.steps[index]
    if kind == GRADIENT:
        return dict(step.gradients.items())
    if kind == NORM:
        return {None: torch.tensor(step.norms, dtype=torch.float32)} if step.norms else {}
    updates = {name: value - trace.start.get(name, 0) for name, value in step.weights.items()}
    return {
        name: update.masked_fill(unsure[name] & update.isfinite(), 0) if name in unsure else update
        for name, update in updates.items()
    }


def _wide(tensor: Tensor) -> Tensor:
    wide = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return wide.double().flatten()


def _norm(tensor: Tensor) -> float:
    return float(_wide(tensor).nan_to_num(0, 0, 0).norm())


def _distance(got: Tensor | None, want: Tensor | None) -> float:
    """A missing gradient is zero, and overflows must be in the same places."""
    if got is None or want is None:
        present = want if got is None else got
        return 0.0 if present is None else _distance(present, torch.zeros_like(present))
    if got.shape != want.shape or not torch.equal(got.isfinite(), want.isfinite()):
        return math.inf
    return _norm(_wide(got) - _wide(want))


def _gap(
    step: int, kind: str, name: str | None, got: Tensor | None, want: Tensor | None, allowed: float
) -> Gap:
    distance, size = _distance(got, want), 0.0 if want is None else _norm(want)
    factor = None
    if got is not None and want is not None and size and allowed < distance < math.inf:
        factor = float(_wide(got) @ _wide(want)) / size**2
        if not _distance(_wide(got), factor * _wide(want)) <= max(allowed, distance / 100):
            factor = None
    return Gap(step, kind, name, distance, size, allowed, factor)


def _worst(gaps: list[tuple[int, Gap]]) -> tuple[int, Gap] | None:
    """Of the gaps that exceed their tolerance, the first among those that do so most clearly."""
    beyond = [each for each in gaps if each[1].distance > each[1].tolerance]
    most = max((gap.excess for _, gap in beyond), default=0.0)
    return next((each for each in beyond if each[1].excess >= min(most, _NARROW_MISS + 1)), None)
