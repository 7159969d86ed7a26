"""Tiny models and data for the Trainer, and the stock one in one process that it must match."""

import peft
import pytest
import torch
import torch.distributed.checkpoint  # here, and not in every rank that saves
import transformers as hf
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset

import shardwise as sw
from shardwise.integrations.transformers import Trainer
from tests.support import devices
from tests.support.ranks import run_ranks

VOCABULARY, GLOBAL_BATCH = 37, 6
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 24, "intermediate_size": 19}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 3}
AXES = "tensor_parallel", "context_parallel", "expert_parallel"
COMPARED = ("loss", "grad_norm", "learning_rate", "eval_loss", "eval_mean", "eval_rows")
# Imported here, and not in every rank.
LLAMA, MIXTRAL, BERT, T5 = (
    hf.LlamaForCausalLM,
    hf.MixtralForCausalLM,
    hf.BertForSequenceClassification,
    hf.T5ForConditionalGeneration,
)


def llama(**options):
    torch.manual_seed(0)
    return LLAMA(hf.LlamaConfig(**SIZES, pad_token_id=0, **options))


def mixtral(**options):
    torch.manual_seed(0)
    experts = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 20} | options
    return MIXTRAL(hf.MixtralConfig(**SIZES | experts, num_key_value_heads=3, pad_token_id=0))


def bert():
    """It accepts `num_items_in_batch` and ignores it."""
    torch.manual_seed(0)
    return BERT(hf.BertConfig(**SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0))


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 19, "num_layers": 1, "num_heads": 3}
    return T5(
        hf.T5Config(vocab_size=VOCABULARY, **sizes, dropout_rate=0.0, decoder_start_token_id=0)
    )


def lora(base=None, **options):
    options = {"r": 3, "target_modules": "all-linear", "init_lora_weights": False} | options
    options.setdefault("lora_alpha", 0.5)  # more would swamp the base, and amplify rounding
    base = base or llama(tie_word_embeddings=True)
    torch.manual_seed(1)
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def texts(count=13, seed=0, classes=False):
    """Of different lengths. With 13, an epoch has three batches, the last of one sample."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 9, (count,), generator=generator).tolist()
    rows = [torch.randint(2, VOCABULARY, (length,), generator=generator) for length in lengths]
    return [{"input_ids": row, "labels": row[0] % 2 if classes else row} for row in rows]


def collate(samples):
    ids = pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    labels = [sample["labels"] for sample in samples]
    labels = pad_sequence(labels, True, -100) if labels[0].dim() else torch.stack(labels)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def metrics(prediction):
    logits, labels = prediction.predictions, prediction.label_ids
    logits = logits[0] if isinstance(logits, tuple) else logits
    return {"mean": logits[labels != -100].mean(), "rows": len(logits)}


def arguments(folder, data_size=1, kind=hf.TrainingArguments, **changes):
    """SGD by default: unlike Adam, it shows a gradient that is wrong by a factor."""
    options = {
        "per_device_train_batch_size": GLOBAL_BATCH // data_size,
        "per_device_eval_batch_size": GLOBAL_BATCH // data_size,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": devices.kind == "cpu",
        "disable_tqdm": True,
    }
    return kind(str(folder), **options | changes)


def build(folder, options=None, *, model=llama, args=None, kinds=(hf.Trainer, Trainer), **given):
    """Our Trainer, or without `options` the stock one."""
    data_size = 1
    if options is not None:
        data_size = sw.init(**{axis: options.get(axis, 1) for axis in AXES}).data_size
    given = {
        "model": model and model(),
        "args": arguments(folder, data_size, **args or {}),
        "data_collator": collate,
        "train_dataset": texts(),
        "eval_dataset": texts(8, seed=1),
        "compute_metrics": metrics,
    } | given
    trainer = kinds[options is not None](**given, **options or {})
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def outcome(trainer):
    logged = [
        {key: log[key] for key in COMPARED if key in log} for log in trainer.state.log_history
    ]
    is_ours = hasattr(trainer, "_shard_options")
    weights = sw.full_state_dict(trainer.model) if is_ours else trainer.model.state_dict()
    return {"logged": [each for each in logged if each], "weights": dict(weights)}


def trained(folder, options=None, resume=None, **given):
    trainer = build(folder, options, **given)
    trainer.train(resume_from_checkpoint=resume)
    return outcome(trainer)


def alone(job):
    """In a fork with no launcher, since accelerate keeps its state in the process."""

    def without_launcher(_rank):
        devices.stop_placing()
        with pytest.MonkeyPatch.context() as patch:
            for name in "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE":
                patch.delenv(name)
            return job()

    return run_ranks(1, without_launcher, transport=None, timeout=300)[0]


def on_ranks(size, job, **world):
    def joined(_rank):
        devices.stop_placing()
        if world:
            sw.init(**world)
        return job()

    return run_ranks(size, joined, transport=None, timeout=300)


def assert_same(ours, stock, tolerance=2e-5):
    torch.testing.assert_close(ours, stock, rtol=tolerance, atol=tolerance / 10)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class StopAt(hf.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step
