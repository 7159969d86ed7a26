"""An operator that cannot work on shards gathers its operands, and writes back what it changed.

Note [Gathering for one operator]
Weights, gradients and views of either all come here. Each is replaced by a private whole copy, or
by the same view of one. A write is known from the operator's name or schema, or from the copy's
version, and the ranks compare the result before each stores its shard of it. They exchange on the
host first: on an accelerator, a gather that only some ranks issue would be paired with another one.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._comm.agreement import require_same
from shardwise._errors import ShardwiseError
from shardwise._log import warn_at_user_line
from shardwise._memory.elements import checksum, in_memory_order
from shardwise._params.param import ShardedParam
from shardwise._torch.calls import is_collective, written_by_schema
from shardwise._torch.geometry import Geometry, honouring_view_bits
from shardwise._torch.observation import write_counter
from shardwise._torch.tensors import leaves, map_only, share_storage

_COSTLY_BYTES = 16 << 20  # in all, since the job began
_LATENCY_BYTES = 16 << 10  # a smaller gather takes as long as one of this size

_gathered_bytes = 0


class Source(Protocol):
    """A tensor that is laid out like a parameter, of which each rank holds some elements."""

    @property
    def sparam(self) -> ShardedParam: ...
    @property
    def label(self) -> str: ...
    def shard(self) -> Tensor: ...
    def store(self, whole: Tensor) -> None: ...


class Operand(NamedTuple):
    source: Source
    geometry: Geometry | None = None  # of a view


class ShardedValues(Tensor):
    """A sharded gradient, as far as this layer needs to know it."""

    @property
    def label(self) -> str:
        raise NotImplementedError

    def finish_sync(self) -> None:
        """Wait for the ranks that are still adding to it."""
        raise NotImplementedError

    def local_for(self, sparam: ShardedParam) -> Tensor:
        """Its elements at the positions of a parameter's local shard. Every rank calls it."""
        raise NotImplementedError


def gather(name: str, operands: Iterable[Operand]) -> dict[Source, Tensor]:
    """Whole copies of the operands' sources, for the operator `name`. Every rank calls it."""
    shards = {source: source.shard() for source in dict.fromkeys(op.source for op in operands)}
    first, *others = shards
    label = f"`{name}` on the whole of {first.label}"
    for group in dict.fromkeys(source.sparam.bucket.group for source in shards):
        group.all_gather_object(f"{label} and {len(others)} more" if others else label)
    return {source: _assemble(name, source, shard) for source, shard in shards.items()}


def as_operand(operand: Operand, wholes: Mapping[Source, Tensor]) -> Tensor:
    whole = wholes[operand.source]
    return whole if operand.geometry is None else operand.geometry.view_of(whole)


def call_on_gathered(
    name: str,
    func: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    operands: Mapping[int, Operand],
    targets: Iterable[object] = (),
) -> tuple[Any, dict[Source, Tensor]]:
    """The result, and the copies that it may be a view of.

    Args:
        operands: By the `id` of the tensors among the arguments that they replace.
        targets: Arguments that are known to be written.
    """
    if is_collective(func):
        raise ShardwiseError(
            f"`{name}` cannot send {next(iter(operands.values())).source.label}, of which this "
            "rank holds a shard. Shardwise keeps weights equal and averages gradients itself, so "
            "leave the call out, or make it inside `with shardwise.gathered(param):` or on "
            "shardwise.full_grad(param)."
        )
    wholes = gather(name, operands.values())
    copies = {key: as_operand(operand, wholes) for key, operand in operands.items()}
    before = {key: (write_counter(copy), Geometry.of(copy)) for key, copy in copies.items()}
    memory = {source: whole.detach() for source, whole in wholes.items()}  # `set_` leaves these
    whole_args, whole_kwargs = map_only(Tensor, lambda t: copies.get(id(t), t), (args, kwargs))
    with honouring_view_bits():
        result = func(*whole_args, **whole_kwargs)

    declared = set(map(id, (*targets, *written_by_schema(func, args, kwargs))))
    written = {}
    for key, (writes, geometry) in before.items():
        if key in declared or writes():
            source, copy = operands[key].source, copies[key]
            if Geometry.of(copy) != geometry or not share_storage(copy, memory[source]):
                raise ShardwiseError(
                    f"`{name}` would change the shape or memory of {source.label}, which is "
                    "sharded. Use the out-of-place form, or do it before `shard`."
                )
            written[source] = memory[source]
    _write_back(name, written)

    tensors = reversed([leaf for leaf in leaves((args, kwargs)) if id(leaf) in copies])
    originals = {id(copies[id(tensor)]): tensor for tensor in tensors}
    if any(id(leaf) in originals for leaf in leaves(result)):
        result = map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)
    return read_only(result), wholes


