"""Arguments, and passing them on to `init` and `shard`."""

import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.optim import SGD

from shardwise._comm.mesh import Mesh
from shardwise._comm.world import init
from shardwise._engine.precision import cast_inputs
from shardwise._engine.shard import shard
from shardwise._log import warn_once
from shardwise._settings import Settings
from shardwise._source_line import _outside_plumbing


def ignore(adapter: str, **given: bool) -> None:
    """Log each argument that was given and has no effect, since it only tunes speed or memory."""
    for name in filter(given.get, given):
        warn_once(f"{adapter} ignores `{name}`, which does not change results.")


def check_stage(stage: int) -> None:
    Settings(stage).check()


def _keywords_of(function: Callable[..., object]) -> list[str]:
    arguments = inspect.signature(function).parameters.values()
    return [each.name for each in arguments if each.kind is each.KEYWORD_ONLY]


INIT_OPTIONS, SHARD_OPTIONS = _keywords_of(init), _keywords_of(shard)


def take(names: Iterable[str], given: dict[str, Any]) -> dict[str, Any]:
    """Move the options with these names out of `given`."""
    return {name: given.pop(name) for name in names if name in given}


def without_offload(options: dict[str, Any]) -> dict[str, Any]:
    return options | {"offload": None, "offload_dir": None}


def shard_for_evaluation(model: nn.Module, options: dict[str, Any]) -> None:
    """Training may follow, and then shards the model again with its optimizer."""
    trained = [param for param in model.parameters() if param.requires_grad]
    options = options | {"step_in_backward": False}
    if trained and options.get("compute_dtype"):
        # Only weights that an optimizer holds keep their fp32 values.
        shard(model, SGD(trained), **options)
    else:
        shard(model, None, **without_offload(options))


def treat_as_models(container: nn.Module, options: dict[str, Any]) -> None:
    """After `shard` of a container that is never called, give its children what a model gets."""
    for model in container.children():
        vars(model)["no_sync"] = vars(container)["no_sync"]
        if dtype := options.get("compute_dtype"):
            cast_inputs(model, dtype, options.get("cast_inputs", True))


def has_world() -> bool:
    return Mesh.live() is not None


def call_path() -> object:
    """Equal for one line that is reached through the same calls, wherever its file is kept."""
    lines = _outside_plumbing(inspect.currentframe())
    return tuple((name.rpartition(os.sep)[2], line) for name, line in lines)
