"""What an engine holds on its device and will yet allocate, for `memory=`."""

import re
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn, optim

from shardwise._activations import chunked_loss, recompute
from shardwise._activations.budget import Budget
from shardwise._activations.options import Activations
from shardwise._activations.peers import Peers
from shardwise._activations.projection import (
    GRADIENTS,
    BucketCost,
    Holdings,
    ParamCost,
    UnitCost,
    itemised,
    size,
)
from shardwise._activations.repeats import Repeats
from shardwise._comm.group import Group
from shardwise._engine.engine import Engine
from shardwise._errors import ShardwiseError
from shardwise._experts.layer import forwards_in
from shardwise._experts.stacked import Stacked
from shardwise._grads import cpu_direct
from shardwise._memory.elements import master_dtype
from shardwise._optim.elementwise import ELEMENTWISE, wants_kernel
from shardwise._optim.swap import parameters
from shardwise._optim.updater import OptimizerAdapter
from shardwise._params.packed import dense_shape, is_part, is_quantised
from shardwise._params.param import Bucket, stored_param, stored_tensors
from shardwise._params.stage3.unit import ShardedBucket
from shardwise._settings import Settings, parse_bytes
from shardwise._tensor.parameter import local_param
from shardwise._torch.tensors import storage_id

_WEIGHTS, _STATE = "weights", "optimizer state"
_MOMENTS: dict[type, int] = {optim.Adafactor: 0, optim.Muon: 1} | ELEMENTWISE
_HOST_SCRATCH = 12 << 20  # the most that a host transport keeps for its sums
_BATCHED = 1 << 20  # the most that small gradients take while they wait for their buckets
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()  # a CPU has no allocator to ask


def save_activations(engine: Engine, model: nn.Module, device: torch.device) -> None:
    """Puts what the settings ask for on the model."""
    _engines.add(engine)
    chunked_loss.remove_from(model)  # a copy of a sharded model has its hooks
    recompute.remove_from(model)
    settings, mesh, share = engine.settings, engine.mesh, float(engine.settings.recompute)
    made = engine.activations = Activations()
    if settings.chunked_loss or settings.memory is not None:
        made.chunked_loss = chunked_loss.ChunkedLoss(model, required=settings.chunked_loss)
    if settings.memory is not None and made.chunked_loss:
        layers = weakref.WeakSet(each for each in forwards_in(model) if isinstance(each, Stacked))
        peers = Peers(mesh, engine.group, engine.trains, lambda: sum(e.meetings for e in layers))
        engine.gradients.checks.append(peers)
        refs: Any = weakref.proxy(engine), weakref.ref(model)
        made.budget = Budget(
            model,
            parse_bytes(settings.memory),
            share,
            device,
            lambda: _holdings(refs[0], refs[1](), device),
            _advice(settings, device),
            peers,
            made.chunked_loss,
        )
    elif share:
        made.recompute = recompute.Recompute(model, share)
    if engine.trains and (repeating := made.budget.recompute if made.budget else made.recompute):
        repeating.repeats = Repeats(mesh.world.rank)
        engine.gradients.checks.append(repeating.repeats)


def require_room(
    settings: Settings,
    group: Group,
    device: torch.device,
    params: Iterable[nn.Parameter],
    optimizers: list[optim.Optimizer],
) -> None:
    """Before anything is changed: refuse a limit that no batch could meet."""
    if settings.memory is None:
        return
    moments = {
        local_param(param): _moments(optimizer, options)
        for optimizer in optimizers
        for options in optimizer.param_groups
        for param in options["params"]
    }
    need = dict.fromkeys([_WEIGHTS, GRADIENTS, _STATE], 0)
    for param in params:
        count, dtype = param.numel(), settings.compute_dtype or param.dtype
        dtype = param.dtype if is_part(param) else dtype
        need[_WEIGHTS] += count * dtype.itemsize // (group.size if settings.stage == 3 else 1)
        if param.requires_grad and param in moments:
            if not settings.step_in_backward:
                itemsize = (settings.reduce_dtype or master_dtype(dtype)).itemsize
                need[GRADIENTS] += count * itemsize // (group.size if settings.stage > 1 else 1)
            if not _is_offloaded(settings, device):
                tensors = moments[param] + (master_dtype(dtype) != dtype)
                need[_STATE] += int(tensors * count) * master_dtype(dtype).itemsize // group.size
    if sum(need.values()) > (limit := parse_bytes(settings.memory)):
        raise ShardwiseError(
            f"The model does not fit memory={size(limit)}. Before any activations it needs "
            f"{itemised(need)}. What would help: {_advice(settings, device)}."
        )


def _advice(settings: Settings, device: torch.device) -> str:
    remedies = {
        "stage=3": settings.stage < 3,
        "more ranks": True,
        "compute_dtype=torch.bfloat16": settings.compute_dtype is None,
        f'offload="{"disk" if device.type == "cpu" else "cpu"}"': settings.offload is None,
    }
    return f"{', '.join(name for name, helps in remedies.items() if helps)}, or a higher limit"


def _is_offloaded(settings: Settings, device: torch.device) -> bool:
    return settings.offload == "disk" or (settings.offload == "cpu" and device.type != "cpu")


def _moments(optimizer: optim.Optimizer, group: dict[str, Any]) -> float:
    """State tensors for each weight. An unknown class counts as Adam until it has stepped."""
    if type(optimizer) not in ELEMENTWISE:
        bits = re.search(r"\D([48])bit", type(optimizer).__name__)  # bitsandbytes, torchao
        return _MOMENTS.get(type(optimizer), 2 * (int(bits[1]) + 0.25) / 32 if bits else 2)
    extras = sum(bool(group.get(name)) for name in ("momentum", "amsgrad", "centered"))
    return ELEMENTWISE[type(optimizer)] + extras


