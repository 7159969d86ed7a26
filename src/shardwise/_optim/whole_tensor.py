"""Optimizers that need whole tensors, such as Muon: each tensor is stepped by one owner.

Weights and gradients stay sharded; a step moves 1/N of them to each rank and back. The optimizer
sees the user's own parameter objects, so whatever it has noted about them holds.

A split parameter is gathered for its step, but for experts that can be stepped where they are: a
listed one, which one rank holds whole, and stacked ones that the optimizer treats one by one but
for totals such as a norm.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from shardwise._comm.agreement import failing_together, gather_values
from shardwise._comm.group import Group
from shardwise._errors import ShardwiseError
from shardwise._grads.gradients import Gradients
from shardwise._layout.owners import assign_owners
from shardwise._log import warn_once
from shardwise._optim.captured_state import OWN_STATE
from shardwise._optim.expert_probe import separable
from shardwise._optim.expert_totals import AcrossRanks
from shardwise._optim.functional_step import FunctionalStep
from shardwise._optim.probe import require_independent
from shardwise._optim.state_view import has_elements
from shardwise._optim.strategy import Method, UpdateStrategy, like_master, local_grads, scaled
from shardwise._optim.swap import Groups, State, Tensors, call_on, parameters, sparams_of, swap_data
from shardwise._params.param import Bucket, ShardedParam, by_bucket
from shardwise._tensor.parameter import split_of
from shardwise._torch.random_state import seeded
from shardwise._torch.tensors import copy_all, ignoring_subclasses, map_only

# These need whole tensors, and keep no state that parameters share.
TENSORWISE = frozenset({optim.Adafactor, optim.Muon})
_SUBSETS = " An optimizer must cope with any subset of its parameters, and with empty groups."


class WholeTensorUpdate(UpdateStrategy):
    description, shards_state = "whole tensors at one owner each", False

    def __init__(
        self,
        optimizer: Optimizer,
        functional: FunctionalStep | None,
        group: Group,
        device: torch.device,
        loads: list[int],
    ) -> None:
        """All of `group` step together. An owner is a rank of the group of the tensor's bucket."""
        super().__init__(optimizer, functional)
        self._group, self._device, self._draws_noise = group, device, False
        self._loads = {group: loads}  # the elements that each rank owns
        self._owner: dict[ShardedParam, int] = {}
        self._stepped: set[ShardedParam] = set()
        self._own_experts: set[ShardedParam] = set()
        self._with_totals: dict[ShardedParam, frozenset[str]] = {}  # see `AcrossRanks`

    def update(self, groups: Groups, gradients: Gradients, step: Method) -> list[ShardedParam]:
        grads, factor = local_grads(gradients, list(groups))
        if self._functional is None:
            self._stepped.update(groups)
            return self.run(step, grads, factor)
        apply = self._functional.step_for(groups)
        for batch in self._batches(list(groups)):
            with self._at_owners(batch, grads, factor) as owned:
                apply(owned)
        return list(groups)

    def run(
        self, method: Method, grads: Tensors, factor: Tensor | None = None
    ) -> list[ShardedParam]:
        """An unknown class may change any weight that it has state for, gradient or not."""
        optimizer, group = self.optimizer, self._group
        outcome = "No weight has changed, though the optimizer's state may have"
        sparams = [s for s in sparams_of(optimizer) if s in self._stepped or s.param.requires_grad]
        for bucket in by_bucket(sparams):
            bucket.ensure_master()
        name = type(optimizer).__name__
        with _own_noise(self._device, group) if self._draws_noise else contextlib.nullcontext():
            for batch in self._batches(sparams):
                with self._at_owners(batch, grads, factor) as owned, failing_together(group, name):
                    try:
                        call_on(optimizer, self._completing_totals(method, owned), owned)
                    except Exception as error:
                        advice = "" if isinstance(error, ShardwiseError) else _SUBSETS
                        raise ShardwiseError(
                            f"{name} raised {type(error).__name__} on the {len(owned)} parameters "
                            f"that rank {group.rank} owns: {error}. {outcome}.{advice}"
                        ) from error
                outcome = "Some weights have changed, so load a checkpoint"
        return sparams

    def _completing_totals(self, method: Method, owned: Tensors) -> Method:
        tried = {sparam: uses for sparam, uses in self._with_totals.items() if sparam in owned}

        def call(optimizer: Optimizer) -> object:
            with AcrossRanks(optimizer, tried):
                return method(optimizer)

        return call if tried else method

    @contextlib.contextmanager
    def _at_owners(
        self, sparams: list[ShardedParam], grads: Tensors, factor: Tensor | None
    ) -> Iterator[Tensors]:
        """This rank's parameters, over their whole masters. All ranks pass the same ones."""
        grads = self._on_update_device({s: scaled(grads[s], factor) for s in sparams if s in grads})
        routes = [_Route(*each, self._owner) for each in by_bucket(sparams).items()]
        flats = {route: route.to_owners(lambda s: s.in_shard(s.bucket.master)) for route in routes}
        wholes = {s: each for route in routes for s, each in route.unflatten(flats[route]).items()}
        whole_grads: Tensors = {}
        for bucket, members in by_bucket(grads).items():
            route = _Route(bucket, members, self._owner)
            whole_grads |= route.unflatten(route.to_owners(grads.__getitem__))
        owned = list(filter(self.keeps_state, sparams))  # one order on all tensor-parallel ranks
        splits = {s: s.split for s in owned if s.split and s not in self._own_experts}
        with contextlib.ExitStack() as stack:
            others: list[Tensor] = [s.param for s in sparams if not self.keeps_state(s)]
            stack.enter_context(_gradients_hidden(others))
            for sparam in owned:
                weight, grad = wholes[sparam], whole_grads.pop(sparam, None)
                if split := splits.get(sparam):  # each rank of its group then makes the same update
                    weight = split.gather(weight, f"gather {sparam.name} for its update")
                    grad = None if grad is None else split.gather(grad, "gather its gradient")
                stack.enter_context(swap_data(sparam.key, weight, grad))
            yield {sparam: sparam.key for sparam in owned}
            for sparam in owned:
                if split := splits.get(sparam):
                    wholes[sparam].copy_(split.scatter(sparam.key))
                elif not sparam.key.is_set_to(wholes[sparam]):  # the optimizer assigned to `.data`
                    wholes[sparam].copy_(sparam.key)
        for route, flat in flats.items():
            route.from_owners(flat)
        self._round([sparam for sparam in sparams if sparam.bucket.has_master])

    def _batches(self, sparams: list[ShardedParam]) -> Iterator[list[ShardedParam]]:
        """Those to step at a time; the same on every rank."""
        yield sparams

    def _on_update_device(self, grads: Tensors) -> Tensors:
        return grads

    def _round(self, sparams: list[ShardedParam]) -> None:
        masters = [sparam.in_shard(sparam.bucket.master) for sparam in sparams]
        copy_all([sparam.in_shard(sparam.bucket.shard) for sparam in sparams], masters)

    def check(self) -> None:
        if self._functional is None:
            partly = {sparam.key for sparam in self._own_experts if self.state_split(sparam)}
            elsewhere = self.elsewhere() | partly
            self._draws_noise |= require_independent(self.optimizer, self._device, elsewhere)
        elif any(map(split_of, parameters(self.optimizer))):
            raise ShardwiseError(
                "A rule of your own needs whole tensors, which step_in_backward cannot gather from "
                "split parameters. Shard with step_in_backward=False."
            )

    def add(self, sparams: list[ShardedParam]) -> None:
        for group in dict.fromkeys(sparam.bucket.group for sparam in sparams):
            members = [sparam for sparam in sparams if sparam.bucket.group is group]
            total = self._loads.setdefault(group, [0] * group.size)
            # Frozen parameters have no state, so they must not count towards the balance.
            for trainable, loads in (True, total), (False, list(total)):
                chosen = [sparam for sparam in members if sparam.param.requires_grad == trainable]
                owners = assign_owners([sparam.key.shape.numel() for sparam in chosen], loads)
                self._owner.update(zip(chosen, owners, strict=True))
        self._draws_noise = any(self._group.all_gather_object("compare probes", self._draws_noise))
        if self._draws_noise:
            warn_once(
                f"{type(self.optimizer).__name__} draws random numbers. Each rank draws its own, "
                "so the weights equal those of one process only in distribution."
            )
        self._find_own_experts(sparams)

    def _find_own_experts(self, sparams: list[ShardedParam]) -> None:
        holders = {
            s: len(s.split.ownership.runs) for s in sparams if s.split and s.split.of_experts
        }
        self._own_experts.update(sparam for sparam, count in holders.items() if count == 1)
        stacked = [sparam for sparam, count in holders.items() if count > 1]
        if not stacked or self._draws_noise:
            return
        found = separable(self.optimizer, self._device, [sparam.key for sparam in stacked])
        own = [(each.key in found, found.get(each.key) is not None) for each in stacked]
        everyones = self._group.all_gather_object("compare probes of experts", own)
        for sparam, *verdicts in zip(stacked, *everyones, strict=True):
            if set(verdicts) == {(True, False)}:
                self._own_experts.add(sparam)
            # A rank without experts would not come to complete the totals.
            elif set(verdicts) == {(True, True)} and holders[sparam] == sparam.split.group.size:
                self._own_experts.add(sparam)
                self._with_totals[sparam] = found[sparam.key] or frozenset()

    def steps_own_experts(self, sparam: ShardedParam) -> bool:
        return sparam in self._own_experts

    def elsewhere(self) -> set[Tensor]:
        return {sparam.key for sparam in self._owner if not self.keeps_state(sparam)}

    def keeps_state(self, sparam: ShardedParam) -> bool:
        holds_none = not sparam.numel and sparam in self._own_experts
        return self._owner[sparam] == sparam.bucket.group.rank and not holds_none

    def layout_of(self, sparam: ShardedParam) -> object:
        owner = self._owner[sparam]
        return (owner, "own experts") if sparam in self._own_experts else owner

    def local_state(self, sparam: ShardedParam, state: State) -> State:
        def move(name: str, value: Tensor) -> Tensor:
            follows = value.dim() or (not sparam.shape and has_elements(name, value))
            if value.dim() and (split := self.state_split(sparam)):
                value = split.scatter(value)
            return like_master(sparam, value) if follows else value

        return {n: map_only(Tensor, functools.partial(move, n), each) for n, each in state.items()}

    def gather(self, sparam: ShardedParam, entries: State, to: int) -> State:
        label, own = (
            f"gather the state of {sparam.name}",
            entries if self.keeps_state(sparam) else {},
        )
        found: State = next(filter(None, gather_values(sparam.bucket.group, label, own, to)), {})
        if not (sparam.split and sparam in self._own_experts):
            return found
        by_rank = gather_values(sparam.split.group, label, found, 0)
        parts: list[State] = list(filter(None, by_rank)) or [{}]
        for name, value in parts[0][OWN_STATE].items() if len(parts) > 1 else ():
            if isinstance(value, Tensor) and value.dim():
                parts[0][OWN_STATE][name] = torch.cat([each[OWN_STATE][name] for each in parts])
        return parts[0]


