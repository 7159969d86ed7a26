"""Tensors that were built on the meta device: they get memory, and may not be used until filled.

Note [`to_empty` after `shard`]
`shard` has given such a model its memory, so `to_empty` has nothing left to do, and would only take
the tensors out of their places. It does say that the program goes on to initialise them, perhaps
with another seed on each rank. So rank 0's values win: those of a sharded weight at each write,
and the others whenever all ranks read them, for the last time at the first forward pass.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._comm.mesh import Mesh
from shardwise._comm.world import current_mesh
from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._params.param import stored_param
from shardwise._params.stage3 import building
from shardwise._params.stage3.placeholder import CLASSES
from shardwise._params.stage3.runtime import runtime
from shardwise._params.stage3.unit import unit_of
from shardwise._tensor.parameter import local_param
from shardwise._torch.autograd import never_compiled
from shardwise._torch.conversion import intercept_to_empty, stop_intercepting
from shardwise._torch.fake import is_fake
from shardwise._torch.hooks import Hooks
from shardwise._torch.tensors import ignoring_subclasses, own_parameters, version

# Each with its name, and its version when it was blank. Any later write counts as filling it.
_blank = WeakIdKeyDictionary()


@dataclass
class _Emptied:
    """See Note [`to_empty` after `shard`]."""

    model: weakref.ref[nn.Module]
    device: torch.device
    is_pending: bool = False  # the ranks initialise it, and rank 0's values are not yet broadcast


_models = WeakIdKeyDictionary()  # an `_Emptied` for each module of such a model


def give_memory(model: nn.Module, device: torch.device, shard_over: Mesh | None = None) -> None:
    """Replace meta tensors in place, keeping their identity.

    Without a mesh the parameters only get a shape, and `shard` must place them next.
    """
    named = [*model.named_parameters(), *model.named_buffers()]
    on_meta = [
        (name, tensor)
        for name, tensor in named
        if tensor.is_meta and type(tensor) in (nn.Parameter, Tensor)
    ]
    shards = shard_over is not None and shard_over.all.size > 1
    for name, tensor in on_meta:
        is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        filler = torch.nan if tensor.is_floating_point() else 0
        data = torch.full((), filler, dtype=tensor.dtype, device=device).expand(tensor.shape)
        if not is_weight or (shard_over and not shards):
            data = data.clone(memory_format=torch.contiguous_format)
        blank = (
            nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data
        )
        vars(blank).update(vars(tensor))
        torch.utils.swap_tensors(tensor, blank)
        if shard_over and shards and isinstance(tensor, nn.Parameter) and is_weight:
            building.shard_alone(shard_over, shard_over.all, tensor, name, CLASSES)
        if tensor.numel():  # nothing would ever write to an empty one
            _blank[tensor] = name, _writes(tensor)
    emptied = _Emptied(weakref.ref(model), device)
    for module in model.modules():
        if on_meta:
            _models[module] = emptied
        elif module in _models:  # a checkpoint is being loaded, with each rank's own buffers
            _set_initialising(module, False)
    for module in model.modules() if on_meta else ():
        if shards:
            runtime.watch(module)
        # The model checks all, since a module's tensors can be used without calling the module.
        if _unfilled(module, recurse=False):
            intercept_to_empty(module, _Listener(module))
        if _unfilled(module, module is model):
            (_CHECK_ALL if module is model else _CHECK_OWN).add_to(module)


@dataclass
class _Listener:
    """Called by `to_empty`. As a module's last attribute, it is deep-copied after the tensors."""

    module: nn.Module

    def __call__(self, module: nn.Module, device: torch.device) -> bool:
        return _keeps_its_memory(module, device)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Listener":
        _share("deepcopy", {each: memo.get(id(each), each) for each in _pending([self.module])})
        return _Listener(memo.get(id(self.module), self.module))


def _keeps_its_memory(module: nn.Module, device: torch.device) -> bool:
    if module not in _models or device.type == "meta":
        return False
    emptied = _models[module]
    if device.type != emptied.device.type or device.index not in (None, emptied.device.index):
        raise ArgumentError(
            f"to_empty(device={str(device)!r}) cannot move a model that is sharded on "
            f"{emptied.device}. Pass shardwise.init().device, or leave the call out."
        )
    _set_initialising(module, True)
    return True


