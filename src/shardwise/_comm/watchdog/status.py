"""What a rank reports when the job stalls or the rank ends, and what all reports show together.

Note [A true cycle]
A rank waits for those that have not issued its operation yet. If they in turn wait, and so on
back to the first, none can ever move: each would issue the missing operation only after its own
wait. That holds however far apart in time the statuses were taken, and never for a slow rank,
which waits for nobody.
"""

import graphlib
import time
from collections.abc import Iterable
from enum import StrEnum
from typing import Any, NamedTuple

import torch.distributed as dist

from shardwise._comm.watchdog import activity
from shardwise._comm.watchdog.activity import CollectiveLog, Operation
from shardwise._torch import collectives

TORCH_PREFIX = "torch.distributed."  # in the label of the program's collective, or a pause for it
_TORCH_KEY = "torch/"

_Place = tuple[str, int, int]  # one operation: its queue, position and members


class Kind(StrEnum):
    HOST = "host"  # the training thread is blocked in an operation of ours
    DEVICE = "device"  # the accelerator is, and the host will be when it next needs a result
    TORCH = "torch"  # the training thread is blocked in a collective that the user called
    BACKGROUND = "background"


class Waiting(NamedTuple):
    """It ends once all members have issued `position` operations to the queue `key`."""

    kind: str
    key: str
    position: int
    members: int  # a bit for each global rank
    label: str
    where: str
    seconds: float

    @classmethod
    def of(cls, operation: Operation, kind: Kind, seconds: float) -> "Waiting":
        place = operation.log.key, operation.position, _bits_of(operation.log.ranks)
        return cls(kind, *place, operation.label, operation.where(), seconds)

    @property
    def place(self) -> _Place:
        return self.key, self.position, self.members

    def ranks(self) -> list[int]:
        return [rank for rank, bit in enumerate(reversed(f"{self.members:b}")) if bit == "1"]


class FailedWait(NamedTuple):
    """A wait that cannot go on: its time is up, its connection broke, or the backend raised."""

    waiting: Waiting
    peer: int | None
    timed_out: bool
    exception: str | None = None


class Mark(NamedTuple):
    """One collective of an accelerator, with a digest of all that came before it."""

    digest: int
    step: int
    label: str
    where: str


class Status(NamedTuple):
    rank: int
    step: int
    where: str
    waits: list[Waiting]
    issued: dict[str, int]
    marks: dict[str, Mark]
    unreachable: list[int]
    failure: FailedWait | None

    def lags(self, waiting: Waiting) -> bool:
        return self.issued.get(waiting.key, 0) < waiting.position

    def is_ahead_of(self, other: "Status") -> bool:
        """Whether this rank has issued a collective of torch's that the other one has yet to."""
        return any(
            key.startswith(_TORCH_KEY) and count > other.issued.get(key, count)
            for key, count in self.issued.items()
        )

    def waits_in_torch_with(self, rank: int) -> bool:
        return any(each.kind == Kind.TORCH and each.members >> rank & 1 for each in self.waits)

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Status":
        status = cls(*fields)
        failure: Any = status.failure
        return status._replace(
            waits=[Waiting(*each) for each in status.waits],
            marks={key: Mark(*mark) for key, mark in status.marks.items()},
            failure=FailedWait(Waiting(*failure[0]), *failure[1:]) if failure else None,
        )


class RankExit(NamedTuple):
    """A process that was killed leaves no status; one that ended normally, no exception."""

    rank: int
    noticed: float
    status: Status | None
    exception: str | None

    @property
    def is_clean(self) -> bool:
        return self.status is not None and self.exception is None


def _bits_of(ranks: Iterable[int]) -> int:
    return sum(1 << rank for rank in ranks)


def _torch_key(group: dist.ProcessGroup) -> str:
    return _TORCH_KEY + group.group_name


