"""An output layer's weight as its forward pass saw it, for logits that are computed later.

Note [Holding the gathered weight]
At stage 3 the snapshot keeps the all-gathered buffer alive; see Note [Freeing by reference count].
So reading logits never communicates, and ranks may read them differently or not at all.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from shardwise._errors import ShardwiseError
from shardwise._params.param import ParamState, stored_param
from shardwise._tensor.collectives import TypedFunction
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.fake import is_fake
from shardwise._torch.stand_ins import assert_on_device
from shardwise._torch.tensors import ignoring_subclasses, read_data, version, view_base

_CHANGED = (
    "The output layer's weights have changed since the forward pass, and with chunked_loss=True "
    "its logits were not built then. Use the logits and run backward before the optimizer step, "
    "or keep `logits.detach().clone()`."
)


@compiled_only_inline
class Carry(TypedFunction):
    """The values of one tensor, whose gradient goes to another."""

    @staticmethod
    def forward(ctx: Any, history: Tensor, values: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


class Snapshot:
    """Forward passes with the same weights share one."""

    def __init__(self, tensor: Tensor) -> None:
        with ignoring_subclasses(), torch.inference_mode(False):
            base, values = view_base(tensor), read_data(tensor)
        self._tensor, self._base = weakref.ref(tensor), weakref.ref(base)
        self._owner = stored_param(base)
        self.sparam = self._owner if base is tensor else None  # whose bucket takes the gradient
        self._stamp = self._current_stamp()
        self._is_gathered = self._is_unsharded()
        # An alias of a whole weight would keep the step from deferring its all-gather.
        is_whole = self.sparam is not None and self.sparam.bucket.is_replicated
        self._held: Tensor | None = tensor if is_whole else values
        # A write through `.data` is counted only in a stage-3 forward pass.
        needs_sample = not (self._is_gathered or is_fake(values) or values.is_meta)
        self._sample = _sample(values) if needs_sample else None

    def _is_unsharded(self) -> bool:
        return self._owner is not None and self._owner.state is ParamState.UNSHARDED

    def _current_stamp(self) -> tuple[int, ...] | None:
        if (base := self._base()) is None:
            return None
        with ignoring_subclasses():
            writes = 0 if base.is_inference() else version(base)
        owner = self._owner
        return (writes, owner.generation, owner.assignments) if owner else (writes,)

    def is_of(self, tensor: Tensor) -> bool:
        """Only counted writes tell that a gathered copy is as good as a new one."""
        is_counted = self._is_gathered and self._is_unsharded()
        return is_counted and self._tensor() is tensor and self.release_if_stale()

    def release_if_stale(self) -> bool:
        """Returns whether it is still current."""
        if self._current_stamp() not in (None, self._stamp):
            self._held = None
        return self._held is not None

    def check(self) -> None:
        self.release_if_stale()
        values = self.values
        if self._sample is not None:
            same = (_sample(values) == self._sample).all()
            if not same.is_cpu:
                assert_on_device(same, _CHANGED)
            elif not same:
                raise ShardwiseError(_CHANGED)

    @property
    def values(self) -> Tensor:
        if self._held is None:
            raise ShardwiseError(_CHANGED)
        with ignoring_subclasses(), torch.inference_mode(False):
            return read_data(self._held)  # type: ignore[no-any-return]


def _sample(values: Tensor) -> Tensor:
    """An element of each row and of each column."""
    return torch.cat([values[:1].flatten(), values[..., :1].flatten()]).nan_to_num_()
