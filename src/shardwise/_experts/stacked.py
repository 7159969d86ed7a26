"""Stacked experts that are called with all tokens and the router's choices, as in transformers.

The module runs once on each rank, as if it had only that rank's experts and each token that arrives
had chosen one of them. If some rank stays away, the others ask; see Note [Meeting at a layer].
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._activations.repeats import Repeats
from shardwise._errors import ShardwiseError
from shardwise._experts.asking import Ask, Asking, gradients
from shardwise._experts.attributes import Attributes, Table
from shardwise._experts.counts import Counts, History, Needs, count
from shardwise._experts.dispatch import Combine, Dispatch, Mark, Route
from shardwise._experts.finding import is_transformers
from shardwise._experts.layer import Forward, Purpose
from shardwise._experts.local import (
    divided,
    expert_params,
    is_expert,
    is_whole,
    own_share,
    part_of,
    swapped,
    unsharded,
)
from shardwise._experts.owner import (
    Values,
    parametrizations_of,
    parametrized,
    wants_gradients,
    with_values,
)
from shardwise._experts.rounds import Loop, in_loop, names_in, this_thread
from shardwise._experts.signature import Signature
from shardwise._experts.trial import Trial, Verdicts, dropouts_in
from shardwise._log import warn_once
from shardwise._tensor.collectives import tracked
from shardwise._tensor.parameter import local_param
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import ContextTensor, local_of, whole_of, wrap
from shardwise._torch.autograd import in_backward
from shardwise._torch.fake import faking
from shardwise._torch.replay import AutocastStates, autocast_states, autocasting
from shardwise._torch.tensors import leaves


class _OwnExperts(NamedTuple):
    """The job of running a rank's experts on slots.

    Its arguments are the slots' tensors, the `factors`, and last the attributes that hold tensors.
    """

    signature: Signature
    parametrizations: dict[str, list[nn.Module]]
    factors: int  # the number of tensors in those
    training: bool
    plain: Table  # the attributes of the rank that asks; none for transformers' own module
    autocast: AutocastStates

    def params(self, module: nn.Module) -> list[nn.Parameter]:
        return list(module.parameters())

    def __call__(self, module: nn.Module, values: Values, *call: Any, **_: Any) -> Tensor:
        *args, tensors = call
        group, slots = vars(expert_params(module)[0])["sharding"].group, len(args) - self.factors
        split = divided(group, self.signature.experts)
        twin = parametrized(with_values(module, values), self.parametrizations, args[slots:])
        twin = twin if twin.training == self.training else twin.train(self.training)
        Attributes(self.plain, tensors).put_on(twin)
        held = split.ownership.count(group.rank)

        def change(tensor: Tensor, is_stacked: bool) -> Tensor:
            return part_of(split, tensor) if is_stacked else tensor

        with swapped(twin, change, functools.partial(self.signature.renumbered, held)):
            return self.signature.call(twin.forward, *args[:slots])


class Stacked(Loop):
    def __init__(self, module: nn.Module, name: str, split: Split) -> None:
        """Unless it is transformers' own, it is tried first. If that fails, it is a `Loop`."""
        super().__init__(module, name, split.group)
        self.split, self._history, self._verdicts, self._serial = split, History(), Verdicts(), 0
        self._checksum = 0  # the latest of the module's buffers and tensor attributes

    def __deepcopy__(self, memo: dict[int, Any]) -> Forward:
        twin = super().__deepcopy__(memo)
        vars(twin).update(_history=History(), _verdicts=copy.deepcopy(self._verdicts))
        return twin

    def served_params(self) -> list[nn.Parameter]:
        names = names_in(self.module)
        return sorted(names, key=names.__getitem__)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        params, forward = expert_params(self.module), self.__wrapped__
        if not params or (is_whole(params) and not torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        is_known = self._inner is None and is_transformers(self.module)
        call, trial = Signature.of(args, kwargs, self.split.ownership.size, is_known), None
        with in_loop(None):
            if call and not (is_known or faking() or params[0].is_meta):
                trial = Trial(self.module, forward, self.split, *call)
                trial.checksum = self._checksum
            if call and (trial is None or self._verdicts.may_allow(trial)):
                with unsharded(list(self.module.parameters())):
                    if (result := self._on_own_tokens(*call, trial)) is not None:
                        return result
        with in_loop(this_thread.loop or self):  # its parent may have no `forward` that runs
            return forward(*args, **kwargs)

    def _on_own_tokens(
        self, signature: Signature, tensors: list[Tensor], trial: Trial | None
    ) -> Tensor | None:
        """None if the trial fails.

        Tensor parallelism may have split the features, and context parallelism the tokens.
        """
        tokens, split = tensors[0], None
        tokens = tokens if isinstance(tokens, ContextTensor) else whole_of(tokens)
        if isinstance(tokens, ContextTensor) and tokens.sharding.dim < tokens.dim() - 1:
            split = tokens.sharding
        shape = *tokens.shape[:-1], signature.top_k
        given = tokens, *(t.reshape(shape) if signature.is_flat else t for t in tensors[1:])
        tokens, choices, *weights = (local_of(t, split) if split else whole_of(t) for t in given)
        size, lead, choices = signature.experts, tokens.shape[:-1], choices.flatten().long()
        experts = choices.masked_fill((choices < 0) | (choices > size), size)
        own = None if in_backward() else self._count(experts, trial)
        if trial and not self._verdicts.allow(trial, tensors[1].numel()):
            return None
        inputs = [tokens.flatten(0, -2), *map(torch.flatten, weights)]
        result = self._route(signature, experts, own, inputs, trial)
        if result.dim() > 2:  # the module gives a result for each choice
            result = result.view(*lead, signature.top_k, *result.shape[2:])
        elif len(lead) > 1:
            result = result.view(*lead, result.shape[1])
        return wrap(result, split) if split else result

    def _count(self, experts: Tensor, trial: Trial | None) -> tuple[int, ...]:
        held = leaves(trial.attributes.tensors) if trial else []
        compared = [each for each in held if isinstance(each, Tensor)]
        own, self._checksum = count(experts, self.split.ownership.size, compared)
        if trial:
            trial.checksum = self._checksum
        return own

    def _route(
        self,
        signature: Signature,
        experts: Tensor,
        counted: tuple[int, ...] | None,
        inputs: list[Tensor],
        trial: Trial | None,
    ) -> Tensor:
        """`inputs` are the tokens and, if there are any, the router's weights."""
        module, (steps, factors) = self.module, parametrizations_of(self.module)
        plain, tensors = trial.attributes if trial else ({}, {})
        autocast = autocast_states(experts.device)
        job = _OwnExperts(signature, steps, len(factors), module.training, plain, autocast)
        wanted = tracked(inputs[0]), any(map(tracked, inputs[1:]))
        needs = Needs(*wanted, any(map(tracked, [*inputs, *factors, *module.parameters()])))
        counts, has_met = self._meet(experts, counted, needs, trial)
        route = Route(self.split, self.name, counts, experts, signature.top_k)
        if counts.by_rank is None:
            return self._by_asking(job, tensors, route, [*inputs, *factors])
        known = None
        if not has_met:  # the checkpoint still expects the tensors that forward saved
            route.is_idle, counts.is_intact, Repeats.is_excused = True, False, True
            with torch.no_grad():
                known = self._by_asking(job, tensors, route, [*inputs, *factors])
        split, own = self.split, []
        held = split.ownership.count(self.group.rank)

        def change(tensor: Tensor, is_stacked: bool) -> Tensor:
            share = own_share(tensor, self.group.size, split if is_stacked else None)
            if is_expert(tensor):
                own.append(share)
            if not held and share.shape[:1] == (0,):  # a rank without experts runs one of zeros
                rows = max(1, len(tensor) // signature.experts)
                return torch.cat([share, share.new_zeros(rows, *share.shape[1:])])
            return share

        with swapped(module, change, functools.partial(signature.renumbered, max(held, 1))):
            anchor = inputs[0].new_empty(0).requires_grad_(counts.needs.any)
            rows, *weights = Dispatch.apply(route, anchor, *inputs)  # type: ignore[no-untyped-call]
            self.received(len(rows))
            result = signature.call(self.__wrapped__, rows, route.local_experts(), *weights)
        result = Mark.apply(result, anchor, *inputs, *factors, *own)
        meet = functools.partial(self._meet_in_backward, job, tensors, module)
        return Combine.apply(result, route, meet, known, *inputs, *factors)

    @property
    def meetings(self) -> int:
        """How often the whole group has come to it in forward. Equal on all of its ranks."""
        return self._serial

    def _meet(
        self, experts: Tensor, counted: tuple[int, ...] | None, needs: Needs, trial: Trial | None
    ) -> tuple[Counts, bool]:
        """This call's counts, and whether the whole group is here for it."""
        if counts := self._history.recall(self.name, len(experts)):
            if counts.by_rank is None:
                return counts, False
            replies = self.meet(Purpose.RECOMPUTE, (counts.serial, tuple(needs))) or []
            has_met = {serial for serial, _ in replies} == {counts.serial}
            # Those of a reentrant checkpoint's first pass were none.
            counts.needs = Needs.of_group(
                [counts.needs, needs, *(n for _, n in replies if has_met)]
            )
            return counts, has_met
        counts = Counts(counted or self._count(experts, trial), len(experts), needs)
        manner = torch.is_grad_enabled(), trial.key if trial else ""
        replies = self.meet(Purpose.FORWARD, (counts.own, tuple(needs), manner)) or []
        by_rank, manners = [own for own, *_ in replies], {manner for *_, manner in replies}
        if len(manners) == 1 and (trial is None or self._has_room(trial, by_rank)):
            self._serial = counts.serial = self._serial + 1
            counts.by_rank = by_rank
            counts.needs = Needs.of_group(theirs for _, theirs, _ in replies)
        elif len({has_gradients for has_gradients, _ in manners}) == 1:
            warn_once(
                f"{type(self.module).__name__} has a capacity, or attributes or arguments that "
                "differ between ranks, buffers included. So it runs on one rank's tokens at a "
                "time, which is slower."
            )
        self._history.add(counts)
        return counts, counts.by_rank is not None

    def _has_room(self, trial: Trial, by_rank: list[tuple[int, ...]]) -> bool:
        """For the slots that the busiest rank would receive."""
        totals = [sum(each) for each in zip(*by_rank, strict=True)]
        loads = (sum(totals[at : at + n]) for _, at, _, n in self.split.ownership.placed())
        return self._verdicts.allow(trial, max(loads))

    def _meet_in_backward(
        self,
        job: _OwnExperts,
        tensors: Table,
        module: nn.Module,
        route: Route,
        saved: Sequence[Tensor],
        grad: Tensor,
    ) -> Sequence[Tensor | None] | None:
        own = route.counts.serial, route.counts.is_intact
        if set(self.meet(Purpose.BACKWARD, own) or ()) == {(route.counts.serial, True)}:
            return None
        if dropouts_in(module):
            raise ShardwiseError(
                f"Only some ranks run backward through {self.name}, whose dropout cannot be "
                "repeated without the others. Run backward on all ranks, with a loss times zero."
            )
        params = [local_param(param) for param in module.parameters() if param.requires_grad]
        trains = wants_gradients(self.name, params)
        inputs = [each.detach().requires_grad_() for each in saved]
        with torch.enable_grad(), autocasting(job.autocast):
            result = self._by_asking(job, tensors, route, inputs, trains)
        return gradients([(result, grad)], inputs)

    def _by_asking(
        self,
        job: _OwnExperts,
        tensors: Table,
        route: Route,
        inputs: list[Tensor],
        trains: bool | None = None,
    ) -> Tensor:
        rows, *weights = inputs[: len(inputs) - job.factors]
        factors, asks = inputs[len(inputs) - job.factors :], {}
        by_owner = route.order.split(route.sent)
        for rank, start, _, _ in self.split.ownership.placed():
            if len(slots := by_owner[rank]) or not rank:  # someone must give the zero gradients
                routing = route.experts[slots] - start, *(each[slots] for each in weights)
                own = (part_of(self.split, each, rank) for each in factors)
                asks[rank] = Ask(job, (rows[slots // route.top_k], *routing, *own, tensors))
        results = torch.cat(list(Asking.ask(self, asks, trains, keep=route.counts).values()))
        return route.collect(results, per_token=results.dim() == 2)
