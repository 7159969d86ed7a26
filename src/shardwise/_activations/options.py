"""The ways in which one engine saves activation memory."""

from dataclasses import dataclass

from shardwise._activations.budget import Budget
from shardwise._activations.chunked_loss import ChunkedLoss
from shardwise._activations.recompute import Recompute


@dataclass
class Activations:
    chunked_loss: ChunkedLoss | None = None
    recompute: Recompute | None = None
    budget: Budget | None = None

    def remove(self) -> None:
        for each in self.chunked_loss, self.recompute, self.budget:
            if each:
                each.remove()

    def all_batches_fit(self, backward: int) -> bool:
        """Every rank asks before each update that it makes in this backward pass."""
        return self.budget is None or self.budget.peers.all_batches_fit(backward)

    def stats(self) -> dict[str, int]:
        if budget := self.budget:
            return {
                "recomputed_blocks": budget.choice.recomputed,
                "offloaded_activation_bytes": budget.choice.offloaded_bytes,
                "expected_peak_bytes": budget.choice.peak_bytes,
                "memory_limit_bytes": budget.limit,
            }
        return {"recomputed_blocks": self.recompute.count} if self.recompute else {}

    def describe(self) -> list[str]:
        if self.budget:
            return [self.budget.describe()]
        parts = ["chunked loss"] if self.chunked_loss else []
        if recompute := self.recompute:
            parts.append(f"{recompute.count} of {recompute.total} blocks recomputed")
        return [", ".join(parts)] if parts else []
