"""What a model's chunked loss may use, and what its latest forward pass did use."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shardwise._activations.logits.snapshot import Snapshot

# Rows of fp32 logits. Fewer make the products slow; an accelerator needs more than a CPU.
_WORKING_ROWS = {True: 512, False: 3072}
_MOST_ROWS = {True: 256, False: 2048}


@dataclass(eq=False)
class Usage:
    """The hooks share it. A copy of the model gets its own."""

    required: bool  # the user asked, and so hears of fallbacks
    limit: int | None = None  # of working memory, in bytes
    layer: tuple[int, int, bool] = (0, 0, True)  # classes, width, and whether it is on the host
    outermost: int | None = None  # the id of the module whose forward pass is running
    logits_bytes: int = 0
    was_built: bool = False
    before_build: Callable[[int], object] | None = None
    compared_targets: bool = False  # among the ranks that split the vocabulary
    has_run: bool = False  # the layer that was found, in any forward pass
    early_sums: Callable[[], object] = lambda: None  # weakly, those that wait for a backward pass
    snapshots: weakref.WeakValueDictionary[int, Snapshot] = field(
        default_factory=weakref.WeakValueDictionary
    )

    def __reduce__(self) -> tuple[Any, ...]:
        return Usage, (self.required, self.limit, self.layer)

    @property
    def chunk_bytes(self) -> int:
        classes, width, on_host = self.layer
        return 4 * classes * (width + _WORKING_ROWS[on_host]) if self.limit is None else self.limit

    def has_room_for(self, gradient_bytes: int) -> bool:
        """For a weight gradient that waits from forward until backward."""
        fits = self.limit is None or 2 * gradient_bytes <= self.limit
        return fits and self.early_sums() is None

    def rows_in_chunk(self, rows: int, row_bytes: int, gradient_bytes: int) -> int:
        """Of a layer's `rows`, each of which takes `row_bytes` while it is worked on."""
        classes, width, on_host = self.layer
        room = 4 * classes * _WORKING_ROWS[on_host]
        if self.limit is not None:
            room = min(room, self.limit - gradient_bytes)
        # Short batches are cut too, down to chunks of the weight's size.
        wanted = max(-(-rows // 8), min(width, 256))
        return max(1, min(wanted, _MOST_ROWS[on_host], room // row_bytes))
