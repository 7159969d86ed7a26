"""Experts that the model calls one at a time, from a loop of its own.

Note [Rounds]
While the module with the loop runs, each use of an expert is a round. Every rank says which rank is
to compute what on which of its tensors; these travel there, and the results come back. A rank whose
loop has ended goes on serving until all have. A link runs through the rounds and into the module's
outputs, so that backward takes all of them in reverse on every rank, also those it only served.
"""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from shardwise._comm.group import Group
from shardwise._errors import DivergenceError, ShardwiseError
from shardwise._experts.dispatch import Mark
from shardwise._experts.layer import Forward
from shardwise._experts.local import expert_params, is_whole, own_share, swapped, unsharded
from shardwise._log import warn_once
from shardwise._memory.elements import as_bytes
from shardwise._tensor.collectives import TypedFunction, tracked
from shardwise._tensor.parameter import local_param
from shardwise._tensor.tensor import SplitTensor, whole_of
from shardwise._torch.tensors import leaves, map_only

_ALIGNMENT = 16  # bytes


class Job(Protocol):
    """What an owner is asked to compute. It is pickled."""

    def __call__(self, rounds: "Rounds", *args: Any, **kwargs: Any) -> Any: ...


@dataclass(frozen=True)
class _Spec:
    """Stands for a tensor in a message."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    tracked: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "_Spec":
        return cls(tuple(tensor.shape), tensor.dtype, tracked(tensor))

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


class _Request(NamedTuple):
    owner: int
    job: Job
    arguments: Any  # with a `_Spec` for each tensor
    has_gradients: bool


_Parcels = list[tuple[int, _Spec]]  # in the order of the ranks that they go to or come from


def _parcels(by_rank: dict[int, Any]) -> _Parcels:
    found = ((rank, each) for rank in sorted(by_rank) for each in leaves(by_rank[rank]))
    return [(rank, each) for rank, each in found if isinstance(each, _Spec)]


def _move(
    group: Group, label: str, like: Tensor, sent: _Parcels, tensors: Any, coming: _Parcels
) -> list[Tensor]:
    """One all-to-all for tensors of any shapes and dtypes."""
    buffers, sizes, places = [], [], []
    for parcels in coming, sent:
        lengths = [spec.nbytes + -spec.nbytes % _ALIGNMENT for _, spec in parcels]
        buffers.append(buffer := like.new_zeros(sum(lengths), dtype=torch.uint8))
        sizes.append(by_rank := [0] * group.size)
        for (rank, _), length in zip(parcels, lengths, strict=True):
            by_rank[rank] += length
        parts = zip(parcels, buffer.split(lengths) if lengths else (), strict=True)
        places.append([part[: spec.nbytes] for (_, spec), part in parts])
    for place, tensor in zip(places[1], tensors, strict=True):
        place.copy_(as_bytes(tensor.detach().contiguous().view(-1)))
    group.all_to_all(label, buffers[0], buffers[1], sizes[0], sizes[1]).wait()
    pairs = zip(coming, places[0], strict=True)
    return [place.view(spec.dtype).view(spec.shape).clone() for (_, spec), place in pairs]


class _Swap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        plan: tuple[Group, str, _Parcels, _Parcels, float],
        link: Tensor,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        group, label, sent, coming, _ = ctx.plan = plan
        arrived = _move(group, label, link, sent, tensors, coming)
        pairs = zip(arrived, coming, strict=True)
        ctx.mark_non_differentiable(*(each for each, (_, spec) in pairs if not spec.tracked))
        return link.clone(), *arrived

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, link: Tensor, *grads: Tensor) -> tuple[Tensor | None, ...]:
        group, label, sent, came, factor = ctx.plan
        wanted = [grad for grad, (_, spec) in zip(grads, came, strict=True) if spec.tracked]
        going, coming = ([each for each in parcels if each[1].tracked] for parcels in (came, sent))
        arrived = iter(_move(group, f"{label} in backward", link, going, wanted, coming))
        return None, link, *(next(arrived).mul_(factor) if s.tracked else None for _, s in sent)


class _FirstLink(TypedFunction):
    """Whoever wants the gradient of one of these tensors runs all rounds."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.count = len(tensors)
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, _link: Tensor) -> tuple[None, ...]:
        return (None,) * (1 + ctx.count)


class _LastLink(TypedFunction):
    """Takes what `Mark` returns; see Note [One path through backward]."""

    @staticmethod
    def forward(ctx: Any, link: Tensor) -> Tensor:
        ctx.mark = link.grad_fn
        return link.clone()

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> Tensor:
        _ = ctx.mark.saved_tensors
        return link


