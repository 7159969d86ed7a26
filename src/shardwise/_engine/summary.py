"""What `print(optimizer)` says."""

from shardwise._comm.world import init
from shardwise._engine.engine import Engine
from shardwise._optim.strategies import ElementwiseUpdate
from shardwise._params.stage3.unit import ShardedBucket


def summarise(engine: Engine) -> list[str]:
    """From this rank's knowledge alone, so that one rank can print it."""
    group, settings, buckets = engine.group, engine.settings, engine.gradients.buckets
    ranks = f"stage {settings.stage} over {_count(group.size, 'rank')}"
    if (replicas := group.with_replicas.size // group.size) > 1:
        ranks += f" in each of {replicas} replicas"
    if (parts := init().tensor_size) > 1:
        ranks += f", tensors split {parts} ways"
    if buckets:
        ranks += f", on {buckets[0].device.type}{' with shared memory' * group.shares_memory}"

    params = [sparam.key for sparam in engine.gradients.params]
    trainable = sum(param.numel() for param in params if param.requires_grad)
    units = {bucket.unit for bucket in buckets if isinstance(bucket, ShardedBucket)}
    dtypes = sorted({str(bucket.dtype).removeprefix("torch.") for bucket in buckets})
    weights = (
        f"{sum(param.numel() for param in params):,} weights ({trainable:,} trainable) in "
        f"{_count(len(params), 'tensor')}, {_count(len(buckets), 'bucket')}"
        f"{', ' + _count(len(units), 'unit') if units else ''}; {', '.join(dtypes)}"
    )

    lines = [ranks, weights]
    for adapter in engine.adapters:
        rates = ", ".join(
            f"{float(g['lr']):g}" for g in adapter.optimizer.param_groups if g.get("lr")
        )
        elementwise = isinstance(adapter.strategy, ElementwiseUpdate)
        lines.append(
            f"{type(adapter.optimizer).__name__}{f' (lr {rates})' if rates else ''} steps "
            f"{'slices' if elementwise else 'whole tensors at one owner each'}"
            f"{' during backward' * settings.step_in_backward}"
            f"{f', offloaded to {settings.offload}' if settings.offload else ''}"
        )
    held = [
        f"{name.removesuffix('_bytes')} {size / 2**20:,.1f}"
        for name, size in engine.stats().items()
        if name.endswith("_bytes") and size
    ]
    return [*lines, f"MiB on this rank: {', '.join(held)}"]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
