import pytest
import torch
from torch import nn


@pytest.fixture(scope="package", autouse=True)
def warm_compiler():
    """The first compilation imports much; pay once, and not in every rank."""
    with torch.no_grad():  # autograd may start threads, which a fork would lose
        torch.compile(nn.Sequential(nn.Linear(1, 1)), backend="aot_eager")(torch.ones(1))
