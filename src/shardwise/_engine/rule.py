"""One of the user's optimizers, applied to this rank's part of its parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import optim
from torch.optim import Optimizer

from shardwise._comm.group import Group
from shardwise._engine.functional_step import FunctionalStep
from shardwise._engine.fused_step import fused_step, wants_kernel
from shardwise._engine.gradients import Gradients
from shardwise._engine.lending import lent
from shardwise._engine.probe import require_independent
from shardwise._engine.settings import Settings
from shardwise._engine.sites import Owners, Site, Slices
from shardwise._errors import ShardwiseError
from shardwise._log import warn_once
from shardwise._params.slot import Slot, slot_of
from shardwise._torch.optim import unhooked_step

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
        self._functional = FunctionalStep(optimizer) if settings.step_in_backward else None
        elementwise = (
            self._functional.is_built_in if self._functional else type(optimizer) in _ELEMENTWISE
        )
        self.site: Site = Slices() if elementwise else Owners(group, loads)
        self._stepped: set[Slot] = set()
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
            if self._functional:
                self._functional.check(group)
        if isinstance(self.site, Owners) and not self._functional:
            require_independent(self.optimizer, self._device)

    def add(self, slots: list[Slot]) -> None:
        """Keep this rank's part of the state that the optimizer has for these."""
        self.site.add(slots)
        for slot in slots:
            state = self.optimizer.state.pop(slot.param, None)
            if state is not None and (local := self.site.localise(slot, state)) is not None:
                self.optimizer.state[slot.param] = local

    def groups(self) -> dict[Slot, Options]:
        """Read afresh for each step, since users edit groups."""
        groups = self.optimizer.param_groups
        return {
            slot: group for group in groups for param in group["params"] if (slot := slot_of(param))
        }

    def hyperparameters(self) -> list[tuple[str, str]]:
        """Those that must be equal on all ranks. Other classes may keep local notes in a group."""
        names = self.optimizer.defaults if isinstance(self.site, Slices) else ["lr"]
        return [
            (f"{name} of {type(self.optimizer).__name__} group {index}", repr(group[name]))
            for index, group in enumerate(self.optimizer.param_groups)
            for name in names
            if name in group and not isinstance(group[name], torch.Tensor)
        ]

    def update(self, groups: dict[Slot, Options], gradients: Gradients) -> list[Slot]:
        """Step these parameters, which have gradients. Returns those that may have changed."""
        slots = self._fused(groups, gradients)
        grads = dict(zip(slots, gradients.pieces(slots), strict=True)) if slots else {}
        if self._functional:
            with self.site.lend(slots, grads) as loans:
                for slot, tensor in loans.items():
                    self._functional(slot, groups[slot], tensor)
        elif isinstance(self.site, Owners):
            self._stepped.update(slots)
            return self.run(unhooked_step, grads)
        elif slots:
            self._run_on(slots, unhooked_step, grads)
        return list(groups)

    def run(
        self, method: Callable[[Optimizer], object], grads: dict[Slot, torch.Tensor]
    ) -> list[Slot]:
        """An unknown class may change any weight that it has state for, gradient or not."""
        slots = [
            slot for slot in self.groups() if slot in self._stepped or slot.param.requires_grad
        ]
        self._run_on(slots, method, grads)
        return slots

    def _run_on(
        self,
        slots: list[Slot],
        method: Callable[[Optimizer], object],
        grads: dict[Slot, torch.Tensor],
    ) -> None:
        with self.site.lend(slots, grads) as loans:
            with lent(self.optimizer, {slot.param: tensor for slot, tensor in loans.items()}):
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
            group = groups[slots[0]]
            if wants_kernel(self.optimizer, group, self._prefer_fused):
                slots = fused_step(self.optimizer, group, slots, self.site, gradients)
            if slots and "adam_w_mode" in group:
                raise ShardwiseError(
                    f"DistributedFusedAdam's kernel cannot update {slots[0].name} with these options. "
                    "Use ShardedOptimizer(params, torch.optim.AdamW, stage=2)."
                )
            rest += slots
        return rest
