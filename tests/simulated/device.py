"""Loads the compiled device, and gives it the Python half that torch expects of an accelerator."""

import contextlib
import ctypes
import functools
import os
import types

import torch
import torch.distributed as dist

from tests.simulated import build, kernels, libraries
from tests.simulated.backend import BACKEND, DEVICE, ProcessGroup


@functools.cache
def load():
    """The library does nothing until `install`. Loading it takes 0.1 s, which a parent can spare
    each of its ranks."""
    return ctypes.CDLL(str(build.library()))


@functools.cache
def install():
    """For the rest of this process, which can then no longer fork ranks."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.ones((), device="cpu", requires_grad=True).backward()  # see _start_autograd_threads
    native = load()
    torch.utils.rename_privateuse1_backend(DEVICE)
    native.start(int(os.environ.get("SIMULATED_DEVICES", 8)))
    torch._register_device_module(DEVICE, _device_module())
    torch.utils.generate_methods_for_privateuse1_backend()
    kernels.register(native)
    dist.Backend.register_backend(BACKEND, ProcessGroup, devices=[DEVICE])
    dist.Backend.default_device_backend_map[DEVICE] = BACKEND
    _start_autograd_threads()
    libraries.introduce_device()


def _start_autograd_threads():
    """Autograd counts the devices once, at the first backward pass. In a forked rank that may have
    been the parent's. So `install` makes sure that it is past, and has them counted again."""
    torch.set_num_threads(torch.get_num_threads())  # or they race to renew a forked thread pool
    engine = ctypes.CDLL(str(build.TORCH_LIBRARY))
    find = engine._ZN5torch8autograd6Engine18get_default_engineEv
    find.restype = ctypes.c_void_p
    engine._ZN5torch8autograd6Engine20start_device_threadsEv(ctypes.c_void_p(find()))
    # A thread that starts reads the environment, and crashes if this one sets a variable meanwhile.
    for index in range(load().device_count()):
        torch.ones((), device=torch.device(DEVICE, index), requires_grad=True).backward()


def host_waits():
    """How often this process has done something at which CUDA would wait for the device."""
    return load().host_waits()


@contextlib.contextmanager
def refusing_waits():
    """Raises at such a wait, like `torch.cuda.set_sync_debug_mode("error")`."""
    load().refuse_waits(True)
    try:
        yield
    finally:
        load().refuse_waits(False)


def _device_module():
    """`torch.sim`, with the names of `torch.cuda`."""
    accelerator, generator = torch.accelerator, torch.ops.sim.default_generator()

    def index_of(device):
        return device if isinstance(device, int) else torch.device(device).index

    module = types.ModuleType(f"torch.{DEVICE}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        _lazy_init=lambda: None,
        device_count=load().device_count,
        current_device=accelerator.current_device_index,
        set_device=accelerator.set_device_index,
        device=lambda device: accelerator.device_index(index_of(device)),
        synchronize=accelerator.synchronize,
        Event=functools.partial(torch.Event, DEVICE),
        Stream=functools.partial(torch.Stream, DEVICE),
        current_stream=accelerator.current_stream,
        stream=contextlib.nullcontext,
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        is_bf16_supported=lambda: True,
        empty_cache=accelerator.empty_cache,
        memory_allocated=accelerator.memory_allocated,
        max_memory_allocated=accelerator.max_memory_allocated,
        reset_peak_memory_stats=accelerator.reset_peak_memory_stats,
    )
    return module
