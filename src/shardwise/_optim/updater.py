"""The adapter around one of the user's optimizers. It chooses the strategy that steps it.

Masters are updated in `ElementwiseUpdate.update` or `WholeTensorUpdate.update`.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Container
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._comm.group import Group
from shardwise._errors import ShardwiseError
from shardwise._grads.gradients import Gradients
from shardwise._log import warn_once
from shardwise._memory.elements import master_dtype
from shardwise._offload.store import HOST, Store
from shardwise._optim import offload
from shardwise._optim.captured_state import state_tables, watch_counters
from shardwise._optim.elementwise import ELEMENTWISE, ElementwiseUpdate, require_kernel_if_needed
from shardwise._optim.functional_step import FunctionalStep
from shardwise._optim.state_view import PER_ELEMENT, Absent, plain_tables, replace_state
from shardwise._optim.strategy import Method, UpdateStrategy
from shardwise._optim.swap import (
    Groups,
    Options,
    Tensors,
    is_torchs,
    parameters,
    sparams_of,
    with_wrapped,
)
from shardwise._optim.whole_tensor import TENSORWISE, WholeTensorUpdate
from shardwise._params.param import Bucket, ShardedParam, each_sharded_param
from shardwise._settings import Settings
from shardwise._tensor.tensor import SplitTensor, innermost, whole_of
from shardwise._torch.optim import unhooked_step
from shardwise._torch.tensors import flatten_subclass, leaves, map_inside, map_only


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
        """Changes nothing yet. `loads` counts the elements that each rank owns, in all adapters."""
        self.store, self._device, fuse = store, HOST if store else device, settings.prefer_fused
        self._functional = rule = FunctionalStep(optimizer) if settings.step_in_backward else None
        # Then it needs no other rank's elements.
        self.is_elementwise = rule.is_built_in if rule else type(optimizer) in ELEMENTWISE
        self.strategy: UpdateStrategy
        if self.is_elementwise and store:
            self.strategy = offload.OffloadedElementwise(optimizer, rule, fuse, store)
        elif self.is_elementwise:
            self.strategy = ElementwiseUpdate(optimizer, rule, fuse)
        elif store:
            self.strategy = offload.OffloadedWholeTensor(optimizer, rule, group, loads, store)
        else:
            self.strategy = WholeTensorUpdate(optimizer, rule, group, device, loads)
        self._added: set[ShardedParam] = set()
        self._absent = Absent()
        self.step_options: Options = {}  # for a class whose `step` takes more than a closure
        self.check()
        if not self.is_elementwise:
            watch_counters(optimizer)
        if not self.is_elementwise and not is_torchs(optimizer):
            warn_once(
                f"{type(optimizer).__name__} is not known to be element-wise, so each step moves "
                "whole tensors to one owner each. That costs time and memory."
            )

    @property
    def is_discarded(self) -> bool:
        return self.strategy.optimizer_ref() is None

    @property
    def optimizer(self) -> Optimizer:
        return self.strategy.optimizer

    def update(self, groups: Groups, gradients: Gradients) -> list[ShardedParam]:
        """Step these parameters, which have gradients. Returns those that may have changed."""
        if type(self.optimizer.state) is defaultdict:  # the user has given it a new table
            self._absent.restart(from_zero=not self.optimizer.state)
            self._watch_state()
        self._absent.note_update(groups)
        cut_whole_state(self.optimizer, self.strategy, groups)
        step = functools.partial(unhooked_step, **self.step_options)
        return self.strategy.update(groups, gradients, step)

    def run(self, method: Method, grads: Tensors) -> list[ShardedParam]:
        return self.strategy.run(method, grads)

    def groups(self, known: Container[ShardedParam] | None = None) -> Groups:
        """Each sharded parameter's param group. Read afresh for each step, since users edit them.

        With `known`, only those; any other parameter must be frozen.
        """
        groups = {}
        for group in self.optimizer.param_groups:
            params = list(group["params"])
            for param, sparam in zip(params, each_sharded_param(params), strict=True):
                if sparam and (known is None or sparam in known):
                    groups[sparam] = group
                elif known is not None and param.requires_grad:
                    raise ShardwiseError(
                        f"The optimizer holds a trainable parameter of shape {tuple(param.shape)} "
                        "that was not sharded with it. Add new parameters with add_param_group(); "
                        "subclasses of Parameter must stay frozen."
                    )
        return groups

    def check(self) -> None:
        if self.store:
            offload.require_host_step(self.optimizer)
        for group in self.optimizer.param_groups:
            if group.get("differentiable"):
                raise ShardwiseError(
                    "A sharded step cannot be differentiated. Pass differentiable=False."
                )
            require_kernel_if_needed(self.optimizer, group, self._device)
            if self._functional:
                self._functional.check(group)
        self.strategy.check()

    @plain_tables()
    def add(self, sparams: list[ShardedParam]) -> None:
        """Shard the state that the first rank's optimizer has for these. Every rank calls it."""
        # One that only moves to another param group is sharded already, and so is its state.
        sparams = [sparam for sparam in sparams if sparam not in self._added]
        self._added.update(sparams)
        self.strategy.add(sparams)
        for states in state_tables(self.optimizer):
            for sparam in sparams:
                if state := states.pop(sparam.key, None):
                    self._absent.restart(from_zero=False)
                    broadcast = functools.partial(_from_first_rank, sparam.bucket.group)
                    state = map_only(Tensor, broadcast, dict(sorted(state.items())))
                    if self.strategy.keeps_state(sparam):
                        states[sparam.key] = self.strategy.local_state(sparam, state)
                        offload.move_to_store(self.store, states[sparam.key])
        self._absent.sparams.update(s for s in sparams if not self.strategy.keeps_state(s))
        self._watch_state()

    def _watch_state(self) -> None:
        optimizer = self.optimizer
        if getattr(optimizer.state, "absent", None) is not self._absent and self._absent.sparams:
            replace_state(with_wrapped(optimizer), self._absent)

    def state_tensors(self) -> list[Tensor]:
        values = leaves([list(states.values()) for states in state_tables(self.optimizer)])
        return [value for value in values if isinstance(value, Tensor)]

    @property
    def state_bytes(self) -> int:
        return sum(value.nbytes for value in self.state_tensors())

    def owned(self) -> set[Tensor]:
        """The optimizer's parameters, without those that other ranks own."""
        return set(parameters(self.optimizer)) - self.strategy.elsewhere()

    def place(self, states: dict[Tensor, Any]) -> None:
        """Move loaded state to where it is updated."""
        for group in self.optimizer.param_groups:
            for param in filter(states.__contains__, group["params"]):
                states[param] = placed(states[param], group, self._device)
                offload.move_to_store(self.store, states[param])

    def hyperparameters(self) -> list[tuple[str, str]]:
        """Those that must be equal on all ranks. Other classes may keep local notes in a group."""
        names = self.optimizer.defaults if self.is_elementwise else ["lr"]
        return [
            (f"{name} of {type(self.optimizer).__name__} group {index}", repr(group[name]))
            for index, group in enumerate(self.optimizer.param_groups)
            for name in names
            if name in group and not isinstance(group[name], Tensor)
        ]


