"""The Trainer and Lightning's strategies with `chunked_loss`, `recompute` and `memory`."""

import functools

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from tests.integrations import lightning_jobs, trainers
from tests.integrations.lightning_jobs import Launch
from tests.integrations.trainers import VOCABULARY, assert_same, llama, texts
from tests.params.checks import case
from tests.support.training import sgd

OPTIONS = {
    "chunked_loss": {"chunked_loss": True},
    "recompute": {"recompute": True},
    "memory": {"memory": "1GB"},
}


class Watch:
    """What happens in a model's training passes."""

    def __init__(self, model):
        self.passes = self.block_calls = self.saved_logits = 0
        model.register_forward_hook(self._after_pass)
        model.model.layers[0].self_attn.register_forward_pre_hook(self._in_block)

    def _after_pass(self, _model, _args, output):
        if output.loss is not None and output.loss.requires_grad:
            self.passes += 1
            self.saved_logits += "NllLoss" in str(nodes_behind(output.loss.grad_fn, depth=3))

    def _in_block(self, _module, _args):
        self.block_calls += torch.is_grad_enabled()

    def check(self, option):
        assert self.passes
        assert self.block_calls == self.passes * (2 if option == "recompute" else 1)
        assert self.saved_logits == self.passes * (option == "recompute")


def nodes_behind(node, depth):
    if node is None or not depth:
        return []
    return [node.name(), *(nodes_behind(each, depth - 1) for each, _ in node.next_functions)]


def with_trainer(folder, options):
    """Batches differ in length between the ranks, and the last of prediction leaves one idle."""
    watch = Watch(model := llama())
    trainer = trainers.build(folder, options, model=lambda: model, args={"eval_strategy": "epoch"})
    before = trainer.evaluate()["eval_mean"]
    trainer.train()
    predicted = trainer.predict(texts(7, seed=2))
    logits = torch.from_numpy(predicted.predictions[predicted.label_ids != -100])
    return watch, trainers.outcome(trainer) | {"before": before, "predicted": logits}


def test_the_trainer_trains_evaluates_and_predicts_alike(tmp_path):
    expected = trainers.alone(lambda: with_trainer(tmp_path, None)[1])

    def compare():
        for name, options in OPTIONS.items():
            with case(name):
                watch, found = with_trainer(tmp_path, options)
                assert_same(found, expected)
                watch.check(name)

    def with_a_split_vocabulary():
        options = {"tensor_parallel": 2, "chunked_loss": True, "recompute": True}
        assert_same(with_trainer(tmp_path, options)[1], expected)

    trainers.on_ranks(2, compare, shared_memory=False)
    trainers.on_ranks(2, with_a_split_vocabulary, tensor_parallel=2)


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = llama()

    def training_step(self, batch):
        return self.net(batch, labels=batch).loss

    def predict_step(self, batch):
        return {"logits": self.net(batch).logits}

    def configure_optimizers(self):
        return sgd(self.parameters())


def loader(launch):
    rows = torch.randint(1, VOCABULARY, (8, 5), generator=torch.Generator().manual_seed(0))
    if launch.options:
        return DataLoader(rows, 2, shuffle=True)
    return DataLoader(rows, 4, sampler=DistributedSampler(rows, num_replicas=1, rank=0))


def with_lightning(launch):
    """The predictions are first read after the weights have changed."""
    module, trainer = Module(), launch.trainer(max_epochs=1)
    watch = Watch(module.net)
    predictions = trainer.predict(module, DataLoader(loader(launch).dataset, 2))
    trainer.fit(module, loader(launch))
    total = sum(each["logits"].sum(0) for each in predictions)
    return watch, (launch.weights(module), trainer.strategy.reduce(total, reduce_op="sum"))


def with_fabric(launch):
    fabric, watch = launch.fabric(), Watch(model := llama())
    model, optimizer = fabric.setup(model, sgd(model.parameters()))
    for batch in fabric.setup_dataloaders(loader(launch)):
        fabric.backward(model(batch, labels=batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    return watch, launch.weights(model)


@pytest.mark.parametrize("job", [with_lightning, with_fabric])
def test_lightning_gives_the_results_of_one_device(job):
    [expected] = lightning_jobs.on_ranks(1, lambda: job(Launch())[1])
    launch = functools.partial(Launch, 2, shared_memory=False)

    def compare():
        for name, options in OPTIONS.items():
            with case(name):
                watch, found = job(launch(**options))
                lightning_jobs.assert_close(found, expected)
                watch.check(name)

    lightning_jobs.on_ranks(2, compare)
