"""Lightning programs that run alike with our strategies and, as the oracle, on one device."""

import functools
import logging
import os
import warnings

import lightning as L
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import shardwise as sw
from shardwise.integrations.lightning import ShardwiseFabricStrategy, ShardwiseStrategy
from tests import simulated
from tests.support import devices
from tests.support.ranks import run_ranks
from tests.support.training import INPUTS, OUTPUTS, SMALL_BUCKET_MB, sgd, small_model

BATCH = 12  # of all ranks together


class Module(L.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.losses = small_model(seed), []

    def forward(self, inputs):
        return self.net(inputs)

    def loss(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.losses.append(self.trainer.strategy.reduce(loss.detach().clone()).item())
        return loss

    def validation_step(self, batch):
        self.log("loss", self.loss(batch), sync_dist=True)
        self.log("samples", float(len(batch[0])), sync_dist=True, reduce_fx="sum")

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0]) @ self.net[-1].weight  # a weight that is read outside its module

    def configure_optimizers(self):
        optimizer = sgd(self.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class OnDevice(CPUAccelerator):
    """The simulated one."""

    def setup_device(self, device):
        pass

    @staticmethod
    def get_parallel_devices(count):
        return [torch.device(simulated.DEVICE, index) for index in range(count)]


class Launch:
    """Makes Trainers and Fabrics. Without options for a strategy, they are the oracle's."""

    def __init__(self, ranks=1, **options):
        self.ranks, self.options = ranks, options
        self.data_ranks = (
            ranks // options.get("tensor_parallel", 1) // options.get("context_parallel", 1)
        )

    def _common(self, strategy):
        ours = strategy(bucket_mb=SMALL_BUCKET_MB, **self.options) if self.options else "auto"
        accelerator = OnDevice() if devices.kind == simulated.DEVICE else "cpu"
        return {"accelerator": accelerator, "devices": self.ranks, "strategy": ours}

    def trainer(self, **options):
        defaults = {
            "max_epochs": 2,
            "logger": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "enable_checkpointing": False,
            "num_sanity_val_steps": 0,
        }
        return L.Trainer(**self._common(ShardwiseStrategy), **defaults | options)

    def fabric(self, **options):
        fabric = L.Fabric(**self._common(ShardwiseFabricStrategy), **options)
        fabric.launch()
        return fabric

    def loader(self, samples=3 * BATCH):
        """Lightning deals one shuffled order to the ranks, so their batches add up to one."""
        generator = torch.Generator().manual_seed(1)
        widths = INPUTS, OUTPUTS
        data = TensorDataset(*(torch.randn(samples, each, generator=generator) for each in widths))
        if self.options:
            return DataLoader(data, BATCH // self.data_ranks, shuffle=True)
        return DataLoader(data, BATCH, sampler=DistributedSampler(data, num_replicas=1, rank=0))

    def weights(self, model):
        return dict(sw.full_state_dict(model) if self.options else model.state_dict())


ONE_DEVICE = (Launch(),)


def on_ranks(size, job, *args):
    """Run `job(*args)` on forked ranks, which Lightning finds as it would under torchrun."""

    def run(_rank):
        os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0", CUDA_VISIBLE_DEVICES="")
        warnings.simplefilter("ignore")
        logging.disable(logging.INFO)
        devices.stop_placing()  # Lightning moves the model and the batches
        return job(*args)

    return run_ranks(size, run, transport=None, timeout=300)


def outcomes(cases, launches):
    """Each case's result under each launch, from one set of ranks."""

    def attempt(case, launch):
        try:
            return case(launch)
        except Exception as error:
            raise AssertionError(f"{case.__name__} failed with {launch.options}") from error

    def job():
        return [{case.__name__: attempt(case, launch) for case in cases} for launch in launches]

    return on_ranks(launches[0].ranks, job)


assert_close = functools.partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)
_outcomes_once = functools.cache(outcomes)


def assert_like_one_device(case, cases, launches):
    """All `cases` run when the first is asked for."""
    ((expected,),) = _outcomes_once(cases, ONE_DEVICE)
    for by_launch in _outcomes_once(cases, launches):
        for found in by_launch:
            assert_close(found[case.__name__], expected[case.__name__])
