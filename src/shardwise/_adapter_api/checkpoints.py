"""Checkpoints and exports."""

import contextlib
import functools
import itertools
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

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
from shardwise._checkpoint.storage import PathLike, locate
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


def has_plain_state(model: nn.Module) -> bool:
    """Whether its state dict holds only its own parameters and buffers, none quantised."""
    state = ModelState(model)
    is_known = all(each.dtype in DTYPE_CODES for each in state.tensors)
    return is_known and not (state.quantised or state.others)


def write_weights(
    path: Path,
    model: nn.Module,
    dtypes: Mapping[str, torch.dtype],
    amended: Callable[[Tensor, Tensor], Tensor],
) -> None:
    """One safetensors file, a bucket at a time, with a tied weight under its first name.

    Every rank calls it. `amended` takes a whole value and its parameter or buffer.
    """
    group = current_mesh().all
    tensors = {names[0]: tensor for tensor, names in ModelState(model).tensors.items()}
    specs = {n: Spec(tuple(t.shape), dtypes.get(n, exact_dtype(t))) for n, t in tensors.items()}
    specs = dict(sorted(specs.items(), key=lambda each: -each[1].dtype.itemsize))  # to be aligned
    values = whole_values(list(tensors.values()))
    with stage(group, "write weights", f"write {path}", "Choose a writable folder."):
        try:
            if group.rank == 0:
                with path.open("wb") as file:
                    _write_header(file, specs)
                    sizes = (spec.nbytes for spec in specs.values())
                    starts = itertools.accumulate(sizes, initial=file.tell())
                    start_of = dict(zip(specs, starts, strict=False))
                    for name, (tensor, whole) in zip(tensors, values, strict=True):
                        file.seek(start_of[name])
                        _write_tensor(file, amended(whole.cpu(), tensor).to(specs[name].dtype))
        finally:
            deque(values, maxlen=0)  # the ranks go on gathering together, even if the disk is full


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
