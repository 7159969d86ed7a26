"""Lets a rank that has run fewer forward passes serve the others before it waits for them.

Note [Serving before the program waits]
A rank serves other ranks' gathers only while it is inside Shardwise. One that has finished
generating or evaluating goes on to a collective of the program's, such as a sum of metrics, which
the others cannot reach without it. So `generate()` ends on all ranks together, and each blocking
collective of `torch.distributed` begins with a host exchange, if it spans the ranks that take
turns. All of those make the call, so the exchange waits for no rank that it would not. All must
also decide alike whether to exchange, so that depends only on the call and on what votes have told.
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
from shardwise._comm.spans import span
from shardwise._comm.turns import Turns, turns_of
from shardwise._params.stage3.runtime import runtime
from shardwise._torch.autograd import in_backward
from shardwise._torch.blocking import Call, before_blocking
from shardwise._torch.closures import Function


def serve_in_loops(mesh: Mesh, group: Group, modules: Iterable[nn.Module]) -> None:
    """For a model whose forward pass needs the ranks of `group`."""
    if group.is_fake:
        return
    for kind in {base for each in set(map(type, modules)) for base in each.__mro__}:
        if _runs_when_called(vars(kind).get("generate")):
            mesh.install_once((kind, "generate"), functools.partial(_generate_in_span, kind))
    if group is mesh.sharding() and (turns := turns_of(mesh, group)):
        ranks = set(dist.get_process_group_ranks(group.with_replicas.process_group))
        serve = functools.partial(_serve, mesh, turns, ranks)
        mesh.install_once(_serve, lambda: before_blocking(serve))


def _runs_when_called(method: object) -> bool:
    lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    return inspect.isfunction(method) and not any(is_kind(method) for is_kind in lazy)


def _generate_in_span(kind: Any) -> Callable[[], None]:
    generate: Function = kind.generate

    @functools.wraps(generate)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return generate(*args, **kwargs)
        with span():
            return generate(*args, **kwargs)

    def undo() -> None:
        if kind.generate is wrapper:
            kind.generate = generate

    kind.generate = wrapper
    return undo


def _serve(mesh: Mesh, turns: Turns, ranks: set[int], call: Call) -> None:
    if mesh.default_group is not dist.group.WORLD or not (group := mesh.sharding()).is_usable:
        return
    if not call.includes(ranks):
        return
    label = f"torch.distributed.{call.name}"
    if turns.owes_end if in_backward() else runtime.in_forward():
        turns.pause(label)
    elif not (in_backward() or turns.runs_elsewhere) and threading.current_thread() is turns.thread:
        group.serve_others(label, patience=call.timeout)
