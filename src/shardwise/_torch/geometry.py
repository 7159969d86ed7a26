"""Where a view lies in a tensor, so that it can be taken again from another copy of that tensor."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._torch.tensors import TensorType


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    conjugated: bool = False
    negated: bool = False

    @classmethod
    def of(cls, view: Tensor, start: int = 0) -> "Geometry":
        """`start` is the byte of the storage at which the viewed tensor begins."""
        offset = int(view.storage_offset()) - start // view.itemsize
        return cls(
            tuple(view.shape), view.stride(), offset, view.dtype, view.is_conj(), view.is_neg()
        )

    def view_of(self, whole: Tensor) -> Tensor:
        """`whole` begins where its storage does."""
        with torch.inference_mode(False):
            if self.dtype == whole.dtype:
                view = whole.as_strided(self.shape, self.strides, self.offset)
            else:
                view = whole.new_empty(0, dtype=self.dtype)
                view.set_(whole.untyped_storage(), self.offset, self.shape, self.strides)
            view = view.conj() if self.conjugated else view
            return torch._neg_view(view) if self.negated else view

    def without_storage(self, cls: type[TensorType], device: torch.device) -> TensorType:
        """An instance of a `__torch_dispatch__` subclass that shows it and has no memory."""
        return Tensor._make_wrapper_subclass(
            cls, self.shape, self.strides, self.offset, dtype=self.dtype, device=device
        )


@contextlib.contextmanager
def honouring_view_bits() -> Iterator[None]:
    """Inside `__torch_dispatch__`, operators ignore that a view is conjugated or negated."""
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with guard(keys.Conjugate, False), guard(keys.Negative, False):
        yield
