"""What finetune.py prints at the end of a run."""

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

import shardwise as sw

PROMPT_TOKENS, SAMPLE_TOKENS = 12, 40


def write_sample(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, blocks: torch.Tensor
) -> str:
    """Continue the start of the block that has the most letters."""
    prose = max(blocks, key=lambda block: sum(map(str.isalpha, tokenizer.decode(block))))
    block = prose[None].to(sw.init().device)
    prompt = block[:, : min(PROMPT_TOKENS, block.shape[1] // 2)]
    length = min(SAMPLE_TOKENS, block.shape[1] - prompt.shape[1])
    tokens = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=length,
        max_new_tokens=length,
        do_sample=True,
        top_k=20,
        repetition_penalty=1.3,  # or indented text goes on as a run of spaces
    )
    return " ".join(tokenizer.decode(tokens[0]).split())


def describe_memory(model: PreTrainedModel, optimizer: sw.ShardedOptimizer) -> str:
    stats = optimizer.stats()
    held = sum(stats[f"{kind}_bytes"] for kind in ("weight", "master", "gradient", "state"))
    # Four float32 numbers for each parameter: itself, its gradient and AdamW's two averages.
    unsharded = 16 * sum(param.numel() for param in model.parameters())
    return (
        f"{held / 2**20:,.1f} MiB a rank, {held / unsharded:.0%} "
        f"of the {unsharded / 2**20:,.1f} MiB that unsharded training holds"
    )