def placed(
    state: Any,
    group: dict[str, Any],
    device: torch.device,
    dtypes: dict[torch.dtype, torch.dtype] | None = None,
) -> Any:
    """State on its device, and with some dtypes changed into others."""

    def place(tensor: Tensor) -> Tensor:
        return tensor.to(device, (dtypes or {}).get(tensor.dtype, tensor.dtype))

    if type(state) is not dict:
        return map_only(Tensor, place, state)
    counts_on_host = not (group.get("fused") or group.get("capturable"))
    return {
        name: value.to("cpu" if counts_on_host else device)
        if name == "step" and isinstance(value, Tensor)
        else placed(value, group, device, dtypes)
        for name, value in state.items()
    }


def _from_first_rank(group: Group, value: Tensor) -> Tensor:
    """State may have been copied from the weights, of which the first rank's win."""
    if flatten_subclass(value):
        return map_inside(functools.partial(_from_first_rank, group), value)
    value = whole_of(value.detach())
    copy = value.clone(memory_format=torch.contiguous_format)
    group.broadcast("start optimizer state", copy.view(-1), 0).wait()
    return torch.empty_like(value).copy_(copy)


def cut_whole_state(
    optimizer: Optimizer, strategy: UpdateStrategy, sparams: Collection[ShardedParam] | None = None
) -> None:
    """Shard the whole state that the user has assigned, such as `zeros_like(param)`."""
    if not (strategy.shards_state or type(optimizer) in TENSORWISE):  # others may keep any dtype
        return
    sparams = sparams_of(optimizer) if sparams is None else sparams
    # With `step_in_backward` these are a bucket's, and looking at all the state would cost more.
    is_most = 2 * len(sparams) > len(optimizer.state)
    if strategy.shards_state and is_most and _is_all_flat(optimizer, sparams):
        sparams = [each for each in sparams if each.split or 0 < each.local.length < each.numel]
    for sparam in sparams:
        state, dtype = optimizer.state.get(sparam.key) or {}, master_dtype(sparam.bucket.dtype)
        shape = sparam.shape if sparam.split is None else sparam.key.shape
        needs_cut = strategy.shards_state and shape != (sparam.local.length,)
        for name, value in state.items():
            if not (name in PER_ELEMENT and isinstance(value, Tensor) and value.shape == shape):
                continue
            is_whole = needs_cut or isinstance(value, SplitTensor)
            if is_whole or value.dtype != dtype:
                split = value.sharding if isinstance(value, SplitTensor) else None
                keeps_own = strategy.shards_state or strategy.steps_own_experts(sparam)
                if split and split.of_experts and keeps_own:  # a rank without any is not here
                    value = split.pad(innermost(value))
                whole = {name: whole_of(value)}  # a collective, if it is split
                if strategy.keeps_state(sparam):
                    state.update(strategy.local_state(sparam, whole))


def _is_all_flat(optimizer: Optimizer, sparams: Collection[ShardedParam]) -> bool:
    """Whether all per-element state is flat and of the masters' dtype, as after any usual step."""
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    values = [each for state in states for name, each in state.items() if name in PER_ELEMENT]
    if not set(map(type, values)) <= {Tensor}:
        return False
    dtypes = {master_dtype(bucket.dtype) for bucket in set(map(attrgetter("bucket"), sparams))}
    dtypes.update(map(attrgetter("dtype"), values))
    return len(dtypes) == 1 and set(map(Tensor.dim, values)) <= {1}


def offload_stats(adapters: list[OptimizerAdapter], buckets: list[Bucket]) -> dict[str, int]:
    """How much of the masters and the state is offloaded, and the size of the files."""
    if not adapters or (store := adapters[0].store) is None:
        return {"offloaded_bytes": 0, "disk_bytes": 0}
    tensors = [bucket.master for bucket in buckets if bucket.has_master]
    tensors += [each for adapter in adapters for each in adapter.state_tensors() if each.dim()]
    offloaded = sum(tensor.nbytes for tensor in tensors if store.holds(tensor))
    return {"offloaded_bytes": offloaded, "disk_bytes": store.disk_bytes}
