"""`save_state` and `load_state`.

The stock methods name the folder, run the hooks and handle all files but `optimizer.bin`. A
Shardwise checkpoint in a subfolder takes its place, and also holds the exact weights. A model is
gathered whole only if a hook reads it. Otherwise its file is written a bucket at a time.
"""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import nn

from shardwise import CheckpointError, init, is_sharded, load, save
from shardwise import _adapter_api as api
from shardwise.integrations.accelerate import _weights
from shardwise.integrations.accelerate._replacing import replaced
from shardwise.integrations.accelerate._roll_call import roll_call

_SHARDS, _STOCK_OPTIMIZER = "shardwise", "optimizer.bin"
_CHECK = "Pass a folder that save_state() has finished."


class _Contents:
    """What an accelerator keeps in the Shardwise checkpoint."""

    def __init__(self, accelerator: Any) -> None:
        self.models = list(dict.fromkeys(map(api.without_wrappers, accelerator._models)))
        self.prepared = [each for each in accelerator._optimizers if not api.is_replaced(each)]
        inner = (each.optimizer for each in self.prepared)
        self.optimizers = list(dict.fromkeys(api.sharded_form(each) or each for each in inner))
        copies = list(filter(_has_shards, accelerator._custom_objects))  # such as an average
        self.custom = [each for each in accelerator._custom_objects if not _has_shards(each)]
        parts = {f"model{_suffix(index)}": model for index, model in enumerate(self.models)}
        parts |= {f"registered{_suffix(index)}": each for index, each in enumerate(copies)}
        named = {id(param) for part in parts.values() for param in part.parameters()}
        self._held = [param for each in self.optimizers for param in api.parameters(each)]
        if outside := [param for param in self._held if id(param) not in named]:
            parts["others"] = nn.ParameterList(outside)
        self.module = parts["model"] if list(parts) == ["model"] else nn.ModuleDict(parts)

    def without_frozen(self, dropped: Sequence[int]) -> contextlib.AbstractContextManager[None]:
        """Of a model that a hook has saved, we need only what training changes."""
        kept = set(map(id, self._held))
        kept |= {
            id(p) for i, m in enumerate(self.models) if i not in dropped for p in m.parameters()
        }
        params = (p for m in self.models for p in m.parameters() if not p.requires_grad)
        return api.hiding(self.module, [param for param in params if id(param) not in kept])


class _Rest(NamedTuple):
    """What the stock method has left to all ranks. Models go by their index."""

    folder: str
    unwritten: tuple[tuple[int, str], ...]  # each with the name of its file
    dropped: tuple[int, ...]
    step: int
    iteration: int


def save_state(accelerator: Any, stock: Callable[[], Path], as_safetensors: bool) -> Path:
    callers = roll_call().request(_list_callers, accelerator)
    contents, hooks = _Contents(accelerator), accelerator._save_model_state_pre_hook
    dropped: list[int] = []
    unwritten: list[tuple[int, str]] = []
    writes = init().is_main

    def run_hooks(models: list[nn.Module], weights: list[Any], folder: str) -> None:
        given = list(weights)
        for hook in hooks.values():
            hook(models, weights, folder)
        dropped.extend(i for i, each in enumerate(given) if not any(each is w for w in weights))
        for index, each in enumerate(weights):
            if not isinstance(each, _weights.Deferred):
                continue
            if writes and (each.was_read or not as_safetensors):
                weights[index] = each.whole
            else:
                weights[index] = {}
                name = f"model{_suffix(index)}.safetensors"
                unwritten.append((contents.models.index(each.model), name))

    with contextlib.ExitStack() as stack:
        for model in contents.models:
            stack.enter_context(_weights.lending_on_demand(model, writes))
        own = {"_save_model_state_pre_hook": {0: run_hooks}, "_custom_objects": contents.custom}
        with replaced(accelerator, _optimizers=[], **own):
            folder = stock()
    if writes:
        counts = accelerator.step, accelerator.save_iteration
        rest = _Rest(str(folder), tuple(unwritten), tuple(dropped), *counts)
        roll_call().request(_save_rest, accelerator, rest)
    if len(callers) == init().size:
        roll_call().barrier()
    return folder


