"""Has the rank that holds an expert compute something, whatever that rank is doing.

Note [Asking the owner]
In one turn every rank says which ranks are to run which job on which of its tensors. These travel
there, and the results come back. The owner keeps nothing. In backward it is sent the same tensors
with the results' gradients, runs the job again from the same seed, and adds to its own gradients.
So ranks need not agree on which experts they use, how often, or whether they run backward at all.
"""

import abc
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from shardwise._comm.group import Group
from shardwise._errors import ShardwiseError
from shardwise._experts.layer import Forward, Purpose
from shardwise._experts.local import is_expert
from shardwise._experts.owner import Gathered, Values, add_gradient, wants_gradients
from shardwise._memory.elements import as_bytes
from shardwise._tensor.collectives import tracked
from shardwise._tensor.parameter import local_param, split_of
from shardwise._tensor.tensor import whole_of
from shardwise._torch.random_state import random_states, seeded
from shardwise._torch.replay import AutocastStates, autocast_states, autocasting
from shardwise._torch.tensors import leaves, map_only

_ALIGNMENT = 16  # bytes
_HOST, _META = torch.device("cpu"), torch.device("meta")


class Job(Protocol):
    """What an owner is asked to compute. It is pickled."""

    def params(self, module: nn.Module) -> list[nn.Parameter]: ...
    def __call__(self, module: nn.Module, values: Values, *args: Any, **kwargs: Any) -> Any: ...


class Ask(NamedTuple):
    job: Job
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None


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
    job: Job
    arguments: Any  # with a `_Spec` for each tensor
    seed: int
    autocast: AutocastStates
    gradients: tuple[_Spec, ...] | None = None  # of the floating results, in backward
    trains: bool = False  # the weights' gradients are wanted too


class _Answer(NamedTuple):
    results: Any  # with a `_Spec` for each tensor
    drew_numbers: bool = False
    error: str = ""


def _specs(value: object) -> list[_Spec]:
    return [each for each in leaves(value) if isinstance(each, _Spec)]


def _tensors(value: object) -> list[Tensor]:
    return [each for each in leaves(value) if isinstance(each, Tensor)]


def _filled(value: object, tensors: Iterator[Tensor]) -> Any:
    return map_only(_Spec, lambda _: next(tensors), value)


def _move(
    group: Group, label: str, device: torch.device, going: dict[int, Any], coming: dict[int, Any]
) -> dict[int, Any]:
    """One all-to-all for nested tensors of any shapes and dtypes. `coming` has their specs."""
    buffers, sizes, places = [], [], []
    for by_rank in coming, map_only(Tensor, _Spec.of, going):
        specs = [_specs(by_rank.get(rank)) for rank in range(group.size)]
        lengths = [[spec.nbytes + -spec.nbytes % _ALIGNMENT for spec in each] for each in specs]
        sizes.append(list(map(sum, lengths)))
        buffers.append(buffer := torch.zeros(sum(sizes[-1]), dtype=torch.uint8, device=device))
        parts = zip(_specs(specs), buffer.split([*leaves(lengths), 0]), strict=False)
        places.append([(part[: spec.nbytes], spec) for spec, part in parts])
    sent = _tensors([going[rank] for rank in sorted(going)])
    for (place, _), tensor in zip(places[1], sent, strict=True):
        place.copy_(as_bytes(tensor.detach().contiguous().view(-1)))
    group.all_to_all(label, buffers[0], buffers[1], sizes[0], sizes[1]).wait()
    arrived = (place.view(spec.dtype).view(spec.shape).clone() for place, spec in places[0])
    return {rank: _filled(coming[rank], arrived) for rank in sorted(coming)}


