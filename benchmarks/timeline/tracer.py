"""Runs a program on fake tensors, and charges each operator to a modelled device and its memory."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.timeline.memory import Memory
from benchmarks.timeline.shapes import Shapes
from benchmarks.timeline.streams import Device
from shardwise._tools.plan import costs
from shardwise.functional import _fused_adam

_DEVICE = torch.ops.prim.device.default


@contextlib.contextmanager
def tracing(device: Device, memory: Memory) -> Iterator[None]:
    attend = F.scaled_dot_product_attention

    def fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, *rest, **options):
        """A GPU's kernel does the dropout too; for that the CPU would keep every score."""
        return attend(query, key, value, attn_mask, 0.0, *rest, **options)

    def triton_adam(batch: Any, *_: object) -> None:
        masters, grads, *moments = batch[:4]
        moved = costs.nbytes(masters, moments), costs.nbytes(grads, batch.copies)
        device.launch(costs.update_seconds(device.rates, *moved))

    with (
        device.installed(),
        memory.following_resizes(),
        mock.patch.object(F, "scaled_dot_product_attention", fused_attention),
        mock.patch.object(_fused_adam, "choose_kernel", lambda batch: triton_adam),
        FakeTensorMode(allow_non_fake_inputs=True) as fake_mode,
        _Tracer(fake_mode, device, memory),
    ):
        yield


class _Tracer(TorchDispatchMode):
    def __init__(self, fake_mode: FakeTensorMode, device: Device, memory: Memory) -> None:
        super().__init__()
        self._shapes, self._device, self._memory = Shapes(fake_mode), device, memory

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is _DEVICE and isinstance(args[0], FakeTensor):
            return args[0].fake_device
        if DTensor in types:
            return NotImplemented  # it comes back with its local tensors
        if "c10d" in operator.namespace:
            raise NotImplementedError(f"The stream model has no rule for {operator}.")
        kwargs = kwargs or {}
        if kwargs.get("pin_memory"):
            pinned = operator(*args, **kwargs | {"pin_memory": False})
            self._memory.note_on_host(pinned.untyped_storage())
            return pinned
        with torch._C.DisableTorchFunction():
            result = self._shapes.run(operator, args, kwargs)
            self._device.launch(costs.seconds(self._device.rates, operator, args, kwargs, result))
            if not operator.is_view:
                for tensor in costs.tensors_in([result]):
                    if not tensor.is_meta:
                        self._memory.note(tensor.untyped_storage())
        return result
