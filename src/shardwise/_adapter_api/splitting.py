"""Tensor, context and expert parallelism."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from shardwise._comm.world import current_mesh
from shardwise._layout.ownership import Ownership
from shardwise._params.splitting import require_splittable, split_as
from shardwise._tensor import calls
from shardwise._tensor.example import example_call
from shardwise._tensor.parameter import SplitParameter, make_whole, split_of
from shardwise._tensor.planning import checked_dim
from shardwise._tensor.split import Split
from shardwise._torch.autograd import in_backward
from shardwise._torch.subclasses import set_class


def any_split(params: Iterable[Tensor]) -> bool:
    """Also inside `gathered`."""
    return any(map(split_of, params))


def has_example_inputs(module: nn.Module) -> bool:
    """Whether `tensor_parallel` can trace it without being given inputs."""
    return example_call(module, None) is not None


def in_forward_or_backward() -> bool:
    return bool(calls.running() or in_backward())


def split_again(
    param: nn.Parameter, dim: int, ranks: int, kind: type[SplitParameter], fallback: type[Any]
) -> None:
    """Split it, split already or not. Its class becomes `kind`, or `fallback` if that fails."""
    dim = checked_dim(param, dim, "The parameter")
    if isinstance(param, SplitParameter):
        make_whole(param)
    set_class(param, nn.Parameter)
    try:
        require_splittable(param, "The parameter")
        group = current_mesh().tensor(ranks)
        split_as(
            param,
            Split(group, dim, Ownership.chunked(param.shape[dim], ranks)),
            current_mesh(),
            kind,
        )
    finally:
        if not split_of(param):
            set_class(param, fallback)
