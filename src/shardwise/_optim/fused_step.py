"""Adam on slices through the one-pass kernel."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._errors import ArgumentError
from shardwise._grads.gradients import Gradients
from shardwise._memory.buffers import allocate
from shardwise._memory.elements import master_dtype
from shardwise._optim.strategies import ElementwiseUpdate, Window
from shardwise._params.param import ShardedParam
from shardwise.functional._fused_adam import AdamOptions, adam_update, supports

Options = dict[str, Any]


def wants_kernel(optimizer: Optimizer, group: Options, prefer_fused: bool) -> bool:
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or group["amsgrad"]:
        return False
    left_open = group["fused"] is None and group["foreach"] is None and not group["capturable"]
    return bool(group["fused"]) or (left_open and prefer_fused)


def require_kernel_if_needed(optimizer: Optimizer, group: Options, device: torch.device) -> None:
    """Torch's own step would ignore the options that `DistributedFusedAdam` adds to Adam."""
    if type(optimizer) is not torch.optim.Adam or "adam_w_mode" not in optimizer.defaults:
        return
    dtypes = {master_dtype(param.dtype) for param in group["params"] if param.requires_grad}
    if not wants_kernel(optimizer, group, True) or not all(supports(device, d) for d in dtypes):
        raise ArgumentError(
            "DistributedFusedAdam takes real parameters on a device with fused Adam, and neither "
            "amsgrad nor another implementation. Use "
            "ShardedOptimizer(params, torch.optim.AdamW, stage=2)."
        )


def fused_step(
    optimizer: Optimizer,
    group: Options,
    sparams: list[ShardedParam],
    strategy: ElementwiseUpdate,
    gradients: Gradients,
) -> list[ShardedParam]:
    """Returns the slots that the kernel cannot take."""
    kinds: dict[tuple[torch.dtype, torch.device], list[ShardedParam]] = {}
    for sparam in sparams:
        if sparam.local.length:
            kinds.setdefault((sparam.bucket.dtype, sparam.bucket.device), []).append(sparam)
    extras: Options = group if "adam_w_mode" in optimizer.defaults else {}
    beta1, beta2 = map(float, group["betas"])
    options = AdamOptions(
        lr=group["lr"],
        beta1=beta1,
        beta2=beta2,
        eps=group["eps"],
        weight_decay=group["weight_decay"],
        decoupled=bool(extras.get("adam_w_mode", group["decoupled_weight_decay"])),
        bias_correction=extras.get("bias_correction", True),
        maximize=group["maximize"],
    )
    rest = []
    for members in kinds.values():
        bucket = members[0].bucket
        grads, factor = gradients.unscaled_shards(members)
        if supports(bucket.update_device, bucket.master.dtype):
            update = functools.partial(_update, optimizer, options)
            strategy.visit(dict(zip(members, grads, strict=True)), factor, update)
        else:
            rest += members
    return rest


def _update(optimizer: Optimizer, options: AdamOptions, window: Window) -> None:
    masters, weights = list(window.masters.values()), list(window.weights.values())
    grads = [window.grads[sparam] for sparam in window.masters]
    if grads[0].itemsize > 2 and grads[0].dtype != masters[0].dtype:
        grads = [grad.to(masters[0].dtype) for grad in grads]
    states = [_state(optimizer.state[sparam.key], each) for sparam, each in window.masters.items()]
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


def _state(state: dict[str, Tensor], master: Tensor) -> dict[str, Tensor]:
    if not state:
        state["step"] = master.new_zeros((), dtype=torch.float32)
        for moment in "exp_avg", "exp_avg_sq":
            state[moment] = allocate(len(master), master.dtype, master.device).zero_()
    elif state["step"].is_cpu != master.is_cpu or state["step"].dtype != torch.float32:
        state["step"] = state["step"].to(master.device, torch.float32)  # as another Adam left it
    return state
