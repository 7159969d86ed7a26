"""Lightning's strategies with context and expert parallelism, against one device."""

import functools
import os
from unittest import mock

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import SumMetric

import shardwise as sw
from tests.experts.models import WORDS, family
from tests.integrations.lightning_jobs import Launch, Module, assert_close, on_ranks, outcomes
from tests.support import devices
from tests.support.training import sgd


def mixture():
    return family("Qwen3Moe").train()


class Language(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.rows = mixture(), SumMetric()

    def training_step(self, batch):
        return self.net(batch, labels=batch).loss

    def validation_step(self, batch):
        self.rows.update(len(batch))
        self.log("rows", self.rows)
        self.log("loss", self.training_step(batch), sync_dist=True)
        self.log("samples", float(len(batch)), sync_dist=True, reduce_fx="sum")

    def predict_step(self, batch):
        return self.net(batch).logits

    def configure_optimizers(self):
        return sgd(self.parameters())


def loader(launch):
    rows = torch.randint(1, WORDS, (8, 7), generator=torch.Generator().manual_seed(0))
    if launch.options:
        return DataLoader(rows, 4 // launch.data_ranks, shuffle=True)
    return DataLoader(rows, 4, sampler=DistributedSampler(rows, num_replicas=1, rank=0))


def with_trainer(launch):
    module, trainer = Language(), launch.trainer(max_epochs=1)
    trainer.fit(module, loader(launch), loader(launch))
    metrics = dict(trainer.callback_metrics)
    if launch.options:
        experts = sw.local_shard(module.net.model.layers[0].mlp.experts.down_proj)
        assert trainer.strategy.stats()["tokens_received"] and len(experts)
    predictions = trainer.predict(module, DataLoader(loader(launch).dataset[:3]))
    assert all(type(each) is torch.Tensor for each in predictions)
    total = trainer.strategy.reduce(sum(predictions).to(module.device), reduce_op="sum")
    return launch.weights(module), metrics, total


def with_fabric(launch):
    fabric, model, inputs = launch.fabric(), mixture(), []
    model.model.norm.register_forward_pre_hook(lambda _, args: inputs.append(type(args[0])))
    model, optimizer = fabric.setup(model, sgd(model.parameters()))
    for batch in fabric.setup_dataloaders(loader(launch)):
        fabric.backward(model(batch).logits.square().mean())
        optimizer.step()
        optimizer.zero_grad()
    assert (inputs[-1] is not torch.Tensor) == bool(launch.options)
    return launch.weights(model)


@functools.cache
def on_one_device(*cases):
    return outcomes(cases, [Launch()])[0][0]


@pytest.mark.parametrize("device", ["cpu", "simulated"])
def test_they_give_the_weights_and_metrics_of_one_device(device, request):
    cases = [with_trainer, with_fabric]
    expected = on_one_device(*cases)
    if device == "simulated":
        if devices.cards:
            pytest.skip("these jobs hide the cards")
        request.getfixturevalue("simulated_ranks")
    for (found,) in outcomes(cases, [Launch(4, context_parallel=2, expert_parallel=2)]):
        assert_close(found, expected)


def test_expert_parallel_ranks_may_have_different_numbers_of_batches_to_evaluate():
    def job():
        launch, rank = Launch(2, stage=2, expert_parallel=2), int(os.environ["RANK"])
        module, plain = Language().eval(), mixture().eval()
        trainer, rows = launch.trainer(use_distributed_sampler=False), loader(launch).dataset
        (metrics,) = trainer.validate(module, DataLoader(rows[: 1 + rank]), verbose=False)
        assert metrics["rows"] == 3
        with mock.patch.object(Language, "on_predict_batch_start", holds_only_its_experts):
            predictions = trainer.predict(module, DataLoader(rows[: 2 - rank]))
        assert_close(torch.cat(predictions), plain(rows[: 2 - rank]).logits)

    def holds_only_its_experts(module, *_):
        assert sw.is_sharded(module.net.model.layers[0].mlp.experts.down_proj)

    on_ranks(2, job)


@pytest.mark.parametrize("name", ["context_parallel", "expert_parallel"])
def test_a_model_that_cannot_be_split_unaided_is_refused(name):
    def job():
        launch = Launch(2, **{name: 2})
        with pytest.raises(sw.ShardwiseError, match=f"{name}=2 does not fit"):
            launch.trainer().fit(Module(), launch.loader())

    on_ranks(2, job)
