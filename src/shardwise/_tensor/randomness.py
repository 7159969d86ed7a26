"""One stream of random numbers for a tensor-parallel group, so that whole tensors stay equal."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.group import Group


def _accelerator() -> Any:
    """Its module, once it is in use."""
    device = torch.accelerator.current_accelerator()
    module = torch.get_device_module(device) if device else None
    return module if module and getattr(module, "is_initialized", bool)() else None


def random_states() -> list[Tensor]:
    accelerator = _accelerator()
    return [torch.get_rng_state(), *([accelerator.get_rng_state()] if accelerator else [])]


def set_random_states(states: list[Tensor]) -> None:
    torch.set_rng_state(states[0])
    if len(states) > 1:
        _accelerator().set_rng_state(states[1])


@contextlib.contextmanager
def same_random_state_after() -> Iterator[None]:
    states = random_states()
    try:
        yield
    finally:
        set_random_states(states)


@contextlib.contextmanager
def own_random_numbers(group: Group) -> Iterator[None]:
    """For draws on a part: they differ between ranks, and advance the common stream equally.

    The seed comes from that stream, which activation checkpointing restores.
    """
    seed = int(torch.randint(1 << 62, (), device="cpu")) + group.rank
    with same_random_state_after():
        torch.default_generator.manual_seed(seed)
        if accelerator := _accelerator():
            accelerator.manual_seed(seed)
        yield
