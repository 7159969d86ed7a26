"""Splits a model without values as the first rank of a job would, and counts its traffic."""

import contextlib
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import cast

import torch
from torch import Tensor, nn

from shardwise._comm.group import Group
from shardwise._comm.mesh import ContextGroup, ExpertGroup, Mesh
from shardwise._comm.replies import Replies
from shardwise._comm.transport import Then, Work
from shardwise._experts.finding import Found, find_experts
from shardwise._experts.parameter import ExpertParameter
from shardwise._experts.rounds import Loop
from shardwise._experts.stacked import Stacked
from shardwise._layout.ownership import Ownership
from shardwise._params.context import split_sequence
from shardwise._tensor import entries, recent
from shardwise._tensor.example import Call, run_example
from shardwise._tensor.parameter import SplitParameter, make_split
from shardwise._tensor.planning import plan_from_trace
from shardwise._tensor.split import Split
from shardwise._tensor.tracing import Tracer
from shardwise._tools.plan.quantised import parts
from shardwise._tools.plan.shapes_only import ShapesOnly


class _Peers:
    """Stands for a group whose other ranks do and send the same as this first and fullest one."""

    rank = 0

    def __init__(self, size: int) -> None:
        self.size = size
        self.bytes_sent = self.collectives = 0

    def _count(self, nbytes: int) -> Work:
        self.bytes_sent += nbytes
        self.collectives += 1
        return Then(None)

    def all_gather_object(self, label: str, payload: object = None) -> Replies:
        return Replies([payload], [(0, self.size)])

    def all_reduce(self, label: str, total: Tensor, tensor: Tensor) -> Work:
        if not total.is_meta:  # small integers keep their values; see `ShapesOnly`
            total.copy_(tensor * self.size)
        return self._count(2 * tensor.nbytes * (self.size - 1) // self.size)

    def all_gather(self, label: str, full: Tensor, shard: Tensor) -> Work:
        if not full.is_meta:
            full.copy_(shard.repeat(self.size))
        return self._count(full.nbytes - shard.nbytes)

    def all_to_all(
        self,
        label: str,
        received: Tensor,
        sent: Tensor,
        received_sizes: Sequence[int],
        sent_sizes: Sequence[int],
    ) -> Work:
        if not received.is_meta:
            received.zero_()
        return self._count(sent.nbytes - sent_sizes[0] * sent.itemsize)

    def stack(self, label: str, tensor: Tensor) -> Tensor:
        self._count(tensor.nbytes * (self.size - 1))
        return torch.stack([tensor] * self.size)


class _ContextPeers(_Peers, ContextGroup):
    pass


class _ExpertPeers(_Peers, ExpertGroup):
    pass


class Splitting:
    def __init__(self, tensor: int, context: int, expert: int) -> None:
        self._tensor, self._context = _Peers(tensor), _ContextPeers(context)
        self._expert = _ExpertPeers(expert)

    @property
    def bytes_sent(self) -> tuple[int, int, int]:
        """Within the tensor-, context- and expert-parallel group."""
        return self._tensor.bytes_sent, self._context.bytes_sent, self._expert.bytes_sent

    @property
    def collectives(self) -> int:
        return self._tensor.collectives + self._context.collectives + self._expert.collectives

    def apply(self, model: nn.Module, example: Call) -> None:
        layers = find_experts(model, None) if self._expert.size > 1 else []
        if self._context.size > 1:
            no_world = cast(Mesh, SimpleNamespace(install_once=lambda *_: None))
            with ShapesOnly():
                split_sequence(model, no_world, example, guessed=False)
        if self._tensor.size > 1:
            self._split_weights(model, example, {p for layer in layers for p in layer.params})
        for layer in layers:
            self._divide(layer)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around forward and backward. It does what a world's global hooks would."""
        with contextlib.ExitStack() as stack:
            if self._context.size > 1:
                entries.begin(self._context, ())
                stack.callback(entries.end)
                stack.callback(recent.forget)
            yield

    def _split_weights(self, model: nn.Module, call: Call, experts: set[nn.Parameter]) -> None:
        with ShapesOnly(), torch.no_grad(), Tracer() as tracer:
            run_example(model, call)
        for param, (dim, ownership) in plan_from_trace(model, tracer, self._tensor.size).items():
            if param not in experts and not parts(param):
                _split(param, Split(cast(Group, self._tensor), dim, ownership), SplitParameter)

    def _divide(self, layer: Found) -> None:
        split = Split(self._expert, 0, Ownership.balanced(layer.size, self._expert.size))
        for param in layer.stacked:
            if not isinstance(param, ExpertParameter):  # layers may share their experts
                _split(param, split, ExpertParameter)
        if module := layer.module:
            vars(module)["forward"] = Stacked(module, layer.name, split, not layer.loops)
        for loop in layer.loops:
            vars(loop)["forward"] = Loop(loop, layer.name, self._expert)


def _split(param: nn.Parameter, how: Split, kind: type[SplitParameter]) -> None:
    local = torch.empty(how.local_shape(param.shape), dtype=param.dtype, device="meta")
    make_split(param, nn.Parameter(local, param.requires_grad), how, kind)
