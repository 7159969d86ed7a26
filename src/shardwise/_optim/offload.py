"""The update strategies for offload: masters and state are in a store, and stepped on the host.

A step goes through them a window at a time, while the next window's gradients are on their way.
"""

import contextlib
import itertools
import mmap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from shardwise._comm.group import Group
from shardwise._errors import ArgumentError
from shardwise._layout.buckets import aligned, pack
from shardwise._log import warn_once
from shardwise._memory.elements import master_dtype
from shardwise._offload.disk import DiskStore
from shardwise._offload.store import HOST, Store
from shardwise._optim.elementwise import ELEMENTWISE, ElementwiseUpdate, Window, WindowStep
from shardwise._optim.functional_step import FunctionalStep
from shardwise._optim.state_view import has_elements
from shardwise._optim.swap import State, Tensors, with_wrapped
from shardwise._optim.whole_tensor import TENSORWISE, WholeTensorUpdate
from shardwise._params.build import Placement
from shardwise._params.param import ShardedParam, stored_tensors
from shardwise._settings import Settings
from shardwise._torch.tensors import is_aliased, leaves

Spans = dict[ShardedParam, slice]  # of local shards


class _Download:
    """Tensors on their way to the host. The host waits once, for these alone."""

    def __init__(self, store: Store, grads: Tensors, factor: Tensor | None) -> None:
        def start(tensor: Tensor) -> Tensor:
            if not store.apart:
                return tensor
            landing = store.staging(tensor.numel(), tensor.dtype).view(tensor.shape)
            return landing.copy_(tensor, non_blocking=True)

        self._grads = {sparam: start(grad) for sparam, grad in grads.items()}
        self._factor = None if factor is None else start(factor)
        self._arrived = torch.get_device_module(store.device).Event()
        self._arrived.record()

    def wait(self) -> tuple[Tensors, Tensor | None]:
        self._arrived.synchronize()
        return self._grads, self._factor


@contextlib.contextmanager
def _uploading(store: Store, spans: Spans) -> Iterator[Tensors]:
    """Host tensors to fill with the new weights."""
    weights = {
        sparam: sparam.in_shard(sparam.bucket.shard)[span]
        for sparam, span in spans.items()
        if sparam.bucket.has_master
    }
    if not store.apart:
        yield weights
        return
    staged = {sparam: store.staging(len(each), each.dtype) for sparam, each in weights.items()}
    yield staged
    for sparam, each in weights.items():
        each.copy_(staged[sparam], non_blocking=True)


def _windows(sparams: Iterable[ShardedParam], limit: int) -> Iterator[Spans]:
    """Several short local shards, or a range of a long one. Aligned cuts keep the bits."""
    spans: Spans = {}
    room = limit = aligned(limit)
    for sparam in sparams:
        start = 0
        while start < sparam.local.length:
            stop = min(sparam.local.length, start + room)
            spans[sparam] = slice(start, stop)
            room, start = room - aligned(stop - start), stop
            if not room:
                yield spans
                spans, room = {}, limit
    if spans:
        yield spans


def tensors_in(states: object) -> list[Tensor]:
    """Without counters and other single numbers, which stay in ordinary memory."""
    return [each for each in leaves(states) if isinstance(each, Tensor) and each.dim()]


def move_to_store(store: Store | None, states: object) -> None:
    """If there is one. Each tensor stays the object that its optimizer knows."""
    if store is None:
        return
    for value in leaves(states):
        if not isinstance(value, Tensor) or not value.numel():
            continue
        if not value.dim():
            if not value.is_cpu:
                value.data = value.data.cpu()
        elif store.holds(value):
            continue
        elif type(value) is Tensor and value.layout == torch.strided and not is_aliased(value):
            value.data = store.copy_of(value)
        else:
            warn_once(
                "Optimizer state that shares its memory with other tensors, or is no plain tensor, "
                "is not offloaded and stays in ordinary RAM."
            )


