"""The global random generators: torch's on the CPU and on a device, Python's and NumPy's.

Their names are "cpu", the device's type, "python" and "numpy". `only` selects among them.
"""

import contextlib
import hashlib
import random
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

States = dict[str, Any]  # by generator; checkpoints store them in this form
_Names = Collection[str] | None


class _Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


def _generators(device: torch.device, only: _Names) -> dict[str, _Generator]:
    cpu = _Generator(torch.get_rng_state, torch.set_rng_state, torch.default_generator.manual_seed)
    found = {"cpu": cpu, "python": _Generator(random.getstate, random.setstate, random.seed)}
    if device.type != "cpu":
        module = torch.get_device_module(device)
        found[device.type] = _Generator(
            lambda: module.get_rng_state(device),
            lambda state: module.set_rng_state(state, device),
            module.manual_seed,
        )
    if (only is None or "numpy" in only) and (numpy := sys.modules.get("numpy")):
        found["numpy"] = _Generator(_numpy_state, numpy.random.set_state, numpy.random.seed)
    return {name: each for name, each in found.items() if only is None or name in only}


def _numpy_state() -> object:
    """The usual generator's is a tuple without arrays, which `weights_only` can load."""
    state = sys.modules["numpy"].random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return state
    key, position = state["state"]["key"].tolist(), state["state"]["pos"]
    return "MT19937", key, position, state["has_gauss"], state["gauss"]


def random_states(device: torch.device, only: _Names = None) -> States:
    return {name: each.get() for name, each in _generators(device, only).items()}


def set_random_states(states: States, device: torch.device) -> None:
    """Skips the generators that this process lacks."""
    for name, each in _generators(device, states).items():
        each.set(states[name])


def random_fingerprints(device: torch.device, only: _Names = None) -> dict[str, bytes]:
    """Equal for equal states. It does not wait for the device, whose state is on the host."""
    states = random_states(device, only).items()
    plain = {name: s.tolist() if isinstance(s, torch.Tensor) else s for name, s in states}
    return {n: hashlib.blake2b(repr(s).encode(), digest_size=8).digest() for n, s in plain.items()}


@contextlib.contextmanager
def seeded(device: torch.device, seed: int | None, only: _Names = None) -> Iterator[None]:
    """Seed the generators, unless `seed` is None, and restore their states afterwards."""
    states = random_states(device, only)
    try:
        if seed is not None:
            for each in _generators(device, only).values():
                each.seed(seed)
        yield
    finally:
        set_random_states(states, device)
