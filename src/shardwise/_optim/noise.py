"""Random numbers for optimizers that draw them."""

import contextlib
import random
import sys
from collections.abc import Iterator

import torch

from shardwise._comm.group import Group


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the global generators of torch, Python and NumPy, and put them back afterwards."""
    accelerators = [] if device.type == "cpu" else [device]
    with contextlib.ExitStack() as stack:
        kind = device.type if accelerators else "cuda"
        stack.enter_context(torch.random.fork_rng(accelerators, device_type=kind))
        torch.default_generator.manual_seed(seed)
        if accelerators:
            torch.get_device_module(device).manual_seed(seed)
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        if numpy_random := sys.modules.get("numpy.random"):
            stack.callback(numpy_random.set_state, numpy_random.get_state())
            numpy_random.seed(seed)
        yield


def own_noise(device: torch.device, group: Group) -> contextlib.AbstractContextManager[None]:
    """Ranks seeded alike must not add the same noise to different parameters; replicas must."""
    seed = int(torch.randint(2**31, (), device="cpu"))
    if group.with_replicas is not group:
        seed = group.all_gather_object("draw noise", None if group.replica else seed)[group.rank]
    return seeded(device, seed + group.rank)
