"""The world that an `Accelerator`'s arguments describe, and the arguments that it refuses."""

import os
from collections.abc import Iterator
from typing import Any

from accelerate.state import AcceleratorState, PartialState  # type: ignore[import-untyped]
from accelerate.utils import (  # type: ignore[import-untyped]
    DDPCommunicationHookType,
    DistributedDataParallelKwargs,
    InitProcessGroupKwargs,
)

from shardwise import World, init
from shardwise import _adapter_api as api

_SHARDS = "Remove it; stage=3 shards the same things."
_SPLITS = "Remove it, and pass tensor_parallel=, context_parallel= or replicas= instead."
_REMEDIES = {
    "fsdp_plugin": _SHARDS,
    "deepspeed_plugin": _SHARDS,
    "deepspeed_plugins": _SHARDS,
    "megatron_lm_plugin": _SPLITS,
    "torch_tp_plugin": _SPLITS,
    "parallelism_config": _SPLITS,
}


def refuse_conflicts(given: dict[str, Any]) -> None:
    """`given` are the stock arguments, by name."""
    for name, remedy in _conflicts(given):
        raise api.ArgumentError(f"{name} cannot be used with Shardwise's Accelerator. {remedy}")


def _conflicts(given: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield from ((name, remedy) for name, remedy in _REMEDIES.items() if given.get(name))
    for engine in "FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG":
        if _is_set(variable := f"ACCELERATE_USE_{engine}"):
            yield variable, "Launch with torchrun, or with an accelerate configuration without it."
    if str(given.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION")) == "fp8":
        yield "mixed_precision='fp8'", "Use 'bf16'."
    if getattr(given.get("project_config"), "save_on_each_node", False):
        yield "save_on_each_node", "Save to a file system that all hosts share."
    ddp = _handler(given, DistributedDataParallelKwargs)
    if ddp and ddp.comm_hook != DDPCommunicationHookType.NO:
        yield "A comm_hook", "To send 16-bit gradients, pass reduce_dtype=torch.bfloat16."


def join_world(given: dict[str, Any], options: dict[str, Any]) -> World:
    """`options` are those of `init`."""
    if given.get("cpu") or _is_set("ACCELERATE_USE_CPU"):
        options = {"device": "cpu"} | options
    handler = _handler(given, InitProcessGroupKwargs)
    if handler and handler.timeout and not api.has_world():
        options = {"timeout": handler.timeout.total_seconds()} | options
    world = init(**options)
    # Accelerate takes CPU ranks for lone processes unless it is told, and remembers that.
    if PartialState._shared_state.get("num_processes", world.size) != world.size:
        AcceleratorState._reset_state(reset_partial_state=True)
    return world


def _handler(given: dict[str, Any], kind: type) -> Any:
    return next((each for each in given.get("kwargs_handlers") or () if type(each) is kind), None)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")