class OffloadedElementwise(ElementwiseUpdate):
    """An element-wise optimizer takes any range of a local shard for a parameter of its own."""

    def __init__(
        self, optimizer: Optimizer, functional: FunctionalStep | None, fuse: bool, store: Store
    ) -> None:
        super().__init__(optimizer, functional, fuse)
        self._store = store

    def _each_window(self, grads: Tensors, factor: Tensor | None, step: WindowStep) -> None:
        store, states = self._store, self.optimizer.state
        move_to_store(store, [states.get(sparam.key) for sparam in grads])
        shards = {s: _ShardState(store, s, states.get(s.key, {}), {}) for s in grads}

        def stored(spans: Spans) -> list[Tensor]:
            return [t[spans[s]] for s in spans for t in (self._master(s), *shards[s].tensors())]

        def fetch(spans: Spans) -> _Download:
            store.prefetch(stored(spans))
            return _Download(store, {s: grads[s][span] for s, span in spans.items()}, factor)

        windows = [*_windows(grads, store.window_elements), {}]
        coming = fetch(windows[0])
        for spans, following in itertools.pairwise(windows):
            arriving, coming = coming, fetch(following)
            masters = {sparam: self._master(sparam)[span] for sparam, span in spans.items()}
            with _uploading(store, spans) as weights, self._narrowed(shards, spans):
                step(Window(masters, *arriving.wait(), weights))
            store.write_behind(stored(spans))

    @contextlib.contextmanager
    def _narrowed(self, shards: "dict[ShardedParam, _ShardState]", spans: Spans) -> Iterator[None]:
        """The optimizer holds the state of these ranges in place of that of the local shards."""
        states = self.optimizer.state
        states.update({sparam.key: shards[sparam].narrow(span) for sparam, span in spans.items()})
        try:
            yield
            for sparam, span in spans.items():
                shards[sparam].keep(span, states[sparam.key])
        finally:
            for sparam in spans:
                states[sparam.key] = shards[sparam].state
                if not shards[sparam].state:
                    del states[sparam.key]


class _ShardState(NamedTuple):
    """Every range starts from the counters before the step, and the last one advances them."""

    store: Store
    sparam: ShardedParam
    state: State
    begun: State  # made in this step, and hidden from the ranges that have yet to make theirs

    def _is_sharded(self, name: str, value: Tensor) -> bool:
        """Users also keep tensors of their own in an optimizer's state, in any shape."""
        return has_elements(name, value) and value.shape == (self.sparam.local.length,)

    def tensors(self) -> list[Tensor]:
        return [v for n, v in (self.state | self.begun).items() if self._is_sharded(n, v)]

    def narrow(self, span: slice) -> State:
        def cut(name: str, value: Tensor) -> Tensor:
            if has_elements(name, value):
                return value[span] if self._is_sharded(name, value) else value
            return value if span.stop == self.sparam.local.length else value.clone()

        return {n: cut(n, v) if isinstance(v, Tensor) else v for n, v in self.state.items()}

    def keep(self, span: slice, updated: State) -> None:
        for name, value in updated.items():
            if not has_elements(name, value) or value is self.state.get(name):
                self.begun[name] = value
                continue
            whole = self.begun.get(name, self.state.get(name))
            if whole is None:
                whole = self.store.new(self.sparam.local.length, value.dtype)
            self.begun[name] = whole
            if whole[span].data_ptr() != value.data_ptr():
                whole[span].copy_(value)
        if span.stop == self.sparam.local.length:
            self.state.update(self.begun)