class Asking(Forward):
    """Of a module whose experts can be asked for."""

    def __init__(self, module: nn.Module, name: str, group: Group) -> None:
        super().__init__(module, name, group)
        self.gathered = Gathered()  # the layers of a model may share one

    @abc.abstractmethod
    def served_params(self) -> list[nn.Parameter]:
        """All that a job may use."""

    def ask(self, asks: dict[int, Ask], trains: bool | None = None, keep: object = None) -> Any:
        """The result of each rank's job, by rank. `keep` lives as long as the graph."""
        asks, device = dict(sorted(asks.items())), self.served_params()[0].device
        arguments = {rank: (each.args, each.kwargs or {}) for rank, each in asks.items()}
        arguments = map_only(Tensor, lambda each: whole_of(whole_of(each)), arguments)
        with seeded(_HOST, None, ["cpu"]):  # only a job that draws numbers moves the generator on
            seed = int(torch.randint(2**31, (), device="cpu"))
        specs, autocast = map_only(Tensor, _Spec.of, arguments), autocast_states(device)
        requests = {r: _Request(asks[r].job, specs[r], seed + r, autocast) for r in asks}
        used = (
            local_param(param) for each in asks.values() for param in each.job.params(self.module)
        )
        call = _Call(self, requests, list(filter(tracked, dict.fromkeys(used))), trains, keep)
        results = _Remote.apply(
            call, *_tensors(arguments), *(call.params if trains is None else ())
        )  # type: ignore[no-untyped-call]
        return _filled(call.results, iter(results))

    def serve(self, purpose: int) -> None:
        if purpose == Purpose.ASK:
            self.exchange({}, {})
        else:
            super().serve(purpose)

    def _exchange(self, purpose: Purpose, has_come: bool, message: object) -> list[Any]:
        self.gathered.clear()  # here every rank does
        return super()._exchange(purpose, has_come, message)

    def exchange(self, requests: dict[int, _Request], going: dict[int, Any]) -> dict[int, Any]:
        """In a turn: sends this rank's requests with their tensors, and answers the others'."""
        group, params = self.group, self.served_params()
        if params[0].is_meta:
            return self._without_values(requests, going)
        values, device = self.gathered.values_of(params), params[0].device
        everyones = group.all_gather_object(f"ask the experts of {self.name}", requests)
        if not any(everyones):
            return {}
        asked = {
            rank: each[group.rank] for rank, each in enumerate(everyones) if group.rank in each
        }
        coming = {rank: (each.arguments, each.gradients) for rank, each in asked.items()}
        arrived = _move(group, f"send tokens to {self.name}", device, going, coming)
        results, answers = {}, {}
        for rank, request in asked.items():
            try:
                results[rank], drew = self._answer(request, values, device, *arrived[rank])
                answers[rank] = _Answer(map_only(Tensor, _Spec.of, results[rank]), drew)
            except Exception as error:
                answers[rank] = _Answer(None, error=f"{type(error).__name__}: {error}")
        replies = group.all_gather_object(f"hear the experts of {self.name}", answers)
        for owner, each in enumerate(replies):
            for text in filter(None, (answer.error for answer in each.values())):
                raise ShardwiseError(f"An expert of {self.name} on rank {owner} raised {text}")
        own = {owner: replies[owner][group.rank] for owner in requests}
        if any(answer.drew_numbers for answer in own.values()):
            torch.rand((), device="cpu")
        coming = {owner: answer.results for owner, answer in own.items()}
        return _move(group, f"send results from {self.name}", device, results, coming)

    def _without_values(
        self, requests: dict[int, _Request], going: dict[int, Any]
    ) -> dict[int, Any]:
        """For `plan`. A rank is taken to be asked as much as it asks, so it answers itself."""

        def values(owner: int, param: Tensor) -> Tensor:
            shape = split.local_shape(param.shape, owner) if (split := split_of(param)) else None
            return torch.empty(shape or param.shape, dtype=param.dtype, device=_META)

        results = {}
        for owner, request in requests.items():
            request = request._replace(trains=request.trains and owner == self.group.rank)
            held = functools.partial(values, owner)
            given = (going[owner], None) if request.gradients is None else going[owner]
            results[owner], _ = self._answer(request, held, _HOST, *given)
        for tensors in going, results:
            _move(self.group, self.name, _META, tensors, {})
        return results

    def _answer(
        self, request: _Request, values: Values, device: torch.device, arguments: Any, grads: Any
    ) -> tuple[Any, bool]:
        """The job's results or its arguments' gradients, and whether it drew random numbers."""
        pairs = zip(_tensors(arguments), _specs(request.arguments), strict=True)
        inputs = [
            each.requires_grad_() for each, spec in pairs if spec.tracked and grads is not None
        ]
        weights: dict[Tensor, Tensor] = {}

        def leaf(param: Tensor) -> Tensor:
            if param not in weights:
                weights[param] = values(param).requires_grad_(
                    request.trains and param.requires_grad
                )
            return weights[param]

        with contextlib.ExitStack() as stack:
            stack.enter_context(seeded(device, request.seed, kinds := ["cpu", device.type]))
            stack.enter_context(autocasting(request.autocast))
            stack.enter_context(torch.set_grad_enabled(grads is not None))
            # Not the hooks of a checkpoint that this rank may be in.
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)
            )
            before = random_states(device, kinds)
            results = request.job(self.module, leaf, *arguments[0], **arguments[1])
            after = random_states(device, kinds)
        if grads is None:
            self.received(sum(each.shape[:-1].numel() for each in _tensors(arguments)[:1]))
            return results, not all(map(torch.equal, before.values(), after.values()))
        outputs = zip(filter(torch.is_floating_point, _tensors(results)), grads, strict=True)
        trained = {param: each for param, each in weights.items() if each.requires_grad}
        found = gradients([*outputs], [*inputs, *trained.values()])
        for param, grad in zip(trained, found[len(inputs) :], strict=True):
            if grad is not None:  # see Note [The missing factor]
                add_gradient(
                    local_param(param), grad / (self.group.size if is_expert(param) else 1)
                )
        return found[: len(inputs)], False