class Observer:
    """Makes this rank's status, without any help from its training thread."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.logs: list[CollectiveLog] = []
        self._default_group = dist.group.WORLD
        self._in_torch: tuple[str, int] | None = None
        self._in_torch_since = 0.0

    @property
    def has_left(self) -> bool:
        """The job's process group was destroyed. Any groups that exist now are another job's."""
        return dist.group.WORLD is not self._default_group

    def waits(self, at_least: float = 0) -> list[Waiting]:
        now = time.monotonic()
        found = [
            Waiting.of(wait.operation, Kind.BACKGROUND if wait.in_background else Kind.HOST, age)
            for wait in list(activity.process.waits.values())
            if (age := now - wait.since) >= at_least
        ]
        for log in list(self.logs):
            behind = log.device_wait
            if behind and now - behind.since >= at_least and log.device_is_behind(behind):
                found.append(Waiting.of(behind.operation, Kind.DEVICE, now - behind.since))
        return found + self._torch_waits(now, at_least)

    def _torch_waits(self, now: float, at_least: float) -> list[Waiting]:
        collective = activity.inspect_training(collectives.blocking_collective)
        if collective is None or self.has_left:
            self._in_torch = None
            return []
        name, group = collective
        place = _torch_key(group), collectives.position_in(group)
        if place != self._in_torch:
            self._in_torch, self._in_torch_since = place, now
        if (seconds := now - self._in_torch_since) < at_least:
            return []
        try:
            members = _bits_of(dist.get_process_group_ranks(group))
        except (KeyError, ValueError):  # destroyed since the frame was read
            return []
        where = activity.current_line()
        return [Waiting(Kind.TORCH, *place, members, TORCH_PREFIX + name, where, seconds)]

    def status(
        self, marks: dict[str, int], unreachable: list[int], failure: FailedWait | None
    ) -> Status:
        """`marks` asks for the collective at a position of some accelerator logs."""
        # Waits before counts: if the thread moves on in between, it looks less stuck, not more.
        waits, logs = self.waits(), list(self.logs)
        issued = {log.key: log.issued for log in logs}
        for group in filter(None, [*collectives.process_groups(), self._default_group]):
            if group.size() > 1:  # other ranks may have one of the same name
                issued[_torch_key(group)] = collectives.position_in(group)
        # An exchange that yields may have been taken back, and a rank never waits for itself.
        waits = [each for each in waits if issued.get(each.key, 0) >= each.position]
        found = {
            log.key: Mark(digest, operation.step, operation.label, operation.where())
            for log in logs
            if log.key in marks
            for operation, digest in list(log.recent)
            if operation.position == marks[log.key]
        }
        where = activity.current_line()
        return Status(
            self._rank, activity.step(), where, waits, issued, found, unreachable, failure
        )


class StatusSnapshot:
    """The statuses of all ranks that answered, and who waits for whom by them."""

    def __init__(self, size: int, statuses: dict[int, Status]) -> None:
        self.size, self.statuses = size, statuses
        self._missing: dict[_Place, list[int]] = {}

    def waits(self) -> list[tuple[Status, Waiting]]:
        return [(status, each) for status in self.statuses.values() for each in status.waits]

    def missing(self, waiting: Waiting) -> list[int]:
        """The members that have not come to this operation, or did not answer."""
        if (place := waiting.place) not in self._missing:
            self._missing[place] = [
                rank
                for rank in waiting.ranks()
                if rank not in self.statuses or self.statuses[rank].lags(waiting)
            ]
        return self._missing[place]

    def excuse(self) -> list[tuple[str, int, list[int]]]:
        """Finds pauses for ranks that have gone on, which then no longer count as missing.

        Returns the queue, position and those ranks of each; see Note [A pause needs no partner].
        """
        exchanges: dict[_Place, list[tuple[Status, Waiting]]] = {}
        for status, waiting in self.waits():
            if waiting.kind == Kind.HOST:
                exchanges.setdefault(waiting.place, []).append((status, waiting))
        found = []
        for place, waits in exchanges.items():
            paused, waiting = waits[0]
            if not all(each.label.startswith(TORCH_PREFIX) for _, each in waits):
                continue
            absent = filter(None, map(self.statuses.get, self.missing(waiting)))
            if gone := {
                each.rank
                for each in absent
                if each.is_ahead_of(paused) or each.waits_in_torch_with(paused.rank)
            }:
                self._missing[place] = [rank for rank in self.missing(waiting) if rank not in gone]
                found.append((waiting.key, waiting.position, sorted(gone)))
        return found

    def _blocks(self, rank: int, at_least: float = 0) -> list[Waiting]:
        waits = self.statuses[rank].waits if rank in self.statuses else []
        return [each for each in waits if each.kind != Kind.BACKGROUND and each.seconds >= at_least]

    def has_cycle(self, at_least: float) -> bool:
        """Among the waits that have lasted so many seconds. See Note [A true cycle]."""
        blocks = {rank: self._blocks(rank, at_least) for rank in range(self.size)}
        operations = {each.place: each for waits in blocks.values() for each in waits}
        graph = {
            place: {theirs.place for rank in self.missing(waiting) for theirs in blocks[rank]}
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
            if (place := (waiting := pending.pop()).place) not in seen:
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
