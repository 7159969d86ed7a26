"""Ten families of models with their batches, and training them beside one plain process."""

import copy

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import shardwise as sw
from tests.support.checks import run_checks
from tests.support.ranks import run_ranks

WORDS = 53
_TEXT = {"vocab_size": WORDS, "hidden_size": 24, "intermediate_size": 44, "pad_token_id": 0}
_TEXT |= {"num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = _TEXT | {"num_key_value_heads": 2, "head_dim": 6}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_CAUSAL = transformers.AutoModelForCausalLM
_FAMILIES = {
    "llama": (_CAUSAL, _DECODER),
    "qwen3": (_CAUSAL, _DECODER | {"num_attention_heads": 2, "num_key_value_heads": 1}),
    "gemma2": (_CAUSAL, _DECODER | {"sliding_window": 4}),
    "gpt2": (_CAUSAL, {"vocab_size": WORDS, "n_embd": 24, "n_layer": 2, "n_head": 3}
             | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
             | {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}),
    "bert": (transformers.AutoModelForMaskedLM, _TEXT | _NO_DROPOUT),
    "t5": (transformers.AutoModelForSeq2SeqLM, {"vocab_size": WORDS, "d_model": 24, "d_kv": 6}
           | {"d_ff": 44, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
           | {"decoder_start_token_id": 0}),
    "vit": (transformers.AutoModelForImageClassification, _TEXT | _NO_DROPOUT
            | {"image_size": (10, 4), "patch_size": 2, "num_labels": 5}),
    "mixtral": (_CAUSAL, _DECODER | {"num_local_experts": 4, "output_router_logits": True}),
    "mamba": (_CAUSAL, {"vocab_size": WORDS, "hidden_size": 12, "num_hidden_layers": 2}
              | {"state_size": 4}),
}  # fmt: skip
FAMILIES = (*_FAMILIES, "encoder")
PACKABLE = ("llama", "qwen3", "gemma2", "gpt2", "mixtral")
for _name, (_auto, _options) in _FAMILIES.items():  # imported once, and not in every rank
    _auto._model_mapping[transformers.CONFIG_MAPPING[_name]]


class Encoder(nn.Module):
    """Floating inputs, with the sequence first."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(24, 4, 44, dropout=0.0)
        self.body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, values, padding):
        return self.body(values, src_key_padding_mask=padding)


def build(family, auto=None, **options):
    torch.manual_seed(0)
    if family == "encoder":
        return Encoder()
    usual, config = _FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **(config | options))
    return (auto or usual).from_config(config)


def batch(family, seed, length=11, kind="padded", rows=2):
    """The same on the host for a seed, and then on the ranks' device."""
    generator, device = torch.Generator().manual_seed(seed), sw.init().device
    host = {"generator": generator, "device": "cpu"}
    ids = torch.randint(1, WORDS, (rows, length), **host)
    mask = torch.ones_like(ids)
    mask[0, length - length // 3 :] = kind != "padded"
    labels = ids.masked_fill(mask == 0, -100)
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    if family == "encoder":
        inputs = {"values": torch.randn(length, rows, 24, **host), "padding": mask == 0}
    elif family == "vit":
        inputs = {"pixel_values": torch.randn(rows, 3, 10, 4, **host), "labels": ids[:, 0] % 5}
    elif family == "t5":
        inputs["labels"] = labels[:, length // 4 :].contiguous()
    elif kind == "packed" and family in PACKABLE:
        sizes = length // 3, length - length // 3
        positions = torch.cat([torch.arange(size, device="cpu") for size in sizes]).expand(rows, -1)
        packed = {"input_ids": ids, "position_ids": positions.to(device), "labels": labels}
        return {name: each.to(device) for name, each in packed.items()} | {"use_cache": False}
    return {name: each.to(device) for name, each in inputs.items()}


def loss_of(model, inputs):
    output = model(**inputs)
    if isinstance(output, torch.Tensor):
        return F.mse_loss(output, inputs["values"].roll(1, 0))
    return output.loss


def split(model, world, family=None):
    example = batch(family, 0, length=5) if family == "encoder" else None
    if world.tensor_size > 1:
        sw.tensor_parallel(model, example_inputs=example)
    return sw.context_parallel(model, example_inputs=example)


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1, momentum=0.5)


def assert_same_weights(model, plain, tolerance=1e-5):
    with sw.gathered(model):
        ours, theirs = (dict(each.named_parameters()) for each in (model, plain))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance, check_dtype=False)


def train_beside(world, model, optimizer, plain, batches, loss=loss_of, clip=None, tolerance=1e-5):
    """`batches` has a function for each step, from a seed to a batch."""
    theirs = sgd(plain)
    for step, make in enumerate(batches):
        losses = [loss(plain, make(10 * step + rank)) for rank in range(world.data_size)]
        (sum(losses) / len(losses)).backward()
        own = loss(model, make(10 * step + world.data_rank))
        assert type(own) is torch.Tensor
        torch.testing.assert_close(own, losses[world.data_rank], rtol=tolerance, atol=tolerance)
        own.backward()
        for each, stepper in (model, optimizer), (plain, theirs):
            if clip:
                torch.nn.utils.clip_grad_norm_(each.parameters(), clip)
            stepper.step()
            stepper.zero_grad()
    assert_same_weights(model, plain, tolerance)


def trains_alike(world, family, shapes=((11, "padded"), (7, "packed")), make=None, **options):
    plain = make() if make else build(family)
    model = copy.deepcopy(plain)
    report = split(model, world, family)
    batches = [lambda seed, shape=shape: batch(family, seed, *shape) for shape in shapes]
    train_beside(world, model, sw.shard(model, sgd(model), **options), plain, batches)
    return report


def on_ranks(size, checks, **layout):
    """Run each `check(world)` over Gloo, and report all that fail."""

    def job(_rank):
        run_checks(sw.init(shared_memory=False, timeout=30, **layout), checks)

    run_ranks(size, job, transport=None, timeout=200)
