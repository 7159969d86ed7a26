"""What TRL's trainers do around their steps: loading, sampling, resuming and feeding vLLM."""

import os
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
import trl
from trl.generation import vllm_generation
from trl.trainer import utils

import shardwise as sw
from shardwise._comm.group import Group
from shardwise.integrations.transformers._trl import generation
from shardwise.integrations.trl import TrainerMixin
from tests.integrations import trl_jobs as jobs
from tests.integrations.trainers import arguments, assert_same, on_ranks
from tests.integrations.trl_jobs import adapter, build, outcome, rows
from tests.support.checks import warnings

LAYER = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    jobs.write_models(folder)
    return folder


def trained(trainer, resume=None):
    trainer.train(resume)
    return outcome(trainer)


def test_grpo_samples_as_the_stock_ranks_do_and_resumes(tmp_path):
    """Groups span the ranks, whose completions end at different times while stage 3 gathers."""
    args = {"max_steps": 4, "save_steps": 3, "ds3_gather_for_generation": False}

    def job():
        stock = trained(build(tmp_path / "stock", "GRPO", args=args, ranks=2))
        args["save_strategy"] = "steps"
        unbroken = trained(build(tmp_path, "GRPO", {}, args=args))
        resumed = trained(build(tmp_path, "GRPO", {}, args=args), str(tmp_path / "checkpoint-3"))
        return stock, unbroken, resumed

    (stock, unbroken, resumed), _ = on_ranks(2, job, shared_memory=False)
    assert_same(unbroken["model"], stock["model"])
    assert_same(unbroken["logged"][:4], stock["logged"][:4])
    assert_same(resumed["model"], unbroken["model"])
    assert_same(resumed["logged"][:4], unbroken["logged"][:4])


def test_metrics_that_depend_on_a_ranks_batch_are_those_of_the_stock_ranks(tmp_path):
    cases = {
        "SFT": {"packing": True, "max_length": 16, "max_steps": 2},  # `num_tokens`
        "GRPO": {"gradient_accumulation_steps": 2},  # `entropy`
    }

    def job():
        for name, args in cases.items():
            given = {"args": args, "train_dataset": rows(name, 26), "ranks": 2}
            stock, own = (trained(build(tmp_path, name, each, **given)) for each in (None, {}))
            assert {"num_tokens", "entropy"} <= own["logged"][0].keys()
            assert_same(own["logged"][:2], stock["logged"][:2])
            assert_same(own["model"], stock["model"])

    on_ranks(2, job)


def serve_from(plain):
    """In place of vLLM, a plain model that takes weights as vLLM does."""
    engine = vllm_generation.VLLMGeneration

    def reload_weights(weights_iterator, is_checkpoint_format):
        weights = dict(weights_iterator)
        assert {type(each) for each in weights.values()} == {torch.Tensor}
        assert set(plain.load_state_dict(weights, strict=False).missing_keys) <= {"lm_head.weight"}

    def start(self):
        worker = SimpleNamespace(model_runner=SimpleNamespace(reload_weights=reload_weights))
        executor = SimpleNamespace(driver_worker=worker)
        inner = SimpleNamespace(model_executor=executor, reset_encoder_cache=lambda: None)
        self.llm = SimpleNamespace(llm_engine=inner, reset_prefix_cache=lambda: None)
        self._llm_weights_sleeping = False

    def generate(self, prompts, **_):
        completions = [[5 + index] * (1 + index) for index in range(len(prompts))]
        return prompts, completions, [[[-3.0]] * len(each) for each in completions], None, None

    engine._init_vllm, engine.generate = start, generate


def vllm_gets_merged_weights(folder):
    served, tokens = hf.AutoModelForCausalLM.from_pretrained("policy"), torch.arange(2, 9)[None]
    serve_from(served)
    before = served(tokens).logits
    args = {"use_vllm": True, "vllm_mode": "colocate", "vllm_importance_sampling_correction": False}
    trainer = build(folder, "GRPO", {}, model="policy", peft_config=adapter(), args=args)
    trainer.train()
    trainer.vllm_generation.sync_weights()
    assert_same(served(tokens).logits, trainer.model(tokens.to(sw.init().device)).logits.cpu())
    assert not served(tokens).logits.allclose(before, atol=1e-3)


class MoreTurnsOnRankZero:
    def _tool_call_loop(self):
        for _ in range(2 * sw.init().is_main):
            self._generate_single_turn([[5, 6]], None, num_generations=1)


