"""Fine-tune a causal language model on your text files, sharded across processes.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py [FILE ...]

For a larger --model, add --memory 70GB, or whatever a rank may use. For a --context that is too
long for one rank, add --context-parallel 2. SIGTERM makes it save and stop. The same command
resumes an interrupted run, on any number of ranks, and a larger --steps continues a finished one.

The lines that mention `sw` or `world` are all that differs from a one-process script. To take it
elsewhere, copy corpus.py, flags.py, folders.py and reporting.py along, into the same folder.
"""

import argparse
import contextlib
import itertools
import os
import sys
import time

import torch
import torch.distributed as dist
import transformers
from corpus import InputError, read_texts, split_blocks
from flags import check_model, parse_arguments, share_cores
from folders import release_folder, run_folder, sampler_state
from reporting import describe_memory, write_sample
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import shardwise as sw


def main(args: argparse.Namespace) -> None:
    text = read_texts(args.files)
    world = sw.init(context_parallel=args.context_parallel, expert_parallel=args.expert_parallel)
    if world.device.type == "cpu":
        share_cores()
    check_model(args.model, args.context)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(text, verbose=False).input_ids
    # Another model, text or setting gets another folder, so a run resumes only its own work.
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
    optimizer = sw.shard(
        model,
        optimizer,
        stage=args.stage,
        compute_dtype=torch.bfloat16 if args.bf16 else None,
        memory=args.memory,
        chunked_loss=args.chunked_loss,
        recompute=args.recompute,
    )
    loss_before = evaluate(model, held_out, world)

    torch.manual_seed(world.data_rank)  # each rank draws its own dropout masks
    sampler, done = sw.Sampler(train_blocks, args.batch_size), 0
    if checkpoint := sw.latest_checkpoint(folder):
        saved = sw.load(checkpoint, model, optimizer)  # restores the random state too
        done = saved["step"]
        global_batch = args.batch_size * world.data_size
        sampler.load_state_dict(sampler_state(saved, sampler, global_batch, len(train_blocks)))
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

    loss_after = evaluate(model, held_out, world)
    sample = write_sample(model, tokenizer, held_out)
    if world.is_main:
        tokenizer.save_pretrained(folder / "model")
        print(f"Held-out loss: {loss_before:.3f} before, {loss_after:.3f} after")
        print(f"Weights, gradients and optimizer state: {memory}")
        print(f"Exported for from_pretrained: {folder / 'model'}")
        print("Sample:", sample)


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


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        main(parse_arguments())
    except sw.RankLostError:
        raise
    except sw.ShardwiseError as error:  # perhaps on this rank alone, as when it has no GPU
        sys.exit(f"error: {error}")
    except InputError as error:
        # One rank a host reports it. If the others failed too, torchrun might kill that one first.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            sys.exit(f"error: {error}")
