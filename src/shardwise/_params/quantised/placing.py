"""What `sharded_init` and `shard` do with a model's quantised weights."""

import torch
from torch import Tensor, nn

from shardwise._comm.mesh import Mesh
from shardwise._log import warn_once
from shardwise._memory.buffers import return_to_system
from shardwise._params.packed import (
    format_of,
    is_part,
    is_quantised,
    parts_of,
    tables_of,
    take_apart,
    take_weight_apart,
)
from shardwise._params.param import ParamState, by_bucket, stored_param
from shardwise._params.quantised import layers
from shardwise._params.quantised.classes import classes_of
from shardwise._params.selection import Named, is_ordinary
from shardwise._params.stage3 import building
from shardwise._params.stage3.runtime import runtime
from shardwise._params.stage3.unit import ShardedBucket
from shardwise._tensor.parameter import local_param
from shardwise._torch.fake import faking, keep_fake

_CODES = torch.int8, torch.uint8, torch.int16, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2
_FOR_INFERENCE = "torchao.quantization", "torchao.prototype.mx_formats"


def shard_at_once(mesh: Mesh, module: nn.Module, name: str, weight: nn.Parameter) -> bool:
    """Inside `sharded_init`; False unless it is quantised. No initialiser follows for such."""
    if type(weight).__module__.startswith(_FOR_INFERENCE) and building.is_loaded(weight):
        weight.requires_grad_(False)  # transformers reads these from its files as trainable
    if not take_weight_apart(module, weight):
        return False
    runtime.watch(module)
    layers.watch(module)
    new = {suffix: part for suffix, part in parts_of(weight).items() if not stored_param(part)}
    for suffix, part in new.items():
        keep_fake(part)
        building.shard_alone(mesh, mesh.all, part, f"{name}{suffix}", classes_of(part))
    for table in tables_of(weight).values() if new else ():
        mesh.all.broadcast(f"start {name}.{table.name}", table.get().view(-1), 0).wait()
    layers.follow_parts(module, weight)
    return_to_system(sum(part.numel() * part.itemsize for part in new.values()))
    return True


def find_parts(model: nn.Module, device: torch.device) -> None:
    """Before `shard` looks at the parameters. It changes no values but by quantising."""
    for module in model.modules():
        if take_apart(module):
            continue
        # bitsandbytes quantises a weight when it is first moved to a device.
        if any(format_of(p) and p.is_floating_point() for p in module.parameters(recurse=False)):
            take_apart(module.to(device))


def with_parts(named: Named) -> Named:
    """With its parts in place of each quantised weight that has been taken apart."""
    result: Named = {}
    for param, name in named.items():
        parts = parts_of(param) if is_quantised(param) else {}
        is_apart = parts and all(map(is_part, parts.values()))
        result |= {p: name + end for end, p in parts.items()} if is_apart else {param: name}
    return result


@torch.no_grad()
def prepare_layers(model: nn.Module, device: torch.device, stage: int) -> None:
    """After the other parameters have their places. Below stage 3 the parts stay in no bucket."""
    for module in model.modules():
        for weight in take_apart(module):
            layers.watch(module)
            if stage < 3:
                _make_whole(list(parts_of(weight).values()))
            layers.move(module, weight, device)


def _make_whole(parts: list[Tensor]) -> None:
    for bucket, sparams in by_bucket(filter(None, map(stored_param, parts))).items():
        assert isinstance(bucket, ShardedBucket)
        for sparam, whole in zip(sparams, bucket.read(sparams, exact=False), strict=True):
            sparam.set_state(ParamState.DETACHED, whole)
        if bucket.unit.is_empty:
            bucket.unit.retire()


def report_whole(model: nn.Module, named: Named, mesh: Mesh) -> None:
    """At stage 3. Small integer parameters, such as counters, are not worth a line."""
    if faking():
        return
    stored = with_parts(named)
    whole: dict[Tensor, str] = {
        param: name
        for param, name in stored.items()
        if not stored_param(local_param(param))
        and (not is_ordinary(param) or param.dim() > 1 or param.numel() > 1 << 16)
    }
    whole |= _quantised_buffers(model)
    if whole and mesh.all.size > 1:
        first = next(iter(whole))
        kind = type(first).__name__ if first in stored else "buffer"
        warn_once(
            f"{_listed(whole)} stay whole on every rank. The first is a {kind} of {first.dtype}. "
            "Of frozen weights that are not dense floating-point parameters, those of bitsandbytes "
            "and parameters of tensor subclasses with __tensor_flatten__ can be sharded."
        )
    parts: dict[Tensor, str] = {part: name for part, name in stored.items() if is_part(part)}
    if parts and mesh.world.tensor_size > 1:
        warn_once(
            f"Quantised weights cannot be split, so the ranks of a tensor-parallel group hold the "
            f"same shards of {_listed(parts)} and repeat their work. Use more data ranks instead."
        )


def _quantised_buffers(model: nn.Module) -> dict[Tensor, str]:
    """GPTQ, AWQ and others keep a matrix of codes beside its scales. Masks and ids have none."""
    found: dict[Tensor, str] = {}
    for prefix, module in model.named_modules():
        own = {each: name for name, each in module.named_buffers(prefix, recurse=False)}
        has_codes = any(each.dim() in (2, 3) and each.dtype in _CODES for each in own)
        beside = *own, *module.parameters(recurse=False)
        is_scaled = has_codes and any(each.is_floating_point() for each in beside)
        found |= {each: name for each, name in own.items() if is_scaled or is_quantised(each)}
    return found


def _listed(names: dict[Tensor, str]) -> str:
    dense = (parts_of(each).values() if is_quantised(each) else [each] for each in names)
    total = sum(part.numel() * part.itemsize for parts in dense for part in parts)
    size = f"{total / 2**20:,.1f} MiB" if total >= 1 << 20 else f"{total:,} bytes"
    more = f" and {len(names) - 1} more" * (len(names) > 1)
    return f"{next(iter(names.values()))}{more} ({size})"
