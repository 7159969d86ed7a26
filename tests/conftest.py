"""Keep the pytest process safe and cheap to fork, and away from the network."""

import contextlib
import gc
import os
import types

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # see Note [A parent without CUDA]

import pytest
import torch
import torch._dynamo  # optimizers import it on first use; pay once, not in every rank

from tests.gpu import selection
from tests.support import cards, devices, forking, sampling

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# A fork inherits a thread pool without its threads and hangs in its first parallel operator.
torch.set_num_threads(1)
# Every `torch.manual_seed` would format pytest's deep stack for each of these.
for backend in torch.cuda, torch.xpu, torch.mtia:
    backend.traceback = types.SimpleNamespace(format_stack=list)
# Gloo's thread spins while a sender holds the connection's lock. With more ranks than cores it
# wakes on the sender's core, and does so for a whole time slice. Batch threads never preempt.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests that can on CUDA devices")
    parser.addoption("--simulated", action="store_true", help="run them on the simulated device")


def for_gpus(config):
    return config.getoption("--gpu") or config.getoption("--simulated")


def pytest_configure(config):
    if config.getoption("--gpu"):
        devices.use_cards()
        devices.forbid_training_here()
        cards.choose_backend()
    else:
        devices.hide_cards()
        devices.simulating = config.getoption("--simulated")


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--gpu"):
        terminalreporter.write_line(cards.choose_backend())
    elif config.getoption("--simulated"):
        terminalreporter.write_line("Ranks ran on the simulated device, over its own backend.")


def pytest_ignore_collect(collection_path, config):
    """Not even imported, since a GPU machine may lack their packages. A named file is collected."""
    if for_gpus(config) and collection_path.is_file():
        return not selection.is_selected(collection_path)
    return None


def pytest_generate_tests(metafunc):
    if not for_gpus(metafunc.config) and selection.is_repeated(metafunc.definition.path):
        places = [pytest.param(False, id=pytest.HIDDEN_PARAM), pytest.param(True, id="simulated")]
        metafunc.parametrize("repeated", places, indirect=True)


@pytest.hookimpl(tryfirst=True)  # before -k, which must not change the sample
def pytest_collection_modifyitems(config, items):
    if not for_gpus(config):
        items[:] = selection.with_sampled_repeats(items)
        if not sampling.EVERYTHING:
            items[:] = sampling.with_transports_in_turn(items)
        return
    for item in items:
        if reason := selection.reason_to_skip(item):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The cycle collector would take a quarter of the time of the imports."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # extension modules report frozen objects as leaks at exit


@pytest.fixture(autouse=True)
def repeated(request):
    """Wider fixtures come before it, so their checkpoints and oracles are those of CPU ranks."""
    if getattr(request, "param", False):
        request.getfixturevalue("simulated_ranks")


@pytest.fixture
def simulated_ranks(monkeypatch):
    """Puts every rank that the test starts on the simulated device, whatever its transport."""
    if not devices.cards:
        devices.require_simulator()
        monkeypatch.setattr(devices, "simulating", True)


@pytest.fixture(scope="session", autouse=True)
def cheap_forks(request):
    forking.do_what_each_rank_would()
    if len(request.session.items) >= 50:
        forking.use_huge_pages()
