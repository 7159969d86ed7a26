"""The Trainer's precision, memory, DeepSpeed configurations and refusals."""

import json
import os

import pytest
import torch
import transformers as hf

import shardwise as sw
from shardwise.integrations.transformers import Trainer, TrainingArguments
from tests.integrations.trainers import (
    alone,
    assert_same,
    build,
    llama,
    lora,
    on_ranks,
    outcome,
    texts,
    trained,
)
from tests.params.checks import case

TEMPLATE = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "fp16": {"enabled": "auto", "initial_scale_power": 4},
    "bf16": {"enabled": "auto"},
    "optimizer": {
        "type": "AdamW",
        "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"},
    },
    "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"},
}
WARM_UP = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto")


def test_sixteen_bits(tmp_path):
    full = {"train_dataset": texts(18)}  # a batch of one sample overflows at the first loss scale
    plain, autocast = alone(
        lambda: [trained(tmp_path, args={"bf16": bf16}, **full) for bf16 in (False, True)]
    )

    def job():
        dtypes, start = set(), llama().state_dict()

        def watched():
            model = llama()
            model.lm_head.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
            return model

        ours = trained(tmp_path, {"stage": 3}, model=watched, args={"bf16": True}, **full)
        assert_same(ours, autocast, 1e-2)
        assert dtypes == {torch.bfloat16}

        trainer = build(tmp_path, {"stage": 3, "compute_dtype": torch.float16}, **full)
        trainer.evaluate()  # must not round the weights
        assert_same(outcome(trainer)["weights"], start, 0)
        trainer.train()
        assert_same(outcome(trainer), plain, 2e-3)

        trainer = build(tmp_path, {"stage": 2, "compute_dtype": torch.float16})
        trainer.accelerator.scaler = sw.GradScaler(init_scale=2.0**40)
        trainer.train()
        assert_same(outcome(trainer)["weights"], start, 0)
        assert trainer.accelerator.scaler.get_scale() == 2.0**37
        assert trainer.lr_scheduler.last_epoch == 0

    on_ranks(2, job)


def test_stepping_in_backward_and_offload(tmp_path):
    args = {"max_grad_norm": 0}
    stock = alone(lambda: trained(tmp_path, args=args))

    def job():
        ours = trained(tmp_path, {"step_in_backward": True}, args=args)
        assert_same(ours["weights"], stock["weights"])
        assert_same(trained(tmp_path, {"offload": "cpu"}, args=args), stock)

    on_ranks(2, job)


class Peak(hf.TrainerCallback):
    """The most bytes that the optimizer reports after any batch, or that gradients really hold."""

    def __init__(self):
        self.bytes = {}

    def on_substep_end(self, args, state, control, model, optimizer, **_):
        whole = [p.grad for p in model.parameters() if type(p.grad) is torch.Tensor]
        now = optimizer.stats() | {"whole_gradients": sum(grad.nbytes for grad in whole)}
        self.bytes = {name: max(value, self.bytes.get(name, 0)) for name, value in now.items()}
        assert all(p.grad is None for p in model.parameters() if not p.requires_grad)

    on_pre_optimizer_step = on_optimizer_step = on_substep_end


