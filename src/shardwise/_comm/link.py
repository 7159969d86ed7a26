"""What host memory needs from a connection between ranks."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from shardwise._errors import RankLostError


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

    def close(self) -> None: ...


def lost(rank: int) -> RankLostError:
    return RankLostError(
        f"Rank {rank} ended or stopped answering while this rank waited for it. Look for the "
        "cause in that rank's output, and check that all ranks run the same number of steps."
    )