class _Route:
    """The all-to-all between the shards of some of a bucket's tensors and their owners.

    Shards follow each other in the bucket, so an owner receives its tensors end to end.
    """

    def __init__(
        self, bucket: Bucket, sparams: list[ShardedParam], owner: dict[ShardedParam, int]
    ) -> None:
        self._bucket, ranks = bucket, range(bucket.group.size)
        self._sent = sorted(sparams, key=lambda sparam: (owner[sparam], sparam.index))
        self._owned = [sparam for sparam in self._sent if owner[sparam] == bucket.group.rank]
        self._for_owners = [0] * len(ranks)
        for sparam in sparams:
            self._for_owners[owner[sparam]] += sparam.local.length
        self._from_ranks = [
            sum(bucket.layout.shard_range(s.index, r).length for s in self._owned) for r in ranks
        ]

    def to_owners(self, shard_of: Callable[[ShardedParam], Tensor]) -> Tensor:
        bucket = self._bucket
        sent = torch.cat([shard_of(sparam) for sparam in self._sent]).to(bucket.master.dtype)
        received = sent.new_empty(sum(self._from_ranks))
        label = f"send {bucket.label} to owners"
        bucket.group.all_to_all(label, received, sent, self._from_ranks, self._for_owners).wait()
        return received

    def unflatten(self, flat: Tensor) -> Tensors:
        flats = flat.split([sparam.numel for sparam in self._owned]) if self._owned else ()
        return {
            s: f.as_strided(s.shape, s.strides) for s, f in zip(self._owned, flats, strict=True)
        }

    def from_owners(self, flat: Tensor) -> None:
        bucket = self._bucket
        received = flat.new_empty(sum(self._for_owners))
        label = f"return {bucket.label} from owners"
        bucket.group.all_to_all(label, received, flat, self._for_owners, self._from_ranks).wait()
        shards = received.split([sparam.local.length for sparam in self._sent])
        copy_all([sparam.in_shard(bucket.master) for sparam in self._sent], list(shards))


@contextlib.contextmanager
def _gradients_hidden(params: list[Tensor]) -> Iterator[None]:
    """From an optimizer that also reaches its parameters by a list of its own."""
    with ignoring_subclasses():
        grads = [param.grad for param in params]
        for param in params:
            param.grad = None
    try:
        yield
    finally:
        with ignoring_subclasses():
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad


def _own_noise(device: torch.device, group: Group) -> contextlib.AbstractContextManager[None]:
    """Ranks seeded alike must not add the same noise to different parameters; replicas must."""
    seed = int(torch.randint(2**31, (), device="cpu"))
    if group.with_replicas is not group:
        seed = group.all_gather_object("draw noise", None if group.replica else seed)[group.rank]
    return seeded(device, seed + group.rank)
