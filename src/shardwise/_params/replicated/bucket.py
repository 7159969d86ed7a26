"""Stages 1 and 2: every rank holds the whole bucket, and the parameters are views of it."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.transport import Work
from shardwise._errors import ShardwiseError
from shardwise._log import warn_at_user_line
from shardwise._memory.elements import with_own_storage
from shardwise._params import masters
from shardwise._params.masters import merge
from shardwise._params.param import (
    Bucket,
    ParamClasses,
    ParamState,
    ShardedParam,
    edited_among,
    params_of,
)
from shardwise._params.replicated.deferred_gather import (
    AwaitedParameter,
    DeferredGather,
    WatchedView,
    can_defer,
)
from shardwise._params.replicated.rounded import ROUNDED, absorb, notice_unseen
from shardwise._params.rounded_copies import plain
from shardwise._params.stage3.unit import finish_writes
from shardwise._torch.tensors import ignoring_subclasses, is_aliased, move_to_own_memory, write_data

_buckets: "weakref.WeakSet[ReplicatedBucket]" = weakref.WeakSet()


_PLAIN = ParamClasses(in_flight=AwaitedParameter)


class ReplicatedBucket(Bucket):
    is_replicated = True

    def fill(self, shard: Tensor, whole: Tensor | None = None) -> None:
        self._whole = self.new_whole(self.dtype) if whole is None else whole.to(self.dtype)
        self.master = self.shard = self.own_shard(self._whole)
        if whole is None:
            self.shard.copy_(shard)
            finish_writes([self])
        if shard.dtype != self.dtype:
            self._set_master(shard)
        self._views: dict[ShardedParam, Tensor] = {}
        self._watched: dict[ShardedParam, WatchedView] = {}
        _buckets.add(self)
        for sparam in self.sparams:
            sparam.classes = ROUNDED if self.has_master or masters.is_rounded(self) else _PLAIN
            sparam.set_state(ParamState.REPLICATED, self._new_view(sparam))

    @property
    def weights(self) -> Tensor:
        return self._whole

    def _new_view(self, sparam: ShardedParam) -> Tensor:
        self._watched.pop(sparam, None)
        self._views[sparam] = with_own_storage(
            self._whole, sparam.start, sparam.shape, sparam.strides
        )
        return self._views[sparam]

    def free_if_unused(self, param_died: bool) -> None:
        if not any(sparam.active for sparam in self.sparams):
            self._whole = self.shard = self.master = self._FREED
            self._views, self._watched, self.store, self.in_flight = {}, {}, None, None

    def ensure_master(self) -> None:
        had_master = self.has_master
        super().ensure_master()
        if self.has_master and not had_master:
            for sparam in self.sparams:
                if sparam.active and sparam.classes is _PLAIN:
                    sparam.set_classes(ROUNDED)
                absorb(sparam)  # its `.data` may have been replaced

    def read(self, sparams: list[ShardedParam], exact: bool) -> list[Tensor]:
        self.wait_for_weights()
        if not (exact and self.has_master):
            return [plain(sparam.param).clone() for sparam in sparams]
        if self.is_stale:
            shard = self.master.clone()
            for sparam in sparams:
                sparam.in_shard(shard).copy_(self.master_shard(sparam))
            return self.assemble("read", shard, sparams)
        wholes = self.assemble("read", self.master, sparams)
        return [
            merge(each, plain(sparam.param)) for sparam, each in zip(sparams, wholes, strict=True)
        ]

    def master_shard(self, sparam: ShardedParam) -> Tensor:
        exact = super().master_shard(sparam)
        if self.has_master and not (sparam.data_escaped or edited_among([sparam])):
            return exact
        merged = merge(
            exact, sparam.cut(plain(sparam.param)), sparam.rounded
        )  # it may have been replaced
        self.evict(exact)
        return merged

    def edited(self) -> list[ShardedParam]:
        self.wait_for_weights()
        written, views = set(edited_among(self.sparams)), self._views
        address, itemsize = self._whole.data_ptr(), self._whole.itemsize
        pairs = zip(params_of(views), views.values(), strict=True)
        with ignoring_subclasses():  # by the method, which a fake parameter overrides
            attached = [param.is_set_to(view) for param, view in pairs]
        addresses = map(Tensor.data_ptr, views.values())
        return [
            sparam
            for sparam, is_attached, at in zip(views, attached, addresses, strict=True)
            if not is_attached
            or sparam in written
            or at not in (address + sparam.start * itemsize, 0)
        ]

    def before_update(self) -> list[ShardedParam]:
        edited = self.edited()
        notice_unseen(edited_among(edited))
        for sparam in edited:
            view = self._views[sparam]
            # `share_memory_()` moves a view's storage out of the bucket.
            if view.data_ptr() not in (0, sparam.in_bucket(self._whole).data_ptr()):
                view = self._new_view(sparam)
            if not sparam.param.is_set_to(view):
                self._reattach(sparam, view)
            sparam.note_version()
        if self.has_master:
            for sparam in {*edited, *(each for each in self.sparams if each.data_escaped)}:
                master, rounded = sparam.in_shard(self.master), sparam.in_shard(self.shard)
                self.write_master(sparam, merge(master, rounded, sparam.rounded))
                if sparam.rounded is not None:
                    sparam.rounded = rounded.clone()
        return edited

    def _reattach(self, sparam: ShardedParam, view: Tensor) -> None:
        """Take over the values that an assignment to `param.data` brought."""
        value = plain(sparam.param)
        if (value.shape, value.dtype, value.device) != (view.shape, view.dtype, view.device):
            raise ShardwiseError(
                f"{sparam.name} was sharded as {_describe(view)} and is now {_describe(value)}. "
                "Resize, cast and move a model before sharding it, or shard it again with a new "
                "optimizer; compute_dtype= trains in 16 bits."
            )
        if not _lies_in(value, view) and any(_lies_in(value, each._whole) for each in _buckets):
            raise ShardwiseError(
                f"{sparam.name}.data was set to the memory of another sharded parameter, and a "
                "step would separate them. Assign a clone, or tie them by using one nn.Parameter."
            )
        if not _lies_in(value, view) and is_aliased(view, known=sparam in self._watched):
            view = self._leave_earlier_data(sparam, view)
        view.copy_(value.clone())  # the value may be another view of the same memory
        write_data(sparam.param, view)

    def _leave_earlier_data(self, sparam: ShardedParam, view: Tensor) -> Tensor:
        """The program still holds the former `param.data`, so that must keep its values."""
        if move_to_own_memory(view):
            return self._new_view(sparam)
        warn_at_user_line(
            "earlier data",
            f"{sparam.name}.data was assigned, and this step overwrites the tensor that it was "
            "before. To use those values later, clone them, or use torch 2.12 or newer.",
        )
        return view

    def all_gather_params(self) -> Work | None:
        if self.is_stale:
            self._round_masters()
        if self.group.size == 1:
            return None
        return self.group.all_gather(f"all-gather {self.label}", self._whole, self.shard)

    def _round_masters(self) -> None:
        self.is_stale = False
        masters.history.untrained.pop(self, None)
        for sparam, view in self._views.items():
            if sparam.rounded is not None:
                self.round_master(sparam)
                if not sparam.active or plain(sparam.param).is_set_to(view):
                    sparam.rounded = None

    def defer(self, work: Work) -> bool:
        """See Note [Waiting at first use]."""
        if not (self.on_accelerator and can_defer(self.sparams)):
            return False
        for sparam, view in self._views.items():
            if sparam not in self._watched:
                self._watched[sparam] = WatchedView(view)
            if not self._watched[sparam].is_only_in(sparam.param):
                return False
        DeferredGather(self, work, self._watched)
        return True


def finalize_edits(engine: object) -> None:
    """Call it before an update. See Note [Edits and masters]."""
    for bucket in _buckets:
        if bucket.rounds and not masters.trainer_of(bucket):
            notice_unseen(edited_among(sparam for sparam in bucket.sparams if sparam.active))
    masters.begin_step(engine)


def all_gather_edits(group: Group, buckets: Iterable[Bucket]) -> None:
    """After an update, all-gather the edited weights that it did not step. Every rank calls it."""
    untrained = dict(masters.history.untrained)
    masters.history.untrained.clear()
    candidates = [*buckets, *(each for each in untrained if each.group is group)]
    if behind := [each for each in dict.fromkeys(candidates) if each.is_stale]:
        for sparam in (sparam for bucket in behind for sparam in bucket.sparams):
            absorb(sparam)
        finish_writes(behind)


def _lies_in(tensor: Tensor, dense: Tensor) -> bool:
    offset = tensor.data_ptr() - dense.data_ptr()
    return tensor.device == dense.device and 0 <= offset < dense.nbytes


def _describe(tensor: torch.Tensor) -> str:
    return f"{tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"
