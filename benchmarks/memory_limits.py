"""Does `memory=` keep its limit, and recompute no more than it must?

    torchrun --standalone --nproc-per-node 2 -m benchmarks.memory_limits

It trains an 8-layer Llama with 32,000 words under five limits between the least and the most that
the job needs, and counts the bytes of all live tensors on each rank from the first step on.
"""

import argparse
import functools
import gc
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardwise as sw
from benchmarks.timeline.memory import Memory
from shardwise._activations.blocks import recomputable_blocks
from shardwise._activations.recompute import Recompute
from shardwise._comm.world import current_mesh

LIMITS = 5


class LiveTensors(TorchDispatchMode):
    """The peak of the storages that operators have read or made. An accelerator counts for us."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._memory = Memory() if device.type == "cpu" else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for each in tree_leaves((args, kwargs, result)) if self._memory else ():
            if type(each) in (Tensor, nn.Parameter) and each.is_cpu:
                self._memory.note(each.untyped_storage())
        return result

    def peak_of(self, run: Callable[[], object]) -> int:
        if self._memory is None:
            torch.accelerator.reset_peak_memory_stats()
            run()
            return torch.accelerator.max_memory_allocated()
        # The transport's own thread, which no dispatch mode sees, keeps a buffer for its sums.
        self._memory.note(current_mesh().sharding()._host._scratch.untyped_storage())
        self._memory.peak = self._memory.held
        with self:
            run()
        return self._memory.peak


class Row(NamedTuple):
    limit: int
    peak: int
    expected: int
    recomputed: int
    peak_with_two_fewer: int | None

    @property
    def passes(self) -> bool:
        two_fewer_fit = self.peak_with_two_fewer and self.peak_with_two_fewer <= self.limit
        return self.peak <= self.limit and not two_fewer_fit


def sweep(
    world: sw.World,
    build: Callable[[], nn.Module],
    forward: Callable[[nn.Module], Any],
    **options: Any,
) -> tuple[int, int, list[Row]]:
    """This rank's least and most, and a row for each limit. `forward`'s output has a loss."""
    live = LiveTensors(world.device)

    def start(**more: Any) -> tuple[nn.Module, sw.ShardedOptimizer]:
        gc.collect()
        made: list[Any] = [build()]
        optimizer = torch.optim.AdamW(made[0].parameters())
        live.peak_of(lambda: made.append(sw.shard(made[0], optimizer, **options, **more)))
        return made[0], made.pop()

    def step(model: nn.Module, optimizer: sw.ShardedOptimizer) -> None:
        output = forward(model)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def peaks_with(choose: Callable[[int], list[int]]) -> dict[int, int]:
        """In a later step, with each of these numbers of blocks recomputed."""
        job, peaks = start(chunked_loss=True), {}
        blocks = len(recomputable_blocks(job[0]))
        live.peak_of(functools.partial(step, *job))
        for count in choose(blocks):
            Recompute(job[0], count / blocks)
            peaks[count] = live.peak_of(functools.partial(step, *job))
        return peaks

    def under(limit: int) -> tuple[int, int, int, int]:
        job, peak, recomputed = start(memory=limit), 0, 0
        for _ in range(2):
            peak = max(peak, live.peak_of(functools.partial(step, *job)))
            recomputed = max(recomputed, int(job[1].stats()["recomputed_blocks"]))
        return limit, peak, int(job[1].stats()["expected_peak_bytes"]), recomputed

    most, least = peaks_with(lambda blocks: [0, blocks]).values()
    results = [under(least + (most - least) * n // (LIMITS + 1)) for n in range(1, LIMITS + 1)]
    counts: list[Any] = [None] * world.size
    torch.distributed.all_gather_object(counts, [result[-1] - 2 for result in results])
    fewer = {0: most} | peaks_with(lambda _: sorted({n for each in counts for n in each if n > 0}))
    return least, most, [Row(*result, fewer.get(result[-1] - 2)) for result in results]


def llama(width: int = 256, layers: int = 8, words: int = 32_000, **changes: Any) -> nn.Module:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        **{"use_cache": False} | changes,
    )
    return transformers.LlamaForCausalLM(config)


def predict(world: sw.World, tokens: int, model: Any) -> Any:
    generator = torch.Generator().manual_seed(world.rank)
    ids = torch.randint(model.config.vocab_size, (1, tokens), generator=generator, device="cpu")
    ids = ids.to(world.device)
    return model(input_ids=ids, labels=ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=4096, help="on each rank")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--words", type=int, default=32_000)
    parser.add_argument("--stage", type=int, default=3)
    args = parser.parse_args()
    world = sw.init(shared_memory=False)
    build = functools.partial(llama, args.width, words=args.words)
    forward = functools.partial(predict, world, args.tokens)
    least, most, rows = sweep(world, build, forward, stage=args.stage)
    if world.is_main:
        print(
            f"MB on rank 0: {least / 1e6:.1f} with every block recomputed, {most / 1e6:.1f} with "
            "none"
        )
        print(
            "| Limit | Peak | Expected | Recomputed | Peak with two fewer | |\n"
            + "| --- " * 6
            + "|"
        )
        for row in rows:
            sizes = " | ".join(f"{each / 1e6:.1f}" for each in row[:3])
            fewer = f"{row.peak_with_two_fewer / 1e6:.1f}" if row.peak_with_two_fewer else "-"
            print(f"| {sizes} | {row.recomputed} | {fewer} | {'ok' if row.passes else 'FAILS'} |")
    sys.exit(not all(row.passes for row in rows))


if __name__ == "__main__":
    main()
