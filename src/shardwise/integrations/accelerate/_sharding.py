"""Shards models and optimizers as they are prepared, in whatever order and combination."""

import weakref
from collections.abc import Sequence
from typing import Any

from accelerate.utils import broadcast_object_list  # type: ignore[import-untyped]
from torch import nn
from torch.optim import Optimizer

from shardwise import ShardedOptimizer, shard
from shardwise import _adapter_api as api
from shardwise._adapter_api import ArgumentError
from shardwise.integrations.accelerate import _weights

ABOUT_ONE_MODEL = "units", "chunked_loss", "recompute", "memory"


class Sharding:
    """Models and optimizers that share parameters go into one call of `shard`."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self.experts: Any = None  # as for `expert_parallel`
        # Not the accelerator's lists: after `free_memory`, a model may yet get an optimizer.
        self._models: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()

    @property
    def models(self) -> list[nn.Module]:
        return list(self._models)

    def knows(self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> bool:
        has_models = all(api.without_wrappers(each) in self._models for each in models)
        return has_models and not self._new_among(optimizers)

    def _new_among(self, optimizers: Sequence[Optimizer]) -> list[Optimizer]:
        known = {*self._optimizers, *map(api.sharded_form, self._optimizers)}
        return [each for each in optimizers if each not in known]

    def add(
        self,
        models: Sequence[nn.Module] = (),
        optimizers: Sequence[Optimizer] = (),
        for_evaluation: bool = False,
    ) -> None:
        models = [*dict.fromkeys(map(api.without_wrappers, models))]
        new = self._new_among(optimizers)
        if self.options and any(map(api.sharded_form, new)):
            raise ArgumentError(
                f"The optimizer is sharded already, so {', '.join(self.options)} cannot apply. "
                "Leave out the call of shard(), or the Accelerator's options."
            )
        self._models.update(dict.fromkeys(models))
        # An optimizer that takes over parameters replaces their earlier one.
        taken = api.held_by(new)
        for earlier in [each for each in self._optimizers if api.held_by([each]) & taken]:
            del self._optimizers[earlier]
        self._optimizers.update(dict.fromkeys(new))
        for model in models:
            if not api.went_through_shard(model):
                self._shard(*self._connected_to(model), for_evaluation)
        for optimizer in new:
            if not api.sharded_form(optimizer):
                self._shard(*self._connected_to(optimizer), for_evaluation)

    def _connected_to(self, first: nn.Module | Optimizer) -> tuple[list[Any], list[Any]]:
        found = {first, *api.connected_to(api.held_by([first]), [*self._models, *self._optimizers])}
        return [m for m in self._models if m in found], [o for o in self._optimizers if o in found]

    def _shard(
        self, models: list[nn.Module], optimizers: list[Optimizer], for_evaluation: bool
    ) -> None:
        if not models:
            return  # as under DDP, parameters outside the prepared models stay each rank's own
        is_auxiliary = not optimizers and all(self._is_auxiliary(m, for_evaluation) for m in models)
        options = self.options
        if is_auxiliary:
            options = {name: options[name] for name in options.keys() - {*ABOUT_ONE_MODEL}}
        for name in ("chunked_loss", "memory") if len(models) > 1 else ():
            if options.get(name):
                raise ArgumentError(
                    f"{name} follows one model's forward pass, and here {len(models)} models share "
                    "an optimizer. Give each its own, or prepare one module that calls them."
                )
        if fresh := [model for model in models if not api.went_through_shard(model)]:
            for model in fresh:
                _weights.note_dtypes(model)
            required = not is_auxiliary and self._are_main(fresh)
            api.split_over_mesh(fresh, self._example_inputs, required, experts=self.experts)
        whole = models[0] if len(models) == 1 else nn.ModuleList(models)
        if optimizers:
            _shard_with(whole, optimizers, options)
        elif is_auxiliary:
            shard(whole, None, **api.without_offload(options | {"step_in_backward": False}))
        else:
            api.shard_for_evaluation(whole, options)
        if len(models) > 1:
            api.treat_as_models(whole, options)

    def _is_auxiliary(self, model: nn.Module, for_evaluation: bool) -> bool:
        """Whether it is a teacher, a reference or the like."""
        is_frozen = for_evaluation or not any(p.requires_grad for p in model.parameters())
        return is_frozen and len(self._models) > 1

    def _are_main(self, models: list[nn.Module]) -> bool:
        """Whether the world's axes can only be meant for these."""
        return len(models) == len(self._models)

    def _example_inputs(self, model: nn.Module) -> object:
        """A batch to trace, for a model that does not say what inputs it takes."""
        return None


def _shard_with(model: nn.Module, optimizers: list[Optimizer], options: dict[str, Any]) -> None:
    """Optimizers that were prepared earlier move to the new engine with their state."""
    if any(isinstance(each, ShardedOptimizer) for each in optimizers):
        raise ArgumentError(
            "This model's optimizer is sharded already, and the objects that are now prepared "
            "share parameters with it. Leave out the call of shard(), and prepare them together."
        )
    earlier = [each for each in optimizers if api.sharded_form(each)]
    states = broadcast_object_list(list(map(api.whole_optimizer_state, earlier))) if earlier else []
    for each in earlier:
        api.make_plain(each)
    shard(model, optimizers, **options)
    for each, state in zip(earlier, states, strict=True):
        api.load_optimizer_state(each, state)
