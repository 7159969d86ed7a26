"""Intercepts the collectives of `torch.distributed`, which have no hook."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from shardwise._torch.closures import Function, Nesting, wrap_body
from shardwise._torch.communicators import is_twin
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.distributed import backends_of

_NAMES = (
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "all_gather_single"),
    *("all_reduce", "all_to_all", "all_to_all_single", "barrier"),
    *("broadcast", "broadcast_object_list", "gather", "gather_object", "reduce"),
    *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor"),
    *("scatter", "scatter_object_list"),
)


class Call(NamedTuple):
    name: str
    group: Any  # as it was given
    own_timeout: timedelta | None
    blocks: bool

    def includes(self, ranks: set[int]) -> bool:
        return self.group is None or _includes(self.group, ranks)

    @property
    def timeout(self) -> float:
        """How many seconds it may wait for another rank, or 0 if its backends do not tell."""
        group: Any = self.group or dist.group.WORLD
        limits = [self.own_timeout or timedelta()]
        for backend in backends_of(group):
            with contextlib.suppress(RuntimeError, AttributeError):
                limits.append(backend.options._timeout)
        return max(limits).total_seconds()


def _includes(group: Any, ranks: set[int]) -> bool:
    """False for a group of ours or one that torch does not list, and on a rank outside it."""
    members = distributed_c10d._world.pg_group_ranks.get(group)
    return members is not None and ranks <= members.keys() and not is_twin(group)


def issued_on_accelerators(ranks: set[int]) -> int:
    """The program's collectives over all these ranks, by whatever means it has issued them."""
    total = 0
    for group in list(distributed_c10d._world.pg_group_ranks):
        for backend in backends_of(group) if _includes(group, ranks) else ():
            with contextlib.suppress(RuntimeError, AttributeError):  # a backend that does not count
                if not isinstance(backend, dist.ProcessGroupGloo):  # it counts sends too
                    total += backend._get_sequence_number_for_group()
    return total


def before_collectives(listener: Callable[[Call], None]) -> Callable[[], object]:
    """Call `listener` before each that is not compiled or nested. Returns the undo."""
    undo, wrapping = contextlib.ExitStack(), functools.partial(_announced, listener, Nesting())
    for name in _NAMES:
        if function := getattr(distributed_c10d, name, None):
            undo.callback(wrap_body(function, wrapping))
    return undo.close


def _announced(listener: Callable[[Call], None], nesting: Nesting, body: Function) -> Function:
    names = list(inspect.signature(body).parameters)

    @functools.wraps(body)
    @compiled_only_inline
    def announced(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or nesting.inside:
            return body(*args, **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        nesting.inside = True
        try:
            blocks = not given.get("async_op")
            listener(Call(body.__name__, given.get("group"), given.get("timeout"), blocks))
            return body(*args, **kwargs)
        finally:
            nesting.inside = False

    return announced
