"""What `print(optimizer)` says."""

from shardwise._engine.engine import Engine
from shardwise._params.stage3.unit import ShardedBucket


def summarise(engine: Engine) -> list[str]:
    """From this rank's knowledge alone, so that one rank can print it."""
    group, settings, buckets = engine.group, engine.settings, engine.gradients.buckets
    ranks = f"stage {settings.stage} over {_count(group.size, 'rank')}"
    if (replicas := group.with_replicas.size // group.size) > 1:
        ranks += f" in each of {replicas} replicas"
    if buckets:
        if (ways := buckets[0].mesh.world.tensor_size) > 1:
            ranks += f", tensors split {ways} ways"
        if (ways := buckets[0].mesh.world.context_size) > 1:
            ranks += f", context groups of {ways}"
        if engine.experts.forwards:
            ranks += f", experts divided among {buckets[0].mesh.world.expert_size} ranks"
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
        groups = adapter.optimizer.param_groups
        rates = ", ".join(f"{float(each['lr']):g}" for each in groups if each.get("lr"))
        lines.append(
            f"{type(adapter.optimizer).__name__}{f' (lr {rates})' if rates else ''} steps "
            f"{adapter.strategy.description}{' during backward' * settings.step_in_backward}"
            f"{f', offloaded to {settings.offload}' if settings.offload else ''}"
        )
    held = [
        f"{name.removesuffix('_bytes')} {size / 2**20:,.1f}"
        for name, size in engine.stats().items()
        if name.endswith("_bytes") and size and name not in engine.activations.stats()
    ]
    return [*lines, *engine.activations.describe(), f"MiB on this rank: {', '.join(held)}"]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
