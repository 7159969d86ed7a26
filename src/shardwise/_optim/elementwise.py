"""Element-wise optimizers: each rank steps its own shards of the masters, and sends nothing.

Adam goes through the one-pass kernel where it can, and the rest through the optimizer's own step.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from shardwise._comm.agreement import gather_values
from shardwise._errors import ArgumentError, CheckpointError
from shardwise._grads.gradients import Gradients
from shardwise._memory.buffers import allocate
from shardwise._memory.elements import master_dtype
from shardwise._optim.captured_state import OWN_STATE
from shardwise._optim.functional_step import FunctionalStep
from shardwise._optim.state_view import has_elements
from shardwise._optim.strategy import Method, UpdateStrategy, like_master, local_grads, scaled
from shardwise._optim.swap import Groups, Options, State, Tensors, call_on
from shardwise._params.param import ShardedParam, by_bucket
from shardwise._torch.tensors import copy_all
from shardwise.functional._fused_adam import AdamOptions, adam_update, supports

# Exactly these classes, since a subclass may do anything; with their state tensors a parameter.
ELEMENTWISE: dict[type[Optimizer], int] = {
    optim.SGD: 0, optim.Adagrad: 1, optim.ASGD: 1, optim.RMSprop: 1, optim.Adam: 2, optim.AdamW: 2,
    optim.Adadelta: 2, optim.Adamax: 2, optim.Rprop: 2, optim.NAdam: 2, optim.RAdam: 2,
}  # fmt: skip


class Window(NamedTuple):
    """The local shards, or ranges of them, that are updated in one call."""

    masters: Tensors
    grads: Tensors
    factor: Tensor | None  # has yet to multiply the gradients
    weights: Tensors  # to be filled from the updated masters, where those are separate

    def round(self) -> None:
        copy_all(list(self.weights.values()), [self.masters[sparam] for sparam in self.weights])


WindowStep = Callable[[Window], None]


class ElementwiseUpdate(UpdateStrategy):
    description, shards_state = "shards", True

    def __init__(self, optimizer: Optimizer, functional: FunctionalStep | None, fuse: bool) -> None:
        """`fuse` chooses the kernel where the user left Adam's implementation open."""
        super().__init__(optimizer, functional)
        self._fuse = fuse
        self._masters: Tensors = {}  # kept, since a functional rule knows a tensor by its identity

    def update(self, groups: Groups, gradients: Gradients, step: Method) -> list[ShardedParam]:
        if rest := self._update_fused(groups, gradients):
            grads, factor = local_grads(gradients, rest)
            apply: Callable[[Tensors], None] = functools.partial(call_on, self.optimizer, step)
            if self._functional:
                apply = self._functional.step_for({sparam: groups[sparam] for sparam in rest})
            self._each_window(grads, factor, functools.partial(_step, apply))
        return list(groups)

    def _update_fused(self, groups: Groups, gradients: Gradients) -> list[ShardedParam]:
        """Returns the parameters that the kernel cannot take."""
        optimizer, by_group, rest = self.optimizer, defaultdict(list), []
        for sparam, group in groups.items():
            by_group[id(group)].append(sparam)
        for first, *_ in by_group.values():
            require_kernel_if_needed(optimizer, groups[first], first.bucket.update_device)
        for sparams in by_group.values():
            if not wants_kernel(optimizer, group := groups[sparams[0]], self._fuse):
                rest += sparams
                continue
            step = functools.partial(_adam_step, optimizer, _adam_options(optimizer, group))
            kinds: defaultdict[object, list[ShardedParam]] = defaultdict(list)
            for bucket, own in by_bucket([each for each in sparams if each.local.length]).items():
                kinds[bucket.dtype, bucket.device] += own
            for members in kinds.values():
                grads, factor = gradients.unscaled_shards(members)
                if supports(members[0].bucket.update_device, members[0].bucket.master.dtype):
                    self._each_window(dict(zip(members, grads, strict=True)), factor, step)
                else:
                    rest += members
        return rest

    def _each_window(self, grads: Tensors, factor: Tensor | None, step: WindowStep) -> None:
        """Without offload, one window covers all local shards."""
        masters = {sparam: self._master(sparam) for sparam in grads if sparam.local.length}
        rounded = [own for bucket, own in by_bucket(masters).items() if bucket.has_master]
        weights = {each: each.in_shard(each.bucket.shard) for own in rounded for each in own}
        step(Window(masters, grads, factor, weights))

    def _master(self, sparam: ShardedParam) -> Tensor:
        if sparam not in self._masters:
            self._masters[sparam] = sparam.in_shard(sparam.bucket.master)
        return self._masters[sparam]

    def keeps_state(self, sparam: ShardedParam) -> bool:
        return sparam.local.length > 0

    def layout_of(self, sparam: ShardedParam) -> object:
        return sparam.local.in_tensor, sparam.local.length

    def local_state(self, sparam: ShardedParam, state: State) -> State:
        def cut(name: str) -> Tensor:
            local = sparam.split.scatter(state[name]) if sparam.split else state[name]
            return like_master(sparam, sparam.cut(local))

        return _with_elements(state, cut)

    def gather(self, sparam: ShardedParam, entries: State, to: int) -> State:
        label, state = f"gather the state of {sparam.name}", entries.get(OWN_STATE, {})
        for name, value in state.items():
            if has_elements(name, value) and value.shape != sparam.shape:
                require_local_shard(sparam, f"{name!r} of {sparam.name}", value)
        own = state if self.keeps_state(sparam) else {}
        shards = list(filter(None, gather_values(sparam.bucket.group, label, own, to)))

        def join_shards(name: str) -> Tensor:
            first: Tensor = shards[0][name]
            if first.shape == sparam.shape:  # as the user may have assigned it
                return first
            return torch.cat([s[name] for s in shards]).as_strided(sparam.shape, sparam.strides)

        state = _with_elements(shards[0], join_shards) if shards else {}
        if split := sparam.split:
            by_rank = gather_values(split.group, label, state, 0)
            runs = [
                (rank, at, length) for rank, _, at, length in split.ownership.placed() if length
            ]

            def join_local_tensors(name: str) -> Tensor:
                tensors = [by_rank[rank][name].narrow(split.dim, *run) for rank, *run in runs]
                return torch.cat(tensors, split.dim).contiguous()

            state = _with_elements(next(filter(None, by_rank), {}), join_local_tensors)
        return {OWN_STATE: state} if state else {}


