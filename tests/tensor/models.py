"""Tiny models whose heads, widths and vocabularies do not divide, and their training."""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from tests.tensor.checks import assert_close, assert_same_model

VOCABULARY = 53
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
TEXT = TOKENS | SIZES | {"intermediate_size": 37}
GROUPED = TEXT | {"num_attention_heads": 6, "num_key_value_heads": 3}
T5_SIZES = {"d_model": 24, "d_kv": 8, "d_ff": 37, "num_layers": 2, "num_heads": 3}

FAMILIES = {
    "gpt2": (hf.GPT2LMHeadModel, TOKENS | SIZES),
    "bert": (hf.BertForMaskedLM, TEXT),
    "llama": (hf.LlamaForCausalLM, GROUPED | {"tie_word_embeddings": True}),
    "eager llama": (hf.LlamaForCausalLM, GROUPED | {"attn_implementation": "eager"}),
    "one key head": (hf.LlamaForCausalLM, GROUPED | {"num_key_value_heads": 1}),
    "qwen3": (hf.Qwen3ForCausalLM, GROUPED | {"head_dim": 8}),
    "phi3": (hf.Phi3ForCausalLM, GROUPED),
    "t5": (hf.T5ForConditionalGeneration, TOKENS | T5_SIZES | {"decoder_start_token_id": 0}),
    "vit": (hf.ViTForImageClassification, TEXT | {"image_size": 8, "patch_size": 4}),
    "classifier": (hf.BertForSequenceClassification, TEXT | {"max_position_embeddings": 7}),
}


def build(family):
    """Without dropout, whose masks for split heads are not one process's."""
    kind, options = FAMILIES[family]
    return kind(kind.config_class(**options)).eval()


class SmallNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 5, padding_idx=0)
        self.up, self.norm, self.down = nn.Linear(5, 2), nn.LayerNorm(5), nn.Linear(2, 5, False)
        self.head = nn.Linear(5, VOCABULARY)
        self.head.weight = self.embed.weight

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        logits = self.head(self.norm(x + self.down(self.up(x).tanh())))
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def batch_for(model, step):
    generator, name = torch.Generator().manual_seed(step), type(model).__name__
    ids = torch.randint(VOCABULARY, (2, 6), generator=generator)
    labels = torch.tensor([0, 1]) if name.endswith("Classification") else ids
    if "Image" in name:
        return {"pixel_values": torch.randn(2, 3, 8, 8, generator=generator), "labels": labels}
    padded = step % 2 and not isinstance(model, SmallNet)
    mask = {"attention_mask": (torch.arange(6) < torch.tensor([[4], [6]])).long()} if padded else {}
    return {"input_ids": ids, "labels": labels, **mask}


def assert_trains_alike(model, plain, steps=3):
    outputs = []
    for each in (model, plain):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.02, momentum=0.9)
        outputs.append([])
        for step in range(steps):
            optimizer.zero_grad()
            output = each(**batch_for(each, step))
            assert type(output["logits"]) is torch.Tensor
            output["loss"].backward()
            optimizer.step()
            outputs[-1] += [output["loss"], output["logits"]]
    assert_close(*outputs, tolerance=1e-5)
    assert_same_model(model, plain, tolerance=1e-5)
