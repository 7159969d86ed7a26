"""One of the user's optimizers, applied to this rank's part of its parameters."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from shardwise._comm.agreement import failing_together
from shardwise._comm.group import Group
from shardwise._engine.functional_step import FunctionalStep
from shardwise._engine.fused_step import fused_step, require_kernel_if_needed, wants_kernel
from shardwise._engine.gradients import Gradients
from shardwise._engine.lending import family, lent, parameters
from shardwise._engine.noise import own_noise
from shardwise._engine.probe import require_independent
from shardwise._engine.settings import Settings
from shardwise._engine.sites import Loans, Owners, Site, Slices
from shardwise._errors import ShardwiseError
from shardwise._log import warn_once
from shardwise._params.bucket import master_dtype
from shardwise._params.slot import Slot, slot_of
from shardwise._tensor.parameter import inner, split_of
from shardwise._tensor.tensor import whole_of
from shardwise._torch.optim import unhooked_step
from shardwise._torch.tensors import leaves, map_only

Options = dict[str, Any]

# Exactly these classes: a subclass may do anything.
_ELEMENTWISE = frozenset({
    optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta, optim.Adamax,
    optim.RMSprop, optim.Rprop, optim.NAdam, optim.RAdam, optim.ASGD,
})  # fmt: skip


class Rule:
    def __init__(
        self,
        optimizer: Optimizer,
        group: Group,
        device: torch.device,
        settings: Settings,
        loads: list[int],
    ) -> None:
        """Changes nothing yet. `loads` counts the elements that each rank owns, over all rules."""
        self.optimizer, self._device, self._prefer_fused = optimizer, device, settings.prefer_fused
        self._group, self._draws_noise = group, False
        self._functional = FunctionalStep(optimizer) if settings.step_in_backward else None
        elementwise = (
            self._functional.is_built_in if self._functional else type(optimizer) in _ELEMENTWISE
        )
        self.site: Site = Slices() if elementwise else Owners(group, loads)
        self._added: set[Slot] = set()
        self._stepped: set[Slot] = set()
        self.step_options: Options = {}  # for a class whose `step` takes more than a closure
        self.check()
        if not elementwise and not type(optimizer).__module__.startswith("torch.optim"):
            warn_once(
                f"{type(optimizer).__name__} is not known to be element-wise, so each step moves "
                "whole tensors to one owner each. That costs time and memory."
            )

    def check(self) -> None:
        for group in self.optimizer.param_groups:
            if group.get("differentiable"):
                raise ShardwiseError(
                    "A sharded step cannot be differentiated. Pass differentiable=False."
                )
            require_kernel_if_needed(self.optimizer, group, self._device)
            if self._functional:
                self._functional.check(group)
        splits = any(map(split_of, parameters(self.optimizer)))
        if self._functional and isinstance(self.site, Owners) and splits:
            raise ShardwiseError(
                "A rule of your own needs whole tensors, which step_in_backward cannot gather from "
                "split parameters. Shard with step_in_backward=False."
            )
        if isinstance(self.site, Owners) and not self._functional:
            elsewhere = self.site.elsewhere()
            self._draws_noise |= require_independent(self.optimizer, self._device, elsewhere)

    def add(self, slots: list[Slot]) -> None:
        """Keep this rank's part of the state that rank 0's optimizer has for these."""
        # One that moves to another group already has its place, and only its part of the state.
        slots = [slot for slot in slots if slot not in self._added]
        self._added.update(slots)
        self.site.add(slots)
        self._draws_noise = any(self._group.meet("compare probes", self._draws_noise))
        if self._draws_noise:
            warn_once(
                f"{type(self.optimizer).__name__} draws random numbers. Each rank draws its own, "
                "so the weights equal those of one process only in distribution."
            )
        for states in self._states():
            for slot in slots:
                if state := states.pop(slot.key, None):
                    state = map_only(Tensor, self._from_first_rank, dict(sorted(state.items())))
                    if (local := self.site.localise(slot, state)) is not None:
                        states[slot.key] = local

    def _from_first_rank(self, value: Tensor) -> Tensor:
        """State may have been copied from the weights, of which rank 0's win."""
        value = whole_of(value.detach())
        copy = value.clone(memory_format=torch.contiguous_format)
        self._group.broadcast("start optimizer state", copy.view(-1), 0).wait()
        return torch.empty_like(value).copy_(copy)

    def _states(self) -> list[dict[Tensor, Any]]:
        return list({id(each.state): each.state for each in family(self.optimizer)}.values())

    @property
    def state_bytes(self) -> int:
        values = leaves([list(states.values()) for states in self._states()])
        return sum(value.nbytes for value in values if isinstance(value, Tensor))

    def groups(self) -> dict[Slot, Options]:
        """Read afresh for each step, since users edit groups."""
        groups = self.optimizer.param_groups
        return {
            slot: group
            for group in groups
            for param in group["params"]
            if (slot := slot_of(inner(param)))
        }

    def hyperparameters(self) -> list[tuple[str, str]]:
        """Those that must be equal on all ranks. Other classes may keep local notes in a group."""
        names = self.optimizer.defaults if isinstance(self.site, Slices) else ["lr"]
        return [
            (f"{name} of {type(self.optimizer).__name__} group {index}", repr(group[name]))
            for index, group in enumerate(self.optimizer.param_groups)
            for name in names
            if name in group and not isinstance(group[name], Tensor)
        ]

    def update(self, groups: dict[Slot, Options], gradients: Gradients) -> list[Slot]:
        """Step these parameters, which have gradients. Returns those that may have changed."""
        slots = self._fused(groups, gradients)
        grads = dict(zip(slots, _pieces(gradients, slots), strict=True)) if slots else {}
        if self._functional:
            options = self._functional.read({slot: groups[slot] for slot in slots})
            with self.site.lend(slots, grads) as loans:
                for slot, tensor in loans.items():
                    self._functional(slot, options[slot], tensor)
        elif isinstance(self.site, Owners):
            self._stepped.update(slots)
            return self.run(self._step, grads)
        elif slots:
            with self.site.lend(slots, grads) as loans:
                self._call(self._step, loans)
        return list(groups)

    def _step(self, optimizer: Optimizer) -> None:
        unhooked_step(optimizer, **self.step_options)

    def run(self, method: Callable[[Optimizer], object], grads: dict[Slot, Tensor]) -> list[Slot]:
        """An unknown class may change any weight that it has state for, gradient or not."""
        slots = [
            slot for slot in self.groups() if slot in self._stepped or slot.param.requires_grad
        ]
        name, rank = type(self.optimizer).__name__, self._group.rank
        noise = own_noise(self._device, rank) if self._draws_noise else contextlib.nullcontext()
        with self.site.lend(slots, grads) as loans, failing_together(self._group, name), noise:
            try:
                self._call(method, loans)
            except Exception as error:
                raise ShardwiseError(
                    f"{name} raised {type(error).__name__} on the {len(loans)} parameters that "
                    f"rank {rank} owns: {error}. No weight has changed. An optimizer must cope "
                    "with any subset of its parameters, and with empty groups."
                ) from error
        return slots

    def _call(self, method: Callable[[Optimizer], object], loans: Loans) -> None:
        with lent(self.optimizer, {slot.key: tensor for slot, tensor in loans.items()}):
            method(self.optimizer)

    def _fused(self, groups: dict[Slot, Options], gradients: Gradients) -> list[Slot]:
        """Returns the slots that are left."""
        if not isinstance(self.site, Slices):
            return list(groups)
        members: dict[int, list[Slot]] = {}
        for slot, group in groups.items():
            members.setdefault(id(group), []).append(slot)
        rest = []
        for slots in members.values():
            require_kernel_if_needed(self.optimizer, groups[slots[0]], self._device)
        for slots in members.values():
            group = groups[slots[0]]
            if wants_kernel(self.optimizer, group, self._prefer_fused):
                slots = fused_step(self.optimizer, group, slots, self.site, gradients)
            rest += slots
        return rest


def _pieces(gradients: Gradients, slots: list[Slot]) -> list[Tensor]:
    """16-bit gradients are widened before they are unscaled, or small ones would vanish."""
    pieces, factor = gradients.unscaled_pieces(slots)
    if factor is None or all(piece.itemsize > 2 for piece in pieces):
        return gradients.pieces(slots)
    return [piece.to(master_dtype(piece.dtype)) * factor for piece in pieces]
