"""Stages 1 and 2: every rank holds the whole bucket, and the parameters are views of it."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from shardwise._comm.group import Group
from shardwise._comm.transport import Work
from shardwise._errors import ShardwiseError
from shardwise._log import warn_at_user_line
from shardwise._memory.elements import with_own_storage
from shardwise._offload.disk import page_out
from shardwise._params import masters
from shardwise._params.bucket import Bucket, merge
from shardwise._params.param import Slot, edited_among
from shardwise._params.replicated.deferred_gather import (
    AwaitedParameter,
    DeferredGather,
    WatchedView,
    can_defer,
)
from shardwise._params.replicated.rounded import RoundedParameter, absorb, notice_unseen
from shardwise._params.rounded_copies import plain
from shardwise._params.stage3.unit import finish_writes
from shardwise._torch.tensors import is_aliased, move_to_own_memory, write_data

_buckets: "weakref.WeakSet[WholeBucket]" = weakref.WeakSet()


class _AwaitedRounded(AwaitedParameter, RoundedParameter):
    pass


class WholeBucket(Bucket):
    def fill(self, part: Tensor, whole: Tensor | None = None) -> None:
        self._whole = self.new_whole(self.dtype) if whole is None else whole.to(self.dtype)
        self.shard = self.own_slice(self._whole)
        if whole is None:
            self.shard.copy_(part)
            finish_writes([self])
        self._fill_master(part)
        self._views: dict[Slot, Tensor] = {}
        self._watched: dict[Slot, WatchedView] = {}
        _buckets.add(self)
        for slot in self.slots:
            slot.param.__class__ = RoundedParameter if self._notices_edits else nn.Parameter
            write_data(slot.param, self._new_view(slot))
            slot.register()

    @property
    def weights(self) -> Tensor:
        return self._whole

    @property
    def _notices_edits(self) -> bool:
        return self.has_master or masters.is_rounded(self)

    def _new_view(self, slot: Slot) -> Tensor:
        self._watched.pop(slot, None)
        self._views[slot] = with_own_storage(self._whole, slot.start, slot.shape, slot.strides)
        return self._views[slot]

    def free_if_unused(self, param_died: bool) -> None:
        if not any(slot.active for slot in self.slots):
            self._whole = self.shard = self.master = self._FREED
            self._views, self._watched, self.store = {}, {}, None
            for slot in self.slots:
                slot.deferred = None

    def ensure_master(self) -> None:
        had_master = self.has_master
        super().ensure_master()
        if self.has_master and not had_master:
            for slot in self.slots:
                if slot.active and not isinstance(slot.param, RoundedParameter):
                    slot.param.__class__ = RoundedParameter
                absorb(slot)  # its `.data` may have been replaced

    def read(self, slots: list[Slot], exact: bool) -> list[Tensor]:
        self._wait_for_weights()
        if not (exact and self.has_master):
            return [plain(slot.param).clone() for slot in slots]
        if self.unpublished:
            part = self.master.clone()
            for slot in slots:
                slot.in_slice(part).copy_(self.exact_piece(slot))
            return self.assemble("read", part, slots)
        wholes = self.assemble("read", self.master, slots)
        return [merge(each, plain(slot.param)) for slot, each in zip(slots, wholes, strict=True)]

    def exact_piece(self, slot: Slot) -> Tensor:
        exact = super().exact_piece(slot)
        if self.has_master and not (slot.data_escaped or slot.was_edited()):
            return exact
        merged = merge(exact, slot.cut(plain(slot.param)), slot.shown)  # it may have been replaced
        page_out(exact)
        return merged

    def edited(self) -> list[Slot]:
        self._wait_for_weights()
        written = set(edited_among(self.slots))
        address, itemsize = self._whole.data_ptr(), self._whole.itemsize
        return [
            slot
            for slot, view in self._views.items()
            if slot in written
            or not slot.param.is_set_to(view)
            or view.data_ptr() not in (0, address + slot.start * itemsize)
        ]

    def before_update(self) -> list[Slot]:
        edited = self.edited()
        notice_unseen([slot for slot in edited if slot.was_edited()])
        for slot in edited:
            view = self._views[slot]
            # `share_memory_()` moves a view's storage out of the bucket.
            if view.data_ptr() not in (0, slot.in_bucket(self._whole).data_ptr()):
                view = self._new_view(slot)
            if not slot.param.is_set_to(view):
                self._reattach(slot, view)
            slot.note_version()
        if self.has_master:
            for slot in {*edited, *(each for each in self.slots if each.data_escaped)}:
                master, rounded = slot.in_slice(self.master), slot.in_slice(self.shard)
                page_out(master.copy_(merge(master, rounded, slot.shown)))
                if slot.shown is not None:
                    slot.shown = rounded.clone()
        return edited

    def _reattach(self, slot: Slot, view: Tensor) -> None:
        """Take over the values that an assignment to `param.data` brought."""
        value = plain(slot.param)
        if (value.shape, value.dtype, value.device) != (view.shape, view.dtype, view.device):
            raise ShardwiseError(
                f"{slot.name} was sharded as {_describe(view)} and is now {_describe(value)}. "
                "Resize, cast and move a model before sharding it, or shard it again with a new "
                "optimizer; compute_dtype= trains in 16 bits."
            )
        if not _lies_in(value, view) and any(_lies_in(value, each._whole) for each in _buckets):
            raise ShardwiseError(
                f"{slot.name}.data was set to the memory of another sharded parameter, and a step "
                "would separate them. Assign a clone, or tie them by using one nn.Parameter."
            )
        if not _lies_in(value, view) and is_aliased(view, known=slot in self._watched):
            view = self._leave_earlier_data(slot, view)
        view.copy_(value.clone())  # the value may be another view of the same memory
        write_data(slot.param, view)

    def _leave_earlier_data(self, slot: Slot, view: Tensor) -> Tensor:
        """The program holds the former `param.data`, which a step would not change."""
        if move_to_own_memory(view):
            return self._new_view(slot)
        warn_at_user_line(
            "earlier data",
            f"{slot.name}.data was assigned, and this step overwrites the tensor that it was "
            "before. To use those values later, clone them, or use torch 2.12 or newer.",
        )
        return view

    def publish(self) -> Work | None:
        if self.unpublished:
            self._round_masters()
        if self.group.size == 1:
            return None
        return self.group.all_gather(f"publish {self.label}", self._whole, self.shard)

    def _round_masters(self) -> None:
        self.unpublished = False
        masters.untrained_unpublished.pop(self, None)
        for slot, view in self._views.items():
            if slot.shown is not None:
                master = slot.in_slice(self.master)
                slot.in_slice(self.shard).copy_(master)
                page_out(master)
                if not slot.active or plain(slot.param).is_set_to(view):
                    slot.shown = None

    def defer(self, work: Work) -> bool:
        """See Note [Waiting at first use]."""
        if not (self.on_accelerator and can_defer(self.slots)):
            return False
        for slot, view in self._views.items():
            if slot not in self._watched:
                self._watched[slot] = WatchedView(view)
            if not self._watched[slot].is_only_in(slot.param):
                return False
        guise = _AwaitedRounded if self._notices_edits else AwaitedParameter
        DeferredGather(work, self._watched, guise)
        return True

    def _wait_for_weights(self) -> None:
        if deferred := self.slots[0].deferred:
            deferred.wait()


def settle_edits(engine: object) -> None:
    """Call it before an update. See Note [Edits and masters]."""
    for bucket in _buckets:
        if bucket.rounds and not masters.trainer_of(bucket):
            notice_unseen(edited_among(slot for slot in bucket.slots if slot.active))
    masters.begin_step(engine)


def publish_edits(group: Group, buckets: Iterable[Bucket]) -> None:
    """Call it after an update, for the edited weights that it left alone. Every rank calls it."""
    untrained = dict(masters.untrained_unpublished)
    masters.untrained_unpublished.clear()
    candidates = [*buckets, *(each for each in untrained if each.group is group)]
    if behind := [each for each in dict.fromkeys(candidates) if each.unpublished]:
        for slot in (slot for bucket in behind for slot in bucket.slots):
            absorb(slot)
        finish_writes(behind)


def _lies_in(tensor: Tensor, dense: Tensor) -> bool:
    offset = tensor.data_ptr() - dense.data_ptr()
    return tensor.device == dense.device and 0 <= offset < dense.nbytes


def _describe(tensor: torch.Tensor) -> str:
    return f"{tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"
