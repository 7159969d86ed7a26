"""In-place, element-wise edits of a partitioned parameter, applied to its slices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.agreement import require_same
from shardwise._errors import ShardwiseError
from shardwise._memory.elements import checksum
from shardwise._params import masters
from shardwise._params.fallback import ShardedValues
from shardwise._params.param import ShardedParam
from shardwise._params.stage3.unit import ShardedBucket, finish_writes
from shardwise._torch.tensors import leaves, map_only


def describe_operands(operands: object) -> str:
    """Equal on two ranks only if the operands are."""

    def describe(operand: object) -> str:
        if isinstance(operand, ShardedValues):
            return operand.label
        if isinstance(operand, Tensor):
            return f"a tensor with checksum {checksum(operand)}"
        return operand.name if isinstance(operand, ShardedParam) else repr(operand)

    return ", ".join(map(describe, leaves(operands))) or "nothing"


def cut_operand(sparam: ShardedParam, operand: Tensor) -> Tensor:
    """The part of an operand that meets this rank's piece."""
    if isinstance(operand, ShardedValues):
        return operand.local_for(sparam)
    if operand.dim() == 0:
        return operand
    try:
        return sparam.cut(operand.to_dense()).to(sparam.bucket.device)
    except RuntimeError:
        raise ShardwiseError(
            f"A tensor of shape {tuple(operand.shape)} does not broadcast to {sparam.name}, which "
            f"has shape {tuple(sparam.shape)}. Pass the whole tensor, not one rank's part."
        ) from None


def _first_ranks(sparam: ShardedParam, operand: Tensor) -> Tensor:
    """See Note [`to_empty` after `shard`]."""
    if type(operand) is not Tensor or operand.layout != torch.strided or sparam.split:
        return operand
    first = operand.clone(memory_format=torch.contiguous_format)
    sparam.bucket.group.with_replicas.broadcast(
        f"initialise {sparam.name}", first.view(-1), 0
    ).wait()
    return first


@torch.no_grad()
def edit_slices(
    sparam: ShardedParam, func: Callable[..., Any], name: str, args: Any, kwargs: Any
) -> None:
    """Operands are ordinary values, or the slots of other partitioned parameters."""
    bucket = sparam.bucket
    assert isinstance(bucket, ShardedBucket)
    if sparam.initialising:
        args, kwargs = map_only(Tensor, lambda each: _first_ranks(sparam, each), (args, kwargs))
    # The meeting also keeps a rank from writing shared weights that another still reads.
    require_same(
        bucket.group,
        f"{name} on {sparam.name}",
        [(f"the operands of {name} on {sparam.name}", describe_operands((args, kwargs)))],
        "Make the same edit on every rank, or make it on one inside "
        "`with shardwise.gathered(param, modifier_rank=...):`.",
    )

    def local(operand: ShardedParam | Tensor) -> Tensor:
        if isinstance(operand, Tensor):
            return cut_operand(sparam, operand)
        if operand.lies_like(sparam):
            return operand.in_shard(operand.bucket.master)
        return cut_operand(sparam, operand.bucket.read([operand], exact=True)[0])

    source = args[0] if name == "copy_" and args else None
    bucket.before_update()
    if source is None:
        masters.before_change(sparam, name, args, kwargs)
        masters.change(sparam, func, *map_only((ShardedParam, Tensor), local, (args, kwargs)))
    elif isinstance(source, ShardedParam):
        exact = local(source)
        masters.overwrite(sparam, exact.to(source.bucket.dtype), exact)
    else:
        masters.overwrite(sparam, local(source))
    bucket.round_master(sparam)
    sparam.mark_written()
    finish_writes([bucket])
