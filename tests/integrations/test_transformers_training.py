"""Our Trainer on several ranks against the stock one in one process, with the same global batch."""

import functools

import pytest
import torch
import transformers as hf
from torch.utils.data import DataLoader

import shardwise as sw
from shardwise.integrations.transformers import Trainer, TrainerMixin
from tests.integrations.trainers import (
    Stream,
    alone,
    assert_same,
    bert,
    build,
    collate,
    llama,
    lora,
    on_ranks,
    outcome,
    t5,
    texts,
    trained,
)
from tests.params.checks import case

EVALUATING = {"eval_strategy": "epoch", "gradient_accumulation_steps": 2}


class OwnMethods:
    """Overrides that never call `super()`, with a loss that is a mean over samples."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(input_ids=inputs["input_ids"])
        loss = outputs.logits[:, 1].square().mean()
        return (loss, outputs) if return_outputs else loss

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, inputs)
        self.accelerator.backward(loss)
        return loss.detach()

    def get_train_dataloader(self):
        size = self.args.train_batch_size
        return self.accelerator.prepare(DataLoader(self.train_dataset, size, collate_fn=collate))


class Plain(torch.nn.Module):
    """Not a model of transformers. Its loss is a mean over labels."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = torch.nn.Embedding(37, 8), torch.nn.Linear(8, 37)

    def forward(self, input_ids, labels, attention_mask):
        logits = self.head(self.table(input_ids))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


def summed_loss(outputs, labels, num_items_in_batch):
    return outputs.logits[labels != -100].square().sum() / num_items_in_batch


def mostly_unlabelled():
    """Some ranks get batches without a label."""
    return [
        sample | {"labels": sample["labels"].clone().fill_(-100)} if index % 6 > 1 else sample
        for index, sample in enumerate(texts())
    ]


def classifying(folder, options):
    data = {"train_dataset": texts(classes=True), "eval_dataset": texts(8, 1, classes=True)}
    return trained(folder, options, model=bert, args=EVALUATING, **data)


def with_own_optimizer(folder, options):
    """It leaves out a trainable weight, which still counts in the norm."""
    model = llama()
    optimizer = torch.optim.SGD(list(model.parameters())[1:], lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    trainer = build(folder, options, model=lambda: model, optimizers=(optimizer, scheduler))
    trainer.evaluate()
    trainer.train()
    return outcome(trainer)


def evaluating_then_training_twice(folder, options, **given):
    trainer = build(folder, options, args={"max_steps": 2}, **given)
    before, predicted = trainer.evaluate(), trainer.predict(texts(7, seed=2))
    trainer.train()
    trainer.train()
    trainer.evaluate()
    labels = torch.from_numpy(predicted.label_ids)
    logits = torch.from_numpy(predicted.predictions)[labels != -100]
    return outcome(trainer) | {"before": before["eval_loss"], "predicted": (labels, logits)}


def generating(folder, options):
    class Ours(TrainerMixin, hf.Seq2SeqTrainer):
        pass

    args = {"kind": hf.Seq2SeqTrainingArguments, "predict_with_generate": True}
    args |= {"generation_max_length": 6}
    kinds = hf.Seq2SeqTrainer, Ours
    trainer = build(folder, options, model=t5, args=args, kinds=kinds, compute_metrics=None)
    trainer.train()
    # Rows end at different times.
    predicted = trainer.predict(texts(7, seed=2), eos_token_id=list(range(0, 37, 2)))
    tokens = torch.from_numpy(predicted.predictions)
    return outcome(trainer) | {"tokens": tokens, "loss": predicted.metrics["test_loss"]}


def counting(folder, options):
    args = {"include_num_input_tokens_seen": "non_padding"}
    trainer = build(folder, options, args=args)
    trainer.train()
    return trainer.state.num_input_tokens_seen, trainer.get_total_train_batch_size(trainer.args)


def job(**given):
    return functools.partial(trained, **given)


# transformers has renamed it since 5.17.
IS_RENAMED = "activation_checkpointing" in hf.TrainingArguments.__dataclass_fields__
CHECKPOINTING = {"activation_checkpointing" if IS_RENAMED else "gradient_checkpointing": True}
CASES = {
    "accumulation": job(args=EVALUATING | {"num_train_epochs": 2}),
    "no clipping": job(args={"max_grad_norm": 0, "dataloader_drop_last": True}),
    "recomputation": job(args=CHECKPOINTING | {"max_steps": 2}),
    "lora": job(model=lora, args=EVALUATING | CHECKPOINTING),
    "smoothing": job(args={"label_smoothing_factor": 0.1}),
    "workers": job(args={"dataloader_num_workers": 1}),
    "loss function": job(args=EVALUATING, compute_loss_func=summed_loss),
    "unlabelled": job(
        args={"train_sampling_strategy": "sequential", "max_steps": 2},
        train_dataset=mostly_unlabelled(),
    ),
    "stream": job(
        args=EVALUATING | {"max_steps": 3},
        train_dataset=Stream(texts()),
        eval_dataset=Stream(texts(8, seed=1)),
    ),
    "subclass": job(
        args=EVALUATING,
        kinds=tuple(type("Own", (OwnMethods, base), {}) for base in (hf.Trainer, Trainer)),
    ),
    "plain module": job(model=Plain, args=EVALUATING),
    "classifier": classifying,
    "own optimizer": with_own_optimizer,
    "twice": evaluating_then_training_twice,
    "model_init": functools.partial(
        evaluating_then_training_twice, model=None, model_init=lambda: llama()
    ),
    "generation": generating,
    "counting": counting,
}
CORE = ["lora", "twice"]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return alone(lambda: {name: run(folder, None) for name, run in CASES.items()})


@pytest.mark.parametrize(
    ("ranks", "world", "stages", "names"),
    [
        (2, {}, [1, 2], [*CORE, "own optimizer"]),
        (3, {"shared_memory": False}, [3], ["accumulation", "generation", "stream"]),
        (2, {"tensor_parallel": 2}, [1], [*CORE, "generation", "workers", "plain module"]),
        (4, {"tensor_parallel": 2}, [3], ["lora", "stream", "counting"]),
        (2, {"replicas": 2}, [3], ["accumulation"]),
        (2, {}, [3], list(CASES)),
    ],
    ids=["stages 1 and 2", "gloo", "tensor parallel", "both", "replicas", "stage 3"],
)
def test_it_gives_the_results_of_one_process(stock, tmp_path, ranks, world, stages, names):
    def compare():
        for stage in stages:
            for name in names:
                with case((name, stage)):
                    assert_same(CASES[name](tmp_path, world | {"stage": stage}), stock[name])

    on_ranks(ranks, compare, **world)


def test_it_makes_the_world_itself(stock, tmp_path):
    """Also without `use_cpu`, where transformers takes each CPU rank for the only one."""

    def compare(use_cpu, data_size, **options):
        args = hf.TrainingArguments(
            tmp_path,
            use_cpu=use_cpu,
            per_device_eval_batch_size=6 // data_size,
            disable_tqdm=True,
        )
        trainer = Trainer(llama(), args, collate, eval_dataset=texts(8, seed=1), **options)
        assert_same(trainer.evaluate()["eval_loss"], stock["twice"]["before"])
        assert sw.is_sharded(trainer.model.lm_head.weight)
        return trainer.is_world_process_zero()

    assert on_ranks(2, lambda: compare(True, 1, tensor_parallel=2)) == [True, False]
    assert alone(lambda: compare(True, 1))
    if not torch.accelerator.is_available():
        assert on_ranks(2, lambda: compare(False, 2)) == [True, False]
