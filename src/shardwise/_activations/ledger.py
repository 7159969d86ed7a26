"""Counts the bytes of live activations, by storage, and knows which part of a pass saved each."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._activations.offload import HostCopy
from shardwise._activations.plain import is_plain, plain_tensors
from shardwise._activations.recompute import Call
from shardwise._torch.autograd import SavedTensorHooks, in_backward
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.fake import faking, is_fake
from shardwise._torch.replay import graph_is_retained
from shardwise._torch.tensors import (
    ignoring_subclasses,
    is_aliased,
    storage_id,
    version,
    view_base,
)


@dataclass(eq=False)
class Segment:
    """A stretch of a forward pass: a block, a layer outside the blocks, or what lies between."""

    name: str
    params: list[nn.Parameter] = field(default_factory=list)
    is_block: bool = False
    before: "Segment | None" = None
    call: Callable[[], Call | None] = lambda: None
    droppable: int = 0  # bytes that recomputing it frees until backward reaches it
    unseen: int = 0  # bytes that a checkpoint of the model's own will make in backward
    reserved: int = 0  # working memory that is known in advance
    saved: int = 0
    differentiable: int = 0  # of the saved bytes
    peaks: tuple[int, int] = (0, 0)  # by all saved tensors, and by those that get a gradient
    largest: int = 0  # saved tensor that gets a gradient
    shapes: object = None  # of a block's input and weights
    gathers: bool = True  # its weights, in backward
    on_host: list[weakref.ref["Entry"]] = field(default_factory=list)
    is_spent: bool = False  # backward has been here, and has freed what it used

    def note_saved(self, nbytes: int, requires_grad: bool) -> None:
        """Around a saved tensor, forward and backward hold what was saved up to it, and temporaries
        of its size: the gradients on both sides of an operator, and in a block one more."""
        peak = self.saved + (2 + self.is_block) * nbytes
        self.peaks = max(self.peaks[0], peak), max(self.peaks[1], peak * requires_grad)
        self.largest = max(self.largest, nbytes * requires_grad)

    @property
    def work(self) -> int:
        """By how much its peak exceeds what it has saved."""
        # A mask may be larger than any activation. But nothing in a compiled graph has a gradient.
        peak = self.peaks[2 * self.differentiable > self.saved]
        return max(peak - self.saved, self.reserved)

    @property
    def recreated(self) -> int:
        call = self.call()
        return self.unseen + (self.droppable if call and call.dropped else 0)


@dataclass(eq=False)
class Entry:
    """A storage on the device."""

    nbytes: int
    watcher: object
    first: Segment | None = None  # that saved it; backward frees it there
    last: Segment | None = None
    stays: bool = False  # the caller holds it too
    holders: list[weakref.ref["_Saved"]] = field(default_factory=list)
    copy: HostCopy | None = None


class _Saved:
    __slots__ = ("__weakref__", "entry", "geometry", "packed", "segment", "unpack_outer")

    def __init__(self, packed: Any, unpack: Callable[[Any], Tensor], segment: Segment) -> None:
        self.packed, self.unpack_outer, self.segment = packed, unpack, segment
        self.entry: Entry | None = None
        self.geometry: Any = None

    @compiled_only_inline
    def unpack(self) -> Tensor:
        segment, entry = self.segment, self.entry
        flat = entry.copy.fetch() if self.geometry and entry and entry.copy else None
        if in_backward():
            segment.is_spent = not graph_is_retained()
            for ref in segment.before.on_host if segment.before else ():
                if (earlier := ref()) and earlier.copy:
                    earlier.copy.prefetch()
        if flat is None:
            return self.unpack_outer(self.packed)
        dtype, *place = self.geometry
        return flat.new_empty(0, dtype=dtype).set_(flat.untyped_storage(), *place)


unpack = _Saved.unpack


class Ledger:
    def __init__(self, device: torch.device) -> None:
        self.entries: dict[int | None, Entry] = {}
        self.excluded: set[int | None] = set()  # storages of weights and buffers
        self._device, self._total = device, [0]
        self._stream: torch.Stream | None = None
        self._leaving: list[weakref.ref[Entry]] = []

    @property
    def total(self) -> int:
        return self._total[0]

    def note(self, tensors: Iterable[Tensor]) -> list[tuple[Tensor, Entry]]:
        """Count them for as long as they live."""
        found = []
        with ignoring_subclasses():
            for tensor in (each for outer in tensors for each in plain_tensors(outer)):
                is_weight = isinstance(view_base(tensor), nn.Parameter)
                if is_weight or tensor.device.type != self._device.type:
                    continue
                if (key := storage_id(tensor)) is not None and key not in self.excluded:
                    found.append((tensor, self.entries.get(key) or self._add(key, tensor)))
        return found

    def _add(self, key: int, tensor: Tensor) -> Entry:
        storage, entries, total = tensor.untyped_storage(), self.entries, self._total
        nbytes = storage.nbytes()

        def forget(_ref: object) -> None:
            del entries[key]
            total[0] -= nbytes

        total[0] += nbytes
        return entries.setdefault(key, Entry(nbytes, weakref.ref(storage, forget)))

    def pack(self, tensor: Tensor, segment: Segment, outer: SavedTensorHooks) -> _Saved:
        saved = _Saved(outer[0](tensor), outer[1], segment)
        for plain, entry in self.note([tensor]):
            if entry.first is None or entry.first.is_spent:
                entry.first, entry.holders = segment, []
                segment.saved += entry.nbytes
                segment.differentiable += entry.nbytes * tensor.requires_grad
            entry.last, saved.entry = segment, entry
            entry.holders.append(weakref.ref(saved))
            # The gradient of a slice has the size of the whole.
            size = entry.nbytes if tensor.requires_grad else min(plain.nbytes, entry.nbytes)
            segment.note_saved(size, tensor.requires_grad)
        return saved

    # Offload.

    def start_moving(self, segments: Iterable[Segment]) -> bool:
        """Copy to the host what the first of these segments that has anything to move has saved."""
        by_segment: dict[Segment | None, list[Entry]] = {}
        for entry in list(self.entries.values()):
            if entry.copy is None:
                by_segment.setdefault(entry.last, []).append(entry)
        for segment in segments:
            for entry in by_segment.get(segment, ()):
                if held := _held_alone(entry):
                    self._stream = self._stream or torch.Stream(self._device)
                    entry.copy = HostCopy(held[0][1], self._stream)
                    for saved, tensor in held:
                        place = tensor.storage_offset(), tensor.shape, tensor.stride()
                        saved.packed, saved.geometry = None, (tensor.dtype, *place)
                    segment.on_host.append(weakref.ref(entry))
                    self._leaving.append(weakref.ref(entry))
            if self._leaving:
                return True
        return False

    def finish_moving(self) -> bool:
        leaving, self._leaving = self._leaving, []
        for ref in leaving:
            if (entry := ref()) and entry.copy:
                entry.copy.free_device()
        return bool(leaving)


def _held_alone(entry: Entry) -> list[tuple[_Saved, Tensor]]:
    """The saved tensors in a storage, if nothing else uses it and they can be rebuilt."""
    held = []
    for saved in filter(None, (ref() for ref in entry.holders)):
        match saved.packed:  # anything else comes from hooks of the user's
            case (tensor, int(saved_version)) if is_plain(tensor):
                if version(tensor) != saved_version or tensor.is_conj() or tensor.is_neg():
                    return []
                held.append((saved, tensor))
    if held and is_fake(held[0][1]) != faking():  # a traced pass has a few real indices
        return []
    return held if held and entry.nbytes and not is_aliased(held[0][1], len(held) - 1) else []
