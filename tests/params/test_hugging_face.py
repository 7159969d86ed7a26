"""Unmodified Hugging Face models at stage 3."""

import peft
import pytest
import torch
import transformers as hf

import shardwise as sw
from tests.params.checks import all_sharded, assert_same_bits, case, on_both_paths, refused
from tests.params.families import FAMILIES, VOCABULARY, build, loss_of, sgd, train
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_weights


def train_both(world, family, model, plain, **options):
    train(family, model, sw.shard(model, sgd(model.parameters()), **options), [world.rank])
    train(family, plain, sgd(plain.parameters()), range(world.size))
    assert_same_weights(model, plain)


@on_both_paths
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_built_sharded_and_trains_like_one_process(family, transport):
    def job(world):
        with sw.sharded_init():
            model = build(family, seed=world.rank)
        plain = build(family)
        assert all_sharded(model)
        assert_same_bits(model, plain)
        if transport == "lazy":  # a layer that only some ranks drop is computed by all
            for each in model, plain:
                for module in each.modules():
                    vars(module).update({"layerdrop": 0} if hasattr(module, "layerdrop") else {})
                each.config.layerdrop = 0
        train_both(world, family, model, plain)

    run_ranks(2, job, transport=transport)


@on_both_paths
def test_gradient_checkpointing(transport):
    def job(world):
        for reentrant in False, True:
            with case(reentrant):
                model, plain = build("gpt2"), build("gpt2")
                model.gradient_checkpointing_enable({"use_reentrant": reentrant})
                train_both(world, "gpt2", model, plain)

    run_ranks(3, job, transport=transport)


@on_both_paths
def test_ranks_generate_different_lengths(transport):
    def job(world):
        for family, beams in ("llama", 1), ("t5", 1), ("gpt2", 2):
            with case(family):
                model, plain = build(family).eval(), build(family).eval()
                sw.shard(model, None)
                prompt = torch.arange(3, 6 + world.rank)[None]
                length = 2 + 3 * world.rank
                options = {"min_new_tokens": length, "max_new_tokens": length, "num_beams": beams}
                expected = plain.generate(prompt, **options)
                assert torch.equal(model.generate(prompt, **options), expected)
                with sw.gathered(model):
                    if world.rank == 1:
                        assert torch.equal(model.generate(prompt, **options), expected)

    run_ranks(2, job, transport=transport)


@on_both_paths
def test_from_pretrained_with_tying_missing_heads_and_casts(transport, tmp_path):
    loads = [
        ("gpt2", hf.GPT2LMHeadModel, {}),
        ("gpt2", hf.GPT2LMHeadModel, {"dtype": torch.bfloat16}),
        ("gpt2", hf.GPT2ForSequenceClassification, {}),
        ("bert", hf.BertForMaskedLM, {}),
        ("bert", hf.BertForSequenceClassification, {}),
        ("bert", hf.BertForMaskedLM, {"vocab_size": 59, "ignore_mismatched_sizes": True}),
        ("t5", hf.T5ForConditionalGeneration, {}),
        ("mixtral", hf.MixtralForCausalLM, {}),
        ("wav2vec2", hf.Wav2Vec2ForCTC, {}),
    ]
    for family in {family for family, _, _ in loads}:
        build(family).save_pretrained(tmp_path / family)

    def job(world):
        for family, kind, options in loads:
            with case((kind.__name__, options)):
                torch.manual_seed(world.rank)
                with sw.sharded_init():
                    model = kind.from_pretrained(tmp_path / family, **options)
                torch.manual_seed(0)
                plain = kind.from_pretrained(tmp_path / family, **options)
                assert all_sharded(model)
                assert (
                    dict(model.named_parameters()).keys() == dict(plain.named_parameters()).keys()
                )
                assert_same_bits(model, plain)
                if kind is FAMILIES[family][0]:
                    losses = [loss_of(family, each, world.rank, 0) for each in (model, plain)]
                    torch.testing.assert_close(*losses, rtol=1e-6, atol=0)

    run_ranks(2, job, transport=transport)


@on_both_paths
def test_lora_and_a_larger_vocabulary_at_every_stage(transport):
    def adapt(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=3, target_modules=["q_proj"], modules_to_save=None)
        return peft.get_peft_model(model, config)

    def job(world):
        for stage, tied in (1, True), (2, False), (3, True), (3, False):
            with case((stage, tied)):
                with sw.sharded_init():
                    model = build("llama", tie_word_embeddings=tied)
                plain = build("llama", tie_word_embeddings=tied)
                torch.manual_seed(world.rank)
                with sw.gathered(model, modifier_rank=0):
                    model.resize_token_embeddings(VOCABULARY + 6)
                torch.manual_seed(0)
                plain.resize_token_embeddings(VOCABULARY + 6)
                train_both(world, "llama", adapt(model), adapt(plain), stage=stage)

    run_ranks(2, job, transport=transport)


@on_both_paths
def test_save_pretrained_needs_gathered(transport, tmp_path):
    def job(world):
        model, folder = build("gpt2"), tmp_path / str(world.rank)
        sw.shard(model, None)
        if world.is_main:
            with refused():
                model.save_pretrained(folder)
        with sw.gathered(model):
            if world.is_main:
                model.save_pretrained(folder)

    run_ranks(2, job, transport=transport)
    loaded = hf.GPT2LMHeadModel.from_pretrained(tmp_path / "0")
    torch.testing.assert_close(loaded.state_dict(), build("gpt2").state_dict(), rtol=0, atol=0)
