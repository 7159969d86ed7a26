"""`stream_weights`: whole weights for an inference engine, a unit at a time.

Note [Leaving a stream early]
Before each batch the ranks tell each other whether they still want weights, and all stop when none
does. A rank whose consumer has gone serves the all-gathers until then, inside `close()`, which
Python calls when it drops the iterator. A rank that has meanwhile communicated for something else
has left the others' order of collectives already, so a late `close()` does nothing.
"""

import functools
import sys
from collections.abc import Callable, Generator, Iterator
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._checkpoint.conversion import Step
from shardwise._checkpoint.export_plan import DTYPES, require_dtype
from shardwise._checkpoint.merging import merged
from shardwise._checkpoint.stages import stage
from shardwise._checkpoint.stream_plan import Batch, Source, plan_batches
from shardwise._comm.agreement import require_same
from shardwise._comm.group import Group
from shardwise._comm.mesh import Mesh
from shardwise._comm.world import current_mesh
from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._params.access import holders_of
from shardwise._params.init.meta import share_initial_values
from shardwise._params.packed import is_quantised
from shardwise._params.quantised.dense import dequantised
from shardwise._params.reading import WholeReader, sparams_of
from shardwise._torch.checkpoint import without_wrappers

_MOST_UNITS = 2
# A rank that keeps its iterator goes on to other operations, whose errors show this label.
_LABEL = "stream_weights (is another rank keeping an unfinished iterator? It must close() that)"


def stream_weights(
    model: nn.Module, *, dtype: torch.dtype | None = None, merge_adapters: bool = True
) -> Generator[tuple[str, Tensor], None, None]:
    """Yield whole `(name, tensor)` pairs, with the hub's names. Every rank calls it.

    Each tensor is a copy on the model's device. Quantised weights come dequantised.

    Args:
        dtype: For floating-point tensors. By default, weights that have fp32 masters are fp32.
        merge_adapters: If False, yield the base as it is, and the active PEFT adapter under the
            names of its file.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"stream_weights() takes an nn.Module, not {type(model).__name__}.")
    model, mesh = without_wrappers(model), current_mesh()
    group = holders_of(model.parameters())
    remedy = "Check the state_dict() methods of the model."
    with stage(group, "stream_weights", "stream the weights", remedy):
        require_dtype(dtype)
        if merge_adapters not in (False, True):
            raise ArgumentError(f"merge_adapters must be True or False, not {merge_adapters!r}.")
        batches = plan_batches(model, merge_adapters)
    facts = [("dtype", str(dtype)), ("merge_adapters", repr(bool(merge_adapters)))]
    facts += [
        (step.inputs[0], f"shapes {[each.shape for each in sources]} in batch {number}")
        for number, batch in enumerate(batches)
        for step, sources in batch.steps
    ]
    require_same(group, "stream_weights", facts, "Pass the same model and options on every rank.")
    share_initial_values("stream_weights", model)
    pairs = _Stream(mesh, group, batches, dtype).run()
    next(pairs)  # so that a rank which never asks for a weight still serves the others
    return pairs


class _Stream:
    def __init__(
        self, mesh: Mesh, group: Group, batches: list[Batch], dtype: torch.dtype | None
    ) -> None:
        self._mesh, self._group, self._batches, self._dtype = mesh, group, batches, dtype
        reads = [tensor for batch in batches for tensor in batch.reads]
        sources = [each for batch in batches for _, several in batch.steps for each in several]
        exact = {id(t) for each in sources if not self._is_only_cast(each) for t in each.reads}
        self._reader = WholeReader(_LABEL, reads, lambda t: None if id(t) in exact else dtype)
        self._generations = {s: s.generation for tensor in reads for s in sparams_of(tensor)}
        self._groups = {group, *(sparam.bucket.group for sparam in self._generations)}
        self._merged: dict[nn.Module, Callable[[str], Tensor]] = {}  # for a layer's next entry
        self._is_wanted = True

    @staticmethod
    def _is_only_cast(source: Source) -> bool:
        is_dense = source.tensor.dtype in DTYPES.values() and not is_quantised(source.tensor)
        return is_dense and source.may_cast and source.layer is None

    def run(self) -> Generator[Any, None, None]:
        """See Note [Leaving a stream early]."""
        try:
            for pair in self._pairs():
                if self._is_wanted:
                    before = self._traffic()
                    try:
                        yield pair
                    except GeneratorExit:
                        self._is_wanted = False
                        if not self._is_live() or self._traffic() != before:
                            return
                del pair
        finally:
            if self._is_live():
                self._reader.keep(())

    def _is_live(self) -> bool:
        return not sys.is_finalizing() and Mesh.live() is self._mesh

    def _traffic(self) -> int:
        return sum(group.collectives + group.exchanges for group in self._groups)

    def _pairs(self) -> Iterator[tuple[str, Tensor] | None]:
        yield None
        for batch, following in zip_longest(self._batches, self._batches[1:]):
            if not any(self._group.all_gather_object(_LABEL, self._is_wanted).distinct):
                return
            self._require_unchanged(batch)
            has_room = following and len(batch.units | following.units) <= _MOST_UNITS
            self._reader.keep([*batch.reads, *(following.reads if has_room else ())])
            for step, sources in batch.steps:
                yield from self._made(step, sources)
            self._merged = {}

    def _require_unchanged(self, batch: Batch) -> None:
        for sparam in (each for tensor in batch.reads for each in sparams_of(tensor)):
            if sparam.generation != self._generations.get(sparam):
                raise ShardwiseError(
                    f"{sparam.name} has changed since stream_weights() was called, so the stream "
                    "would mix old and new weights. Finish it before the next step."
                )

    @torch.no_grad()
    def _made(self, step: Step, sources: list[Source]) -> list[tuple[str, Tensor]]:
        values = list(map(self._value, sources))
        if step.layout:
            dtype = functools.reduce(torch.promote_types, {value.dtype for value in values})
            values = step.layout.apply([value.to(dtype) for value in values])
        return [(name, v.contiguous()) for name, v in zip(step.outputs, values, strict=True)]

    def _value(self, source: Source) -> Tensor:
        if source.layer is None:
            value = self._dense(source.tensor)
        else:
            if source.layer not in self._merged:
                self._merged = {}
                with torch.autocast(source.tensor.device.type, enabled=False):
                    self._merged[source.layer] = merged(source.layer, self._widened)
            value = self._merged[source.layer](source.attribute)
        value = value.T if source.is_transposed else value
        is_cast = self._dtype and source.may_cast and value.dtype in DTYPES.values()
        return value.to(self._dtype) if is_cast else value

    def _dense(self, tensor: Tensor) -> Tensor:
        read = self._reader.read
        return dequantised(tensor, read) if is_quantised(tensor) else read(tensor)

    def _widened(self, tensor: Tensor) -> Tensor:
        """So that the sum is not rounded to fewer bits than were asked for."""
        value = self._dense(tensor)
        is_cast = self._dtype and value.dtype in DTYPES.values()
        return value.to(torch.promote_types(value.dtype, self._dtype)) if is_cast else value  # type: ignore[arg-type]