def gradients(outputs: list[tuple[Tensor, Tensor]], inputs: list[Tensor]) -> list[Tensor | None]:
    """Each output comes with its gradient. It may not depend on any input."""
    if not (outputs := [each for each in outputs if each[0].requires_grad]) or not inputs:
        return [None] * len(inputs)
    results, grads = zip(*outputs, strict=True)
    return list(torch.autograd.grad(results, inputs, grads, allow_unused=True))


@dataclass
class _Call:
    layer: Asking
    requests: dict[int, _Request]
    params: list[nn.Parameter]  # trainable local tensors, which may be empty on this rank
    trains: bool | None  # None leaves it to the backward pass
    keep: object
    results: Any = None  # with a `_Spec` for each tensor


class _Remote(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        going = {rank: _filled(each.arguments, given) for rank, each in call.requests.items()}
        with call.layer.turn(Purpose.ASK):
            results = call.layer.exchange(call.requests, going)
        ctx.call, call.results = call, map_only(Tensor, _Spec.of, results)
        ctx.module = call.layer.module  # other ranks may need it until backward has run
        ctx.save_for_backward(*_tensors(going))
        return tuple(_tensors(results))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        layer, saved, given = call.layer, iter(ctx.saved_tensors), iter(grads)
        trains = wants_gradients(layer.name, call.params) if call.trains is None else call.trains
        requests, going = {}, {}
        for rank, request in call.requests.items():
            pairs = zip(_specs(call.results[rank]), given, strict=False)
            own = tuple(grad for spec, grad in pairs if spec.dtype.is_floating_point)
            requests[rank] = request._replace(gradients=tuple(map(_Spec.of, own)), trains=trains)
            going[rank] = _filled(request.arguments, saved), own
        with layer.turn(Purpose.ASK):
            returned = layer.exchange(requests, going)
        found: Iterator[Tensor | None] = (grad for rank in requests for grad in returned[rank])
        specs = _specs([request.arguments for request in requests.values()])
        results = [next(found) if spec.tracked else None for spec in specs]
        return None, *results, *[None] * (len(ctx.needs_input_grad) - 1 - len(results))
