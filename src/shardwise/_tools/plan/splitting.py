"""Splits a model without values as the first rank of a job would, and records its traffic."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import nn

from shardwise._comm.group import Group
from shardwise._comm.mesh import ContextGroup, ExpertGroup, Mesh
from shardwise._comm.replies import Replies
from shardwise._comm.transport import Then, Work
from shardwise._errors import ArgumentError
from shardwise._experts.finding import ExpertChoice, Found, find_experts
from shardwise._experts.parameter import ExpertParameter
from shardwise._experts.splitting import divide
from shardwise._params.context import split_sequence
from shardwise._tensor import entries, recent
from shardwise._tensor.example import Call, run_example
from shardwise._tensor.parameter import SplitParameter, make_split
from shardwise._tensor.planning import plan_from_trace
from shardwise._tensor.split import Split
from shardwise._tensor.tracing import Tracer
from shardwise._tools.plan.job import Transfer
from shardwise._tools.plan.quantised import parts
from shardwise._tools.plan.shapes_only import ShapesOnly
from shardwise._tools.plan.trace import Kind, Recorder
from shardwise._torch.tensors import is_norm_with_statistics


class _Peers(Group):
    """A group whose other ranks do and send the same as this first and fullest one."""

    def __init__(self, size: int, stride: int, recorder: Recorder) -> None:
        self.rank, self.size, self._stride, self._recorder = 0, size, stride, recorder

    def all_gather_object(self, label: str, payload: object = None) -> Replies:
        return Replies([payload], [(0, self.size)])

    def _issue(self, name: str, label: str, nbytes: int | None, sent: int, *arguments: Any) -> Work:
        result, own = arguments[:2]
        if not result.is_meta:  # small integers keep their values; see `ShapesOnly`
            if name == "all_reduce":
                result.copy_(own * self.size)
            elif name == "all_gather":
                result.copy_(own.repeat(self.size))
            elif name == "all_to_all":
                result.zero_()
        transfer = Transfer(sent, self.size, self._stride, name == "all_to_all")
        self._recorder.note(Kind.SEND, transfer)
        return Then(None, lambda: self._recorder.note(Kind.WAIT, transfer))


class _ContextPeers(_Peers, ContextGroup):
    pass


class _ExpertPeers(_Peers, ExpertGroup):
    pass


class Splitting:
    def __init__(self, tensor: int, context: int, expert: int, recorder: Recorder) -> None:
        self._tensor = _Peers(tensor, 1, recorder)
        self._context = _ContextPeers(context, tensor, recorder)
        self._expert = _ExpertPeers(expert, tensor * context, recorder)

    def apply(self, model: nn.Module, example: Call, experts: ExpertChoice | None) -> None:
        layers = find_experts(model, experts) if self._expert.size > 1 else []
        for layer in layers:
            _require_divisible(layer)
        if self._context.size > 1:
            no_world = cast(Mesh, SimpleNamespace(install_once=lambda *_: None))
            with ShapesOnly():
                split_sequence(model, no_world, example, guessed=False)
        if self._tensor.size > 1:
            self._split_weights(model, example, {p for layer in layers for p in layer.params})
        divide(model, layers, self._expert, lambda param, how: _split(param, how, ExpertParameter))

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
                _split(param, Split(self._tensor, dim, ownership), SplitParameter)


def _require_divisible(layer: Found) -> None:
    """What `expert_parallel` refuses. Its own check needs values."""
    modules = [module for expert, _ in layer.listed for module in expert.modules()]
    if any(map(parts, layer.params)) or any(map(is_norm_with_statistics, modules)):
        raise ArgumentError(
            f"The experts of {layer.name} are quantised or keep running statistics, so they cannot "
            "be divided. Stage 3 shards them."
        )


def _split(param: nn.Parameter, how: Split, kind: type[SplitParameter]) -> None:
    local = torch.empty(how.local_shape(param.shape), dtype=param.dtype, device="meta")
    make_split(param, nn.Parameter(local, param.requires_grad), how, kind)
