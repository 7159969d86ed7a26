"""A link for torch's fake process group: every other rank says what this one says."""

from collections.abc import Sequence

from torch import Tensor

from shardwise._comm.replies import Replies


class EchoLink:
    chunk_bytes = 1 << 40  # nothing is staged

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.awaited: int | None = None

    def share(self, message: bytes) -> Replies:
        return Replies.merging([(message, self.size)])

    def gather(self, message: bytes, to: int) -> list[bytes]:
        return [message] * self.size if self.rank == to else []

    def swap(self, sends: Sequence[Tensor], landings: Sequence[Tensor]) -> list[Tensor]:
        return list(sends)

    def interrupt(self) -> None:
        """It never waits."""

    def close(self) -> None:
        """It holds nothing."""
