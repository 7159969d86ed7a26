"""The models to train, built from their configurations with dropout off. None is downloaded."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    BertConfig,
    BertForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    Qwen3MoeConfig,
    Qwen3MoeForCausalLM,
)
from transformers.modeling_outputs import CausalLMOutput

from benchmarks.training.job import LONGEST_SEQUENCE

M = TypeVar("M", bound=nn.Module)


def gpt2(**sizes: int) -> nn.Module:
    config = GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False, **sizes)
    return GPT2LMHeadModel(config)


def tiny() -> nn.Module:
    return gpt2(vocab_size=256, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)


def llama(**sizes: int) -> nn.Module:
    """134M parameters, with separate input and output embeddings."""
    usual = {
        "hidden_size": 768,
        "intermediate_size": 2048,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
    }
    return LlamaForCausalLM(LlamaConfig(use_cache=False, **usual | sizes))


def moe() -> nn.Module:
    """121M parameters, of which the experts are 113M."""
    config = Qwen3MoeConfig(
        vocab_size=4096,
        hidden_size=512,
        num_hidden_layers=6,
        num_attention_heads=8,
        num_key_value_heads=2,
        num_experts=32,
        moe_intermediate_size=384,
        num_experts_per_tok=2,
        use_cache=False,
    )
    return Qwen3MoeForCausalLM(config)


def bert() -> nn.Module:
    return BertForMaskedLM(BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0))


class SmallBlock(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + 0.1 * layer(x).tanh()
        return x


class ManyParameters(nn.Module):
    """2,000 tiny tensors, so that a step costs little but an engine's work for each of them."""

    def __init__(self, vocabulary: int = 256, width: int = 16) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(SmallBlock(width, depth=9) for _ in range(111))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, input_ids: Tensor, labels: Tensor) -> CausalLMOutput:
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x)
        logits = self.head(x).float()
        return CausalLMOutput(loss=F.cross_entropy(logits.flatten(0, 1), labels.flatten()))


class Rewritten(nn.Module):
    """A causal language model, rewritten to call torch's chunked loss in place of its own."""

    def __init__(self, model: nn.Module, chunk_rows: int) -> None:
        super().__init__()
        self.body, self.head = model.base_model, model.get_output_embeddings()
        self.options = nn.LinearCrossEntropyOptions(
            batch_chunk_size=chunk_rows, chunking_method=None
        )

    def forward(self, input_ids: Tensor, labels: Tensor) -> CausalLMOutput:
        rows = self.body(input_ids=input_ids).last_hidden_state.flatten(0, 1)
        targets = F.pad(labels[:, 1:], (0, 1), value=-100).flatten()
        loss = F.linear_cross_entropy(rows, self.head.weight, targets, options=self.options)
        return CausalLMOutput(loss=loss)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "gpt2": gpt2,
    "llama": llama,
    "llama8": partial(llama, num_hidden_layers=8),
    "llama-tiny": partial(
        llama, vocab_size=256, hidden_size=48, intermediate_size=64, num_hidden_layers=2
    ),
    # Its tokens are one sequence. At 4,096 of them, activations are most of the memory.
    "long": partial(
        llama,
        hidden_size=256,
        intermediate_size=704,
        num_hidden_layers=8,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=4096,
    ),
    "moe": moe,
    "bert": bert,
    "many": ManyParameters,
    "tiny": tiny,
}


def first_of_type(model: nn.Module, kind: type[M]) -> M:
    return next(module for module in model.modules() if isinstance(module, kind))


def batch_shape(tokens: int, longest: int = LONGEST_SEQUENCE) -> tuple[int, int]:
    """The fewest sequences of equal length that hold `tokens` exactly."""
    fewest = math.ceil(tokens / longest)
    rows = next(rows for rows in range(fewest, tokens + 1) if tokens % rows == 0)
    if tokens // rows < 2:
        raise ValueError(f"{tokens} tokens do not make equal sequences of 2 to {longest}")
    return rows, tokens // rows


def make_batch(model: nn.Module, tokens: int, rank: int, longest: int = LONGEST_SEQUENCE) -> Tensor:
    vocabulary = first_of_type(model, nn.Embedding).num_embeddings
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(vocabulary, batch_shape(tokens, longest), generator=generator)
