"""How an integration passes its options on to `init` and `shard`."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from shardwise._engine.shard import shard


def options_of(function: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]


def take(names: Iterable[str], given: dict[str, Any]) -> dict[str, Any]:
    """Removes them from `given`."""
    return {name: given.pop(name) for name in names if name in given}


def without_offload(options: dict[str, Any]) -> dict[str, Any]:
    return options | {"offload": None, "offload_dir": None}


def shard_for_evaluation(model: nn.Module, options: dict[str, Any]) -> None:
    """Training may follow, and then shards the model again with its optimizer."""
    trained = [param for param in model.parameters() if param.requires_grad]
    options = options | {"step_in_backward": False}
    if trained and options.get("compute_dtype"):
        # Only weights that an optimizer holds keep their fp32 values.
        shard(model, torch.optim.SGD(trained), **options)
    else:
        shard(model, None, **without_offload(options))