def read_only(result: Any) -> Any:
    """A write to a NumPy array over a gathered copy would reach no shard."""
    if hasattr(result, "setflags") and result.base is not None:
        result.setflags(write=False)
    return result


@torch.no_grad()
def _write_back(name: str, written: Mapping[Source, Tensor]) -> None:
    """The exchange also keeps a rank from writing shared memory that another still reads."""
    for source, whole in written.items():
        group, label = source.sparam.bucket.group, f"what `{name}` wrote to {source.label}"
        # Any rank's draw is as good as another's.
        if name in operators.RANDOM_FILLS or source.sparam.initialising:
            holders = source.sparam.bucket.mesh.holders(group)
            holders.broadcast(label, in_memory_order(whole, source.sparam.strides), 0).wait()
            group.all_gather_object(label)
        elif group.with_replicas.size > 1:
            remedy = (
                "The write was undone. Make the same edit on every rank. For a weight, make "
                "it on one inside `with shardwise.gathered(param, modifier_rank=0):`."
            )
            require_same(group, label, [(label, f"checksum {checksum(whole)}")], remedy)
    for source, whole in written.items():
        source.store(whole)


def _assemble(name: str, source: Source, shard: Tensor) -> Tensor:
    """Sends the longest shard's size from each rank, which is often far less than the bucket."""
    sparam, group = source.sparam, source.sparam.bucket.group
    lengths = [
        sparam.bucket.layout.shard_range(sparam.index, rank).length for rank in range(group.size)
    ]
    with torch.inference_mode(False):
        padded = shard.new_zeros(max(1, *lengths))
        padded[: len(shard)] = shard
        sparam.bucket.evict(shard)
        stacked = group.stack(f"gather {source.label}", padded)
        whole = torch.empty_strided(
            sparam.shape, sparam.strides, dtype=shard.dtype, device=shard.device
        )
        shards = [row[:length] for row, length in zip(stacked, lengths, strict=True) if length]
        if shards:
            torch.cat(shards, out=whole.as_strided((sparam.shape.numel(),), (1,)))
    if group.size > 1:
        _note_cost(name, source, stacked.nbytes)
    return whole


def _note_cost(name: str, source: Source, nbytes: int) -> None:
    global _gathered_bytes
    _gathered_bytes += max(nbytes, _LATENCY_BYTES)
    if _gathered_bytes >= _COSTLY_BYTES:
        warn_at_user_line(
            "gathering operands",
            f"`{name}` cannot work on shards, so it gathers {source.label}, and its result is "
            "whole on every rank. That is correct, but costs time and memory. In-place "
            "element-wise operators gather nothing, and `with shardwise.gathered(module):` "
            "gathers once for many reads.",
        )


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
    """An operand's elements at the positions of the local shard."""
    if isinstance(operand, ShardedValues):
        return operand.local_for(sparam)
    if operand.dim() == 0:
        return operand
    try:
        return sparam.cut(operand.to_dense()).to(sparam.bucket.device)
    except RuntimeError:
        raise ShardwiseError(
            f"A tensor of shape {tuple(operand.shape)} does not broadcast to {sparam.name}, which "
            f"has shape {tuple(sparam.shape)}. Pass the whole tensor, not one rank's shard."
        ) from None