class OffloadedWholeTensor(WholeTensorUpdate):
    def __init__(
        self,
        optimizer: Optimizer,
        functional: FunctionalStep | None,
        group: Group,
        loads: list[int],
        store: Store,
    ) -> None:
        super().__init__(optimizer, functional, group, HOST, loads)
        # Whether stepping a few parameters at a time equals stepping all.
        self._store, self._divisible = store, bool(functional) or type(optimizer) in TENSORWISE
        if not self._divisible:
            warn_once(
                f"{type(optimizer).__name__} is stepped in one call, so for the length of a step "
                "each rank has its share of the offloaded weights, gradients and state in RAM."
            )

    def _batches(self, sparams: list[ShardedParam]) -> Iterator[list[ShardedParam]]:
        # A trainer may have moved the state to the device.
        move_to_store(self._store, self._states(sparams))
        batches = [sparams]
        if self._divisible and sparams:
            sizes = [sparam.key.shape.numel() for sparam in sparams]
            # Room for a few tensors on each rank, so that the owners work at the same time.
            limit = max(self._store.window_elements, *sizes) * self._group.size
            batches = [sparams[each.start : each.stop] for each in pack(sizes, aligned(limit))]
        self._store.prefetch(self._stored(batches[0]))
        for batch, following in zip(batches, [*batches[1:], []], strict=True):
            self._store.prefetch(self._stored(following))
            yield batch
            move_to_store(self._store, self._states(batch))
            self._store.write_behind(self._stored(batch))

    def _states(self, sparams: list[ShardedParam]) -> list[State | None]:
        return [each.state.get(s.key) for each in with_wrapped(self.optimizer) for s in sparams]

    def _stored(self, sparams: list[ShardedParam]) -> list[Tensor]:
        masters = [sparam.in_shard(sparam.bucket.master) for sparam in sparams]
        return masters + tensors_in(self._states(sparams))

    def _on_update_device(self, grads: Tensors) -> Tensors:
        return _Download(self._store, grads, None).wait()[0]

    def _round(self, sparams: list[ShardedParam]) -> None:
        with _uploading(self._store, dict.fromkeys(sparams, slice(None))) as weights:
            for sparam, weight in weights.items():
                weight.copy_(sparam.in_shard(sparam.bucket.master))


# Tensors of state with a number for each weight. Each of these options adds one.
_OPTIONS_WITH_STATE = ("momentum", "amsgrad", "centered")
_STATE_TENSORS = ELEMENTWISE | {optim.Muon: 0}


def open_store(settings: Settings, device: torch.device, peers: Group) -> Store | None:
    if settings.offload_dir is not None:
        return DiskStore(device, settings.offload_dir, peers)
    if settings.offload and device.type == "cpu":
        warn_once(
            'offload="cpu" saves no memory on ranks that compute on the CPU. offload="disk" does.'
        )
    return Store(device) if settings.offload else None


def reserve_room(
    placement: Placement, params: Iterable[nn.Parameter], optimizers: list[Optimizer]
) -> None:
    """For the masters, and for the state of torch's classes. Other state finds room as it comes."""
    if (store := placement.store) is None:
        return
    counts: dict[Tensor, int] = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups if type(optimizer) in _STATE_TENSORS else ():
            options = [name for name in _OPTIONS_WITH_STATE if name in optimizer.defaults]
            count = _STATE_TENSORS[type(optimizer)] + sum(bool(group[name]) for name in options)
            for param in (param for param in group["params"] if param.requires_grad):
                counts |= dict.fromkeys(stored_tensors(param), count)
    total = 0
    for param in filter(placement.is_trained, params):
        dtype = placement.dtype_of(param)
        has_master = master_dtype(dtype) != dtype or (store.apart and param.requires_grad)
        share = param.shape.numel() * master_dtype(dtype).itemsize // placement.group_of(param).size
        total += (counts.get(param, 0) + has_master) * (share + 2 * mmap.PAGESIZE)
    store.reserve(total)  # also nothing, which shows whether the folder can be written


def require_host_step(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        if group.get("capturable"):
            raise ArgumentError(
                "An offloaded step runs on the host and cannot be captured. Pass capturable=False."
            )
        for name, value in group.items():
            if isinstance(value, Tensor) and not value.is_cpu:
                raise ArgumentError(
                    f"An offloaded step runs on the host, and its {name} is on {value.device}. "
                    "Pass a number or a CPU tensor."
                )
