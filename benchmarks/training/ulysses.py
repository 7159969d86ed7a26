"""DeepSpeed's Ulysses and its tiled loss, for which the model and the loop are rewritten."""

import importlib
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.training.job import Job

_LIBRARY = "deepspeed.runtime.sequence_parallel.ulysses_sp"


class TiledLoss(nn.Module):
    """Returns this rank's term of the mean loss. DeepSpeed sums the ranks' gradients."""

    def __init__(self, model: nn.Module, job: Job) -> None:
        super().__init__()
        self.body, self.head = model.base_model, model.get_output_embeddings()
        self.chunk_rows, self.count = job.chunk_rows, job.tokens - 1

    def forward(self, tokens: Tensor, positions: Tensor, targets: Tensor) -> Tensor:
        hidden = self.body(input_ids=tokens, position_ids=positions).last_hidden_state
        tiles = -(-targets.numel() // self.chunk_rows)
        return importlib.import_module(_LIBRARY).TiledFusedLogitsLoss.apply(
            TiledLoss.of_tile, self, hidden, targets, None, tiles, [self.head.weight], "sum"
        )

    def of_tile(self, rows: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.head(rows).float(), targets, reduction="sum") / self.count


def ulysses(
    model: nn.Module, job: Job, initialize: Callable[..., nn.Module]
) -> Callable[[Tensor], Tensor]:
    """`initialize` makes DeepSpeed's engine from a model, a module for its groups, and settings."""
    groups = importlib.import_module(_LIBRARY).UlyssesSPAttentionHF.register_with_transformers(
        model, "sdpa", sequence_parallel_size=job.ranks, micro_batch_size=1
    )
    engine = initialize(TiledLoss(model, job), groups, sequence_parallel_size=job.ranks)

    def step(batch: Tensor) -> Tensor:
        positions = torch.arange(batch.shape[1], device=batch.device).expand_as(batch)
        targets = F.pad(batch[:, 1:], (0, 1), value=-100)
        own = (each.chunk(job.ranks, 1)[dist.get_rank()] for each in (batch, positions, targets))
        total = engine(*own)
        engine.backward(total)
        engine.step()
        dist.all_reduce(total := total.detach())
        return total

    return step
