"""Logits that have no memory crash nothing that wants it, and hold none that they should not."""

import gc
import io
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack

from shardwise._activations.logits.sums import GradientSums
from tests.activations.logits import batch, cross_entropy
from tests.activations.test_chunked_loss_operators import pair
from tests.params.checks import case
from tests.support.ranks import run_ranks


def as_data(logits):
    other = torch.zeros(2)
    other.data = logits
    return other


def saved(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def gathered(logits):
    dist.all_gather(parts := [torch.empty_like(logits)], logits.contiguous())
    return parts[0]


EXPORTS = {
    "data": as_data,
    "saved": saved,
    "gathered": gathered,
    "pointer": lambda x: x.data_ptr() and x.clone(),
    "numpy": lambda x: torch.tensor(x.cpu().numpy()),
    "dlpack": lambda x: torch.from_dlpack(x.cpu()).to(x.device),
}


def test_what_takes_their_memory_works_or_raises():
    def job(_world):
        (plain, model, _), (ids, _) = pair(stage=3), batch(0)
        for name, export in EXPORTS.items():
            with case(name):
                torch.testing.assert_close(export(model(ids).detach()[1:]), plain(ids)[1:])
        logits = model(ids)
        other = as_data(logits)
        with torch.no_grad():
            other.mul_(2)
        torch.testing.assert_close(logits.clone(), 2 * plain(ids))
        with pytest.raises(RuntimeError, match="data pointer"):
            to_dlpack(model(ids).detach())
        model(ids).mean().backward()
        assert as_data(model.head.bias.grad).shape == plain.head.bias.shape

    run_ranks(1, job, transport="gloo")


def test_what_stays_alive():
    def job(world):
        (_, model, _), (ids, labels) = pair(stage=2), batch(0)
        leaf = model(ids).detach().requires_grad_()
        cross_entropy(leaf, labels).backward()
        built = weakref.ref(leaf.store.built)
        del leaf
        assert built() is None

        def piece(states, targets):
            return cross_entropy(model.head(states), targets)

        for _ in range(2):  # one weight gradient waits, however many losses there are
            pieces = zip(model.hidden(ids), labels, strict=True)
            loss = sum(checkpoint(piece, *each, use_reentrant=False) for each in pieces)
            assert sum(type(each) is GradientSums for each in gc.get_objects()) == 1
            loss.backward()

        with torch.no_grad(), torch.autocast(world.device.type, torch.bfloat16):
            assert type(model(ids[:, -1:])) is torch.Tensor  # and holds no cast of the weight

    run_ranks(1, job, transport="gloo")