def _set_initialising(module: nn.Module, value: bool) -> None:
    _models[module].is_pending = value
    for sparam in filter(None, map(stored_param, own_parameters(module))):
        sparam.initialising = value


def _finish_initialising(module: nn.Module) -> None:
    emptied = _models.get(module)
    if emptied is None or not emptied.is_pending or (model := emptied.model()) is None:
        return
    share_initial_values("the first forward pass", model)
    for each in filter(_models.__contains__, model.modules()):
        _set_initialising(each, False)


def share_initial_values(purpose: str, what: nn.Module | Iterable[Tensor]) -> None:
    """Broadcast rank 0's values before a read. The program may go on initialising afterwards."""
    if isinstance(what, nn.Module):
        tensors = _pending(what.modules()) if _models else []
    else:
        tensors = [each for each in what if (sparam := stored_param(each)) and sparam.initialising]
    _share(purpose, {each: each for each in tensors})


def _pending(modules: Iterable[nn.Module]) -> list[Tensor]:
    pending = [each for each in modules if each in _models and _models[each].is_pending]
    return [t for each in pending for t in (*own_parameters(each), *each.buffers(recurse=False))]


@torch.no_grad()
def _share(purpose: str, targets: dict[Tensor, Tensor]) -> None:
    """Broadcast each tensor into its target: itself, or a copy of it."""
    ordinary = [
        each for each in targets if local_param(each) is each and each.layout == torch.strided
    ]
    whole = [each for each in ordinary if not unit_of(each) and id(each) not in runtime.gathered]
    if not whole or (group := current_mesh().all).size == 1:
        return
    label = f"{purpose} after to_empty, which every rank must call"
    unfilled = group.all_gather_object(label, tuple(map(is_unfilled, whole))).distinct
    for tensor, *missing in zip(whole, *unfilled, strict=True):
        if not any(missing):
            first = tensor.detach().clone(memory_format=torch.contiguous_format)
            group.broadcast("start an initialised tensor", first.view(-1), 0).wait()
            if not torch.equal(first, targets[tensor]):
                targets[tensor].copy_(first)


def _writes(tensor: Tensor) -> int:
    with ignoring_subclasses():
        return version(tensor)


def is_unfilled(tensor: Tensor) -> bool:
    if tensor in _blank and (_blank[tensor][1] != _writes(tensor) or _has_values(tensor)):
        del _blank[tensor]
    return tensor in _blank


def _has_values(tensor: Tensor) -> bool:
    """A write through `.data` leaves the version as it is, and no NaN."""
    readable = tensor.is_floating_point() and not unit_of(tensor) and not is_fake(tensor)
    return readable and not tensor.detach()[(0,) * tensor.dim()].isnan()


def _unfilled(module: nn.Module, recurse: bool) -> list[Tensor]:
    tensors = [*module.parameters(recurse), *module.buffers(recurse)] if _blank else []
    return [tensor for tensor in map(local_param, tensors) if is_unfilled(tensor)]


@never_compiled
def _refuse_own_unfilled(module: nn.Module, _args: object) -> None:
    _refuse(_unfilled(module, recurse=False))
    _finish_initialising(module)
    _CHECK_OWN.remove_from(module)
    stop_intercepting(module)


@never_compiled
def _refuse_any_unfilled(module: nn.Module, _args: object) -> None:
    _refuse(_unfilled(module, recurse=True))
    _finish_initialising(module)
    for each in module.modules():  # left on, they would cost time and break compiled graphs
        _CHECK_OWN.remove_from(each)
        stop_intercepting(each)


_CHECK_OWN = Hooks("shardwise.unfilled", _refuse_own_unfilled, outermost=True)
_CHECK_ALL = Hooks("shardwise.unfilled", _refuse_any_unfilled, outermost=True)


def _refuse(unfilled: list[Tensor]) -> None:
    if unfilled:
        raise ShardwiseError(
            f"{_blank[unfilled[0]][0]} was built on the meta device and nothing has filled it. "
            "Initialise it or call shardwise.load(path, model) first, or build the model inside "
            "sharded_init()."
        )
