"""The longest sequence at which Llama-3-8B trains on 8 ranks of 80 GB. Nothing here is measured.

The real engines run whole steps of the whole model on fake tensors, as in `benchmarks.timeline`,
and a length fits if the live tensors never exceed the memory. Nothing is extrapolated. Each engine
is charged for the flash kernel's workspace, and none for the runtime or for fragmentation.
"""

import argparse
import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.imagined import Job, llama_3_8b, positive
from benchmarks.timeline.memory import Memory
from benchmarks.timeline.replay import LEARNING_STEPS, timely_collection
from benchmarks.timeline.shapes import Shapes
from benchmarks.timeline.streams import Device, Event, Network
from benchmarks.timeline.tracer import tracing
from benchmarks.training.report import table
from shardwise import ShardwiseError
from shardwise._activations.logits import usage
from shardwise._engine import footprint
from shardwise._offload.store import Store

PEER, RECOMPUTING, OFFLOADING, EVERYTHING = ENGINES = (
    "FSDP2 with checkpointing",
    "chunked_loss and recompute",
    "memory=, with activation offload",
    'memory= and offload="cpu"',
)


class Fit(NamedTuple):
    tokens: int
    peak_bytes: int
    host_bytes: int  # of activations and optimizer state


def longest(attempt: Callable[[int], Fit | None], start: int, step: int) -> Fit | None:
    """The fit at a multiple of `step` such that the next multiple does not fit."""
    best, low, high = None, 0, None
    count, stride = max(1, start // step), 1
    while high is None or high - low > 1:
        if fit := attempt(count * step):
            best, low = fit, count
        else:
            high = count
        # Away from the start in growing strides, so a good guess takes two attempts.
        if high is None:
            count = low + stride
        else:
            count = (low + high) // 2 if low else max(high - stride, high // 2)
        stride *= 4
    return best


def search(
    engine: str, config: LlamaConfig, job: Job, limit: int, start: int, step: int
) -> Fit | None:
    memory = Memory()
    device = Device([Network(1, 0)], job.ranks)  # its times are not used
    with job.joined(), tracing(device, memory), _as_on_an_accelerator(memory):
        model = LlamaForCausalLM(config)
        if engine == PEER:
            model.gradient_checkpointing_enable({"use_reentrant": False})
            optimizer = job.shard("fsdp2", model)
        elif engine == RECOMPUTING:
            optimizer = job.shard("stage3", model, chunked_loss=True, recompute=True)
        else:
            offload = "cpu" if engine == EVERYTHING else None
            optimizer = job.shard("stage3", model, memory=limit, offload=offload)
            optimizer._engine.activations.budget._offloads = True  # CPU ranks have nowhere to go

        def attempt(tokens: int) -> Fit | None:
            gc.collect()
            memory.peak = memory.held
            try:
                job.loss(model, torch.zeros(1, tokens, dtype=torch.int64)).backward()
            except ShardwiseError as error:
                if "does not fit" not in str(error):
                    raise
                return None
            optimizer.step()
            optimizer.zero_grad()
            stats = {} if engine == PEER else optimizer.stats()
            on_host = (stats.get(f"offloaded_{kind}", 0) for kind in ("activation_bytes", "bytes"))
            fit = Fit(tokens, memory.peak, sum(on_host))
            return fit if fit.peak_bytes <= limit else None

        with timely_collection():
            for _ in range(LEARNING_STEPS):
                attempt(step)
            return longest(attempt, start, step)


@contextlib.contextmanager
def _as_on_an_accelerator(memory: Memory) -> Iterator[None]:
    """The fake tensors are the CPU's. Give them a GPU's chunks, allocator, host and streams."""
    with contextlib.ExitStack() as stack:
        for rows in usage._WORKING_ROWS, usage._MOST_ROWS:
            stack.enter_context(mock.patch.dict(rows, {True: rows[False]}))
        pinned = {"apart": True, "_pins": True}
        for owner, name, stand_in in [
            (Shapes, "run", _with_flash_workspace(memory)),
            (Store, "__init__", lambda store, device: vars(store).update(device=device, **pinned)),
            (Store, "holds", lambda _, tensor: memory.is_on_host(tensor.untyped_storage())),
            (footprint, "_is_offloaded", lambda settings, _: settings.offload is not None),
            (Event, "synchronize", lambda _: None),
            (torch, "Stream", mock.MagicMock()),
            (torch.accelerator, "current_stream", mock.MagicMock()),
            (
                torch.accelerator,
                "memory_stats",
                lambda _: {"allocated_bytes.all.current": memory.held},
            ),
        ]:
            stack.enter_context(mock.patch.object(owner, name, stand_in, create=owner is Event))
        yield


def _with_flash_workspace(memory: Memory) -> Callable[..., object]:
    """CUDA's backward sums the queries' gradient in fp32, and first computes those of the keys
    and values for every query head."""
    run = Shapes.run

    def charging(shapes: Shapes, operator: object, args: tuple, kwargs: dict) -> object:
        result = run(shapes, operator, args, kwargs)
        if operator is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
            _, query, key, *_ = args
            repeats = query.shape[1] // key.shape[1]
            workspace = 4 * query.numel() + (repeats > 1) * 2 * repeats * key.nbytes
            during = memory.held + workspace + sum(each.nbytes for each in result)
            memory.peak = max(memory.peak, during)
        return result

    return charging


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.longest_sequence", description=__doc__)
    add, count = parser.add_argument, positive(int)
    add("--ranks", type=count, default=8)
    add("--gigabytes", type=positive(float), default=80, help="of each rank")
    add("--layers", type=count, default=32)
    add("--step", type=count, default=1024, help="a rank's tokens are a multiple of this")
    add("--start", type=count, help="a rank's tokens in the first attempt")
    add("--last", type=count, default=len(ENGINES), help="try only so many engines, from the end")
    add("--context", action="store_true", help="all ranks split one sequence")
    args = parser.parse_args(arguments)
    config = llama_3_8b(num_hidden_layers=args.layers)
    job = Job(args.ranks, context_parallel=args.ranks if args.context else 1)
    fits, step = {}, args.step * job.context_parallel
    start = args.start * job.context_parallel if args.start else 32 * step
    for engine in ENGINES[args.context :][-args.last :]:  # FSDP2 cannot split a sequence
        fit = search(engine, config, job, int(args.gigabytes * 1e9), start, step)
        fits[engine], start = fit, 2 * fit.tokens if fit else start

    def row(fit: Fit | None) -> list[str]:
        if fit is None:
            return [f"under {step:,}", "", "", ""]
        ratio = f"{fit.tokens / fits[PEER].tokens:.2f}x" if fits.get(PEER) else ""
        sizes = (f"{nbytes / 1e9:.1f}" for nbytes in (fit.peak_bytes, fit.host_bytes))
        return [f"{fit.tokens:,}", ratio, *sizes]

    print(
        f"Modelled, not measured: Llama-3-8B with {args.layers} layers on {args.ranks} ranks of "
        f"{args.gigabytes:g} GB, one sequence {'for all' if args.context else 'a rank'}, bf16 "
        "weights, fp32 masters and reduction\n"
    )
    header = ["engine", "tokens", "against FSDP2", "peak GB", "host GB a rank"]
    print(table(header, [[engine, *row(fit)] for engine, fit in fits.items()]))


if __name__ == "__main__":
    main()
