"""Checkpoints and exports."""

import contextlib
import functools
import itertools
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._checkpoint.commit import found_altered
from shardwise._checkpoint.export_folder import _write_header, _write_tensor
from shardwise._checkpoint.export_plan import DTYPE_CODES, Spec
from shardwise._checkpoint.folder import SET_ASIDE, lost_manifest, survey
from shardwise._checkpoint.model_state import MODEL, ModelState
from shardwise._checkpoint.rank_state import EXTRA
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.recipe import recipe_for
from shardwise._checkpoint.stages import stage
from shardwise._checkpoint.staging import withdraw
from shardwise._checkpoint.storage import LocalPath, PathLike, locate
from shardwise._comm.world import current_mesh
from shardwise._errors import CheckpointError
from shardwise._log import warn
from shardwise._optim.swap import parameters
from shardwise._params.access import exact_dtype, whole_values
from shardwise._torch.checkpoint import without_compile_wrappers, without_wrappers
from shardwise._torch.random_state import random_states, set_random_states


def random_state_restorer() -> Callable[[], None]:
    """A function that puts the generators of torch, Python and NumPy back as they are now."""
    device = current_mesh().world.device
    return functools.partial(set_random_states, random_states(device), device)


def read_extra(path: PathLike) -> object:
    return Reader(path).read((EXTRA,))


def saved_names(path: PathLike) -> set[str]:
    """The keys of the model's state dict that a checkpoint holds."""
    return set(map(str, Reader(path).children((MODEL,))))


def has_checkpoint(folder: Path, is_expected: Callable[[], bool]) -> bool:
    """Raises for a damaged one, and if there is none although the caller's own files expect one."""
    saves = survey(locate(folder))  # first, since it gets past a miss that NFS has cached
    expected, current = is_expected(), saves.require_current()
    if expected and not current:
        raise lost_manifest(folder)
    return current is not None


def set_aside_if_damaged(
    folder: Path, check: Callable[[Path], object], marks: Sequence[str]
) -> bool:
    """Damaged: a load found wrong checksums, or `check` raises. `marks` are as for `withdraw`."""
    if not (saves := survey(locate(folder))).listing:
        return False
    damage = "Its checksums did not match."
    if not any((saves.path, save_id) in found_altered for save_id in saves.saves):
        try:
            check(folder)
            return False
        except CheckpointError as error:
            damage = str(error)
    aside = folder.with_name(f"{SET_ASIDE}{secrets.token_hex(8)}")
    withdraw(folder, aside, marks)
    warn(f"{folder} held a damaged checkpoint, which is set aside in {aside}. {damage}")
    return True


def can_export(model: nn.Module) -> bool:
    """Whether `export` writes just what the model's own `save_pretrained` would."""
    recipe = recipe_for(ModelState(model))
    return not (recipe.obstacle or recipe.caveat)


def weight_files(model: nn.Module, dtypes: Mapping[str, torch.dtype]) -> "WeightFiles | None":
    """None if its state dict has anything but plain tensors."""
    try:
        state = ModelState(model)
    except CheckpointError:
        return None
    files = WeightFiles(state, dtypes)
    return files if files.specs.keys() == files.values.keys() else None


class WeightFiles:
    """A model's state dict for safetensors files, with a tied weight under its first name."""

    def __init__(self, state: ModelState, dtypes: Mapping[str, torch.dtype]) -> None:
        state.require_values()
        entries, ties = state.entries(), {n for tied in state.tensors.values() for n in tied[1:]}
        self.values = {name: entries.get(name) for name in state.names if name not in ties}
        self.specs = {
            name: Spec(tuple(value.shape), dtypes.get(name, exact_dtype(value)))
            for name, value in self.values.items()
            if isinstance(value, Tensor) and value.dtype in DTYPE_CODES
        }

    def write(
        self, path: Path, names: Iterable[str], amended: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        """One file, a bucket at a time. Every rank calls it.

        `amended` takes a whole value and its parameter or buffer.
        """
        group = current_mesh().all
        aligned = sorted(names, key=lambda name: -self.specs[name].dtype.itemsize)
        specs = {name: self.specs[name] for name in aligned}
        own: dict[str, Any] = {name: value for name, value in self.values.items() if name in specs}
        wholes = whole_values(list(own.values()))
        values = ((n, amended(whole.cpu(), t)) for n, (t, whole) in zip(own, wholes, strict=True))
        with stage(group, "write weights", f"write {path}", "Choose a writable folder."):
            try:
                if group.rank == 0:
                    _write_file(path, specs, values)
            finally:
                deque(wholes, maxlen=0)  # the ranks go on together, even if the disk is full


def _write_file(path: Path, specs: dict[str, Spec], values: Iterable[tuple[str, Tensor]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not in place: a failure would lose the old file, which a loaded model may still map.
    with LocalPath(path).replacing() as file:
        _write_header(file, specs)
        starts = itertools.accumulate((spec.nbytes for spec in specs.values()), initial=file.tell())
        start_of = dict(zip(specs, starts, strict=False))
        for name, value in values:
            file.seek(start_of[name])
            _write_tensor(file, value.to(specs[name].dtype))


def exported_names(model: nn.Module) -> set[str]:
    return set(recipe_for(ModelState(model)).names.values())


@contextlib.contextmanager
def without_frozen_base(
    model: nn.Module, optimizer: Optimizer | None, keep: set[str]
) -> Iterator[None]:
    """Hide a PEFT model's frozen parameters from its state dict, except those named in `keep`."""
    model = without_wrappers(model)
    if not recipe_for(ModelState(model)).is_adapter:
        yield
        return
    named = list(model.named_parameters(remove_duplicate=False))
    kept = set(map(id, parameters(optimizer) if optimizer else ()))
    kept |= {
        id(p) for name, p in named if p.requires_grad or without_compile_wrappers(name) in keep
    }
    with hiding(model, [param for _, param in named if id(param) not in kept]):
        yield


@contextlib.contextmanager
def hiding(model: nn.Module, params: Iterable[nn.Parameter]) -> Iterator[None]:
    """Leave these parameters out of its state dict."""
    hidden = set(map(id, params))
    names = [name for name, p in model.named_parameters(remove_duplicate=False) if id(p) in hidden]

    def hide(_module: nn.Module, state: dict[str, object], *_: object) -> None:
        for name in names:
            state.pop(name, None)

    with model.register_state_dict_post_hook(hide):
        yield
