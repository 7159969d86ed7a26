"""Ranks that skip a layer of experts, or have finished, still serve the others."""

from functools import partial

import pytest
import torch
from torch import nn

import shardwise as sw
from tests.experts.models import ByHand, check, loss_of, on_ranks, pair
from tests.experts.test_composition import checkpointed, mixtral, with_lora
from tests.support.sampling import EVERYTHING
from tests.support.training import assert_same_weights


def skipping(world):
    def loss(model, rank, step):
        return loss_of(model, rank, step, skipped=[rank] if step != 1 else ())

    cases = (3, "stacked"), (1, "stacked"), (2, "listed"), (3, "looped")
    for stage, kind in cases if EVERYTHING else cases[:1]:
        check(world, partial(ByHand, kind), steps=3, loss=loss, stage=stage, recompute=stage == 3)


def joining(world):
    """The last rank has one batch, and the others two."""
    for stage, make in (
        (1, mixtral),
        (3, partial(with_lora, "GptOss")),
        (2, partial(ByHand, "listed")),
    ):
        model, optimizer, plain, plain_optimizer = pair(make, stage=stage)
        with optimizer.join():
            for step in range(1 if world.rank == world.size - 1 else 2):
                loss_of(model, world.rank, step).backward()
                optimizer.step()
                optimizer.zero_grad()
        for step in range(2):
            sum(loss_of(plain, r, step) / world.size for r in range(world.size - step)).backward()
            plain_optimizer.step()
            plain_optimizer.zero_grad()
        assert_same_weights(model, plain, 1e-5)


def without_backward(world):
    """Rank 0 runs forward with the others, and then drops its loss."""

    def loss(model, rank, step):
        value = loss_of(model, rank, step)
        return value if rank else value.detach().requires_grad_()

    check(world, mixtral, loss=loss, stage=2)
    check(world, partial(with_lora, "Qwen3Moe"), loss=loss, recompute=True, steps=1)
    check(world, partial(checkpointed, True), loss=loss, steps=1)


class WithTower(ByHand):
    def __init__(self):
        super().__init__()
        self.tower = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, input_ids, labels, has_image=False):
        image = torch.ones(3)
        for block in self.tower if has_image else ():
            image = block(image)
        loss = super().forward(input_ids, labels)["loss"]
        for block in self.tower if has_image else ():
            image = block(image)
        return {"loss": loss + image.square().mean()}


def other_modules(world):
    """A rank that is only delayed is waited for, so each token travels once."""

    def loss(model, rank, step):
        return loss_of(model, rank, step, has_image=rank == step % 2)

    model, *_ = check(world, WithTower, steps=4, loss=loss)
    assert vars(model.layers[0].experts)["forward"]._serial == 4


def evaluating_alone(world):
    model, _, plain, _ = pair(mixtral, stage=2)
    with torch.no_grad():
        for step in range(2 * world.rank):
            torch.testing.assert_close(loss_of(model, 0, step), loss_of(plain, 0, step))
    sw.full_state_dict(model)


JOBS = [skipping, joining, without_backward, other_modules, evaluating_alone]


@pytest.mark.parametrize(
    ("size", "transport", "jobs"), [(2, "gloo", JOBS), (4, "simulated", JOBS)][: 1 + EVERYTHING]
)
def test_ranks_on_different_paths(size, transport, jobs):
    on_ranks(lambda world: [job(world) for job in jobs], size, transport, expert_parallel=2)
