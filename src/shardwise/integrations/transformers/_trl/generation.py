"""The completions of an online trainer: how many there are, and where the weights come from."""

import contextlib
import functools
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch

import shardwise as sw
from shardwise import _adapter_api as api
from shardwise._adapter_api import ArgumentError, current_mesh, warn_once
from shardwise.integrations.transformers._private import replaced


def refuse_asynchronous(kind: str) -> None:
    if kind.startswith("Async"):
        raise ArgumentError(
            f"TRL's {kind} trainer divides its batches and sends its weights in its own way, which "
            "Shardwise does not support. Use the synchronous trainer, with use_vllm=True."
        )


def refuse_conflicts(args: Any) -> None:
    world = sw.init()
    if getattr(args, "use_transformers_continuous_batching", False):
        raise ArgumentError(
            "use_transformers_continuous_batching casts the model and runs it on another thread, "
            "which a sharded model does not allow. Leave it out, or set use_vllm=True."
        )
    if getattr(args, "use_vllm", False) and world.data_size != world.size:
        raise ArgumentError(
            "use_vllm gives each rank completions of its own, and ranks under tensor_parallel or "
            "context_parallel must share them. Leave out one or the other; "
            "vllm_tensor_parallel_size splits vLLM's own copy of the model."
        )


def count_completions(args: Any) -> None:
    """The configuration has counted the processes that it knew of, and not the data ranks."""
    if not (getattr(args, "steps_per_generation", None) and hasattr(args, "num_generations")):
        return
    ranks = sw.init().data_size
    size = args.per_device_train_batch_size * args.steps_per_generation * ranks
    if size % args.num_generations:
        raise ArgumentError(
            f"A generation batch has {size} completions: per_device_train_batch_size times "
            f"steps_per_generation times {ranks} data ranks. Make that a multiple of "
            f"num_generations={args.num_generations}."
        )
    if size != args.generation_batch_size:
        warn_once(
            f"generation_batch_size is {size} and not {args.generation_batch_size}, which the "
            f"configuration has for {args.world_size} processes: the job has {ranks} data ranks."
        )
        args.generation_batch_size = size


def feed_vllm(trainer: Any) -> None:
    """TRL would read each parameter, and merge each adapter, as if it were whole."""
    if not getattr(trainer.args, "use_vllm", False):
        return
    engine: Any = getattr(trainer, "vllm_generation", None)
    if not (hasattr(engine, "_iter_named_params") and hasattr(engine, "_dist")):
        raise ArgumentError(
            f"With use_vllm, {type(trainer).__name__} sends its weights in a way that Shardwise "
            "does not know. Leave out use_vllm, or install 'trl==1.21.*'."
        )
    engine._iter_named_params = functools.partial(sw.stream_weights, trainer.model)
    engine._dist.gather_params = sw.gathered  # for a server that takes the adapter alone


def whole_if_asked(trainer: Any, is_limited: bool) -> contextlib.AbstractContextManager[None]:
    """As under DeepSpeed, one all-gather for all tokens instead of one for each."""
    args, model, world = trainer.args, trainer.model, sw.init()
    is_split = world.data_size != world.size or world.expert_size > 1
    asked = getattr(args, "ds3_gather_for_generation", False) and not args.use_vllm
    if not asked or is_limited or is_split or not api.forward_all_gathers(model):
        return contextlib.nullcontext()
    # The other half is for the cache of keys and values.
    fits = sum(p.numel() * p.itemsize for p in model.parameters()) <= _free_bytes(world.device) / 2
    if not all(current_mesh().all.all_gather_object("compare free memory", fits)):
        warn_once(
            "The whole model would take over half of a device's free memory. So despite "
            "ds3_gather_for_generation, each layer is gathered again for each generated token."
        )
        return contextlib.nullcontext()
    warn_once(
        "Each rank holds the whole model while it generates. If that does not fit, set "
        "ds3_gather_for_generation=False, which gathers each layer again for each token."
    )
    return sw.gathered(model)


def _free_bytes(device: torch.device) -> float:
    """Infinite for a device that does not say, such as a CPU."""
    ask = getattr(getattr(torch, device.type, None), "mem_get_info", None)
    if ask is None:
        return math.inf
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return float(ask(device)[0] + cached)


@contextlib.contextmanager
def turns_in_step(trainer: Any) -> Iterator[None]:
    """A rank whose completions call no more tools generates in vain until the others are done."""
    generate, mesh = trainer._generate_single_turn, current_mesh()
    one_each = dict.fromkeys({"num_generations"} & {*inspect.signature(generate).parameters}, 1)

    def any_rank(goes_on: bool) -> bool:
        return any(mesh.all.all_gather_object("generate another turn", goes_on))

    def announced(*args: Any, **kwargs: Any) -> Any:
        any_rank(True)
        return generate(*args, **kwargs)

    with replaced(trainer, _generate_single_turn=announced):
        yield
    while any_rank(False):
        restore = api.random_state_restorer()
        generate([[trainer._tokenizer.eos_token_id]], None, **one_each)
        restore()