def ranks_may_call_tools_for_longer(folder):
    stock, _ = jobs.STOCK["GRPO"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stock, "_tool_call_loop", MoreTurnsOnRankZero._tool_call_loop)
        trainer = build(folder, "GRPO", {}, args={"max_steps": 1})
        trainer.train()
        before = torch.get_rng_state()
        trainer._tool_call_loop()
    assert torch.get_rng_state().equal(before) != sw.init().is_main


def models_by_name_are_never_whole(folder):
    trainer = build(folder, "SFT", {}, model="policy", args={"chat_template_path": "chat"})
    assert sw.is_sharded(trainer.model.get_parameter(LAYER))
    assert len(trainer.model.lm_head.weight) > jobs.VOCABULARY
    trainer.train()


def gathers_of_a_step(folder, vocabulary_chunk):
    options = {"units": ["LlamaDecoderLayer", "lm_head"]}
    trainer = build(folder, "SFT", options, args={"max_steps": 1})
    labels, plain = [], Group.all_gather

    def all_gather(self, label, *args, **kwargs):
        labels.append(label)
        return plain(self, label, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(utils, "_CHUNKED_LOGPROB_CHUNK_SIZE", vocabulary_chunk)
        patch.setattr(Group, "all_gather", all_gather)
        trainer.train()
    return len(labels)


def the_head_is_not_gathered_for_each_chunk(folder):
    assert gathers_of_a_step(folder, 5) == gathers_of_a_step(folder, 64) > 0


def a_loss_over_one_ranks_batch_is_logged(folder):
    with warnings() as messages:
        build(folder, "DPO", {}, ref_model=jobs.policy, args={"loss_type": ["aot"]})
    assert any("'aot' is computed over each rank" in each for each in messages) == sw.init().is_main


def a_model_is_whole_for_generation_only_if_it_fits(folder):
    trainer = build(folder, "GRPO", {})
    trainer._shard_model()
    weight = trainer.model.get_parameter(LAYER)
    with generation.whole_if_asked(trainer, is_limited=False):
        assert not sw.is_sharded(weight)
    with pytest.MonkeyPatch.context() as patch, warnings() as messages:
        patch.setattr(generation, "_free_bytes", lambda _: 10**9 if sw.init().is_main else 10**4)
        with generation.whole_if_asked(trainer, is_limited=False):
            assert sw.is_sharded(weight)
    assert any("free memory" in each for each in messages) == sw.init().is_main


def asynchronous_trainers_are_refused(folder):
    stock = trl.AsyncGRPOTrainer
    kind = type("Asynchronous", (TrainerMixin, stock), {})
    with pytest.MonkeyPatch.context() as patch:
        # It would look for a vLLM server.
        patch.setattr(stock, "__init__", lambda *_, **__: pytest.fail("It was not refused."))
        for given in {}, {"args": arguments(folder)}:
            with pytest.raises(sw.ShardwiseError, match="Use the synchronous trainer"):
                kind("policy", **given)


def conflicts_are_refused(folder):
    for args, cause in (
        ({"use_vllm": True}, "use_vllm gives each rank"),
        ({"use_transformers_continuous_batching": True}, "casts the model"),
        ({"num_generations": 4}, "has 6 completions"),
    ):
        with pytest.raises(sw.ShardwiseError, match=cause):
            build(folder, "GRPO", {}, args=args, train_dataset=rows("GRPO", 4))


@pytest.mark.parametrize(
    ("world", "checks"),
    [
        pytest.param(
            {"shared_memory": False},
            [
                models_by_name_are_never_whole,
                the_head_is_not_gathered_for_each_chunk,
                ranks_may_call_tools_for_longer,
                a_loss_over_one_ranks_batch_is_logged,
                a_model_is_whole_for_generation_only_if_it_fits,
                asynchronous_trainers_are_refused,
                vllm_gets_merged_weights,
            ],
            id="data",
        ),
        pytest.param(
            {"tensor_parallel": 2},
            [the_head_is_not_gathered_for_each_chunk, conflicts_are_refused],
            id="tensor",
        ),
    ],
)
def test_on_two_ranks(world, checks, models, tmp_path):
    chat = jobs.tokenizer()
    chat.add_tokens(["<turn>"])
    chat.chat_template = "{% for each in messages %}<turn>{{ each.content }}{% endfor %}"
    chat.save_pretrained(models / "chat")

    def job():
        os.chdir(models)
        for check in checks:
            check(tmp_path)

    on_ranks(2, job, **world)
