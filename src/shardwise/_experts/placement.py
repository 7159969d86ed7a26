"""What the engine needs to know of experts: where they are sharded, and what to check."""

from collections.abc import Iterable

from torch import nn

from shardwise._comm.group import Group
from shardwise._comm.mesh import EXPERT_AXES, Mesh
from shardwise._comm.replies import Replies
from shardwise._errors import ArgumentError, DivergenceError
from shardwise._experts.finding import holds_experts
from shardwise._experts.layer import Forward, forwards_in
from shardwise._experts.local import expert_params
from shardwise._experts.rounds import Listed
from shardwise._grads.gradients import Gradients
from shardwise._log import warn_once
from shardwise._optim.updater import OptimizerAdapter
from shardwise._params.stage3.discovery import UnitPlan
from shardwise._tensor.parameter import local_param, split_of


class ExpertPlacement:
    """It takes the model's parameters, and answers for the tensors in which they are stored."""

    def __init__(
        self, mesh: Mesh, group: Group, params: Iterable[nn.Parameter], averages: bool
    ) -> None:
        self.mesh, self._group = mesh, group
        self.largest: dict[nn.Parameter, int] = {}  # the most elements that any rank has of each
        for param in params:
            if (split := split_of(param)) and split.of_experts:
                most = max(map(split.ownership.count, range(split.group.size)))
                self.largest[local_param(param)] = most * param.shape[1:].numel()
        if self.largest and not (averages and group is mesh.sharding()):
            raise ArgumentError(
                "Ranks hold different experts, so Shardwise must average the gradients itself, "
                "over its own groups. Leave out DDP, average_gradients=False and process_group."
            )

    def group_of(self, param: nn.Parameter) -> Group:
        return self.mesh.expert_sharding() if param in self.largest else self._group

    def numel_of(self, param: nn.Parameter) -> int:
        return self.largest.get(param, param.shape.numel())

    def own_units(self, model: nn.Module | None, plans: list[UnitPlan]) -> list[UnitPlan]:
        """Each layer's experts become a unit. If no other rank holds them, it is never gathered."""
        if model is None or not plans or not self.largest:
            return plans
        heads: dict[nn.Parameter, nn.Module] = {}
        for forward in forwards_in(model):  # inner modules come later, and win
            if not isinstance(forward, Listed):
                params = map(local_param, expert_params(forward.module))
                heads |= dict.fromkeys(params, forward.module)
        units: dict[nn.Module, list[nn.Parameter]] = {}
        for param, head in heads.items():
            units.setdefault(head, []).append(param)
        rest = [
            UnitPlan([p for p in plan.params if p not in heads], plan.modules) for plan in plans
        ]
        own = [UnitPlan(params, [head]) for head, params in units.items()]
        return [plan for plan in rest if plan.params] + own


class ExpertLayers:
    """An engine's. It is also the `Check` that ranks have issued the experts' collectives alike.

    On an accelerator only a host exchange compares labels, and the ranks that hold the same experts
    have none among themselves.
    """

    def __init__(self) -> None:
        self.forwards: list[Forward] = []
        self._mesh: Mesh | None = None

    def watch(self, model: nn.Module | None, placed: ExpertPlacement, gradients: Gradients) -> None:
        if model is not None:
            self.forwards = list(forwards_in(model))
            is_idle = placed.mesh.world.expert_size > 1 and not placed.largest
            if is_idle and any(map(holds_experts, model.modules())):
                warn_once(
                    f"{type(model).__name__} has experts, which are sharded like any other weight. "
                    "To send tokens to them, call shardwise.expert_parallel(model) before `shard`."
                )
        if placed.largest and self._mesh is None:
            self._mesh = placed.mesh
            if not gradients.group.is_fake:
                gradients.checks.append(self)

    def advise(self, adapters: list[OptimizerAdapter], placed: ExpertPlacement) -> None:
        for adapter in adapters:
            experts = [sparam for sparam in adapter.groups() if sparam.param in placed.largest]
            gathered = [
                sparam.name
                for sparam in experts
                if sparam.param.requires_grad and not adapter.strategy.steps_own_experts(sparam)
            ]
            if gathered and not adapter.is_elementwise:
                warn_once(
                    f"In a trial, {type(adapter.optimizer).__name__} could not step a rank's share "
                    f"of {gathered[0]} by itself. So each step gathers all experts of such "
                    "weights, and every expert-parallel rank keeps their state. To avoid that, "
                    "give them to AdamW, or to a Muon that takes the first dimension as a batch."
                )

    @property
    def groups(self) -> list[Group]:
        return [self._mesh.experts()] if self._mesh else []

    def stats(self) -> dict[str, int]:
        total = sum(each.tokens_received for each in self.forwards)
        return {"tokens_received": total} if self.forwards else {}

    def payload(self) -> object:
        assert self._mesh is not None
        if (group := self._mesh.expert_sharding()).with_replicas.size == 1:
            return None
        return self._mesh.coordinate(EXPERT_AXES), group.history

    def compare(self, replies: Replies) -> None:
        if len(dict(histories := list(filter(None, replies.distinct)))) < len(histories):
            raise DivergenceError(
                "Ranks that hold the same experts have gathered or reduced them in different "
                "orders. Read and edit expert weights and gradients on all ranks alike."
            )