def _list_callers(_accelerator: object, callers: list[int]) -> list[int]:
    if callers[0] != 0:
        raise CheckpointError(
            f"Rank {callers[0]} called save_state() without rank 0, which writes most of the "
            "files. Call it on every rank, or on the main process."
        )
    return callers


def _save_rest(accelerator: Any, _callers: list[int], rest: _Rest) -> None:
    accelerator.project_configuration.iteration = rest.iteration
    contents = _Contents(accelerator)
    for index, name in rest.unwritten:
        _weights.write(contents.models[index], Path(rest.folder, name))
    extra = {"step": rest.step, "dropped": list(rest.dropped), "processes": init().data_size}
    with contents.without_frozen(rest.dropped):
        save(Path(rest.folder, _SHARDS), contents.module, contents.optimizers, extra=extra)


def load_state(accelerator: Any, stock: Callable[[], None], strict: bool) -> None:
    contents, hooks = _Contents(accelerator), accelerator._load_model_state_pre_hook
    stock_optimizers: list[Any] = []
    afterwards = contextlib.ExitStack()

    def run_hooks(models: list[nn.Module], name: str) -> None:
        folder, shards = Path(name), Path(name, _SHARDS)
        expects = bool(contents.optimizers) and not (folder / _STOCK_OPTIMIZER).exists()
        with api.io_step(api.current_mesh().all, "load_state", f"read {folder}", _CHECK):
            is_ours = api.has_checkpoint(shards, lambda: expects)
            extra: Any = api.read_extra(shards) if is_ours else None
        if is_ours:
            with contents.without_frozen(extra["dropped"]):
                load(shards, contents.module, contents.optimizers, strict=strict)
            # The stock method finds these only for ranks that the saving job had too.
            afterwards.callback(api.random_state_restorer())
            afterwards.callback(setattr, accelerator, "step", extra["step"])
            _warn_about_schedules(accelerator, extra["processes"])
        for hook in hooks.values():
            hook(models, name)
        if not is_ours:
            stock_optimizers.extend(contents.prepared)
            for index, model in enumerate(models):
                _load_stock_weights(model, folder, _suffix(index), strict)
        models.clear()

    own = {"_load_model_state_pre_hook": {0: run_hooks}, "_custom_objects": contents.custom}
    roll_call().communicate()
    with replaced(accelerator, _optimizers=stock_optimizers, **own), afterwards:
        stock()
    roll_call().communicate()


def _warn_about_schedules(accelerator: Any, before: int) -> None:
    counts = accelerator.step_scheduler_with_optimizer and not accelerator.split_batches
    if counts and accelerator._schedulers and before != (now := accelerator.num_processes):
        api.warn_once(
            f"This state was saved by {before} processes and is loaded by {now}. As in Accelerate, "
            "a scheduler steps once for each process and goes on from its saved count. To count "
            "optimizer steps instead, pass step_scheduler_with_optimizer=False."
        )


def _load_stock_weights(model: nn.Module, folder: Path, suffix: str, strict: bool) -> None:
    if (path := folder / f"model{suffix}.safetensors").exists():
        state = load_file(path)
    else:
        state = torch.load(folder / f"pytorch_model{suffix}.bin", "cpu", weights_only=True)
    own = model.state_dict(keep_vars=True)
    saved = {id(tensor): state[name] for name, tensor in own.items() if name in state}
    tied = {name: saved[id(tensor)] for name, tensor in own.items() if id(tensor) in saved}
    model.load_state_dict(state | tied, strict)


def _has_shards(value: object) -> bool:
    return isinstance(value, nn.Module) and any(map(is_sharded, value.parameters()))


def _suffix(index: int) -> str:
    return f"_{index}" if index else ""
