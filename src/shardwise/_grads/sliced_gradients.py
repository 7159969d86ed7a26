"""Stages 2 and 3: a gradient is whole only on its way into a bucket, and a rank keeps its slice."""

import weakref
import zlib
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.transport import Then, Work
from shardwise._errors import ShardwiseError
from shardwise._grads.backward_pass import BackwardPass
from shardwise._grads.order import Schedule
from shardwise._grads.reducer import Reducer
from shardwise._grads.sharded_grad import ShardedGrad, Share, held_elsewhere
from shardwise._grads.storing import add_gradient, store_in_bucket
from shardwise._log import warn_once
from shardwise._memory.buffers import ShardWithRoom
from shardwise._params.param import Bucket, ShardedParam
from shardwise._torch.autograd import in_backward
from shardwise._torch.tensors import ignoring_subclasses, multiply_all

_MOST_SCALARS = 16  # that are compared in a step


class ShardedGradients(Reducer):
    def __init__(
        self, group: Group, reduce_dtype: torch.dtype | None, schedule: Schedule | None
    ) -> None:
        super().__init__(group, reduce_dtype, schedule)
        self._staging: dict[Bucket, Tensor] = {}
        self._slices: dict[Bucket, Tensor] = {}
        # A slice that holds no gradient yet is its own part of the staging, and is summed in place.
        self._rooms: dict[Bucket, ShardWithRoom] = {}
        self._staged_in_room: set[Bucket] = set()
        self._pieces: dict[ShardedParam, Tensor] = {}
        self._filled: set[Bucket] = set()  # their slices hold gradients, and zeros for the rest
        self._idle_handles: dict[
            ShardedParam, ShardedGrad
        ] = {}  # a new one costs as much as a layer
        self._edit_history = 0
        self._scalars: dict[int, tuple[ShardedParam, Tensor]] = {}
        # Unscaling and clipping wait here, so that the update can do them as it reads.
        self._factor: Tensor | None = None
        self._scaled: set[ShardedParam] = set()

    def note_waiting_late(self) -> None:
        warn_once(
            "The model issues collectives of its own in backward, as SyncBatchNorm does. Until its "
            "last one, each rank holds whole gradients, or ranks could deadlock. Stage 3 on GPUs "
            "does not need to."
        )

    def _slice(self, bucket: Bucket) -> Tensor:
        if bucket not in self._slices:
            size, dtype = bucket.layout.shard_size, self.dtype_of(bucket)
            room = ShardWithRoom(size, self.group.rank, self.group.size, dtype, bucket.device)
            self._rooms[bucket] = room
            part = self._slices[bucket] = room.part
            with torch.inference_mode(False):
                self._pieces |= {sparam: sparam.in_shard(part) for sparam in bucket.sparams}
        return self._slices[bucket]

    def _free_if_unused(self, bucket: Bucket) -> None:
        """Activations can then use the memory. On the host, getting it back costs page faults."""
        if not bucket.on_accelerator or bucket not in self._slices or bucket in self._staging:
            return
        if self._shown.keys().isdisjoint(bucket.sparams):
            nothing = self._slices.pop(bucket).new_empty(0)
            del self._rooms[bucket]
            for sparam in bucket.sparams:
                del self._pieces[sparam]
                if sparam in self._idle_handles:
                    self._idle_handles[sparam].share.local = nothing

    def _staging_of(self, bucket: Bucket) -> Tensor:
        if bucket not in self._staging:
            self._staging[bucket] = self._new_staging(bucket)
        return self._staging[bucket]

    def _new_staging(self, bucket: Bucket) -> Tensor:
        self._slice(bucket)
        if bucket in self._filled or (whole := self._rooms[bucket].whole()) is None:
            return bucket.new_gradient(self.dtype_of(bucket))
        self._staged_in_room.add(bucket)
        return whole

    def _leave_room(self, bucket: Bucket) -> None:
        if bucket in self._staged_in_room:
            self._staged_in_room.remove(bucket)
            self._rooms[bucket].shrink()

    def _destination(self, sparam: ShardedParam) -> tuple[Tensor, bool]:
        fresh = sparam not in self._staged[sparam.bucket]
        return sparam.in_bucket(self._staging_of(sparam.bucket)), fresh

    def _before_accumulate(self, sparam: ShardedParam, gradient: Tensor | None) -> None:
        with ignoring_subclasses():
            self.params[sparam].grad = None  # autograd then hands over its tensor uncopied

    def _collect(self, bucket: Bucket, sparams: list[ShardedParam]) -> None:
        staged = self._staged[bucket]
        for sparam in self._stage(bucket, sparams):
            self._take_share(sparam)
        self._show([s for s in sparams if s in staged or s in self._shown or s in self._averaged])

    def _stage(self, bucket: Bucket, sparams: list[ShardedParam]) -> list[ShardedParam]:
        """Move local gradients into the bucket. Returns the slots that hold a handle instead."""
        staged, first, handles = self._staged[bucket], {}, []
        for sparam in sparams:
            if (grad := self.params[sparam].grad) is None:
                continue
            if type(grad) is ShardedGrad:
                handles.append(sparam)
            elif sparam in staged:
                add_gradient(sparam.in_bucket(self._staging[bucket]), grad)
            else:
                first[sparam] = grad
        if first:
            store_in_bucket(self._staging_of(bucket), first)
            staged.update(first)
        return handles

    def _take_share(self, sparam: ShardedParam) -> None:
        """The user has assigned something computed from handles, which is already averaged."""
        handle = self.params[sparam].grad
        assert isinstance(handle, ShardedGrad)
        local = handle.local_for(sparam)
        if sparam.bucket in self._staged_in_room:
            self._staging[sparam.bucket] = self._staging[sparam.bucket].clone()
            self._leave_room(sparam.bucket)
        if sparam.bucket not in self._filled:
            self._slice(sparam.bucket).zero_()
            self._filled.add(sparam.bucket)
        self._pieces[sparam].copy_(local)
        self._averaged.add(sparam)
        self.note_edit(f"assign {sparam.name}")

    def _show(self, sparams: list[ShardedParam]) -> None:
        shown = self._shown
        for sparam in sparams:
            if (handle := shown.get(sparam)) is None:
                handle = shown[sparam] = self._handle(sparam)
            self.params[sparam].grad = handle

    def _handle(self, sparam: ShardedParam) -> Tensor:
        if sparam not in self._pieces:
            self._slice(sparam.bucket)
        if (handle := self._idle_handles.pop(sparam, None)) is None:
            return ShardedGrad(Share(sparam, self._pieces[sparam], weakref.ref(self)))
        handle.share.local = self._pieces[sparam]
        return handle

    def _begin(self, reduces: bool) -> BackwardPass:
        running = super()._begin(reduces)
        if self._users_hooks and in_backward():
            self._users_hooks.before_adding_to(self._shown)
        self._apply_factor()
        return running

    def _reduce(self, bucket: Bucket, staged: set[ShardedParam]) -> Work:
        whole = self._staging_of(bucket)
        del self._staging[bucket]
        for sparam in bucket.sparams if len(staged) < len(bucket.sparams) else ():
            if sparam not in staged:
                sparam.in_bucket(whole).zero_()
        accumulate = bucket in self._filled
        self._filled.add(bucket)
        in_room = bucket in self._staged_in_room
        self._staged_in_room.discard(bucket)
        if in_room and self.group.with_replicas.size == 1:
            return Then(None)
        label = f"reduce {bucket.label}"
        work = self.group.reduce_scatter(label, self._slice(bucket), whole, accumulate)
        return Then(work, self._rooms[bucket].shrink) if in_room else work

    def _complete(self, present: list[ShardedParam]) -> None:
        self._show([sparam for sparam in present if sparam not in self._shown])
        for bucket in self._filled - {sparam.bucket for sparam in present}:
            self._filled.remove(bucket)
            self._free_if_unused(bucket)
        self._edit_history = 0

    def _discard(self, bucket: Bucket, sparams: list[ShardedParam]) -> None:
        handles: list[Any] = [self._shown.pop(sparam) for sparam in sparams]
        complete = bucket in self._filled and bucket not in self._staging
        for sparam, held, handle in zip(sparams, held_elsewhere(handles), handles, strict=True):
            if held:
                factor = self._factor if sparam in self._scaled and self._factor is not None else 1
                handle.share.detach(handle.share.local * factor if complete else None)
            else:
                self._idle_handles[sparam] = handle
        self._scaled.difference_update(sparams)
        if not self._staged[bucket]:
            self._staging.pop(bucket, None)
            self._leave_room(bucket)
        if self._averaged.isdisjoint(bucket.sparams):
            self._filled.discard(bucket)
            self._free_if_unused(bucket)
        else:
            for sparam in sparams:
                self._pieces[sparam].zero_()
        if not self._shown:
            self._edit_history = 0

    def _edits(self) -> object:
        return self._edit_history

    # What handles call.

    def prepare_use(self, sparam: ShardedParam, together: bool) -> None:
        """`together` says that the use needs all ranks, some of which may be in backward."""
        if in_backward():
            message = (
                f"The gradient of {sparam.name} is used while backward is still summing it. If the "
                "model is wrapped in DDP, drop the wrapper or pass average_gradients=False; "
                "otherwise use shardwise.full_grad(param) after backward."
            )
            if sparam.bucket.on_accelerator:  # there torch turns an error in DDP into a SystemError
                warn_once(message)
            raise ShardwiseError(message)
        if together or self._pass or self.unreduced():
            with torch.no_grad():
                self._meet_between_passes(f"use of {sparam.name}.grad", lambda: None)
        self._apply_factor()

    def zero(self, sparam: ShardedParam) -> bool:
        """Zero a gradient that `no_sync` left unreduced without reducing it first."""
        if self._pass or sparam not in self._staged[sparam.bucket]:
            return False
        sparam.in_bucket(self._staging[sparam.bucket]).zero_()
        self._pieces[sparam].zero_()
        return True

    def note_edit(self, description: str) -> None:
        self._edit_history = zlib.crc32(description.encode(), self._edit_history)

    def note_scalar(self, sparam: ShardedParam, scalar: Tensor) -> None:
        if len(self._scalars) < _MOST_SCALARS:
            self._scalars.setdefault(id(scalar), (sparam, scalar))

    # What the update calls.

    def take_scalars(self) -> list[tuple[ShardedParam, Tensor]]:
        scalars, self._scalars = self._scalars, {}
        return list(scalars.values())

    def local_shards(self, sparams: Collection[ShardedParam]) -> list[Tensor]:
        self._apply_factor()
        return [self._pieces[sparam] for sparam in sparams]

    def unscaled_shards(
        self, sparams: Collection[ShardedParam]
    ) -> tuple[list[Tensor], Tensor | None]:
        if (
            self._factor is None
            or self._factor.dtype != torch.float32
            or not self._scaled.issuperset(sparams)
        ):
            return self.local_shards(sparams), None
        return [self._pieces[sparam] for sparam in sparams], self._factor

    def scale(self, sparams: Collection[ShardedParam], factor: Tensor) -> None:
        if self._factor is not None and self._scaled == set(sparams):
            self._factor = self._factor * factor
        else:
            self._apply_factor()
            self._factor, self._scaled = factor, set(sparams)

    def _apply_factor(self) -> None:
        if self._factor is not None:
            multiply_all([self._pieces[sparam] for sparam in self._scaled], self._factor)
            self._factor, self._scaled = None, set()

    def whole(self, sparam: ShardedParam) -> Tensor:
        self._apply_factor()
        return sparam.bucket.assemble(
            "read the gradient of", self._slices[sparam.bucket], [sparam]
        )[0]

    def unhook(self) -> None:
        """Gradients go back to being whole, for the next engine to take."""
        self.finish_sync("hand-over")
        super().unhook()
        for sparam in self._shown:
            self.params[sparam].grad = self.whole(sparam)

    @property
    def nbytes(self) -> int:
        counted_twice = sum(self._slices[bucket].nbytes for bucket in self._staged_in_room)
        buffers = *self._slices.values(), *self._staging.values()
        return sum(each.nbytes for each in buffers) - counted_twice
