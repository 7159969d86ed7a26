"""Lets a rank that has run fewer forward passes serve the others before it waits for them.

Note [Serving before the program waits]
A rank serves other ranks' gathers only while it is inside Shardwise. One that has finished
generating or evaluating goes on to a collective of the program's, such as a sum of metrics, which
the others cannot reach without it. So `generate()` ends on all ranks together, and each blocking
collective of `torch.distributed` that spans the ranks begins with a pause: a host exchange that
serves until all have come. That goes for one inside a pass too, as of SyncBatchNorm, since ranks
may part anywhere. Serving while the collective waits would not do: on an accelerator the gathers
would queue behind it.

Note [A pause needs no partner]
Another rank may make the same collective in a way that does not pause: asynchronous, functional,
compiled or on a thread. So a pause ends as soon as no rank can need this one before the collective.
- An asynchronous call posts a message that nobody waits for. It ends no pause for a later call.
- Any other exchange or collective of ours that meets a pause or such a message is repeated.
- A rank that waits for the collective posts nothing. The watchdog sees that it has issued what
  the pausing ranks have not, and excuses it. That takes a second, so the line pauses no more.
If the ranks are truly out of step, they then wait in different places, which the watchdog reports.
"""

import functools
import inspect
import sys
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
from shardwise._comm.watchdog.status import TORCH_PREFIX
from shardwise._log import warn_at_user_line
from shardwise._params.stage3.runtime import runtime
from shardwise._source_line import Lines, lines_of
from shardwise._torch.autograd import in_backward
from shardwise._torch.blocking import Call, before_collectives, issued_on_accelerators
from shardwise._torch.closures import Function
from shardwise._torch.collectives import discount_messages


def serve_in_loops(mesh: Mesh, group: Group, modules: Iterable[nn.Module]) -> None:
    """For a model whose forward pass needs the ranks of `group`."""
    if group.is_fake:
        return
    for kind in {base for each in set(map(type, modules)) for base in each.__mro__}:
        if _runs_when_called(vars(kind).get("generate")):
            mesh.install_once((kind, "generate"), functools.partial(_generate_in_span, kind))
    if group is mesh.sharding() and (turns := turns_of(mesh, group)):
        mesh.install_once(_Pauses, lambda: before_collectives(_Pauses(mesh, group, turns)))
        mesh.install_once(discount_messages, discount_messages)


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


class _Pauses:
    def __init__(self, mesh: Mesh, group: Group, turns: Turns) -> None:
        self._mesh, self._group, self._turns = mesh, group, turns
        self._ranks = set(dist.get_process_group_ranks(group.with_replicas.process_group))
        self._unmet: set[tuple[str, Lines]] = set()  # calls at which other ranks do not pause
        group.with_replicas.count_issued = functools.partial(issued_on_accelerators, self._ranks)

    def __call__(self, call: Call) -> None:
        if not call.includes(self._ranks):
            return
        self._group.calls += 1
        if not self._may_exchange():
            return
        in_pass = in_backward() or runtime.in_forward()
        if not call.blocks:
            if not in_pass:
                self._group.pass_by()
        elif (place := (call.name, lines_of(sys._getframe()))) not in self._unmet:
            unmet = self._group.serve_others(TORCH_PREFIX + call.name, call.timeout, "pauses")
            if not unmet:
                self._group.calls = 0
            # In a pass, the script would run on past a pause that has not counted.
            elif unmet.stalled or in_pass:
                self._unmet.add(place)
                message = (
                    f"Some ranks do not make this {call.name} as a blocking call of "
                    "torch.distributed, so from now on no rank serves others' gathers there. If "
                    "ranks run different modules before it, put a barrier() first."
                )
                warn_at_user_line(place, message, any_rank=True)

    def _may_exchange(self) -> bool:
        turns, is_live = self._turns, self._mesh.default_group is dist.group.WORLD
        if turns.is_inside or not (is_live and self._group.is_usable):
            return False
        if in_backward():
            return turns.has_run and not turns.stands_aside
        is_own_thread = threading.current_thread() is turns.thread and not turns.runs_elsewhere
        return is_own_thread or runtime.in_forward()
