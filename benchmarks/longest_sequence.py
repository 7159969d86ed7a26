"""The longest sequence at which Llama-3-8B trains on 8 ranks of 80 GB. Nothing here is measured.

The real engines run whole steps of the whole model on fake tensors, as in `benchmarks.timeline`,
and a length fits if the live tensors never exceed the memory. Nothing is extrapolated. No engine is
charged for the runtime or for fragmentation.
"""

import argparse
import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.imagined import Job, llama_3_8b, positive
from benchmarks.timeline.memory import Memory
from benchmarks.timeline.replay import LEARNING_STEPS, timely_collection
from benchmarks.timeline.streams import Device, Network
from benchmarks.timeline.tracer import tracing
from benchmarks.training.report import table
from shardwise import ShardwiseError
from shardwise._activations import ledger, snapshot
from shardwise._activations.logits import usage

PEER, RECOMPUTING, OFFLOADING = ENGINES = (
    "FSDP2 with checkpointing",
    "chunked_loss and recompute",
    "memory=, with activation offload",
)


class Fit(NamedTuple):
    tokens: int
    peak_bytes: int
    host_bytes: int  # of activations


def longest(attempt: Callable[[int], Fit | None], start: int, step: int) -> Fit | None:
    """The fit at a multiple of `step` such that the next multiple does not fit."""
    best, low, high = None, 0, None
    count = max(1, start // step)
    while high is None or high - low > 1:
        if fit := attempt(count * step):
            best, low = fit, count
        else:
            high = count
        count = 2 * low if high is None else (low + high) // 2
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
            optimizer = job.shard("stage3", model, memory=limit)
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
            fit = Fit(tokens, memory.peak, stats.get("offloaded_activation_bytes", 0))
            return fit if fit.peak_bytes <= limit else None

        with timely_collection():
            for _ in range(LEARNING_STEPS):
                attempt(step)
            return longest(attempt, start, step)


@contextlib.contextmanager
def _as_on_an_accelerator(memory: Memory) -> Iterator[None]:
    """The fake tensors are the CPU's. Give them a GPU's chunks, allocator and copy stream."""
    with contextlib.ExitStack() as stack:
        for rows in usage._WORKING_ROWS, usage._MOST_ROWS:
            stack.enter_context(mock.patch.dict(rows, {True: rows[False]}))
        for module in ledger, snapshot:  # they count and move only plain tensors
            stack.enter_context(mock.patch.object(module, "type", _fakes_as_plain, create=True))
        for owner, name, stand_in in [
            (torch, "Stream", mock.MagicMock()),
            (torch.accelerator, "current_stream", mock.MagicMock()),
            (
                torch.accelerator,
                "memory_stats",
                lambda _: {"allocated_bytes.all.current": memory.held},
            ),
            (torch.UntypedStorage, "device", torch.device("cpu")),
        ]:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        yield


def _fakes_as_plain(value: object) -> type:
    """The few real tensors, which are indices, cannot share a storage with a fake one."""
    return {FakeTensor: torch.Tensor, torch.Tensor: FakeTensor}.get(type(value), type(value))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.longest_sequence", description=__doc__)
    add, count = parser.add_argument, positive(int)
    add("--ranks", type=count, default=8)
    add("--gigabytes", type=positive(float), default=80, help="of each rank")
    add("--layers", type=count, default=32)
    add("--step", type=count, default=1024, help="lengths are multiples of this")
    args = parser.parse_args(arguments)
    config = llama_3_8b(num_hidden_layers=args.layers)
    fits, start = {}, 32 * args.step
    for engine in ENGINES:
        fit = search(engine, config, Job(args.ranks), int(args.gigabytes * 1e9), start, args.step)
        fits[engine], start = fit, 2 * fit.tokens if fit else start

    def row(fit: Fit | None) -> list[str]:
        if fit is None:
            return [f"under {args.step:,}", "", "", ""]
        ratio = f"{fit.tokens / fits[PEER].tokens:.2f}x" if fits[PEER] else ""
        sizes = (f"{nbytes / 1e9:.1f}" for nbytes in (fit.peak_bytes, fit.host_bytes))
        return [f"{fit.tokens:,}", ratio, *sizes]

    print(
        f"Modelled, not measured: Llama-3-8B with {args.layers} layers on {args.ranks} ranks of "
        f"{args.gigabytes:g} GB, one sequence a rank, bf16 weights, fp32 masters and reduction\n"
    )
    header = ["engine", "tokens", "against FSDP2", "peak GB", "host GB a rank"]
    print(table(header, [[engine, *row(fit)] for engine, fit in fits.items()]))


if __name__ == "__main__":
    main()
