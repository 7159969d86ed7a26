"""Warns of batch norm and dropout that act differently on several ranks than in one process.

It looks at the modules during a step and puts no hook on them, so it also covers compiled models.
"""

import inspect
import re
import weakref

import torch
from torch import nn

from shardwise._comm.group import Group
from shardwise._log import warn_at_user_line
from shardwise._torch.random_state import random_fingerprints
from shardwise._torch.tensors import is_batch_norm, version

_RATE = re.compile(r"(.*_)?p?drop(out|_?path)?(_?(p|prob|rate|ratio))?")
_DROPS = re.compile(r"drop_?(out|path)|stochastic_?depth", re.IGNORECASE)
_Found = list[tuple[str, weakref.ref[nn.Module]]]


class PerRankLayers:
    """Call it in each step, on every rank. Only the first call communicates."""

    def __init__(self, model: nn.Module, group: Group, device: torch.device, batches: int) -> None:
        """`batches` is how many different ones the group's ranks have."""
        self._batches = batches
        self._model, self._group, self._device = weakref.ref(model), group, device
        self._is_first = True
        self._norms: _Found = []
        self._dropouts: _Found = []
        self._counts = {name: _versions(each) for name, each in model.named_modules()}
        self._seed, self._state = torch.initial_seed(), self._random_state()

    def __call__(self) -> None:
        if self._is_first:
            self._is_first = False
            self._find()
        if self._norms:
            self._check_norms()
        if self._dropouts:
            self._check_dropouts()

    def _find(self) -> None:
        states = self._group.all_gather_object("compare random states", self._random_state())
        seeded_alike = len(states.distinct) < self._batches
        self._seed, model = torch.initial_seed(), self._model()
        for name, module in () if model is None else model.named_modules():
            if is_batch_norm(module) and not _synchronises(module):
                self._norms.append((name, weakref.ref(module)))
            if seeded_alike and _drops(module):
                self._dropouts.append((name, weakref.ref(module)))

    def _check_norms(self) -> None:
        for name, reference in self._norms:
            if (norm := reference()) is not None and _used_its_batch(norm, self._counts.get(name)):
                self._norms = []
                warn_at_user_line(
                    "batch norm",
                    f"The batch norm {name or 'model'} uses the statistics of each rank's own "
                    "batch, so the result depends on the number of ranks. For those of the whole "
                    "batch, call torch.nn.SyncBatchNorm.convert_sync_batchnorm(model) before "
                    "shard() (on accelerators), or use GroupNorm, or keep the layer in eval "
                    "mode with running statistics.",
                )
                return

    def _check_dropouts(self) -> None:
        if not (dropouts := _in_training(self._dropouts)):
            return
        before, self._state = self._state, self._random_state()
        if torch.initial_seed() != self._seed:  # the ranks may have seeds of their own now
            self._dropouts = []
        elif before != self._state:
            self._dropouts = []
            warn_at_user_line(
                "dropout",
                f"Ranks with different batches have the same random seed, so the dropout in "
                f"{dropouts[0][0] or 'the model'} draws the same masks on them. After making the "
                "model, and a Trainer if you use one, call torch.manual_seed(seed + "
                "shardwise.init().data_rank). A shuffle that the ranks must agree on then needs a "
                "generator of its own.",
            )

    def _random_state(self) -> bytes:
        """A fingerprint of the generator that draws the masks."""
        return random_fingerprints(self._device, [self._device.type])[self._device.type]


def _in_training(found: _Found) -> list[tuple[str, nn.Module]]:
    return [(name, each) for name, ref in found if (each := ref()) is not None and each.training]


def _versions(module: nn.Module) -> tuple[int, int] | None:
    """Of a norm's counter and running mean. Reading the counter itself would wait for it."""
    if not is_batch_norm(module):
        return None
    buffers = [getattr(module, name, None) for name in ("num_batches_tracked", "running_mean")]
    counts = [version(each) for each in buffers if each is not None and not each.is_inference()]
    return (counts[0], counts[1]) if len(counts) == 2 else None


def _used_its_batch(norm: nn.Module, before: tuple[int, int] | None) -> bool:
    if getattr(norm, "running_mean", None) is None:
        return True
    if (now := _versions(norm)) is None or before is None or not norm.track_running_stats:
        return norm.training
    counted, written = now[0] - before[0], now[1] - before[1]
    # The mode may have changed since. Loading advances both versions, and forward only the first.
    return counted != 0 and (norm.training or counted > written >= 0)


def _synchronises(norm: nn.Module) -> bool:
    return any("sync" in kind.__name__.lower() for kind in type(norm).__mro__)


def _drops(module: nn.Module) -> bool:
    """Whether it has a rate of dropout above zero, as an attribute or in its code."""
    numbers = {name: value for name, value in vars(module).items() if type(value) in (int, float)}
    if rates := [value for name, value in numbers.items() if _RATE.fullmatch(name)]:
        return any(0 < rate < 1 for rate in rates)
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    children = dict(module.named_children())
    names = [name for name in getattr(code, "co_names", ()) if name not in children]
    if not any(map(_DROPS.search, [type(module).__name__, *names])):
        return False
    if "p" in numbers:
        return bool(0 < numbers["p"] < 1)
    constants = getattr(code, "co_consts", ())
    values = [*constants, *(value for name, value in numbers.items() if name in names)]
    return any(type(value) is float and 0.01 <= value < 1 for value in values)
