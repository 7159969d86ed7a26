"""Whole weights for code that saves them. Only the ranks that write hold them, in host memory."""

import contextlib
import copy
import functools
import inspect
import json
import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import save  # type: ignore[import-untyped]
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor, nn

from shardwise import _adapter_api as api
from shardwise import full_state_dict, init, is_sharded
from shardwise._adapter_api import StateDict
from shardwise.integrations.accelerate._replacing import replaced
from shardwise.integrations.accelerate._roll_call import roll_call

_SAVE = "save_pretrained"
_MASTER_BYTES = 4
_dtypes: weakref.WeakKeyDictionary[nn.Module, dict[str, torch.dtype]] = weakref.WeakKeyDictionary()


def note_dtypes(model: nn.Module) -> None:
    """Before sharding. Weights are saved as they came, whatever their masters' dtype."""
    for each in savers_in(model):
        state = each.state_dict(keep_vars=True).items()
        tensors = {name: value for name, value in state if isinstance(value, Tensor)}
        _dtypes[each] = {name: t.dtype for name, t in tensors.items() if t.is_floating_point()}


def only_dtype(model: nn.Module) -> torch.dtype | None:
    """The weights' own, if they came in only one."""
    dtypes = set(_dtypes.get(model, {}).values())
    return dtypes.pop() if len(dtypes) == 1 else None


