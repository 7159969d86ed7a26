"""What the Trainer reports and gathers when the ranks' batches differ, and badly divided data."""

import math

import pytest
from torch.utils.data import DataLoader, DistributedSampler

import shardwise as sw
from shardwise.integrations.transformers import Trainer
from tests.integrations.trainers import GLOBAL_BATCH, Stream, alone, build, collate, on_ranks, texts
from tests.support.checks import record_warnings


class Gathering:
    def compute_loss(self, model, inputs, *args, **kwargs):
        lengths = inputs["attention_mask"].sum(1)
        self.seen += self.accelerator.gather_for_metrics(lengths).tolist()
        return super().compute_loss(model, inputs, *args, **kwargs)


def test_the_final_loss_and_gathered_metrics_are_those_of_one_process(tmp_path):
    kinds = None, type("Own", (Gathering, Trainer), {})
    args = {"logging_steps": 9, "gradient_accumulation_steps": 4, "max_steps": 1}
    args |= {"train_sampling_strategy": "sequential"}

    def run(options):
        loss = build(tmp_path, options, args=args).train().metrics["train_loss"]
        # The stock method cuts every micro-batch of an epoch's last step, so it is no oracle.
        for data in (texts(), Stream(texts())) if options else ():
            # transformers 5.17 never takes a step within which a stream ends.
            fitting = {"gradient_accumulation_steps": math.ceil(len(texts()) / GLOBAL_BATCH)}
            own = args | fitting if isinstance(data, Stream) else args
            trainer = build(tmp_path, options, args=own, kinds=kinds, train_dataset=data)
            trainer.seen = []
            trainer.train()
            assert trainer.seen == [len(sample["input_ids"]) for sample in texts()]
        return loss

    assert on_ranks(2, lambda: run({"stage": 2})) == pytest.approx([alone(lambda: run(None))] * 2)


def test_a_loader_that_is_divided_twice_or_never_gets_a_warning(tmp_path):
    def job():
        said = record_warnings()

        def warnings(data, divided, prepared):
            trainer = build(tmp_path, {"stage": 2}, args={"max_steps": 1})
            sampler = DistributedSampler(data) if divided else None
            loader = DataLoader(data, 3, sampler=sampler, collate_fn=collate)
            prepare = trainer.accelerator.prepare if prepared else lambda same: same
            trainer.get_train_dataloader = lambda: prepare(loader)
            said.clear()
            trainer.train()
            return " ".join(said)

        correct = (texts(), True, False), (texts(), False, True)
        assert not any(warnings(*each) for each in correct)
        assert not warnings(texts(seed=sw.init().rank), False, False)
        return warnings(texts(), True, True), warnings(texts(), False, False)

    twice, never = on_ranks(2, job)[0]
    assert "divides it again" in twice
    assert "seen 2 times an epoch" in never
