"""One of the user's optimizers, applied to this rank's part of its parameters."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from shardwise._comm.agreement import failing_together
from shardwise._comm.group import Group
from shardwise._errors import ShardwiseError
from shardwise._grads.gradients import Gradients
from shardwise._log import warn_once
from shardwise._memory.elements import master_dtype
from shardwise._offload.store import HOST, Store
from shardwise._optim.captured_state import placed
from shardwise._optim.functional_step import FunctionalStep
from shardwise._optim.fused_step import fused_step, require_kernel_if_needed, wants_kernel
from shardwise._optim.noise import own_noise
from shardwise._optim.offload import (
    OffloadedElementwise,
    OffloadedWholeTensor,
    require_host_step,
    stow,
    tensors_in,
)
from shardwise._optim.probe import require_independent
from shardwise._optim.state_tables import state_tables, watch_counters
from shardwise._optim.state_view import PER_ELEMENT, Absent, plain_tables, replace_state
from shardwise._optim.strategies import (
    ElementwiseUpdate,
    Loans,
    UpdateStrategy,
    WholeTensorUpdate,
    Window,
    scaled,
)
from shardwise._optim.swap import family, parameters, swap_params
from shardwise._params.param import Bucket, ShardedParam, by_bucket, sharded_param
from shardwise._settings import Settings
from shardwise._tensor.parameter import split_of
from shardwise._tensor.tensor import SplitTensor, whole_of
from shardwise._torch.optim import unhooked_step
from shardwise._torch.tensors import flatten_subclass, leaves, map_inside, map_only

Options = dict[str, Any]

# Exactly these classes: a subclass may do anything.
_ELEMENTWISE = frozenset({
    optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta, optim.Adamax,
    optim.RMSprop, optim.Rprop, optim.NAdam, optim.RAdam, optim.ASGD,
})  # fmt: skip
# These need whole tensors, and count nothing for a step as a whole.
_TENSORWISE = frozenset({optim.Adafactor, optim.Muon})


class OptimizerAdapter:
    def __init__(
        self,
        optimizer: Optimizer,
        group: Group,
        device: torch.device,
        settings: Settings,
        loads: list[int],
        store: Store | None = None,
    ) -> None:
        """Changes nothing yet. `loads` counts the elements that each rank owns, over all rules."""
        self._optimizer = weakref.ref(optimizer)  # see Note [Who keeps whom alive]
        self.store, self._prefer_fused = store, settings.prefer_fused
        self._device = HOST if store else device
        self._group, self._draws_noise = group, False
        self._functional = FunctionalStep(optimizer) if settings.step_in_backward else None
        elementwise = (
            self._functional.is_built_in if self._functional else type(optimizer) in _ELEMENTWISE
        )
        self.is_elementwise = elementwise  # then it needs no other rank's elements
        self.strategy = self._choose_strategy(elementwise, loads)
        self._added: set[ShardedParam] = set()
        self._stepped: set[ShardedParam] = set()
        self._absent = Absent()
        self.step_options: Options = {}  # for a class whose `step` takes more than a closure
        self.check()
        if not elementwise:
            watch_counters(optimizer)
        if not elementwise and not type(optimizer).__module__.startswith("torch.optim"):
            warn_once(
                f"{type(optimizer).__name__} is not known to be element-wise, so each step moves "
                "whole tensors to one owner each. That costs time and memory."
            )

    @property
    def is_discarded(self) -> bool:
        return self._optimizer() is None

    @property
    def optimizer(self) -> Optimizer:
        if (optimizer := self._optimizer()) is None:
            raise ShardwiseError(
                "This optimizer no longer exists. Keep the one that `shard` returned, not only "
                "one of its methods."
            )
        return optimizer

    def _choose_strategy(self, elementwise: bool, loads: list[int]) -> UpdateStrategy:
        store, optimizer = self.store, self.optimizer
        if store is None:
            return ElementwiseUpdate() if elementwise else WholeTensorUpdate(self._group, loads)
        if elementwise:
            return OffloadedElementwise(store, weakref.proxy(optimizer))
        divisible = self._functional is not None or type(optimizer) in _TENSORWISE
        if not divisible:
            warn_once(
                f"{type(optimizer).__name__} is stepped in one call, so for the length of a step "
                "each rank has its share of the offloaded weights, gradients and state in RAM."
            )
        return OffloadedWholeTensor(store, weakref.proxy(optimizer), self._group, loads, divisible)

    def check(self) -> None:
        if self.store:
            require_host_step(self.optimizer)
        for group in self.optimizer.param_groups:
            if group.get("differentiable"):
                raise ShardwiseError(
                    "A sharded step cannot be differentiated. Pass differentiable=False."
                )
            require_kernel_if_needed(self.optimizer, group, self._device)
            if self._functional:
                self._functional.check(group)
        splits = any(map(split_of, parameters(self.optimizer)))
        if self._functional and isinstance(self.strategy, WholeTensorUpdate) and splits:
            raise ShardwiseError(
                "A rule of your own needs whole tensors, which step_in_backward cannot gather from "
                "split parameters. Shard with step_in_backward=False."
            )
        if isinstance(self.strategy, WholeTensorUpdate) and not self._functional:
            elsewhere = self.strategy.elsewhere()
            self._draws_noise |= require_independent(self.optimizer, self._device, elsewhere)

    @plain_tables()
    def add(self, sparams: list[ShardedParam]) -> None:
        """Keep this rank's part of the state that rank 0's optimizer has for these."""
        # One that moves to another group already has its place, and only its part of the state.
        sparams = [sparam for sparam in sparams if sparam not in self._added]
        self._added.update(sparams)
        self.strategy.add(sparams)
        self._draws_noise = any(self._group.all_gather_object("compare probes", self._draws_noise))
        if self._draws_noise:
            warn_once(
                f"{type(self.optimizer).__name__} draws random numbers. Each rank draws its own, "
                "so the weights equal those of one process only in distribution."
            )
        for states in self._states():
            for sparam in sparams:
                if state := states.pop(sparam.key, None):
                    self._absent.restart(from_zero=False)
                    state = map_only(Tensor, self._from_first_rank, dict(sorted(state.items())))
                    if (local := self.strategy.localise(sparam, state)) is not None:
                        states[sparam.key] = local
                        if self.store:
                            stow(self.store, local)
        if isinstance(self.strategy, WholeTensorUpdate):
            elsewhere = self.strategy.elsewhere()
            self._absent.sparams.update(sparam for sparam in sparams if sparam.key in elsewhere)
        else:
            self._absent.sparams.update(sparam for sparam in sparams if not sparam.local.length)
        self._watch_state()

    def _watch_state(self) -> None:
        optimizer = self.optimizer
        if getattr(optimizer.state, "absent", None) is not self._absent and self._absent.sparams:
            replace_state(family(optimizer), self._absent)

    def _from_first_rank(self, value: Tensor) -> Tensor:
        """State may have been copied from the weights, of which rank 0's win."""
        if flatten_subclass(value):
            return map_inside(self._from_first_rank, value)
        value = whole_of(value.detach())
        copy = value.clone(memory_format=torch.contiguous_format)
        self._group.broadcast("start optimizer state", copy.view(-1), 0).wait()
        return torch.empty_like(value).copy_(copy)

    def _states(self) -> list[dict[Tensor, Any]]:
        return state_tables(self.optimizer)

    @property
    def state_bytes(self) -> int:
        values = leaves([list(states.values()) for states in self._states()])
        return sum(value.nbytes for value in values if isinstance(value, Tensor))

    def groups(self) -> dict[ShardedParam, Options]:
        """Read afresh for each step, since users edit groups."""
        groups = self.optimizer.param_groups
        return {
            sparam: group
            for group in groups
            for param in group["params"]
            if (sparam := sharded_param(param))
        }

    def owned(self) -> set[Tensor]:
        """The optimizer's parameters, without those that other ranks own."""
        elsewhere = (
            self.strategy.elsewhere() if isinstance(self.strategy, WholeTensorUpdate) else set()
        )
        return set(parameters(self.optimizer)) - elsewhere

    def place(self, states: dict[Tensor, Any]) -> None:
        """Move loaded state to where it is updated."""
        for group in self.optimizer.param_groups:
            for param in filter(states.__contains__, group["params"]):
                states[param] = placed(states[param], group, self._device)
                if self.store:
                    stow(self.store, states[param])

    def hyperparameters(self) -> list[tuple[str, str]]:
        """Those that must be equal on all ranks. Other classes may keep local notes in a group."""
        names = self.optimizer.defaults if isinstance(self.strategy, ElementwiseUpdate) else ["lr"]
        return [
            (f"{name} of {type(self.optimizer).__name__} group {index}", repr(group[name]))
            for index, group in enumerate(self.optimizer.param_groups)
            for name in names
            if name in group and not isinstance(group[name], Tensor)
        ]

    def update(
        self, groups: dict[ShardedParam, Options], gradients: Gradients
    ) -> list[ShardedParam]:
        """Step these parameters, which have gradients. Returns those that may have changed."""
        if type(self.optimizer.state) is defaultdict:  # the user has given it a new table
            self._absent.restart(from_zero=not self.optimizer.state)
            self._watch_state()
        self._absent.note_update(groups)
        cut_whole_state(self.optimizer, self.strategy, groups)
        sparams = self._fused(groups, gradients)
        grads, factor = _pieces(gradients, sparams)
        tunings = self._functional.read({s: groups[s] for s in sparams}) if self._functional else {}

        def step(loans: Loans) -> None:
            if self._functional is None:
                self._call(self._step, loans)
                return
            for sparam, tensor in loans.items():
                self._functional(sparam, tunings[sparam], tensor)

        def step_window(window: Window) -> None:
            with window.lend() as loans:
                step(loans)

        if isinstance(self.strategy, ElementwiseUpdate):
            if sparams:
                self.strategy.visit(grads, factor, step_window)
        elif self._functional:
            for lending in self._lendings(sparams, grads, factor):
                with lending as loans:
                    step(loans)
        else:
            self._stepped.update(sparams)
            return self.run(self._step, grads, factor)
        return list(groups)

    def _lendings(
        self, sparams: list[ShardedParam], grads: Loans, factor: Tensor | None
    ) -> Iterator[contextlib.AbstractContextManager[Loans]]:
        assert isinstance(self.strategy, WholeTensorUpdate)
        for batch in self.strategy.batches(sparams):
            yield self.strategy.lend(
                batch, {s: scaled(grads[s], factor) for s in batch if s in grads}
            )

    def _step(self, optimizer: Optimizer) -> None:
        unhooked_step(optimizer, **self.step_options)

    def run(
        self, method: Callable[[Optimizer], object], grads: Loans, factor: Tensor | None = None
    ) -> list[ShardedParam]:
        """An unknown class may change any weight that it has state for, gradient or not."""
        sparams = [
            sparam
            for sparam in self.groups()
            if sparam in self._stepped or sparam.param.requires_grad
        ]
        for bucket in by_bucket(sparams):
            bucket.ensure_master()
        name, group = type(self.optimizer).__name__, self._group
        outcome = "No weight has changed"
        with own_noise(self._device, group) if self._draws_noise else contextlib.nullcontext():
            for lending in self._lendings(sparams, grads, factor):
                with lending as loans, failing_together(group, name):
                    try:
                        self._call(method, loans)
                    except Exception as error:
                        raise ShardwiseError(
                            f"{name} raised {type(error).__name__} on the {len(loans)} parameters "
                            f"that rank {group.rank} owns: {error}. {outcome}. An optimizer must "
                            "cope with any subset of its parameters, and with empty groups."
                        ) from error
                outcome = "Some weights have changed, so load a checkpoint"
        return sparams

    def _call(self, method: Callable[[Optimizer], object], loans: Loans) -> None:
        with swap_params(self.optimizer, {sparam.key: tensor for sparam, tensor in loans.items()}):
            method(self.optimizer)

    def _fused(
        self, groups: dict[ShardedParam, Options], gradients: Gradients
    ) -> list[ShardedParam]:
        """Returns the slots that are left."""
        if not isinstance(self.strategy, ElementwiseUpdate):
            return list(groups)
        members: dict[int, list[ShardedParam]] = defaultdict(list)
        for sparam, group in groups.items():
            members[id(group)].append(sparam)
        rest = []
        for sparams in members.values():
            require_kernel_if_needed(self.optimizer, groups[sparams[0]], self._device)
        for sparams in members.values():
            group = groups[sparams[0]]
            if wants_kernel(self.optimizer, group, self._prefer_fused):
                sparams = fused_step(self.optimizer, group, sparams, self.strategy, gradients)
            rest += sparams
        return rest


