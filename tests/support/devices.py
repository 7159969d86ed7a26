"""Puts the ranks of the ordinary tests on an accelerator: the simulated one, or GPUs.

Note [A parent without CUDA]
A fork cannot use CUDA once its parent has touched the driver, and any `backward()` or optimizer
step does that, even on CPU tensors. So without `--gpu` the cards are hidden, and with it the pytest
process computes nothing: a test finds its oracle inside the ranks, on their device.
"""

import contextlib
import functools
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_map_only

import shardwise as sw
from shardwise._comm.mesh import Mesh
from tests import simulated

cards = 0  # that ranks compute on
simulating = False  # whether all ranks compute on the simulated device
nccl_shares_cards = True  # see Note [NCCL on one card]
kind = "cpu"  # the type of this process's device
_placement = None  # in a rank on an accelerator


def hide_cards():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def use_cards():
    global cards
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # the tolerances are those of fp32
    if not (cards := torch.cuda.device_count()):
        raise pytest.UsageError(
            f"--gpu needs a CUDA device, and torch {torch.__version__} sees none. "
            "--simulated runs the same tests on a simulated one."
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


def prepare(transport):
    """In the pytest process, so that ranks do not spend their time limit on compiling."""
    if _simulates(transport):
        require_simulator()
        _constants()


def require_simulator():
    try:
        simulated.library()
    except simulated.NoCompilerError as error:
        pytest.skip(str(error))
    simulated.load()


def _simulates(transport):
    return not cards and (simulating or transport == "simulated")


def is_over_gloo(size, transport=None):
    return bool(cards) and (transport == "gloo" or (size > cards and not nccl_shares_cards))


def _card(index):
    return torch.device("cuda", index)


def enter_rank(rank, size, transport):
    """From here on `sw.init` joins on this rank's device, where the test's tensors are made too."""
    global _placement, kind
    if _simulates(transport):
        simulated.install()
        device = torch.device(simulated.DEVICE, rank)
    elif cards:
        device = _card(rank % cards)
    else:
        return
    over_gloo, init = is_over_gloo(size, transport), sw.init
    if 0 < cards < size:
        os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_NET": "Socket"}

    def join(**options):
        if dist.is_initialized() and not options:
            return init()
        if Mesh.live() and options.keys() <= {"context_parallel", "expert_parallel"}:
            return init(**options)  # a script that a test runs in a world of its own making
        if over_gloo and not dist.is_initialized():
            dist.init_process_group("gloo")
        return init(**options | {"device": device, "shared_memory": False})

    sw.init, kind = join, device.type
    torch.accelerator.set_device_index(device.index)
    _move_constants(device)
    _placement = _Placement(device).__enter__()
    # `full_state_dict` is on the host, and the oracle is not.
    torch.testing.assert_close = functools.partial(torch.testing.assert_close, check_device=False)


@contextlib.contextmanager
def refusing_waits():
    """In a rank: what makes the host wait for the device raises."""
    if not cards:
        with simulated.refusing_waits():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def stop_placing():
    """From here on this rank's new tensors are on the host, as in a user's program."""
    if _placement and _placement.device:
        _placement.device = None
        _placement.__exit__(None, None, None)


# Torch caches the set, and `from_pretrained` replaces `linspace` while it runs. So ask first.
_device._device_constructors()


class _Placement(TorchFunctionMode):
    """Like `torch.set_default_device`, but only for tests and models. Shardwise and the optimizers
    get the host, as they would from a user, so a missing `device=` shows."""

    CALLERS = (
        *("tests.", "torch.nn.", "transformers.models."),
        *("transformers.modeling_rope_utils", "transformers.pytorch_utils"),
    )

    def __init__(self, device):
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if (
            func not in _device._device_constructors()  # the compiler knows this call
            or kwargs.get("device") is not None
            or _device.CURRENT_DEVICE is not None
            or not sys._getframe(1).f_globals.get("__name__", "").startswith(self.CALLERS)
        ):
            return func(*args, **kwargs)
        if (generator := kwargs.get("generator")) and generator.device.type == "cpu":
            drawn = func(*args, **kwargs)
            return drawn.detach().to(self.device).requires_grad_(drawn.requires_grad)
        return func(*args, **kwargs | {"device": self.device})


def _move_constants(device):
    for module, name in _constants():
        setattr(module, name, getattr(module, name).to(device))


def _constants():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("tests.")]
    return [(module, name) for module in modules for name in _tensors_in(module)]


@functools.cache  # a rank that searched would copy every page that it touches
def _tensors_in(module):
    return [name for name, value in vars(module).items() if torch.is_tensor(value)]


def for_the_parent(result):
    """Unpickling an accelerator's tensor would start the accelerator."""
    if not _placement:
        return result
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), result)


def patience(timeout):
    """Each rank starts CUDA, loads kernels and may compile one."""
    return 4 * timeout if cards else timeout
