"""Attention on a split sequence inside models: masks, saved bytes and torch's own layers."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM
from transformers import AutoModelForSeq2SeqLM as Seq2Seq

import shardwise as sw
from shardwise._tensor import masks
from shardwise._tensor.tensor import whole_of
from shardwise._torch.tracing import DispatchMode
from tests.support.ranks import run_ranks
from tests.support.sampling import EVERYTHING
from tests.tensor.attention_cases import (
    compare,
    counting_saved,
    cut,
    join,
    mean_over_ranks,
    watching,
)

WORDS = 31
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
DECODER = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 5},
    "gemma2": DECODER | {"sliding_window": 5, "attn_implementation": "eager"},
    "gpt_oss": DECODER | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "bert": SIZES | {"num_attention_heads": 4},
    "t5": {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 2, "num_heads": 4},
}


def build(family, **changes):
    torch.manual_seed(0)
    options = FAMILIES[family] | changes
    chosen = options.pop("attn_implementation", None)
    config = AutoConfig.for_model(
        family, vocab_size=WORDS, use_cache=False, decoder_start_token_id=0, **options
    )
    kind = {"bert": AutoModelForMaskedLM, "t5": Seq2Seq}.get(family, AutoModelForCausalLM)
    return kind.from_config(config, attn_implementation=chosen).eval()


def with_split_twin(plain):
    sw.context_parallel(model := copy.deepcopy(plain))
    return plain, model


def batch_of(kind, length):
    tokens, place = torch.randint(1, WORDS, (2, length)), torch.arange(length)
    extra = {
        "plain": {},
        "padded": {"attention_mask": torch.stack([place >= 0, place < length - 3]).long()},
        "packed": {"position_ids": (place % (length // 3 + 1)).expand(2, -1)},
    }
    return {"input_ids": tokens, "labels": tokens, **extra[kind]}


def assert_same_gradients(plain, model, case):
    for (name, param), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
        if expected.grad is not None:
            grad, where = mean_over_ranks(param.grad), f"{case}, {name}: {{}}".format
            torch.testing.assert_close(grad, expected.grad, atol=1e-5, rtol=1e-4, msg=where)
        param.grad = expected.grad = None


class SquareWatcher(DispatchMode):
    """Notices a result in memory whose last two dimensions have this length."""

    def __init__(self, length):
        super().__init__()
        self.square, self.seen = (length, length), False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.shape[-2:] == self.square and not result.is_meta:
            self.seen |= result.untyped_storage().nbytes() >= self.square[0] ** 2
        return result


SAVING = {
    2: [("llama", "plain"), ("gemma2", "padded")],
    4: [("mistral", "packed"), ("t5", "padded")],
}
MORE = [("llama", "padded"), ("gpt2", "plain"), ("gpt2", "packed"), ("bert", "padded")]
MORE += [("t5", "plain"), ("bloom", "padded"), ("gpt_oss", "padded"), *SAVING[2], *SAVING[4]]


@pytest.mark.parametrize(("ranks", "most"), [(4, 0.3), (2, 0.55)])
def test_a_rank_saves_its_share_at_any_length(ranks, most):
    def job(_rank):
        join(ranks)
        shares = {}
        for family, kind in MORE if EVERYTHING else SAVING[ranks]:
            models = with_split_twin(build(family))
            for length in 20, 200:
                batch, totals = batch_of(kind, length), []
                for model in models:
                    with counting_saved(model) as saved:
                        loss = model(**batch).loss
                    loss.backward()
                    totals.append(sum(saved.values()))
                assert_same_gradients(*models, family)
                if family != "bloom":  # its GELU is an autograd function, which gets all tokens
                    shares[family, kind, length] = totals[1] / totals[0]
        return shares

    by_rank = run_ranks(ranks, job, transport=None)
    worst = {case: round(max(each[case] for each in by_rank), 3) for case in by_rank[0]}
    assert max(worst.values()) <= most, worst


def check_documents():
    for options in {}, {"attn_implementation": "eager"}:
        _, model = with_split_twin(build("llama", **options))
        batch = batch_of("packed", 13)  # documents of 5, 5 and 3
        before = model(**batch).logits.clone()
        batch["input_ids"][:, 6] = batch["input_ids"][:, 6] % (WORDS - 1) + 1
        changed = (model(**batch).logits.clone() != before).any(2).any(0)
        assert changed.tolist() == [6 <= place < 10 for place in range(13)]


def check_masks_are_never_whole():
    cases = ("llama", "plain"), ("mistral", "packed"), ("gemma2", "padded"), ("t5", "padded")
    for family, kind in cases:
        _, model = with_split_twin(build(family))
        with SquareWatcher(13) as watcher, mock.patch.object(masks, "_WIDEST_HEAD", 8):
            model(**batch_of(kind, 13)).loss.backward()
        assert not watcher.seen, family


def check_zeros_of_cross_attention():
    for kind, options in ("plain", {}), ("padded", {}), ("padded", {"use_reentrant": False}):
        models, batch = with_split_twin(build("t5", dropout_rate=0.0)), batch_of(kind, 13)
        for model in models:
            if options:
                model.train().gradient_checkpointing_enable(options)
            with mock.patch.object(masks, "_WIDEST_HEAD", 8):
                model(**batch | {"labels": batch["labels"][:, :10].clone()}).loss.backward()
        assert_same_gradients(*models, (kind, options))


class Translator(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.batch_first = batch_first
        self.core = nn.Transformer(16, 2, 2, 2, 32, dropout=0.0, batch_first=batch_first)
        self.pool = nn.MultiheadAttention(16, 4, add_bias_kv=True, batch_first=batch_first)

    def forward(self, source, target, padding):
        future = self.core.generate_square_subsequent_mask(target.shape[self.batch_first])
        hidden = self.core(
            source, target, None, future, None, padding, memory_key_padding_mask=padding
        )
        return self.pool(hidden, hidden, hidden)


def check_torch_layers():
    for batch_first in True, False:
        torch.manual_seed(0)
        models = with_split_twin(Translator(batch_first))
        inputs = [torch.randn(2, n, 16) if batch_first else torch.randn(n, 2, 16) for n in (11, 7)]
        padding = torch.arange(11) >= torch.tensor([[11], [8]])
        for training in True, False:
            with torch.set_grad_enabled(training):
                results = [model.train(training)(*inputs, padding) for model in models]
            torch.testing.assert_close(*([t.clone() for t in each] for each in results))
            if training:
                for hidden, weights in results:
                    (hidden.sin().mean() + weights.square().mean()).backward()
                assert_same_gradients(*models, "nn.Transformer")


def check_one_mask_for_all_layers(ranks):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    models, totals = with_split_twin(nn.TransformerEncoder(layer, 4)), []
    inputs, mask = torch.randn(1, 120, 8), torch.randn(120, 120)
    for model in models:
        with counting_saved(model) as saved, watching() as seen:
            model(inputs, mask, is_causal=False)
        totals.append(sum(saved.values()))
    assert totals[1] <= 1.1 / ranks * totals[0]
    assert seen == {"gathers keys and values, and keeps its own rows of the mask"}


class Foreign(torch.autograd.Function):
    """As FlashAttention's own function is written."""

    @staticmethod
    def forward(ctx, *operands):
        ctx.save_for_backward(*operands)
        return F.scaled_dot_product_attention(*operands, is_causal=True)

    @staticmethod
    def backward(ctx, grad):
        operands = [each.detach().clone().requires_grad_() for each in ctx.saved_tensors]
        with torch.enable_grad():
            out = F.scaled_dot_product_attention(*operands, is_causal=True)
        return torch.autograd.grad(out, operands, grad)


def check_foreign_kernels():
    operands = [torch.randn(1, 2, 7, 16, requires_grad=True) for _ in range(3)]
    compare("a function of its own", Foreign.apply, operands)
    for chosen, name in ("flash_attention_2", "FlashAttention"), ("flex_attention", "flex"):
        model = build("llama")
        with mock.patch.object(model.config, "_attn_implementation_internal", chosen):  # noqa: SIM117
            with pytest.raises(sw.ShardwiseError, match=f"{name}.*sdpa"):
                sw.context_parallel(model)
    if operands[0].is_cpu:
        with pytest.raises(sw.ShardwiseError, match="flex_attention cannot"):
            whole_of(flex_attention(*(cut(each.detach()) for each in operands)))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_masks_layers_and_foreign_kernels():
    def job(_rank):
        join(2)
        check_documents()
        if torch.empty(0).is_cpu:  # the simulated device has no fused kernel
            check_masks_are_never_whole()
        check_zeros_of_cross_attention()
        check_torch_layers()
        check_one_mask_for_all_layers(2)
        check_foreign_kernels()

    run_ranks(2, job, transport=None)
