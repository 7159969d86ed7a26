"""Averages the gradients that no engine will; see Note [Gradients on a context group].

Note [Hooks that see a term]
A whole tensor's gradient is a term only if the tensor, or something made from it, meets a split
one. Code that is not linear in the gradient must not get a term. So it is averaged where the tensor
leaves the model, and before a custom autograd function. A hook inside the model, or on a sharded
parameter, gets a warning instead: it is often on one rank alone, which must not start a collective.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._comm.group import Group
from shardwise._log import warn_at_user_line, warn_once
from shardwise._source_line import user_line
from shardwise._tensor.collectives import reduce_from, tracked
from shardwise._tensor.whole_graph import WholeGraph, author_of, note_averaged
from shardwise._torch.autograd import (
    accumulator,
    backward_number,
    has_gradient_hooks,
    observe_gradient,
    will_run,
)
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.fake import faking
from shardwise._torch.node_order import calls_module_hooks, function_of, node_of, number_of
from shardwise._torch.tensors import leaves


class _Pass(threading.local):
    group: Group | None = None  # while a model runs whose sequence it splits
    graph: WholeGraph  # of that pass


running = _Pass()
# Say whether an engine averages a parameter's gradient. They come from the packages above.
engines: list[Callable[[Tensor], bool]] = []
_hooked = WeakIdKeyDictionary()
_returns_gradients: dict[int, bool] = {}  # whether the latest backward pass is `autograd.grad`


def in_model() -> bool:
    return running.group is not None


def begin(group: Group) -> None:
    running.group, running.graph = group, WholeGraph()


def end() -> None:
    running.group = None


def meet(whole: Tensor, group: Group) -> None:
    """A whole tensor that has a gradient is combined with a split one."""
    if not in_model():
        average(whole, group)
    elif node_of(whole) is None:
        _average_source(whole, group)  # perhaps not the model's own, as a vector that a hook adds
    elif not faking():
        found = running.graph.add(whole)
        for leaf in found.leaves:
            _average_source(leaf, group)
        for node in found.functions:
            _average_before(node, group)


def _average_before(node: Any, group: Group) -> None:
    """A custom function's backward need not be linear, unless it is ours."""
    kind, follows = function_of(node), running.graph.follows_function(number_of(node))
    if author_of(node) == "shardwise" or (calls_module_hooks(node) and not follows):
        return
    if kind and not follows:  # otherwise the gather has been logged
        warn_once(
            f"With context parallelism, each use of the autograd function {kind.__name__} on whole "
            "tensors costs an all-reduce in backward."
        )
    node.register_prehook(functools.partial(_means, group))


def _average_source(tensor: Any, group: Group) -> None:
    if isinstance(tensor, nn.Parameter):
        tensor = vars(tensor).get("local_tensor", tensor)
    if (type(tensor) is Tensor or isinstance(tensor, nn.Parameter)) and tracked(tensor):
        average(tensor, group)


def average_outputs(output: object) -> None:
    """For what a model returns whole and has also used itself, such as a latent vector."""
    if (group := running.group) is None:
        return
    for tensor in leaves(output):
        if (
            type(tensor) is Tensor
            and (node := node_of(tensor))
            and running.graph.has(number_of(node))
        ):
            average(tensor, group)


def average_for_model(model: nn.Module, inputs: object, group: Group) -> None:
    """Gradients leave a model through its inputs and parameters."""
    if torch.is_grad_enabled():
        for tensor in (*leaves(inputs), *model.parameters()):
            _average_source(tensor, group)


def average(tensor: Tensor, group: Group) -> None:
    """From now on the gradient of this whole tensor is the mean of the group's terms."""
    if not faking() and tensor not in _hooked:
        param = weakref.ref(tensor) if isinstance(tensor, nn.Parameter) else lambda: None
        _hooked[tensor] = handle = observe_gradient(tensor, functools.partial(_mean, param, group))
        note_averaged(tensor)
        hooks: Any = handle.hooks_dict_ref()
        for key in [each for each in hooks if each != handle.id]:
            hooks[key] = hooks.pop(key)  # so that they get the mean; autograd ignores `move_to_end`


def watch(tensor: object, *, is_hooked: bool = False, module_is_hooked: bool = False) -> None:
    """Inside the model: warn in backward if this is whole, has a hook by then, and gets a term."""
    if type(tensor) is not Tensor or (node := node_of(tensor)) is None or faking():
        return
    reference, number, graph = weakref.ref(tensor), number_of(node), running.graph
    line = user_line() if is_hooked else ""

    @compiled_only_inline
    def check(_grad: object) -> None:
        kept = reference()
        if not graph.has(number) or (kept is not None and kept in _hooked):
            return
        hooked_later = kept is not None and (kept.retains_grad or has_gradient_hooks(kept))
        # A module's backward hooks are on custom functions.
        if is_hooked or hooked_later or (module_is_hooked and not graph.follows_function(number)):
            remedy = "Hook a split activation, or an input or output of the model."
            _warn_of_hook("a tensor in the model that is not split", remedy, line)

    observe_gradient(tensor, check)


def _warn_of_hook(what: str, remedy: str, line: str = "") -> None:
    warn_at_user_line(
        ("hook on a term", what),
        f"With context parallelism, a gradient hook on {what} sees only this rank's term. The "
        "batch's gradient is the mean of the group's terms, so scaling and masking are right, and "
        f"clamping or logging is not. {remedy}",
        any_rank=True,
        line=line,
    )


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
            if has_gradient_hooks(weight):
                _warn_of_hook("a sharded parameter", "Read or edit param.grad after backward.")
            return None
        warn_once(
            "With context parallelism, a parameter that `shard` was not given costs an all-reduce "
            "in each backward pass."
        )
    return _mean_of(term, group)


@compiled_only_inline
def _means(group: Group, terms: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if each is None else _mean_of(each, group) for each in terms)


def _mean_of(term: Tensor, group: Group) -> Tensor:
    mean = reduce_from(term.to_dense() / group.size, group)
    return mean.to_sparse(term.sparse_dim()) if term.is_sparse else mean


def _is_returned(param: Tensor) -> bool:
    if (number := backward_number()) not in _returns_gradients:
        _returns_gradients.clear()
        _returns_gradients[number] = will_run(accumulator(param)) is None
    return _returns_gradients[number]
