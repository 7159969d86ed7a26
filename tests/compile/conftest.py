import pytest
import torch

from tests.compile.models import Block, Counting
from tests.support.training import INPUTS


@pytest.fixture(scope="package", autouse=True)
def warm_compiler():
    """The first forward and backward graphs import much; pay once, and not in every rank."""
    torch.compile(Block(), backend=Counting())(torch.ones(1, INPUTS)).sum().backward()
    torch.compiler.reset()
