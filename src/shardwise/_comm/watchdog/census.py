"""Who waits for whom, worked out from the statuses of all ranks that answered.

Note [A true cycle]
A rank waits for those that have not issued its operation yet. If they in turn wait, and so on
back to the first, none can ever move: each would issue the missing operation only after its own
wait. That holds however far apart in time the statuses were taken, and never for a slow rank,
which waits for nobody.
"""

import graphlib
from collections.abc import Iterable

from shardwise._comm.watchdog.status import Kind, Mark, Status, Waiting

_Place = tuple[str, int, int]  # one operation: its queue, position and members


def _place(waiting: Waiting) -> _Place:
    return waiting.key, waiting.position, waiting.members


class Census:
    def __init__(self, size: int, statuses: dict[int, Status]) -> None:
        self.size, self.statuses = size, statuses
        self._missing: dict[_Place, list[int]] = {}

    def waits(self) -> list[tuple[Status, Waiting]]:
        return [(status, each) for status in self.statuses.values() for each in status.waits]

    def missing(self, waiting: Waiting) -> list[int]:
        """The members that have not come to this operation, or did not answer."""
        if (place := _place(waiting)) not in self._missing:
            self._missing[place] = [
                rank
                for rank in waiting.ranks()
                if rank not in self.statuses or self.statuses[rank].lags(waiting)
            ]
        return self._missing[place]

    def _blocks(self, rank: int, at_least: float = 0) -> list[Waiting]:
        waits = self.statuses[rank].waits if rank in self.statuses else []
        return [each for each in waits if each.kind != Kind.BACKGROUND and each.seconds >= at_least]

    def has_cycle(self, at_least: float) -> bool:
        """Among the waits that have lasted so many seconds. See Note [A true cycle]."""
        blocks = {rank: self._blocks(rank, at_least) for rank in range(self.size)}
        operations = {_place(each): each for waits in blocks.values() for each in waits}
        graph = {
            place: {_place(theirs) for rank in self.missing(waiting) for theirs in blocks[rank]}
            for place, waiting in operations.items()
            # Torch's counts are less sure than ours: trust them only if no member is just slow.
            if waiting.kind != Kind.TORCH or all(blocks[rank] for rank in waiting.ranks())
        }
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError:
            return True
        return False

    def culprits(self, waits: Iterable[Waiting]) -> list[int]:
        """The ranks at the end of the chains of waiting: they themselves wait for nobody."""
        pending, seen, found = list(waits), set(), set()
        while pending:
            if (place := _place(waiting := pending.pop())) not in seen:
                seen.add(place)
                for rank in self.missing(waiting):
                    if theirs := [each for each in self._blocks(rank) if self.missing(each)]:
                        pending += theirs
                    else:
                        found.add(rank)
        return sorted(found)

    def marks_to_compare(self) -> dict[str, int]:
        """For each accelerator queue that is stuck, the last position that all have reached."""
        stuck = {each.key for _, each in self.waits() if each.kind != Kind.BACKGROUND}
        counts = [status.issued for status in self.statuses.values()]
        return {key: min(each[key] for each in counts if key in each) for key in stuck}

    def differing_marks(self) -> dict[int, Mark]:
        by_queue: dict[str, dict[int, Mark]] = {}
        for rank, status in self.statuses.items():
            for key, mark in status.marks.items():
                by_queue.setdefault(key, {})[rank] = mark
        for marks in by_queue.values():
            if len({mark.digest for mark in marks.values()}) > 1:
                return marks
        return {}