class _Lent:
    """Stands for a model's `state_dict` method."""

    def __init__(
        self, model: nn.Module, read: Callable[[], StateDict], writes: bool, on_demand: bool = False
    ) -> None:
        self._plain: Any = model.state_dict
        self._read, self.writes, self.on_demand = read, writes, on_demand

    @functools.cached_property
    def state(self) -> StateDict:
        return self._read()

    @property
    def is_ungathered(self) -> bool:
        return self.on_demand and self.writes and "state" not in vars(self)

    def __call__(
        self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> Any:
        if keep_vars:  # the parameters themselves, as `save` and `export` want them
            return self._plain(destination=destination, prefix=prefix, keep_vars=True)
        if destination is None and not prefix:
            return copy.copy(self.state)
        destination = {} if destination is None else destination
        destination.update({prefix + name: value for name, value in self.state.items()})
        return destination


class Deferred(MutableMapping[str, Any]):
    """A state dict that is gathered when it is first read. Most hooks only discard theirs."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self._read = model, model.state_dict

    @functools.cached_property
    def whole(self) -> StateDict:
        return self._read()

    @property
    def was_read(self) -> bool:
        return "whole" in vars(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for the checks of safetensors and Accelerate
        return OrderedDict

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole.__reduce_ex__(protocol)

    def copy(self) -> StateDict:
        return copy.copy(self.whole)

    def __getitem__(self, name: str) -> Any:
        return self.whole[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.whole[name] = value

    def __delitem__(self, name: str) -> None:
        del self.whole[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.whole)

    def __len__(self) -> int:
        return len(self.whole)


def _lent(model: nn.Module) -> _Lent | None:
    return method if isinstance(method := vars(model).get("state_dict"), _Lent) else None


def _needs_others(model: nn.Module) -> bool:
    if roll_call().is_in_users_block and not any(map(is_sharded, model.parameters())):
        return False
    return not _lent(model) and api.has_managed(model)


def _gather(
    model: nn.Module, callers: list[int], for_all: bool, trained_only: bool, _purpose: str
) -> tuple[StateDict, list[int]]:
    """With the ranks that asked. Those that need no values get their own state dict."""
    receivers = callers if for_all else callers[:1]
    with contextlib.ExitStack() as stack:
        if trained_only and api.can_export(model):
            stack.enter_context(api.without_frozen_base(model, None, api.exported_names(model)))
        state = full_state_dict(model, main_only=receivers == [0])
        if init().rank not in receivers:
            return model.state_dict(), callers
    dtypes, own = _dtypes.get(model, {}), model.state_dict(keep_vars=True)
    done: dict[int, Tensor] = {}  # tied weights stay one tensor
    for name, value in state.items():
        if type(value) is Tensor and value.is_floating_point() and name in own:
            if id(own[name]) not in done:
                edited = _with_own_edits(value, own[name])
                done[id(own[name])] = edited.to(dtypes.get(name, value.dtype))
            state[name] = done[id(own[name])]
    return state, callers


def _with_own_edits(exact: Tensor, param: Tensor) -> Tensor:
    """At stages 1 and 2 a rank may edit its weights alone, which the others' masters miss."""
    is_weight = type(exact) is Tensor and isinstance(param, nn.Parameter)
    if not (is_weight and exact.is_floating_point() and exact.itemsize > 1):
        return exact
    if is_sharded(param) or param.shape != exact.shape:
        return exact
    seen = param.detach().cpu()
    return torch.where(exact.to(seen.dtype) == seen, exact, seen.to(exact.dtype))


def _streamable(model: nn.Module, as_safetensors: bool = True) -> api.WeightFiles | None:
    """Every rank calls it."""
    group, remedy = api.current_mesh().all, "Check the state_dict() methods of the model."
    with api.io_step(group, "list the weights", "save the model", remedy):
        files = api.weight_files(model, _dtypes.get(model, {})) if as_safetensors else None
    if files:
        return files
    api.warn_once(
        f"{type(model).__name__} is saved without safetensors, or its state dict has more than "
        "plain tensors, so rank 0 gathers it whole. shardwise.export() and shardwise.save() do not."
    )
    return None


def write(model: nn.Module, path: Path) -> None:
    """The stock safetensors file of its state dict. Every rank calls it."""
    if files := _streamable(model):
        files.write(path, files.specs, _with_own_edits)
        return
    state, _ = _gather(model, [0], False, False, "")
    remedy = "Pass safe_serialization=False, or another folder."
    with api.io_step(api.current_mesh().all, "write weights", f"write {path}", remedy):
        if init().is_main:
            save(state, path, safe_serialization=True)


def stream_to_folder(model: nn.Module, folder: Any, limit: int | str, as_safetensors: bool) -> bool:
    """The files of the stock `save_model`. False if that has to write them."""
    lent = _lent(model)
    if lent and not lent.writes:
        return True
    if Path(folder).is_file() or not (_needs_others(model) or (lent and lent.is_ungathered)):
        return False
    return roll_call().request(_write_folder, model, str(folder), limit, as_safetensors)


def _write_folder(
    model: nn.Module, callers: list[int], folder: str, limit: int | str, as_safetensors: bool
) -> bool:
    if 0 not in callers:
        return True  # the stock method too writes only on the main process
    if not (files := _streamable(model, as_safetensors)):
        return False
    split = split_state_dict_into_shards_factory(
        files.specs,
        get_storage_size=lambda spec: spec.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=limit,
    )
    # What hooks add may differ among the ranks, and with it the files.
    group = api.current_mesh().all
    own = split.filename_to_tensors if group.rank == 0 else None
    for file, names in group.all_gather_object("list the files", own)[0].items():
        files.write(Path(folder, file), filter(files.specs.__contains__, names), _with_own_edits)
    with api.io_step(group, "write weights", f"write to {folder}", "Choose a writable folder."):
        if split.is_sharded and group.rank == 0:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            text = json.dumps(index, indent=2, sort_keys=True) + "\n"
            Path(folder, "model.safetensors.index.json").write_text(text, "utf-8")
    return True


def _whole_weights(model: nn.Module, for_all: bool) -> Any:
    """On every rank that calls it, or else on the first of them, and empty on the others."""
    if (lent := _lent(model)) and lent.on_demand:
        return Deferred(model)
    if not _needs_others(model):
        return model.state_dict()
    state, callers = roll_call().request(_gather, model, for_all, False, "")
    return state if for_all or init().rank == callers[0] else {}


def state_dict_of(model: nn.Module) -> Any:
    """For every caller, as under DDP. A model too large for that goes to one, as under FSDP."""
    params = list(model.parameters())
    size = sum(p.numel() * (_MASTER_BYTES if p.requires_grad else p.itemsize) for p in params)
    copies = int(os.environ.get("LOCAL_WORLD_SIZE") or init().size)
    for_all = size * copies <= _host_bytes() / 2 or not any(map(is_sharded, params))
    state = _whole_weights(model, for_all)
    if not (for_all or isinstance(state, Deferred)):
        api.warn_once(
            f"A copy of {type(model).__name__} for each rank would take over half of the host's "
            "memory. So get_state_dict() gives one to the first rank that calls it, and {} to the "
            "others. For a copy on each, call shardwise.full_state_dict()."
        )
    return state


def _host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@contextlib.contextmanager
def lending(model: nn.Module, purpose: str, trained_only: bool = False) -> Iterator[bool]:
    """In the block `model.state_dict()` is whole on the first rank that enters, which gets True."""
    lent = _lent(model)
    if not ((lent and lent.is_ungathered) or _needs_others(model)):
        yield lent.writes if lent else True
        return
    state, callers = roll_call().request(_gather, model, False, trained_only, purpose)
    world = init()
    with replaced(model, state_dict=_Lent(model, lambda: state, world.rank == callers[0])):
        yield world.rank == callers[0]
    if len(callers) == world.size:
        roll_call().barrier()


def lending_on_demand(model: nn.Module, writes: bool) -> contextlib.AbstractContextManager[None]:
    """As `lending`, but the rank that `writes` asks the others only once it reads the weights."""
    if not _needs_others(model):
        return contextlib.nullcontext()

    def gather() -> StateDict:
        return roll_call().request(_gather, model, False, False, "save the state")[0]

    read = gather if writes else model.state_dict
    return replaced(model, state_dict=_Lent(model, read, writes, on_demand=True))


def made_whole(value: Any, models: Iterable[nn.Module], for_all: bool = True) -> Any:
    """`value`, with copies in place of these models' sharded weights."""
    tensors = [each for each in api.leaves(value) if isinstance(each, Tensor) and is_sharded(each)]
    wanted = {id(api.origin_of(each)) for each in tensors}
    copies: dict[int, Tensor] = {}
    for model in models if wanted else ():
        names = {id(p): name for name, p in model.named_parameters() if id(p) in wanted}
        if names:
            state = _whole_weights(model, for_all)
            copies |= {key: state[name] for key, name in names.items() if name in state}
    if not copies:
        return value
    return api.map_only(Tensor, lambda each: copies.get(id(api.origin_of(each)), each), value)


def savers_in(model: nn.Module) -> list[nn.Module]:
    """The model, and its parts that can be saved by themselves."""
    return [each for each in model.modules() if each is model or _saving_class(each)]


def _saving_class(model: nn.Module) -> type | None:
    owner = next((kind for kind in type(model).__mro__ if _SAVE in vars(kind)), None)
    return owner if owner and inspect.isfunction(vars(owner)[_SAVE]) else None


def gather_before_saving(model: nn.Module) -> None:
    """Let one rank or all call `save_pretrained`. On the class, so that the model is unchanged."""
    if owner := _saving_class(model):
        api.current_mesh().install_once((owner, _SAVE), lambda: _wrap_saving(owner))


def _wrap_saving(owner: type) -> Callable[[], None]:
    plain = vars(owner)[_SAVE]

    @functools.wraps(plain)
    def save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (given := kwargs.get("state_dict")) is not None:
            if not (given or init().is_main):
                return None  # `get_state_dict` has given the weights to the main process
            kwargs["state_dict"] = made_whole(given, [model])
            return plain(model, *args, **kwargs)
        if not (roll_call().is_enabled or any(map(is_sharded, model.parameters()))):
            return plain(model, *args, **kwargs)  # under a Trainer, perhaps on one rank alone
        folder = args[0] if args else kwargs.get("save_directory")
        with lending(model, f"save to {folder}", trained_only=True) as writes:
            return plain(model, *args, **kwargs) if writes else None

    setattr(owner, _SAVE, save_pretrained)
    return lambda: setattr(owner, _SAVE, plain)
