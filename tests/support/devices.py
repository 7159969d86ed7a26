"""Puts the ranks of the ordinary tests on GPUs, under `pytest --gpu`.

Note [A parent without CUDA]
A fork cannot use CUDA once its parent has touched the driver, and any `backward()` or optimizer
step does that, even on CPU tensors. So without `--gpu` the cards are hidden, and with it the pytest
process computes nothing: a test finds its oracle inside the ranks, on their device.
"""

import functools
import os
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

import shardwise as sw
from shardwise._comm.group import Group

cards = 0  # that ranks compute on
rehearsing = False  # CPU ranks take the accelerator's path, with Gloo for its backend


def hide_cards():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def use_cards():
    global cards
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # the tolerances are those of fp32
    if not (cards := torch.cuda.device_count()):
        raise pytest.UsageError(
            f"--gpu needs a CUDA device, and torch {torch.__version__} sees none. "
            "--rehearse-gpu runs the same tests on CPU ranks."
        )


def forbid_training_here():
    """See Note [A parent without CUDA]. One such test would fail all that follow."""
    parent = os.getpid()

    def check(*_):
        if os.getpid() == parent:
            pytest.skip("it trains in the pytest process, whose forks could then not use CUDA")

    def guarded(function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            check()
            return function(*args, **kwargs)

        return call

    register_optimizer_step_pre_hook(check)
    torch.autograd._engine_run_backward = guarded(torch.autograd._engine_run_backward)


def enter_rank(rank, size, transport):
    """From here on `sw.init` joins on this rank's card, where new tensors are made too.

    NCCL refuses two ranks on one card, so ranks that outnumber the cards share them over Gloo.
    """
    if not cards and not rehearsing:
        return
    device = torch.device("cuda", rank % cards) if cards else torch.device("cpu")
    over_gloo, init = transport == "gloo" or size > cards, sw.init

    def join(**options):
        if dist.is_initialized() and not options:
            return init()
        if over_gloo and not dist.is_initialized():
            dist.init_process_group("gloo")
        return init(**options | {"device": device, "shared_memory": False})

    sw.init = join
    if cards:
        torch.cuda.set_device(device)
    else:
        Group._transport = _as_on_an_accelerator
    torch.set_default_device(device)
    _move_constants(device)
    for name in "rand", "randn", "randint", "randperm":
        setattr(torch, name, _taking_host_generators(getattr(torch, name), device))
    # `full_state_dict` is on the host, and the oracle is not.
    torch.testing.assert_close = functools.partial(torch.testing.assert_close, check_device=False)


def _move_constants(device):
    for name, module in list(sys.modules.items()):
        if name.startswith("tests."):
            found = vars(module)
            found |= {key: each.to(device) for key, each in found.items() if torch.is_tensor(each)}


def _as_on_an_accelerator(group, _tensor):
    """A background save has only host tensors, and must stay out of the backend's order."""
    trains = threading.current_thread() is threading.main_thread()
    return group._accelerator if trains else group._host


def _taking_host_generators(draw, device):
    def drawn(*args, **kwargs):
        generator = kwargs.get("generator")
        if generator is None or generator.device.type != "cpu" or "device" in kwargs:
            return draw(*args, **kwargs)
        return draw(*args, **kwargs, device="cpu").to(device)

    return drawn


def for_the_parent(result):
    """Unpickling a CUDA tensor would start CUDA."""
    if not cards and not rehearsing:
        return result
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), result)


def patience(timeout):
    """Each rank starts CUDA, loads kernels and may compile one."""
    return 4 * timeout if cards else timeout
