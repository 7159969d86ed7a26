"""What one rank tells the others about itself when the job stalls or the rank ends."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any, NamedTuple

from shardwise._comm.watchdog.activity import Operation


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

    def ranks(self) -> list[int]:
        return [rank for rank, bit in enumerate(reversed(f"{self.members:b}")) if bit == "1"]


class Trouble(NamedTuple):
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
    trouble: Trouble | None

    def lags(self, waiting: Waiting) -> bool:
        return self.issued.get(waiting.key, 0) < waiting.position

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Status":
        status = cls(*fields)
        trouble: Any = status.trouble
        return status._replace(
            waits=[Waiting(*each) for each in status.waits],
            marks={key: Mark(*mark) for key, mark in status.marks.items()},
            trouble=Trouble(Waiting(*trouble[0]), *trouble[1:]) if trouble else None,
        )


class Ending(NamedTuple):
    """A process that was killed leaves no status; one that ended normally, no exception."""

    rank: int
    heard: float
    status: Status | None
    exception: str | None

    @property
    def is_clean(self) -> bool:
        return self.status is not None and self.exception is None


def waiting_for(operation: Operation, kind: Kind, seconds: float) -> Waiting:
    ledger, members = operation.ledger, bits_of(operation.ledger.ranks)
    return Waiting(
        kind, ledger.key, operation.position, members, operation.label, operation.where(), seconds
    )


def bits_of(ranks: Iterable[int]) -> int:
    return sum(1 << rank for rank in ranks)
