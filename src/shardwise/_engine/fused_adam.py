"""Stage 2 with fused Adam, under the name and options that Apex made known."""

import torch
import torch.distributed as dist

from shardwise._engine.optimizer import Params, ShardedOptimizer, build
from shardwise._settings import DEFAULT_BUCKET_MB, Settings


class DistributedFusedAdam(ShardedOptimizer):
    """Adam with sharded state and gradients, for a model with no DDP wrapper.

    Args:
        params: Parameters, or groups with options of their own.
        adam_w_mode: Decouple the weight decay, as AdamW does; otherwise add it to the gradient.
        bias_correction: Correct the moments for their start at zero.
        overlap_grad_sync: Reduce during backward. Otherwise gradients are whole until it ends.
        bucket_cap_mb: The most that one collective moves, in MiB, unless one parameter is larger.
        grad_sync_dtype: The dtype in which gradients are summed and kept; by default at least fp32.
        process_group: The ranks to shard and average over; by default all.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        adam_w_mode: bool = True,
        bias_correction: bool = True,
        overlap_grad_sync: bool = True,
        bucket_cap_mb: float = DEFAULT_BUCKET_MB,
        grad_sync_dtype: torch.dtype | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        adam = build(torch.optim.Adam, params, options)
        own = {"adam_w_mode": adam_w_mode, "bias_correction": bias_correction}
        adam.defaults.update(own)
        for group in adam.param_groups:
            group.update(own | group)
        settings = Settings(
            stage=2,
            reduce_dtype=grad_sync_dtype,
            bucket_mb=bucket_cap_mb,
            overlap=bool(overlap_grad_sync),
            prefer_fused=True,
        )
        self._shard(adam, settings, process_group)