def _optimizer_bytes(adapter: OptimizerAdapter) -> tuple[int, int]:
    """Its state once it has stepped, and the temporaries of a step."""
    optimizer, state, sizes, widened = adapter.optimizer, 0, [], 0
    for sparam, group in adapter.groups().items():
        if sparam.param.requires_grad and adapter.strategy.keeps_state(sparam):
            whole = sparam.shape if adapter.strategy.steps_own_experts(sparam) else sparam.key.shape
            count = sparam.local.length if adapter.is_elementwise else whole.numel()
            nbytes = count * master_dtype(sparam.bucket.dtype).itemsize
            state += int(nbytes * _moments(optimizer, group))
            if not (adapter.is_elementwise and wants_kernel(optimizer, group, prefer_fused=True)):
                sizes.append(nbytes)
                widened += nbytes * sparam.bucket.has_master
    held, largest = adapter.state_bytes, max(sizes, default=0)
    if not adapter.is_elementwise:  # weights and gradients go to their owners
        return held or state, 2 * sum(sizes) + 4 * largest
    # Torch makes temporaries for one tensor at a time on a CPU, and for all elsewhere.
    on_cpu = all(param.is_cpu for param in parameters(optimizer)[:1])
    return max(held, state), widened + 2 * (largest if on_cpu else sum(sizes))


def _steady(engine: Engine, device: torch.device) -> tuple[int, int, int, int]:
    """Weights, state, the part of it that is not allocated yet, and temporaries of the step."""
    buckets, settings = engine.gradients.buckets, engine.settings
    weights = sum(b.shard.nbytes * (1 if settings.stage == 3 else b.group.size) for b in buckets)
    if _is_offloaded(settings, device):
        return weights, 0, 0, 0
    costs = [_optimizer_bytes(adapter) for adapter in engine.adapters]
    state, held = sum(state for state, _ in costs), sum(a.state_bytes for a in engine.adapters)
    masters = sum(bucket.master.nbytes for bucket in buckets if bucket.has_master)
    return weights, state + masters, state - held, max((work for _, work in costs), default=0)


def _bucket_cost(engine: Engine, bucket: Bucket, unit: UnitCost) -> BucketCost:
    gradients, settings = engine.gradients, engine.settings
    each = gradients.grad_buckets.get(bucket)
    if not any(sparam.param.requires_grad for sparam in bucket.sparams):
        return BucketCost(unit, 0, 0, bucket)
    whole = bucket.layout.size * (each.dtype if each else bucket.dtype).itemsize
    shard, held = whole // bucket.group.size, each.nbytes if each else 0
    if settings.step_in_backward:
        kept, in_flight = 0, whole + shard
    elif settings.stage == 1 or gradients.deferring:
        kept, in_flight = whole + shard, 0
    else:
        is_in_place = bucket.group.with_replicas.size == 1 and not (each and each.grads)
        kept, in_flight = shard, 0 if is_in_place else whole
    together = unit.gathered and bucket.on_accelerator
    return BucketCost(unit, max(kept - held, 0), in_flight, unit if together else bucket)


def _holdings(engine: Engine, model: nn.Module | None, device: torch.device) -> Holdings:
    gradients, on_cpu = engine.gradients, device.type == "cpu"
    gradients.tidy_if_discarded()
    units: dict[object, UnitCost] = {}
    params: dict[nn.Parameter, ParamCost] = {}
    for bucket in gradients.buckets:
        is_gathered = isinstance(bucket, ShardedBucket) and bucket.communicates
        unit = units.setdefault(getattr(bucket, "unit", None), UnitCost(0))
        unit.gathered += is_gathered * bucket.layout.size * bucket.dtype.itemsize
        cost, each = _bucket_cost(engine, bucket, unit), gradients.grad_buckets.get(bucket)
        writes = (
            on_cpu and each and each.dtype == bucket.dtype and not torch.is_autocast_enabled("cpu")
        )
        for sparam in bucket.sparams:
            is_direct = (
                writes and len(sparam.shape) == 2 and sparam.numel >= cpu_direct.SMALLEST_WEIGHT
            )
            nbytes = sparam.numel * bucket.dtype.itemsize * sparam.param.requires_grad
            params[sparam.key] = ParamCost(cost, 0 if is_direct else nbytes)

    weights, state, pending, update = _steady(engine, device)
    whole: list[Tensor] = [] if model is None else [*model.buffers()]
    for param in () if model is None else model.parameters():
        whole += [each for each in stored_tensors(param) if not stored_param(each)]
    weights += sum(tensor.nbytes for tensor in whole if tensor.layout is torch.strided)
    steady = {_WEIGHTS: weights, _STATE: state}
    if model is not None and (packed := list(filter(is_quantised, model.parameters()))):
        # An operator makes one of them dense, and its kernel may keep a wider copy meanwhile.
        steady["a dequantised weight"] = 6 * max(dense_shape(each).numel() for each in packed)
    if on_cpu:
        others = [each for each in _engines if each.gradients is not gradients and not each.retired]
        shards = [
            each.bucket.layout.shard_size * each.dtype.itemsize
            for each in gradients.grad_buckets.values()
        ]
        scratch = min(_HOST_SCRATCH, (engine.group.size + 1) * max(shards, default=0))
        steady["other tensors"] = scratch * (engine.group.size > 1) + sum(
            sum(_steady(each, device)[:2]) + each.gradients.nbytes for each in others
        )
    storages = {storage_id(each) for each in (*whole, *(b.shard for b in gradients.buckets))}
    held = gradients.nbytes
    allocated = weights + state - pending + held
    return Holdings(steady, held, allocated, update, _BATCHED, params, storages)