class Rounds:
    """One call of the module with the loop."""

    def __init__(self, loop: "Loop", params: list[nn.Parameter], inputs: object) -> None:
        self.loop, self.group, self.params, self._count = loop, loop.group, params, 0
        self.modules = list(loop.module.modules())
        self._own = list(map(local_param, params))
        given = [_plain(each) for each in leaves(inputs) if isinstance(each, Tensor)]
        self._tracks = any(map(tracked, [*given, *loop.module.parameters()]))
        anchor = torch.zeros((), device=params[0].device, requires_grad=self._tracks)
        self._link = _FirstLink.apply(anchor, *filter(tracked, [*given, *self._own]))

    def ask(self, owner: int, job: Job, *args: Any, **kwargs: Any) -> Any:
        """The result of `job(rounds, *args, **kwargs)` on the rank `owner`."""
        warn_once(
            f"{self.loop.name} uses its experts one at a time, so ranks wait for each other at "
            "each. It is faster to stack their weights in a module that takes (tokens, choices, "
            "weights)."
        )
        arguments = map_only(Tensor, lambda each: whole_of(whole_of(each)), (args, kwargs))
        specs = map_only(Tensor, _Spec.of, arguments)
        return self._round(_Request(owner, job, specs, torch.is_grad_enabled()), arguments)[0]

    def finish(self, output: Any) -> Any:
        while self._round(None, None):
            pass
        if not (self._count and self._tracks):
            return output
        link, tied = _LastLink.apply(Mark.apply(self._link, self._link.detach(), *self._own)), []

        def tie(tensor: Tensor) -> Tensor:
            if not (tensor.is_floating_point() and tensor.device == link.device):
                return tensor
            tied.append(tensor)
            return tensor + link.to(tensor.dtype)

        output = map_only(Tensor, tie, output)
        if not tied:
            raise ShardwiseError(
                f"{self.loop.name} returns no tensor that backward could follow to its experts. "
                "Return tensors, or tuples, lists or dicts of them."
            )
        return output

    def _round(self, own: _Request | None, arguments: object) -> list[Any]:
        """The result for this rank, in a list that is empty if no rank has asked for anything."""
        group, name = self.group, self.loop.name
        replies = group.all_gather_object(f"call an expert of {name}", (own, self._tracks))
        requests, tracks = zip(*replies, strict=True)
        if not any(requests):
            return []
        if len(set(tracks)) > 1:
            raise DivergenceError(
                f"Only some ranks run {name} with gradients. They compute each other's tokens, so "
                "enter and leave torch.no_grad() on all ranks together."
            )
        self._count += 1
        asked = {rank: r for rank, r in enumerate(requests) if r and r.owner == group.rank}
        mine = {own.owner: arguments} if own else {}
        coming = {rank: request.arguments for rank, request in asked.items()}
        arrived = self._swap(f"send tokens to {name}", mine, coming, group.size)
        results, specs = {}, {}
        for rank, (args, kwargs) in arrived.items():
            first = next((each for each in leaves(args) if isinstance(each, Tensor)), None)
            self.loop.received(0 if first is None else first.shape[:-1].numel())
            with torch.set_grad_enabled(asked[rank].has_gradients), in_rounds(None):
                results[rank] = asked[rank].job(self, *args, **kwargs)
                specs[rank] = map_only(Tensor, _Spec.of, results[rank])
        answers = group.all_gather_object(f"describe the results of {name}", specs)
        coming = {own.owner: answers[own.owner][group.rank]} if own else {}
        returned = self._swap(f"send results from {name}", results, coming, 1 / group.size, specs)
        return [returned[own.owner] if own else None]

    def _swap(
        self,
        label: str,
        going: dict[int, Any],
        coming: dict[int, Any],
        factor: float,
        specs: dict[int, Any] | None = None,
    ) -> dict[int, Any]:
        """Gradients are multiplied by `factor`; see Note [The missing factor]."""
        specs = map_only(Tensor, _Spec.of, going) if specs is None else specs
        tensors = [t for rank in sorted(going) for t in leaves(going[rank]) if torch.is_tensor(t)]
        plan = self.group, label, _parcels(specs), _parcels(coming), factor
        with torch.set_grad_enabled(self._tracks):
            self._link, *arrived = _Swap.apply(plan, self._link, *tensors)  # type: ignore[no-untyped-call]
        return {rank: map_only(_Spec, lambda _: arrived.pop(0), coming[rank]) for rank in coming}


def _plain(tensor: Tensor) -> Tensor:
    return _plain(tensor.local) if isinstance(tensor, SplitTensor) else tensor


class _Thread(threading.local):
    rounds: Rounds | None = None


this_thread = _Thread()


@contextlib.contextmanager
def in_rounds(rounds: Rounds | None) -> Iterator[None]:
    before, this_thread.rounds = this_thread.rounds, rounds
    try:
        yield
    finally:
        this_thread.rounds = before


class Loop(Forward):
    """Of the module whose own code chooses among experts."""

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        params = expert_params(self.module)
        if not params or (is_whole(params) and not torch.is_grad_enabled()):
            return self.__wrapped__(*args, **kwargs)
        with unsharded(params):
            with in_rounds(rounds := Rounds(self, params, (args, kwargs))):
                output = self.__wrapped__(*args, **kwargs)
            return rounds.finish(output)


class Listed(Forward):
    """Of one expert in a list."""

    def __init__(self, module: nn.Module, name: str, group: Group, owner: int) -> None:
        super().__init__(module, name, group)
        self._owner = owner

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, rounds = self.module, this_thread.rounds
        if rounds and module in rounds.modules:
            return rounds.ask(
                self._owner, _CallExpert(rounds.modules.index(module)), *args, **kwargs
            )
        if is_whole(expert_params(module)):
            return self.__wrapped__(*args, **kwargs)
        raise ShardwiseError(
            f"{self.name} is an expert that one rank holds, and can be called only while the "
            "module that lists it runs. Call or checkpoint that module as a whole, or call the "
            "expert inside `with shardwise.gathered(model):`."
        )


class _CallExpert(NamedTuple):
    place: int  # among the modules of the loop

    def __call__(self, rounds: Rounds, *args: Any, **kwargs: Any) -> Any:
        expert = rounds.modules[self.place]
        with swapped(expert, lambda tensor, _: own_share(tensor, rounds.group.size)):
            return vars(expert)["forward"].__wrapped__(*args, **kwargs)
