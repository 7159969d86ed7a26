"""On an accelerator, ignored rows are skipped even if the host is far ahead of the loss."""

from unittest import mock

import torch
import torch.nn.functional as F

import shardwise as sw
from shardwise._activations.logits import counted
from tests.activations.logits import WORDS, Products, Tiny, cross_entropy
from tests.params.checks import case
from tests.support import devices
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_gradients, sgd


class WithLoss(Tiny):
    def forward(self, ids, targets, edit):
        return cross_entropy(super().forward(ids), edit(targets))


class Late(counted.HostCopy):
    def has_arrived(self):
        return self._event is None


def written(labels):
    labels = labels.clone()
    labels[:, :30] = 1
    return labels.contiguous()


# Whether the labels that the model was given bound those that count.
EDITS = {
    "as they are": (lambda labels: labels, True),
    "shifted": (lambda labels: F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous(), True),
    "padded with a class": (lambda labels: F.pad(labels, (0, 30), value=2)[..., 30:], False),
    "repeated": (lambda labels: labels[:, [-1] * 40], False),
    "written": (written, False),
    "replaced": (lambda labels: labels.clamp(min=0), False),
}


def test_labels_are_counted_while_the_blocks_run():
    def job(_world):
        ids = torch.randint(WORDS, (2, 40))
        labels = ids.masked_fill(torch.arange(40) < 35, -100)
        for name, (edit, skips) in EDITS.items():
            plain, model = WithLoss(), WithLoss()
            model.load_state_dict(plain.state_dict())
            wrapper = torch.nn.Sequential(model) if name == "shifted" else model  # never called
            sw.shard(wrapper, sgd(model.parameters()), stage=1, chunked_loss=True)
            plain(ids, labels, edit).backward()
            with case(name), mock.patch.object(counted, "HostCopy", Late):
                with Products() as products:
                    if skips:
                        with devices.refusing_waits():
                            loss = model(ids, labels, edit)
                    else:
                        loss = model(ids, targets=labels, edit=edit)
                loss.backward()
                assert products.rows == 3 * (10 if skips else 80)
                assert_same_gradients(model, plain, 1e-5)

    run_ranks(1, job, transport="simulated")
