"""Which units a rank gathers ahead of their use, and how long it keeps them."""

from collections.abc import Iterable

from shardwise._params.stage3.unit import Unit
from shardwise._torch.autograd import in_backward

_AGAIN = "again"  # with a context, marks a use that another follows in the same pass


class Prefetcher:
    """Starts all-gathers, and keeps only the units in use, the one before and the next expected.

    One more may stay if the same pass will come back to it, as it does to a tied embedding. All of
    this follows from the sequence of requests alone, so ranks on one path ask for the same turns.
    """

    def __init__(self) -> None:
        self._resident: dict[Unit, None] = {}
        self._latest: Unit | None = None
        self._context: object = None  # direction and previous unit: tells apart two uses of one
        self._uses: dict[Unit, object] = {}  # in this pass, with the context of the latest
        self._kept: Unit | None = None
        self._held: list[Unit] = []

    def need(self, unit: Unit) -> None:
        if unit.communicates and unit not in self._held:
            self._held = []
            self._advance_to(unit)

    def hold(self, units: Iterable[Unit]) -> None:
        """Keep these together until another is needed, as a block that is recomputed does."""
        self._held = []
        for unit in units:
            if unit.communicates and not unit.retired and not unit.in_gathered_block:
                self._held.append(unit)
                self._advance_to(unit)

    def _advance_to(self, unit: Unit) -> None:
        previous = self._latest
        if unit is not previous:
            if previous is not None:
                previous.successors[self._context] = unit
            self._latest, self._context = unit, (in_backward(), previous)
            self._note_use(unit)
        elif unit in self._resident:
            return
        expected = unit.successors.get(self._context)
        self._evict(but=(previous, unit, expected, self._kept, *self._held))
        self._fetch(unit)
        if expected and not expected.retired and not expected.in_gathered_block:
            self._fetch(expected, prefetch=True)

    def _note_use(self, unit: Unit) -> None:
        if unit in self._uses:
            unit.successors[_AGAIN, self._uses[unit]] = unit
        self._uses[unit] = self._context
        if self._kept in (None, unit):
            self._kept = unit.successors.get((_AGAIN, self._context))

    def restart(self) -> None:
        """A forward or backward pass begins, so nothing follows the latest unit."""
        if self._latest is not None:
            self._latest.successors[self._context] = None
        if self._kept is not None:  # it was kept in vain
            self._kept.successors.pop((_AGAIN, self._uses[self._kept]), None)
        self._latest, self._kept, self._uses, self._held = None, None, {}, []

    def await_backward(self) -> None:
        """Forward has ended. If backward last began with its last unit, free what that evicts."""
        if (latest := self._latest) and (expected := latest.successors.get((True, None))):
            self._evict(but=(latest, expected))

    def clear(self) -> None:
        self.restart()
        self._evict(but=())

    def _fetch(self, unit: Unit, prefetch: bool = False) -> None:
        self._resident[unit] = None
        unit.start_gather(prefetch)

    def _evict(self, but: tuple[Unit | None, ...]) -> None:
        for unit in [each for each in self._resident if not each.use_count and each not in but]:
            del self._resident[unit]
            unit.release()
