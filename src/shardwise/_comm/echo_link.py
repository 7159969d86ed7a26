"""A link for torch's fake process group: every other rank says what this one says."""

from collections.abc import Sequence

from torch import Tensor


class EchoLink:
    chunk_bytes = 1 << 40  # nothing is staged

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.awaited: int | None = None

    def signal(self, frame: bytes) -> list[bytes]:
        return [frame] * self.size

    def swap(self, sends: Sequence[Tensor], landings: Sequence[Tensor]) -> list[Tensor]:
        return list(sends)

    def interrupt(self) -> None:
        """It never waits."""

    def close(self) -> None:
        """It holds nothing."""
