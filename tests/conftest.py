"""Keep the pytest process safe and cheap to fork, and away from the network."""

import gc
import os

import pytest
import torch
import torch._dynamo  # optimizers import it on first use; pay once, not in every rank

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# A fork inherits a thread pool without its threads and hangs in its first parallel operator.
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def freeze_imports():
    """Collections in a fork would otherwise touch, and so copy, every imported object."""
    gc.freeze()
    yield
    gc.unfreeze()  # extension modules report frozen objects as leaks at exit
