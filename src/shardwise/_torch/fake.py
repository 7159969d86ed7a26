"""Torch's fake tensors and fake process group, with which one process traces a rank of any job."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor


def faking() -> bool:
    """Whether new tensors are fake: they have a shape and a device, and no memory."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_fake_group(group: dist.ProcessGroup) -> bool:
    """Whether its other ranks are imagined, so that nobody would answer."""
    return "fake" in dist.get_backend_config(group)


class _StaysFake(FakeTensor):
    """Setting `__class__` would make a fake parameter real, so the new class is mixed in."""

    @property
    def __class__(self) -> Any:
        return type(self)

    @__class__.setter
    def __class__(self, cls: type[Any]) -> None:
        vars(object)["__class__"].__set__(self, _fake_form(cls))  # type: ignore[arg-type]

    def is_set_to(self, tensor: Tensor) -> bool:
        """Torch would answer by filling real tensors of this size."""
        mine, theirs = ((t.storage_offset(), t.shape, t.stride()) for t in (self, tensor))
        return mine == theirs and self.untyped_storage() is tensor.untyped_storage()


@functools.cache
def _fake_form(cls: type[Tensor]) -> type:
    return type(f"Fake{cls.__name__}", (cls, _StaysFake), {})


def class_for(tensor: Tensor, cls: type[Tensor]) -> type:
    """`cls`, in a form that leaves this tensor fake if it is."""
    return _fake_form(cls) if is_fake(tensor) else cls


def keep_fake(param: nn.Parameter) -> None:
    """Call before a parameter's class is first changed. It leaves a real one alone."""
    if type(param) is FakeTensor:  # type: ignore[comparison-overlap]
        param.__class__ = _fake_form(nn.Parameter)


def move_to(model: nn.Module, device: torch.device) -> None:
    """`model.to(device)`, which would swap fake parameters that are there already for new ones."""
    if not faking():
        model.to(device)
        return
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
