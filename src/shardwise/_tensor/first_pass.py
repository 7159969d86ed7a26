"""Checks, in a model's first passes, that tensor-parallel ranks draw alike and get one loss."""

import functools
import weakref

import torch
from torch import Tensor, nn

from shardwise._comm.group import Group
from shardwise._log import warn_at_user_line
from shardwise._memory.elements import checksum
from shardwise._tensor.batches import kind_of
from shardwise._tensor.tensor import SplitTensor
from shardwise._torch.random_state import random_fingerprints
from shardwise._torch.stand_ins import has_own_kernels
from shardwise._torch.tensors import leaves

_TOLERANCE = 0.01  # kernels that sum in no fixed order may round differently on each rank
_CPU = torch.device("cpu")
_OTHER_GENERATORS = {"python": "Python's `random`", "numpy": "`numpy.random`"}

_compared_generators: weakref.WeakKeyDictionary[nn.Module, set[bool]] = weakref.WeakKeyDictionary()
_compared_gradients: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# For the passes that are running: the group, and the states that differ between its ranks.
_running: weakref.WeakKeyDictionary[nn.Module, tuple[Group, dict[str, bytes]]] = (
    weakref.WeakKeyDictionary()
)


def begin(module: nn.Module, group: Group) -> None:
    modes, own = _compared_generators.setdefault(module, set()), {}
    if module.training not in modes:
        modes.add(module.training)
        mine = random_fingerprints(_CPU, _OTHER_GENERATORS)
        theirs = group.all_gather_object("compare other generators", mine).distinct
        own = {name: at for name, at in mine.items() if any(t.get(name) != at for t in theirs)}
    _running[module] = group, own


def end(module: nn.Module, output: object) -> None:
    if module not in _running:
        return
    group, before = _running.pop(module)
    now = random_fingerprints(_CPU, _OTHER_GENERATORS) if before else {}
    if drawn := [_OTHER_GENERATORS[name] for name, state in before.items() if now[name] != state]:
        warn_at_user_line(
            "own generators in a split model",
            f"The forward pass draws from {drawn[0]}, whose state differs between the ranks of a "
            f"{kind_of(group)}, so they compute different things. Seed it alike within the "
            "group, as with world.data_rank, or draw from torch.",
            any_rank=True,
        )
    if module not in _compared_gradients:
        for each in leaves(output):
            # A hook would build the logits of a chunked loss, which compares the targets instead.
            is_whole = isinstance(each, Tensor) and not isinstance(each, SplitTensor)
            if is_whole and each.grad_fn is not None and not has_own_kernels(each):
                each.register_hook(functools.partial(_compare, weakref.ref(module), group))


@torch.no_grad()
def _compare(reference: weakref.ref[nn.Module], group: Group, grad: Tensor | None) -> None:
    """The model never sees the targets, but different ones give its output different gradients."""
    if (module := reference()) is not None:
        _compared_gradients.add(module)
    if type(grad) is not Tensor or not grad.is_floating_point() or grad.layout != torch.strided:
        return
    columns = grad.sum(tuple(range(grad.dim() - 1))) if grad.dim() > 1 else grad.reshape(-1)
    columns = columns.float()
    angles = torch.arange(1, len(columns) + 1, dtype=torch.float32, device=grad.device)
    norm = torch.linalg.vector_norm(grad).float()
    mine = torch.stack(
        [norm, columns.norm(), *((columns * (k * angles).sin()).sum() for k in (1, 2))]
    )
    first, *others = group.all_gather_object(
        "compare the gradient of the output", tuple(mine.tolist())
    ).distinct
    gaps = [abs(a - b) for other in others for a, b in zip(first, other, strict=True)]
    if any(gap > _TOLERANCE * max(first[:2]) for gap in gaps):
        _warn_of_own_losses(group)


def compare_targets(group: Group, targets: Tensor) -> None:
    if len(group.all_gather_object("compare the targets", checksum(targets)).distinct) > 1:
        _warn_of_own_losses(group)


def _warn_of_own_losses(group: Group) -> None:
    warn_at_user_line(
        "own losses in a split model",
        f"The ranks of a {kind_of(group)} computed different losses from the model's "
        "output, so their gradients are wrong. Give them the same targets: divide the data by "
        "world.data_rank and world.data_size, not by world.rank.",
        any_rank=True,
    )
