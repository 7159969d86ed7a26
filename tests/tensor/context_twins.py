"""A model with a split sequence beside its plain twin, for the tests of habits and hooks."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import shardwise as sw
from tests.support.sampling import EVERYTHING

close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)


@pytest.fixture(autouse=True)
def sampled(request):
    name = request.node.name
    if "simulated" in name and "hooks" not in name and not EVERYTHING:
        pytest.skip("set SHARDWISE_ALL_CASES, or pass --simulated")


def twins(plain):
    model = copy.deepcopy(plain)
    sw.context_parallel(model)
    return model, plain


def values(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(3, 7, 4, generator=generator, device="cpu").to(sw.init().device)


class Conditioned(nn.Module):
    """Pools the sequence into a whole vector, which then scales every token."""

    def __init__(self, norm=None):
        super().__init__()
        self.first, self.latent, self.last, self.head = (nn.Linear(4, 4) for _ in range(4))
        self.norm = norm or nn.Identity()

    def forward(self, tokens):
        tokens = self.norm(self.first(tokens).mT).mT.tanh()
        latent = self.latent(tokens.mean(1))
        tokens = self.last(tokens * latent.sigmoid()[:, None]).sin()
        return self.head(tokens.mean(1)), latent
