"""Lets a rank that has run fewer forward passes serve the others before it waits for them.

Note [Serving before the program waits]
A rank serves other ranks' gathers only while it is inside Shardwise. One that has finished
generating or evaluating goes on to a collective of the program's, such as a sum of metrics, which
the others cannot reach without it. So `generate()` ends on all ranks together, and each blocking
collective of `torch.distributed` begins with a host exchange, if it spans the ranks that take
turns. All of those make the call, so the exchange waits for no rank that it would not.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise._comm.group import Group
from shardwise._comm.mesh import Mesh
from shardwise._comm.turns import Turns
from shardwise._comm.watchdog import activity
from shardwise._params.stage3.runtime import runtime
from shardwise._torch.autograd import in_backward

Function = Callable[..., Any]

_COLLECTIVES = (
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "all_gather_single"),
    *("all_reduce", "all_to_all", "all_to_all_single", "barrier"),
    *("broadcast", "broadcast_object_list", "gather", "gather_object", "reduce"),
    *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor"),
    *("scatter", "scatter_object_list"),
)


def serve_in_loops(mesh: Mesh, group: Group, modules: Iterable[nn.Module]) -> None:
    """For a model whose forward pass needs the ranks of `group`."""
    if group.is_fake:
        return
    for kind in {base for each in set(map(type, modules)) for base in each.__mro__}:
        if inspect.isfunction(vars(kind).get("generate")):
            mesh.install_once((kind, "generate"), functools.partial(_wrap, kind, "generate", _span))
    serving = functools.partial(_serving_first, group)
    for name in _COLLECTIVES:
        if hasattr(dist, name) and group is mesh.sharding():
            mesh.install_once((dist, name), functools.partial(_wrap, dist, name, serving))


def _wrap(owner: object, name: str, wrapping: Callable[[Function], Function]) -> Callable[[], None]:
    original = getattr(owner, name)
    setattr(owner, name, wrapper := functools.wraps(original)(wrapping(original)))

    def undo() -> None:
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)

    return undo


def _span(generate: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return generate(*args, **kwargs)
        with Turns.span():
            return generate(*args, **kwargs)

    return wrapper


def _serving_first(group: Group, collective: Function) -> Function:
    names = list(inspect.signature(collective).parameters)
    ranks = set(dist.get_process_group_ranks(group.with_replicas.process_group))

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and group.is_usable:
            given = dict(zip(names, args, strict=False)) | kwargs
            if not given.get("async_op") and _spans(given.get("group"), ranks):
                _serve(group, f"torch.distributed.{collective.__name__}")
        return collective(*args, **kwargs)

    return wrapper


def _serve(group: Group, label: str) -> None:
    turns = group.with_replicas.server
    assert isinstance(turns, Turns)
    if turns.owes_end if in_backward() else runtime.in_forward():
        turns.pause(label)
    elif not in_backward() and threading.current_thread() is activity.process.training_thread:
        group.serve_others(label)


def _spans(group: object, ranks: set[int]) -> bool:
    if (mesh := Mesh.latest) is None or mesh.default_group is not dist.group.WORLD:
        return False
    if isinstance(group, dist.ProcessGroup):
        return ranks.issubset(dist.get_process_group_ranks(group))
    return group is None
