"""One stream of random numbers for ranks that share a batch, so that whole tensors stay equal."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._torch import random_state
from shardwise._torch.fake import faking


def _in_use() -> tuple[torch.device, list[str]]:
    """The accelerator once it is initialised, or else the CPU; and torch's generators for it."""
    device = torch.accelerator.current_accelerator()
    if device and getattr(torch.get_device_module(device), "is_initialized", bool)():
        return device, ["cpu", device.type]
    return torch.device("cpu"), ["cpu"]


def random_states() -> list[Tensor]:
    return list(random_state.random_states(*_in_use()).values())


def set_random_states(states: list[Tensor]) -> None:
    device, names = _in_use()
    random_state.set_random_states(dict(zip(names, states, strict=False)), device)


def same_random_state_after(seed: int | None = None) -> AbstractContextManager[None]:
    device, names = _in_use()
    return random_state.seeded(device, seed, names)


def own_random_numbers(group: Group) -> AbstractContextManager[None]:
    """For draws on a local tensor: they differ between ranks, and advance the common stream alike.

    The seed comes from that stream, which activation checkpointing restores.
    """
    if faking():
        return nullcontext()
    return same_random_state_after(int(torch.randint(1 << 62, (), device="cpu")) + group.rank)
