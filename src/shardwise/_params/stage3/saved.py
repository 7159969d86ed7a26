"""How backward gets the weights that forward has released.

Note [Saving a place instead of a weight]
While a module runs, a saved-tensor hook stores where a weight lies instead of the weight. When
backward unpacks it, the unit is gathered again. This needs no knowledge of a module's outputs,
and works for any graph. All other tensors go to the hooks that were there before, such as those
of activation checkpointing. A compiled graph saves transposes of weights that no longer name their
base, so a weight is also recognised by its memory.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._errors import ShardwiseError
from shardwise._params.param import ShardedParam, stored_param
from shardwise._params.stage3.prefetch import cache
from shardwise._params.stage3.unit import ShardedBucket, Unit, unsharded_param_under
from shardwise._tensor import collectives
from shardwise._tensor.parameter import SplitParameter
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import whole_of
from shardwise._torch.autograd import AfterBackward, SavedTensorHooks, in_backward
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.tensors import ignoring_subclasses, version, view_base


class Trace:
    """The units of one forward pass, in the order of their first use."""

    def __init__(self) -> None:
        self.units: list[Unit] = []
        self._seen: set[Unit] = set()

    def add(self, unit: Unit) -> None:
        if unit not in self._seen:
            self._seen.add(unit)
            self.units.append(unit)

    def now(self) -> "Moment":
        return Moment(self, len(self.units))


class Moment(NamedTuple):
    trace: Trace
    units_used: int


class BackwardProgress:
    """Tells engines which units backward has left behind.

    Autograd runs later operations first. Once it asks for a weight saved at some moment, the
    units first used after that moment have their gradients. Every rank finds that out between the
    same two gathers, which the arrival of gradients does not promise.
    """

    _current: "BackwardProgress | None" = None

    def __init__(self) -> None:
        self._remaining: dict[Trace, int] = {}
        self._latest: Moment | None = None
        self._end = AfterBackward(self._finish)
        cache.restart()

    @classmethod
    def current(cls) -> "BackwardProgress":
        if cls._current is None or cls._current._end.failed:
            cls._current = cls()
        return cls._current

    def reach(self, moment: Moment) -> None:
        if moment == self._latest:  # as for all but the first weight of a block
            return
        if self._latest is not None and self._latest.trace is not moment.trace:
            self._pass(Moment(self._latest.trace, 0))
        self._latest = moment
        self._pass(moment)

    def _pass(self, moment: Moment) -> None:
        trace, used = moment
        remaining = self._remaining.get(trace, len(trace.units))
        self._remaining[trace] = min(remaining, used)
        for unit in reversed(trace.units[used:remaining]):
            if unit.communicates and (engine := unit.buckets[0].engine()):
                engine.backward_passed(unit.buckets[::-1])

    def _finish(self) -> None:
        BackwardProgress._current = None
        cache.clear()


@dataclass(slots=True)
class _SavedWeight:
    sparam: ShardedParam
    generation: int
    geometry: tuple[Any, Any, int] | None  # of a view; None for the parameter itself
    moment: Moment | None
    param: Tensor  # keeps the slices, if the model is discarded before backward

    def unpack(self) -> Tensor:
        sparam, bucket = self.sparam, self.sparam.bucket
        assert isinstance(bucket, ShardedBucket)
        if sparam.generation != self.generation or bucket.unit.retired:
            raise _modified(sparam.name)
        progress = BackwardProgress.current() if in_backward() else None
        cache.need(bucket.unit)
        if progress and self.moment:
            progress.reach(self.moment)
        whole = bucket.whole()
        return whole.as_strided(*self.geometry) if self.geometry else sparam.in_bucket(whole)


@dataclass(slots=True)
class _SavedSplit:
    """A split parameter that a custom function saves. Backward makes it whole again."""

    split: Split
    part: object  # as saved


class WeightHooks(torch.autograd.graph.saved_tensors_hooks):
    def __init__(self, trace: Trace | None, outer: SavedTensorHooks | None) -> None:
        """`trace` is None while backward recomputes a forward pass."""
        super().__init__(_Saver(trace, outer), _Unpacker(outer))

    @staticmethod
    def made(hooks: SavedTensorHooks | None) -> bool:
        return hooks is not None and isinstance(hooks[0], _Saver)


@dataclass(slots=True)
class _Saver:
    trace: Trace | None
    outer: SavedTensorHooks | None

    @compiled_only_inline
    def __call__(self, tensor: Tensor) -> object:
        if isinstance(tensor, SplitParameter):
            return _SavedSplit(tensor.sharding, self(tensor.part))
        with ignoring_subclasses():
            sparam = stored_param(view_base(tensor)) or unsharded_param_under(tensor)
            if sparam and isinstance(bucket := sparam.bucket, ShardedBucket):
                in_bucket = not sparam.gathered and not bucket.unit.was_replaced(sparam)
                if in_bucket and tensor.dtype == bucket.dtype and not tensor.is_conj():
                    sparam.saved, view = True, tensor is not sparam.param
                    geometry = (
                        (tensor.shape, tensor.stride(), int(tensor.storage_offset()))
                        if view
                        else None
                    )
                    moment = self.trace.now() if self.trace else bucket.unit.last_use
                    return _SavedWeight(sparam, sparam.generation, geometry, moment, sparam.param)
                # The parameter object will hold a placeholder by the time backward runs.
                tensor = tensor.data
        if self.outer:
            return self.outer[0](tensor)
        return tensor.detach(), version(tensor)


@dataclass(slots=True)
class _Unpacker:
    outer: SavedTensorHooks | None

    @compiled_only_inline
    def __call__(self, saved: Any) -> Tensor:
        if isinstance(saved, _SavedWeight):
            return saved.unpack()
        if isinstance(saved, _SavedSplit):
            return collectives.join(self(saved.part), saved.split)
        if self.outer:
            return self.outer[1](saved)
        tensor: Tensor = saved[0]
        if version(tensor) != saved[1]:  # torch skips its own check under hooks
            raise _modified(f"a tensor of shape {tuple(tensor.shape)}")
        return whole_of(tensor)  # autograd would strip a split tensor of its part


def _modified(what: str) -> ShardwiseError:
    return ShardwiseError(
        f"Backward needs {what}, which has been modified by an inplace operation or an optimizer "
        "step since the forward pass. Run backward before changing it."
    )