def _with_elements(state: State, make: Callable[[str], Tensor]) -> State:
    """The same counters, and new per-element tensors."""
    return {name: make(name) if has_elements(name, each) else each for name, each in state.items()}


def require_local_shard(sparam: ShardedParam, what: str, value: Tensor) -> None:
    if value.shape != (sparam.local.length,):
        raise CheckpointError(
            f"The optimizer's state {what} has the shape {tuple(value.shape)}, and is not this "
            f"rank's shard of {sparam.local.length} elements. Save your own tensors in `extra`."
        )


def _step(apply: Callable[[Tensors], None], window: Window) -> None:
    for sparam, master in window.masters.items():
        master.grad = scaled(window.grads[sparam], window.factor).to(master.dtype)
    try:
        apply(window.masters)
    finally:
        for master in window.masters.values():
            master.grad = None
    window.round()


def _adam_step(optimizer: Optimizer, options: AdamOptions, window: Window) -> None:
    masters, weights = list(window.masters.values()), list(window.weights.values())
    grads = [window.grads[sparam] for sparam in window.masters]
    if grads[0].itemsize > 2 and grads[0].dtype != masters[0].dtype:
        grads = [grad.to(masters[0].dtype) for grad in grads]
    states = _adam_states(optimizer, window.masters)
    kernel_rounds = bool(weights) and weights[0].itemsize == 2
    adam_update(
        masters,
        grads,
        [state["exp_avg"] for state in states],
        [state["exp_avg_sq"] for state in states],
        [state["step"] for state in states],
        weights if kernel_rounds else None,
        options,
        window.factor,
    )
    if not kernel_rounds:
        window.round()


def _adam_states(optimizer: Optimizer, masters: Tensors) -> list[State]:
    table, first = optimizer.state, next(iter(masters.values()))
    states, on_host = [table[sparam.key] for sparam in masters], first.is_cpu
    for state, master in zip(states, masters.values(), strict=True):
        if not state:
            state["step"] = master.new_zeros((), dtype=torch.float32)
            for moment in "exp_avg", "exp_avg_sq":
                state[moment] = allocate(len(master), master.dtype, master.device).zero_()
        elif (step := state["step"]).is_cpu != on_host or step.dtype != torch.float32:
            state["step"] = step.to(master.device, torch.float32)  # as another Adam left it
    return states


def _adam_options(optimizer: Optimizer, group: Options) -> AdamOptions:
    extras: Options = group if "adam_w_mode" in optimizer.defaults else {}
    beta1, beta2 = map(float, group["betas"])
    return AdamOptions(
        lr=group["lr"],
        beta1=beta1,
        beta2=beta2,
        eps=group["eps"],
        weight_decay=group["weight_decay"],
        decoupled=bool(extras.get("adam_w_mode", group["decoupled_weight_decay"])),
        bias_correction=extras.get("bias_correction", True),
        maximize=group["maximize"],
    )


def wants_kernel(optimizer: Optimizer, group: Options, prefer_fused: bool) -> bool:
    if type(optimizer) not in (optim.Adam, optim.AdamW) or group["amsgrad"]:
        return False
    left_open = group["fused"] is None and group["foreach"] is None and not group["capturable"]
    return bool(group["fused"]) or (left_open and prefer_fused)


def require_kernel_if_needed(optimizer: Optimizer, group: Options, device: torch.device) -> None:
    """Torch's own step would ignore the options that `DistributedFusedAdam` adds to Adam."""
    if type(optimizer) is not optim.Adam or "adam_w_mode" not in optimizer.defaults:
        return
    dtypes = {master_dtype(param.dtype) for param in group["params"] if param.requires_grad}
    if not wants_kernel(optimizer, group, True) or not all(supports(device, d) for d in dtypes):
        raise ArgumentError(
            "DistributedFusedAdam takes real parameters on a device with fused Adam, and neither "
            "amsgrad nor another implementation. Use "
            "ShardedOptimizer(params, torch.optim.AdamW, stage=2)."
        )
