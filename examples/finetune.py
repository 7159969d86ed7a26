"""Fine-tune a causal language model on your text files, sharded across processes.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py [FILE ...]

SIGTERM makes it save and stop. The same command resumes an interrupted run, on any number of ranks,
and a larger --steps continues a finished one.
The lines that mention `sw` or `world` are all that differs from a one-process script.
"""

import argparse
import contextlib
import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from corpus import InputError, read_texts, split_blocks
from folders import release_folder, run_folder
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import shardwise as sw

PROMPT_TOKENS, SAMPLE_TOKENS = 12, 40


def main(args: argparse.Namespace) -> None:
    text = read_texts(args.files)
    world = sw.init(context_parallel=args.context_parallel, expert_parallel=args.expert_parallel)
    if world.device.type == "cpu":
        share_cores()
    check_model(args.model, args.context)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(text, verbose=False).input_ids
    earlier = release_folder(args, text, world.data_size)
    folder = earlier or run_folder(args, text, world.data_size)
    train_blocks, held_out = split_blocks(tokens, args.context, world.data_size if earlier else 1)

    torch.manual_seed(0)
    # At stage 3 each weight is sharded as it is loaded, so no rank ever holds the model.
    with sw.sharded_init() if args.stage == 3 else contextlib.nullcontext():
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if world.context_size > 1:
        sw.context_parallel(model)
    if world.expert_size > 1:
        sw.expert_parallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    options = {
        name: getattr(args, name) for name in ("stage", "chunked_loss", "recompute", "memory")
    }
    compute_dtype = torch.bfloat16 if args.bf16 else None
    optimizer = sw.shard(model, optimizer, compute_dtype=compute_dtype, **options)

    loss_before = evaluate(model, held_out, world)

    torch.manual_seed(world.data_rank)  # each rank draws its own dropout masks
    sampler, done = sw.Sampler(train_blocks, args.batch_size), 0
    if checkpoint := sw.latest_checkpoint(folder):
        saved = sw.load(checkpoint, model, optimizer)  # restores the random state too
        done = saved["step"]
        if "data" not in saved:  # the first release saved only the step
            epoch, seen = divmod(done * args.batch_size * world.data_size, len(train_blocks))
            saved["data"] = sampler.state_dict() | {"epoch": epoch, "position": seen}
        sampler.load_state_dict(saved["data"])
        if done > args.steps:
            raise InputError(f"{folder} is past step {args.steps}; delete it or raise --steps")
        if world.is_main:
            print(f"Resuming after step {done} of {args.steps}; delete {folder} to start anew")

    sw.should_stop()  # from its first call on, SIGTERM only asks the ranks to stop
    model.train()
    # With a generator of its own, starting a pass does not change the dropout masks.
    loader = DataLoader(train_blocks, args.batch_size, sampler=sampler, generator=torch.Generator())
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    batches = itertools.islice(epochs, args.steps - done)
    progress = tqdm(batches, initial=done, total=args.steps, unit="step", disable=not world.is_main)
    start, trained_tokens = time.perf_counter(), 0
    for step, batch in enumerate(progress, done + 1):
        optimizer.zero_grad()
        batch = batch.to(world.device)
        loss = model(batch, labels=batch, use_cache=False).loss
        # An epoch's last batch may be larger on some ranks than on others.
        sw.weighted(loss, 0 if sampler.is_filler else len(batch)).backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        trained_tokens += batch.numel() * world.data_size
        speed = trained_tokens / (time.perf_counter() - start)
        progress.set_postfix_str(f"loss {loss.item():.3f}, {speed:.0f} tokens/s", refresh=False)
        stopping = sw.should_stop()
        if stopping or step % args.save_every == 0 or step == args.steps:
            extra = {"step": step, "data": sampler}
            sw.save(folder / f"step-{step}", model, optimizer, extra=extra, keep=1)
        if stopping:
            if world.is_main:
                print(f"Saved step {step} of {args.steps} and stopped; run again to resume")
            return
    memory = describe_memory(model, optimizer)
    sw.export(folder / "model", model)

    # Every rank takes part in evaluation and generation: a forward pass may need its shards.
    loss_after = evaluate(model, held_out, world)
    prose = max(held_out, key=lambda block: sum(map(str.isalpha, tokenizer.decode(block))))
    sample = generate(model, prose[None].to(world.device))
    if world.is_main:
        tokenizer.save_pretrained(folder / "model")
        print(f"Held-out loss: {loss_before:.3f} before, {loss_after:.3f} after")
        print(f"Weights, gradients and optimizer state: {memory}")
        print(f"Exported for from_pretrained: {folder / 'model'}")
        print("Sample:", *tokenizer.decode(sample).split())


