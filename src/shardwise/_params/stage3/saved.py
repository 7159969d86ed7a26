"""How backward gets the weights that forward has resharded.

Note [Saving a place instead of a weight]
While a module runs, a saved-tensor hook stores where a weight lies instead of the weight. When
backward unpacks it, the unit is all-gathered again. This needs no knowledge of a module's outputs,
and works for any graph. All other tensors go to the hooks that were there before, such as those
of activation checkpointing. A compiled graph saves transposes of weights that no longer name their
base, so a weight is also recognised by its memory.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise._errors import ShardwiseError
from shardwise._params.param import ParamState, ShardedParam, stored_param
from shardwise._params.stage3.unit import ShardedBucket, Unit
from shardwise._params.stage3.unsharded import UnshardedParameter, UnshardedView
from shardwise._tensor import collectives
from shardwise._tensor.parameter import SplitParameter
from shardwise._tensor.tensor import SplitTensor, in_context, unpacked
from shardwise._torch.autograd import SavedTensorHooks, innermost_saved_tensor_hooks
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.tensors import (
    flatten_subclass,
    ignoring_subclasses,
    unflatten_subclass,
    version,
    view_base,
)

_DENSE = frozenset({Tensor, UnshardedParameter, UnshardedView})
_Find = Callable[[Tensor], ShardedParam | None]  # the parameter in whose memory a tensor lies
_Regather = Callable[[Unit], Callable[[], None]]  # what to call before the unit is read again


@dataclass(slots=True)
class _SavedWeight:
    sparam: ShardedParam
    generation: int
    geometry: tuple[Any, Any, int] | None  # of a view; None for the parameter itself
    gather: Callable[[], None]
    param: Tensor  # keeps the shards, if the model is discarded before backward

    def unpack(self) -> Tensor:
        sparam, bucket = self.sparam, self.sparam.bucket
        assert isinstance(bucket, ShardedBucket)
        if sparam.generation != self.generation or bucket.unit.retired:
            raise _modified(sparam.name)
        self.gather()
        whole = bucket.whole()
        return whole.as_strided(*self.geometry) if self.geometry else sparam.in_bucket(whole)


@dataclass(slots=True)
class _SavedWrapper:
    """A split or quantised weight, which backward rebuilds from the tensors it is stored in."""

    inner: dict[str, object]  # as saved
    rebuild: Callable[[dict[str, Tensor]], Tensor]


class WeightHooks(torch.autograd.graph.saved_tensors_hooks):
    def __init__(self, find: _Find, regather: _Regather, outer: SavedTensorHooks | None) -> None:
        super().__init__(_Saver(find, regather, outer), _Unpacker(outer))

    @staticmethod
    def made(hooks: SavedTensorHooks | None) -> bool:
        return hooks is not None and isinstance(hooks[0], _Saver)


@dataclass(slots=True)
class _Saver:
    find: _Find
    regather: _Regather
    outer: SavedTensorHooks | None

    @compiled_only_inline
    def __call__(self, tensor: Tensor) -> object:
        if type(tensor) not in _DENSE and (wrapper := self._wrapper(tensor)):
            return wrapper
        with ignoring_subclasses():
            sparam = stored_param(view_base(tensor)) or self.find(tensor)
            if sparam and isinstance(bucket := sparam.bucket, ShardedBucket):
                apart = sparam.state is ParamState.GATHERED or bucket.unit.was_replaced(sparam)
                if not apart and tensor.dtype == bucket.dtype and not tensor.is_conj():
                    sparam.saved, param, geometry = True, sparam.param, None
                    if tensor is not param:
                        geometry = tensor.shape, tensor.stride(), int(tensor.storage_offset())
                    gather = self.regather(bucket.unit)
                    return _SavedWeight(sparam, sparam.generation, geometry, gather, param)
                # The parameter object will hold a placeholder by the time backward runs.
                tensor = tensor.data
        if self.outer:
            return self.outer[0](tensor)
        return _keep(tensor)

    def _wrapper(self, tensor: Tensor) -> _SavedWrapper | None:
        if isinstance(tensor, SplitParameter):  # a custom function saves it
            split = tensor.sharding
            return _SavedWrapper(
                {"": self(tensor.local_tensor)}, lambda t: collectives.gather_from(t[""], split)
            )
        inner, context = flatten_subclass(tensor) or ({}, None)
        if not any(isinstance(each, Tensor) and self.find(each) for each in _innermost(inner)):
            return None
        kind, layout = type(tensor), (context, tensor.shape, tensor.stride())
        saved = {name: self(each) for name, each in inner.items()}
        return _SavedWrapper(saved, lambda tensors: unflatten_subclass(kind, tensors, *layout))


@dataclass(slots=True)
class _Unpacker:
    outer: SavedTensorHooks | None

    @compiled_only_inline
    def __call__(self, saved: Any) -> Tensor:
        if isinstance(saved, _SavedWeight):
            return saved.unpack()
        if isinstance(saved, _SavedWrapper):
            return saved.rebuild({name: self(each) for name, each in saved.inner.items()})
        if self.outer:
            return self.outer[1](saved)
        tensor: Tensor = saved[0]
        if version(tensor) != saved[1]:  # torch skips its own check under hooks
            raise _modified(f"a tensor of shape {tuple(tensor.shape)}")
        # Autograd would strip a split tensor of its local tensor.
        return tensor if type(tensor) is Tensor else unpacked(tensor)


def _innermost(inner: dict[str, Any]) -> Iterator[object]:
    for each in inner.values():
        yield from _innermost(flat[0]) if (flat := flatten_subclass(each)) else [each]


def _keep(tensor: Tensor) -> tuple[Tensor, int]:
    kept = tensor.detach()
    if isinstance(kept, SplitTensor) and in_context(kept):  # for `unpacked`
        kept.requires_grad = tensor.requires_grad
    return kept, version(tensor)


def hooks_in_force() -> SavedTensorHooks:
    """The innermost saved-tensor hooks, or a pair that does what autograd does without any."""
    return innermost_saved_tensor_hooks() or (_keep, _Unpacker(None))


def _modified(what: str) -> ShardwiseError:
    return ShardwiseError(
        f"Backward needs {what}, which has been modified by an inplace operation or an optimizer "
        "step since the forward pass. Run backward before changing it."
    )
