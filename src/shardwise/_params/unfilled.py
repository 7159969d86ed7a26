"""Tensors that were built on the meta device: they get memory, and may not be used until filled."""

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._comm.group import Group
from shardwise._errors import ShardwiseError
from shardwise._params import loose, scopes
from shardwise._params.placeholder import GUISES
from shardwise._tensor.parameter import inner
from shardwise._torch.autograd import never_compiled
from shardwise._torch.hooks import Hooks
from shardwise._torch.tensors import ignoring_subclasses, version

# Each with its name, and its version when it was blank. Any later write counts as filling it.
_blank = WeakIdKeyDictionary()


def give_memory(
    model: nn.Module, device: torch.device, partition_over: Group | None = None
) -> None:
    """Replace meta tensors in place, keeping their identity.

    Without a group the parameters only get a shape, and `shard` must place them next.
    """
    named = [*model.named_parameters(), *model.named_buffers()]
    on_meta = [
        (name, tensor)
        for name, tensor in named
        if tensor.is_meta and type(tensor) in (nn.Parameter, Tensor)
    ]
    partitions = partition_over is not None and partition_over.size > 1
    for name, tensor in on_meta:
        is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        filler = torch.nan if tensor.is_floating_point() else 0
        data = torch.full((), filler, dtype=tensor.dtype, device=device).expand(tensor.shape)
        if not is_weight or (partition_over and not partitions):
            data = data.clone(memory_format=torch.contiguous_format)
        blank = (
            nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data
        )
        vars(blank).update(vars(tensor))
        torch.utils.swap_tensors(tensor, blank)
        if partition_over and partitions and isinstance(tensor, nn.Parameter) and is_weight:
            loose.partition(partition_over, tensor, name, GUISES)
        if tensor.numel():  # nothing would ever write to an empty one
            _blank[tensor] = name, _writes(tensor)
    for module in model.modules() if on_meta else ():
        if partitions:
            scopes.watch(module)
        # The model checks all, since a module's tensors can be used without calling the module.
        if _unfilled(module, module is model):
            (_CHECK_ALL if module is model else _CHECK_OWN).add_to(module)


def _writes(tensor: Tensor) -> int:
    with ignoring_subclasses():
        return version(tensor)


def is_unfilled(tensor: Tensor) -> bool:
    if tensor in _blank and _blank[tensor][1] != _writes(tensor):
        del _blank[tensor]
    return tensor in _blank


def _unfilled(module: nn.Module, recurse: bool) -> list[Tensor]:
    tensors = [*module.parameters(recurse), *module.buffers(recurse)] if _blank else []
    return [tensor for tensor in map(inner, tensors) if is_unfilled(tensor)]


@never_compiled
def _refuse_own_unfilled(module: nn.Module, _args: object) -> None:
    _refuse(_unfilled(module, recurse=False))
    _CHECK_OWN.remove_from(module)


@never_compiled
def _refuse_any_unfilled(module: nn.Module, _args: object) -> None:
    _refuse(_unfilled(module, recurse=True))
    for each in module.modules():  # left on, they would cost time and break compiled graphs
        _CHECK_OWN.remove_from(each)


_CHECK_OWN = Hooks("shardwise.unfilled", _refuse_own_unfilled, outermost=True)
_CHECK_ALL = Hooks("shardwise.unfilled", _refuse_any_unfilled, outermost=True)


def _refuse(unfilled: list[Tensor]) -> None:
    if unfilled:
        raise ShardwiseError(
            f"{_blank[unfilled[0]][0]} was built on the meta device and nothing has filled it. "
            "Call shardwise.load(path, model) first, or build the model inside sharded_init()."
        )
