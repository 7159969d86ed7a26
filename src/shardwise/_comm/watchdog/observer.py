"""Makes this rank's status, without any help from its training thread."""

import time

import torch.distributed as dist

from shardwise import _source_line as source_line
from shardwise._comm.watchdog import activity
from shardwise._comm.watchdog.status import (
    Kind,
    Mark,
    Status,
    Trouble,
    Waiting,
    bits_of,
    waiting_for,
)
from shardwise._torch import collectives


def _torch_key(group: dist.ProcessGroup) -> str:
    return f"torch/{group.group_name}"


class Observer:
    def __init__(self, rank: int) -> None:
        self._rank = rank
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
            waiting_for(wait.operation, Kind.BACKGROUND if wait.in_background else Kind.HOST, age)
            for wait in list(activity.waits.values())
            if (age := now - wait.since) >= at_least
        ]
        for ledger in list(activity.ledgers):
            behind = ledger.device_wait
            if behind and now - behind.since >= at_least and ledger.device_is_behind(behind):
                found.append(waiting_for(behind.operation, Kind.DEVICE, now - behind.since))
        return found + self._torch_waits(now, at_least)

    def _torch_waits(self, now: float, at_least: float) -> list[Waiting]:
        if (collective := activity.current_collective()) is None or self.has_left:
            self._in_torch = None
            return []
        name, group = collective
        place = _torch_key(group), collectives.collectives_issued(group)
        if place != self._in_torch:
            self._in_torch, self._in_torch_since = place, now
        if (seconds := now - self._in_torch_since) < at_least:
            return []
        try:
            members = bits_of(dist.get_process_group_ranks(group))
        except (KeyError, ValueError):  # destroyed since the frame was read
            return []
        where = source_line.describe(activity.current_lines())
        return [Waiting(Kind.TORCH, *place, members, f"torch.distributed.{name}", where, seconds)]

    def status(
        self, marks: dict[str, int], unreachable: list[int], trouble: Trouble | None
    ) -> Status:
        """`marks` asks for the collective at a position of some accelerator queues."""
        # Waits before counts: if the thread moves on in between, it looks less stuck, not more.
        waits, ledgers = self.waits(), list(activity.ledgers)
        issued = {ledger.key: ledger.issued for ledger in ledgers}
        for group in filter(None, [*collectives.process_groups(), self._default_group]):
            issued[_torch_key(group)] = collectives.collectives_issued(group)
        # An exchange that yields may have been taken back, and a rank never waits for itself.
        waits = [each for each in waits if issued.get(each.key, 0) >= each.position]
        found = {
            ledger.key: Mark(digest, operation.step, operation.label, operation.where())
            for ledger in ledgers
            if ledger.key in marks
            for operation, digest in list(ledger.trail)
            if operation.position == marks[ledger.key]
        }
        where = source_line.describe(activity.current_lines())
        return Status(
            self._rank, activity.step(), where, waits, issued, found, unreachable, trouble
        )