def wide():
    """So that padding is a small part of every bucket."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 192, "intermediate_size": 400, "num_attention_heads": 4}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=37, num_hidden_layers=2, **sizes))


@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_memory_under_accumulation_and_lora(tmp_path, tensor_parallel):
    def peak(model, stage):
        watcher, options = Peak(), {"stage": stage, "tensor_parallel": tensor_parallel}
        args = {"max_steps": 1, "gradient_accumulation_steps": 2, "optim": "adamw_torch"}
        build(tmp_path, options, model=lambda: model, args=args, callbacks=[watcher]).train()
        return watcher.bytes

    def job():
        base = sum(param.nbytes for param in wide().parameters())
        for stage in (2, 3) if tensor_parallel == 1 else ():
            with case(stage):
                assert peak(wide(), stage)["whole_gradients"] == 0
        for stage in 1, 2, 3:
            model = lora(wide(), r=4)
            adapter = sum(param.nbytes for param in model.parameters() if param.requires_grad)
            held = peak(model, stage)
            with case((stage, held, base, adapter)):
                assert adapter < base / 20
                assert 0 < held["state_bytes"] < 2.1 * adapter / sw.init().data_size
                assert held["gradient_bytes"] < 2 * adapter
                assert held["master_bytes"] == 0
                own = sum(sw.local_shard(param).nbytes for param in model.parameters())
                assert (own < 0.6 * base) == (stage == 3 or tensor_parallel == 2)

    on_ranks(2, job, tensor_parallel=tensor_parallel)


def test_a_deepspeed_configuration(tmp_path):
    args = {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4, "adam_beta1": 0.8}
    args |= {"gradient_accumulation_steps": 2, "max_grad_norm": 0.5, "warmup_steps": 2}
    args |= {"num_train_epochs": 2}
    stock = alone(lambda: trained(tmp_path, args=args))
    (path := tmp_path / "ds_config.json").write_text(json.dumps(TEMPLATE))

    def job():
        as_before = args | {"kind": TrainingArguments, "deepspeed": str(path), "optim": "sgd"}
        trainer = build(tmp_path, {}, args=as_before)
        trainer.train()
        assert_same(outcome(trainer), stock)
        assert not sw.is_sharded(trainer.model.lm_head.weight)

        params = WARM_UP | {"total_num_steps": "auto", "warmup_type": "linear"}
        config = TEMPLATE | {"scheduler": {"type": "WarmupDecayLR", "params": params}}
        trainer = build(tmp_path, {"deepspeed": config}, args=args | {"fp16": True})
        trainer.train()
        rates = [log["learning_rate"] for log in outcome(trainer)["logged"]]
        assert rates == pytest.approx([0, 0, 5e-4, 1e-3])  # DeepSpeed's are one step late
        assert trainer.model.lm_head.weight.dtype == torch.float16
        assert trainer.accelerator.scaler.get_scale() == 16

        for options, message in [
            ({"deepspeed": TEMPLATE | {"train_batch_size": 7}}, "train_batch_size is 7, but .* 6"),
            ({"deepspeed": TEMPLATE, "stage": 3}, "stage=3.*stage=2"),
            ({"deepspeed": {"gradient_cliping": 1}}, "gradient_clipping"),
            ({"deepspeed": TEMPLATE, "optimizer_cls_and_kwargs": (torch.optim.SGD, {})}, "its own"),
        ]:
            with pytest.raises(sw.ShardwiseError, match=message):
                build(tmp_path, options)

    on_ranks(2, job)


def test_conflicting_arguments_are_refused_by_name(tmp_path):
    def job():
        for name, args, options in [
            ("fsdp", {"fsdp": True}, {}),
            ("auto_find_batch_size", {"auto_find_batch_size": True}, {}),
            ("save_on_each_node", {"save_on_each_node": True}, {}),
            ("bf16_full_eval", {"bf16_full_eval": True}, {}),
            ("split_batches", {"accelerator_config": {"split_batches": True}}, {}),
            ("lomo", {"optim": "lomo"}, {}),
            ("max_grad_norm", {}, {"step_in_backward": True}),
            ("stage", {}, {"stage": 4}),
        ]:
            with pytest.raises(sw.ShardwiseError, match=name):
                build(tmp_path, options, args=args)
        os.chdir(tmp_path)
        with pytest.raises(sw.ShardwiseError, match="URL as output_dir"):
            build("memory://bucket/run", {})
        model = llama()
        sharded = sw.shard(model, torch.optim.SGD(model.parameters()))
        with pytest.raises(sw.ShardwiseError, match="sharded already, so stage"):
            build(tmp_path, {"stage": 2}, model=lambda: model, optimizers=(sharded, None))
        with pytest.raises(TypeError, match="stages"):
            build(tmp_path, {"stages": 2})

    alone(job)


def test_steps_that_cannot_be_weighed_are_reported(tmp_path, caplog):
    class Own(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

        def training_step(self, model, inputs, num_items_in_batch=None):
            (loss := self.compute_loss(model, inputs)).backward()
            return loss.detach()

    short_and_long = [dict.fromkeys(["input_ids", "labels"], torch.arange(1, n)) for n in (4, 9)]

    def job():
        given = {"args": {"per_device_train_batch_size": 1}, "train_dataset": short_and_long}
        trained(tmp_path, {}, **given)
        quiet = caplog.text
        trained(tmp_path, {}, kinds=(None, Own), **given)
        return quiet, caplog.text

    quiet, said = on_ranks(2, job)[0]
    for remedy in "num_items_in_batch", "accelerator.backward":
        assert remedy not in quiet
        assert said.count(remedy) == 1


def test_a_subclass_can_move_a_teacher(tmp_path):
    def job():
        trainer, teacher = build(tmp_path, {}), llama()
        trainer._move_model_to_device(teacher, torch.device("meta"))
        return teacher.device.type

    assert alone(job) == "meta"


def test_a_version_without_a_needed_method_is_named(monkeypatch):
    monkeypatch.delattr(hf.Trainer, "_run_epoch")
    monkeypatch.setattr(hf.Trainer, "_save_checkpoint", lambda self, folder: None)
    message = rf"transformers {hf.__version__} .*_run_epoch, Trainer._save_checkpoint"
    with pytest.raises(sw.ShardwiseError, match=message):
        Trainer(llama())


def test_the_optimizer_is_the_sharded_one(tmp_path):
    class Reading(hf.TrainerCallback):
        def on_step_end(self, args, state, control, optimizer, **_):
            assert isinstance(optimizer, sw.ShardedOptimizer)
            if state.is_world_process_zero:  # it holds this rank's shards, and needs no other
                optimizer.state_dict()

    def job():
        trainer = build(tmp_path, {"stage": 2}, args={"optim": "adamw_torch"})
        trainer.add_callback(Reading)
        trainer.train()
        optimizer = trainer.optimizer
        assert repr(optimizer).startswith("ShardedOptimizer(")
        before = optimizer.stats()
        optimizer.load_state_dict(optimizer.state_dict())
        assert optimizer.stats()["bytes_sent"] == before["bytes_sent"]
        sw.save(tmp_path / "own", trainer.model, optimizer)
        sw.load(tmp_path / "own", trainer.model, optimizer)
        trainer.train()
        assert trainer.optimizer is optimizer

    on_ranks(2, job)
