"""`weighted`: makes the ranks' average of mean losses the mean over all their tokens.

Note [A mean over nothing]
A rank without tokens still runs backward, since others may need its shards. Its loss gets a zero
gradient, but `sum / count` turns that into 0 / 0. So hooks clear NaN from the gradients in its
graph. They clear nothing else, because another term of the loss may share those nodes. A reentrant
checkpoint builds its graph later, so in that pass the parameters' gradients are cleared as well.
A count on the device cannot be read, so there the hooks are always set, and only on the loss's
last operators.
"""

import functools
import math
import numbers
import reprlib
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.world import current_mesh, init
from shardwise._errors import ArgumentError
from shardwise._grads.arrivals import EmptyBatch
from shardwise._grads.join import followed
from shardwise._torch.autograd import never_compiled
from shardwise._torch.graph import edit_gradients, without_nan

Count = float | Tensor  # a tensor is on an accelerator

_LAST_OPERATORS = 12
_MOST_ELEMENTS = 1 << 20  # so that no hook copies the gradient of the logits


@never_compiled
def weighted(loss: Tensor, count: float | Tensor, *, total: float | Tensor | None = None) -> Tensor:
    """Scale this rank's mean loss, so that the ranks' average is the mean over all their tokens.

    Every rank calls it. It never makes the host wait for an accelerator.

    Args:
        loss: A mean over `count` tokens or samples. It may be NaN if `count` is zero.
        count: A number, or a tensor of one element.
        total: With gradient accumulation, this rank's count over all micro-batches of the step.
            The results then add up to the mean over the whole step, so do not divide them by the
            number of micro-batches. Without it, each call gives the mean over one micro-batch.
    """
    if not (isinstance(loss, Tensor) and loss.is_floating_point() and loss.numel() == 1):
        raise ArgumentError(
            "weighted() takes a mean loss, as a floating tensor of one element, not "
            f"{_described(loss)}. Take the mean over this rank's tokens first."
        )
    count = _checked("count", count)
    total = count if total is None else _checked("total", total)
    if isinstance(count, float) and isinstance(total, float) and count > total * (1 + 1e-6):
        raise ArgumentError(
            f"weighted() got count={count:g} and total={total:g}. The total is this rank's count "
            "over all micro-batches of the step, this one included."
        )
    everyones = _sum_over_ranks(_OwnCount(total, torch.promote_types(loss.dtype, torch.float32)))
    if isinstance(count, Tensor):
        count = count.to(everyones)
    factor = (count * init().data_size / everyones).to(loss.device)

    if isinstance(count, float) and count:
        return loss * factor.to(loss.dtype)
    if isinstance(count, Tensor):
        is_empty = (count == 0).to(loss.device)
        clear = functools.partial(_without_nan_if, is_empty)
        edit_gradients(loss, clear, _LAST_OPERATORS, _MOST_ELEMENTS)
    else:
        is_empty = torch.ones((), dtype=torch.bool, device=loss.device)
        edit_gradients(loss, without_nan)
        if loss.grad_fn:
            loss.register_hook(EmptyBatch.begin)
    return loss.masked_fill(is_empty, 0) * factor.masked_fill(is_empty, 0).to(loss.dtype)


def _checked(name: str, count: Any) -> Count:
    if isinstance(count, Tensor) and count.numel() == 1 and not count.is_complex():
        if not count.is_cpu:
            return count.detach().reshape(())
        count = count.item()
    if not isinstance(count, numbers.Real) or not 0 <= float(count) < math.inf:
        raise ArgumentError(
            f"weighted() takes as its {name} one number from 0 up, not {_described(count)}. Pass "
            "how many tokens the loss averages over, such as (labels != -100).sum()."
        )
    return float(count)


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return reprlib.repr(value)


class _OwnCount:
    def __init__(self, value: Count, dtype: torch.dtype) -> None:
        self.value, self.dtype = value, dtype

    def __reduce__(self) -> tuple[Any, ...]:
        """It is sent only to ranks that have finished inside `join()`, which have no tokens."""
        return _OwnCount, (0.0, self.dtype)


@followed
def _sum_over_ranks(own: _OwnCount) -> Tensor:
    """On the device even for a number, since another rank's count may be a tensor."""
    group = current_mesh().batch()
    value = torch.empty(1, dtype=own.dtype, device=init().device).fill_(own.value)
    if group.size == 1:
        return value[0]
    current_mesh().sharding().serve_others("weighted()")
    everyones = torch.empty_like(value)
    group.all_reduce("weighted()", everyones, value).wait()
    return everyones[0]


def _without_nan_if(is_empty: Tensor, gradient: Tensor) -> Tensor:
    return without_nan(gradient).where(is_empty.to(gradient.device), gradient)