@torch.no_grad()
def evaluate(model: PreTrainedModel, blocks: torch.Tensor, world: sw.World) -> float:
    model.eval()
    sampler, total = sw.Sampler(blocks, 1, shuffle=False), torch.zeros((), device=world.device)
    for index in sampler:
        block = blocks[index, None].to(world.device)
        loss = model(block, labels=block, use_cache=False).loss
        total += 0 if sampler.is_filler else loss
    if world.size > 1:
        dist.all_reduce(total)
    return total.item() / world.context_size / len(blocks)  # a group's ranks share each block


def generate(model: PreTrainedModel, block: torch.Tensor) -> torch.Tensor:
    """Continue the start of a block by a fixed length, so that all ranks run as many passes."""
    prompt = block[:, : min(PROMPT_TOKENS, block.shape[1] // 2)]
    length = min(SAMPLE_TOKENS, block.shape[1] - prompt.shape[1])
    return model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=length,
        max_new_tokens=length,
        do_sample=True,
        top_k=20,
        repetition_penalty=1.3,  # or indented text goes on as a run of spaces
    )[0]


def describe_memory(model: PreTrainedModel, optimizer: sw.ShardedOptimizer) -> str:
    stats = optimizer.stats()
    held = sum(stats[f"{kind}_bytes"] for kind in ("weight", "master", "gradient", "state"))
    # Four float32 numbers for each parameter: itself, its gradient and AdamW's two averages.
    unsharded = 16 * sum(param.numel() for param in model.parameters())
    return (
        f"{held / 2**20:,.1f} MiB a rank, {held / unsharded:.0%} "
        f"of the {unsharded / 2**20:,.1f} MiB that unsharded training holds"
    )


def share_cores() -> None:
    """torchrun leaves each rank one thread, however many cores there are."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def check_model(name: str, context: int) -> None:
    try:
        config = AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the model {name}: {str(error).splitlines()[0]}") from None
    longest = getattr(config, "max_position_embeddings", context)
    if not 2 <= context <= longest:
        raise InputError(f"--context must be between 2 and {longest} for {name}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="text to train on (default: Python's reference)")
    add("--model", default="distilbert/distilgpt2", help="a name or folder (default: %(default)s)")
    add("--stage", type=int, choices=(1, 2, 3), default=3, help="(default: %(default)s)")
    add("--bf16", action="store_true", help="compute in bfloat16, with float32 master weights")
    add("--memory", metavar="SIZE", help="a rank may use, such as 70GB; chooses the next two")
    add("--chunked-loss", action="store_true", help="never build the whole logits")
    add("--recompute", nargs="?", type=float, const=True, default=False, help="blocks, or a share")
    add("--context-parallel", type=positive, default=1, help="ranks that split each block")
    add("--expert-parallel", type=positive, default=1, help="ranks that divide a model's experts")
    add("--steps", type=positive, default=60, help="(default: %(default)s)")
    add("--batch-size", type=positive, default=2, help="blocks a rank (default: %(default)s)")
    add("--context", type=positive, default=128, help="tokens a block (default: %(default)s)")
    add("--lr", type=float, default=1e-4, help="learning rate (default: %(default)s)")
    add("--output", type=Path, default="runs", help="holds a folder a run (default: %(default)s)")
    add("--save-every", type=positive, default=30, help="steps (default: %(default)s)")
    return parser.parse_args()


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        main(parse_arguments())
    except (InputError, sw.CheckpointError) as error:
        # One rank a host reports it. If the others failed too, torchrun might kill that one first.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            sys.exit(f"error: {error}")
