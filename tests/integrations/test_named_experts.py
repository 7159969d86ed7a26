"""`experts=` divides a user's own experts in every integration."""

import lightning as L
import torch
from torch.utils.data import DataLoader

import shardwise as sw
from shardwise.integrations.accelerate import Accelerator
from tests.experts.models import WORDS, ByHand
from tests.integrations import lightning_jobs, trainers

ROWS = torch.randint(3, WORDS, (2, 5), generator=torch.Generator().manual_seed(0))
OPTIONS = {"expert_parallel": 2, "experts": "experts", "stage": 2}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def loss(model, ids):
    return model(ids, labels=ids)["loss"]


def weights(model):
    assert all(map(sw.is_sharded, model.layers[0].experts.parameters()))
    return dict(sw.full_state_dict(model))


def of_one_process():
    model = ByHand("listed")
    loss(model, ROWS).backward()
    sgd(model).step()
    return dict(model.state_dict())


def test_the_accelerator_and_the_trainer(tmp_path):
    def job():
        accelerator, model = Accelerator(**OPTIONS), ByHand("listed")
        model, optimizer, loader = accelerator.prepare(model, sgd(model), DataLoader(ROWS))
        accelerator.backward(loss(model, *loader))
        optimizer.step()
        first = weights(model)

        trainer = trainers.build(
            tmp_path,
            OPTIONS,
            model=lambda: ByHand("listed"),
            args={"per_device_train_batch_size": 1, "max_grad_norm": 0},
            train_dataset=[{"input_ids": row, "labels": row} for row in ROWS],
            data_collator=None,
        )
        trainer.train()
        trainers.assert_same([first, weights(trainer.model)], [of_one_process()] * 2)

    trainers.on_ranks(2, job)


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = ByHand("listed")

    def training_step(self, batch):
        return loss(self.net, batch)

    def validation_step(self, batch):
        self.log("loss", loss(self.net, batch), sync_dist=True)

    def configure_optimizers(self):
        return sgd(self)


def test_lightning():
    def job():
        launch, module = lightning_jobs.Launch(2, **OPTIONS), Module()
        launch.trainer(max_epochs=1).fit(module, DataLoader(ROWS), DataLoader(ROWS))
        trainers.assert_same(weights(module.net), of_one_process())

    lightning_jobs.on_ranks(2, job)
