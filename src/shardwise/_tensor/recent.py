"""What a forward pass has lately cut or copied, so that it need not do so again."""

import threading
import weakref
from collections import deque

import torch
from torch import Tensor

from shardwise._tensor import terms
from shardwise._tensor.copies import Gathered
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import SplitTensor, local_of
from shardwise._torch.tensors import version, view_base


class _Recent(threading.local):
    def __init__(self) -> None:
        self.cuts: deque[tuple[weakref.ref[Tensor], object, Tensor]] = deque(maxlen=8)
        self.indexed: deque[weakref.ref[SplitTensor]] = deque(maxlen=16)
        self.copies: deque[tuple[object, Gathered]] = deque(maxlen=16)


_recent = _Recent()


def cut(whole: Tensor, split: Split) -> Tensor:
    """A constant's local tensor, only to be read. All layers save one cut of a rotary table."""
    if not whole.stride(split.dim):
        return whole.narrow(split.dim, 0, split.ownership.count(split.group.rank))
    if whole.is_inference() or not (terms.in_model() and torch.is_grad_enabled()):
        return local_of(whole, split)
    base = view_base(whole)
    key = version(whole), whole.shape, whole.stride(), whole.storage_offset(), whole.dtype, split
    for source, its_key, local in _recent.cuts:
        if source() is base and its_key == key:
            return local
    _recent.cuts.append((weakref.ref(base), key, local := local_of(whole, split)))
    return local


def was_indexed(tensor: SplitTensor) -> bool:
    """Whether this has been asked of the tensor before, as a loop over its positions does."""
    if any(each() is tensor for each in _recent.indexed):
        return True
    if terms.in_model():
        _recent.indexed.append(weakref.ref(tensor))
    return False


def copy(tensor: SplitTensor, split: Split | None) -> Gathered:
    """Resharded, or else whole."""
    key = split, torch.is_grad_enabled(), tensor.grad_fn
    for its_key, each in _recent.copies:
        if each.source is tensor and its_key == key and not each.source_edits():
            return each
    made = Gathered(tensor, split)
    if terms.in_model() and not tensor.local_tensor.is_inference():  # whose writes are not counted
        _recent.copies.append((key, made))
    return made


def forget_copies() -> None:
    _recent.indexed.clear()
    _recent.copies.clear()


def forget() -> None:
    forget_copies()
    _recent.cuts.clear()