def cut_whole_state(
    optimizer: Optimizer, strategy: UpdateStrategy, sparams: Iterable[ShardedParam] | None = None
) -> None:
    """Make this rank's part of what the user has assigned, such as `zeros_like(param)`."""
    sliced, states = isinstance(strategy, ElementwiseUpdate), optimizer.state
    if not (sliced or type(optimizer) in _TENSORWISE):  # another class may keep any dtype
        return
    if sparams is None:
        sparams = filter(None, (sharded_param(param) for param in parameters(optimizer)))
    for sparam in sparams:
        state = states.get(key := sparam.key) or {}
        shape = sparam.shape if sparam.split is None else key.shape
        for name, value in state.items():
            if not (name in PER_ELEMENT and isinstance(value, Tensor) and value.shape == shape):
                continue
            is_whole = isinstance(value, SplitTensor) or (
                sliced and shape != (sparam.local.length,)
            )
            if is_whole or value.dtype != master_dtype(sparam.bucket.dtype):
                state.update(strategy.localise(sparam, {name: whole_of(value)}) or {})


def offload_stats(adapters: list[OptimizerAdapter], buckets: list[Bucket]) -> dict[str, int]:
    """How much of the masters and the state is offloaded, and the size of the files."""
    if not adapters or (store := adapters[0].store) is None:
        return {"offloaded_bytes": 0, "disk_bytes": 0}
    tensors = [bucket.master for bucket in buckets if bucket.has_master]
    tensors += tensors_in(
        [list(states.values()) for adapter in adapters for states in adapter._states()]
    )
    offloaded = sum(tensor.nbytes for tensor in tensors if store.holds(tensor))
    return {"offloaded_bytes": offloaded, "disk_bytes": store.disk_bytes}


def _pieces(gradients: Gradients, sparams: list[ShardedParam]) -> tuple[Loans, Tensor | None]:
    """With the factor that 16-bit gradients still need; see `scaled`."""
    pieces, factor = gradients.unscaled_shards(sparams) if sparams else ([], None)
    if factor is not None and all(piece.itemsize > 2 for piece in pieces):
        pieces, factor = gradients.local_shards(sparams), None
    return dict(zip(sparams, pieces, strict=True)), factor
