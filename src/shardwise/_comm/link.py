"""What host memory needs from a connection between ranks."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


class Link(Protocol):
    """Blocking exchanges in which every rank takes part. One thread uses it at a time."""

    rank: int
    size: int
    chunk_bytes: int  # the most that one `swap` moves between two ranks

    @property
    def awaited(self) -> int | None:
        """The rank that was last waited for."""

    def signal(self, frame: bytes) -> list[bytes]:
        """Every rank's frame. All have the same small length."""

    def swap(self, sends: Sequence[Tensor], landings: Sequence[Tensor]) -> list[Tensor]:
        """Send bytes to each rank, and return what each sent here.

        A result is the matching landing, or memory of the link that is valid until its next use.
        """

    def interrupt(self) -> None:
        """From another thread: make the exchange under way fail. The link is then unusable."""

    def close(self) -> None: ...


class BrokenLinkError(Exception):
    """The connection to the link's rank `peer` failed. The channel finds out why."""

    def __init__(self, peer: int) -> None:
        self.peer = peer
