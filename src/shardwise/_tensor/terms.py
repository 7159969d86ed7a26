"""Averages the gradients that no engine will; see Note [Gradients on a context group]."""

import functools
import threading
import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._comm.group import Group
from shardwise._log import warn_once
from shardwise._tensor.collectives import reduce_from, tracked
from shardwise._torch.autograd import accumulator, backward_number, observe_gradient, will_run
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.fake import faking
from shardwise._torch.tensors import leaves


class _Pass(threading.local):
    group: Group | None = None  # while a model runs whose sequence it splits


running = _Pass()
# Say whether an engine averages a parameter's gradient. They come from the packages above.
engines: list[Callable[[Tensor], bool]] = []
_hooked = WeakIdKeyDictionary()
_returns_gradients: dict[int, bool] = {}  # whether the latest backward pass is `autograd.grad`


def in_model() -> bool:
    return running.group is not None


def average_for_model(model: nn.Module, inputs: object, group: Group) -> None:
    """Gradients leave a model through its inputs and parameters, so nothing inside needs a hook."""
    if torch.is_grad_enabled():
        for tensor in (*leaves(inputs), *model.parameters()):
            if isinstance(tensor, nn.Parameter):
                tensor = vars(tensor).get("local_tensor", tensor)
            if (type(tensor) is Tensor or isinstance(tensor, nn.Parameter)) and tracked(tensor):
                average(tensor, group)


def average(tensor: Tensor, group: Group) -> None:
    """From now on the gradient of this whole tensor is the mean of the group's terms."""
    if not faking() and tensor not in _hooked:
        param = weakref.ref(tensor) if isinstance(tensor, nn.Parameter) else lambda: None
        _hooked[tensor] = observe_gradient(tensor, functools.partial(_mean, param, group))


def stop_averaging() -> None:
    engines.clear()
    for handle in list(_hooked.values()):
        handle.remove()
    _hooked.clear()


@compiled_only_inline
def _mean(param: Callable[[], Tensor | None], group: Group, term: Tensor | None) -> Tensor | None:
    if term is None:
        return None
    if (weight := param()) is not None and not _is_returned(weight):
        if any(manages(weight) for manages in engines):
            return None
        warn_once(
            "With context parallelism, a parameter that `shard` was not given costs an all-reduce "
            "in each backward pass."
        )
    mean = reduce_from(term.to_dense() / group.size, group)
    return mean.to_sparse(term.sparse_dim()) if term.is_sparse else mean


def _is_returned(param: Tensor) -> bool:
    if (number := backward_number()) not in _returns_gradients:
        _returns_gradients.clear()
        _returns_gradients[number] = will_run(accumulator(param)) is None
    return _returns_gradients[number]
