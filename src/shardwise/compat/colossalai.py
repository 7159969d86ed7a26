"""ColossalAI's tensor interface of 2022, over Shardwise's split parameters."""

import contextlib
import enum
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from shardwise import ShardwiseError, init
from shardwise import _adapter_api as api
from shardwise._adapter_api import ArgumentError, current_mesh, ignore

__all__ = [
    "ColoInitContext",
    "ColoParameter",
    "ColoTensor",
    "ColossalaiOptimizer",
    "ComputePattern",
    "ComputeSpec",
    "ProcessGroup",
    "ShardSpec",
    "get_current_device",
    "launch",
]

# The modules whose code reads the gradients for these optimizers.
_NOT_ELEMENTWISE = {
    getattr(torch.optim, name).step.__module__ for name in ("Adafactor", "LBFGS", "Muon")
}


@dataclass(frozen=True, kw_only=True)
class ProcessGroup:
    """Each `tp_degree` neighbouring ranks split tensors together. Every rank makes it."""

    tp_degree: int = 1

    def __post_init__(self) -> None:
        if self.tp_degree != 1:
            current_mesh().tensor(self.tp_degree)

    def tp_process_group(self) -> dist.ProcessGroup:
        return current_mesh().tensor(self.tp_degree).process_group

    def tp_local_rank(self) -> int:
        return dist.get_rank() % self.tp_degree if dist.is_initialized() else 0

    def tp_world_size(self) -> int:
        return self.tp_degree


class ComputePattern(enum.Enum):
    TP1D = 0


@dataclass(frozen=True)
class ComputeSpec:
    compute_pattern: ComputePattern


@dataclass(frozen=True)
class ShardSpec:
    dims: Sequence[int]
    num_partitions: Sequence[int]


class ColoTensor(Tensor):
    __torch_function__ = api.no_torch_function

    def is_model_data(self) -> bool:
        return isinstance(self, ColoParameter)


class ColoParameter(ColoTensor, nn.Parameter):
    process_group = ProcessGroup()

    def set_process_group(self, pg: ProcessGroup) -> None:
        if not isinstance(pg, ProcessGroup):
            raise ArgumentError(f"set_process_group() takes a ProcessGroup, not {pg!r}.")
        if api.any_split([self]) and pg != self.process_group:
            raise ShardwiseError(
                "This parameter is split over another group. Call set_process_group() first, and "
                "set_tensor_spec() after it."
            )
        self.process_group = pg

    def set_tensor_spec(
        self, dist_spec: ShardSpec, compute_spec: ComputeSpec | None = None
    ) -> None:
        """Split the parameter over its process group. Every rank of that calls it."""
        ranks = self.process_group.tp_world_size()
        is_spec = isinstance(dist_spec, ShardSpec) and len(dist_spec.dims) == 1
        if not is_spec or list(dist_spec.num_partitions) != [ranks]:
            raise ArgumentError(
                f"This parameter's process group has tp_degree={ranks}, so it takes "
                f"ShardSpec([dim], [{ranks}]), not {dist_spec!r}. Call set_process_group() first."
            )
        # A tied weight may be named twice.
        api.split_again(self, dist_spec.dims[0], ranks, _SplitColoParameter, ColoParameter)


def _local_between_passes(name: str) -> Any:
    whole = getattr(api.SplitParameter, name)

    def read(self: api.SplitParameter) -> Any:
        reader = sys._getframe(1).f_globals.get("__name__", "")
        # Clipping needs the norm of the whole tensor.
        if api.in_forward_or_backward() or reader == nn.utils.clip_grad.__name__:
            return whole.__get__(self)
        if reader in _NOT_ELEMENTWISE and self.sharding.group.size > 1:
            api.warn_at_user_line(
                ("ColoParameter", reader),
                "This optimizer's update depends on whole tensors, and it sees only this rank's "
                "part of a split ColoParameter, so the result is not that of one process. Use an "
                "element-wise optimizer, or shardwise.split and shardwise.shard.",
            )
        return getattr(self.local_tensor, name)

    def write(self: api.SplitParameter, value: Any) -> None:
        if not api.in_forward_or_backward():
            setattr(self.local_tensor, name, value)
            self.follow_local()
        else:
            whole.__set__(self, value)

    return property(read, write)


class _SplitColoParameter(api.SplitParameter, ColoParameter):
    """The whole tensor in forward and backward, and this rank's local tensor between them."""

    data = _local_between_passes("data")
    grad = _local_between_passes("grad")
    register_hook = _local_between_passes("register_hook")

    @classmethod
    @api.never_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        differentiates = func in (torch.autograd.grad, torch.autograd.backward)
        if api.in_forward_or_backward() or differentiates:
            result = super().__torch_function__(func, types, args, kwargs)
            if func is torch.autograd.grad and not api.in_forward_or_backward():
                return api.map_only(api.SplitTensor, lambda grad: grad.local_tensor, result)
            return result
        args, kwargs = api.map_only(cls, lambda param: param.local_tensor, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = super().__deepcopy__(memo)
        vars(twin)["process_group"] = self.process_group
        return twin


@contextlib.contextmanager
def ColoInitContext(
    lazy_memory_allocate: bool = False, device: torch.device | str | int | None = None
) -> Iterator[None]:
    """Makes each new parameter a `ColoParameter`, and moves it to `device` when the block ends."""
    ignore("ColoInitContext", lazy_memory_allocate=lazy_memory_allocate)
    modules: dict[nn.Module, None] = {}

    def convert(module: nn.Module, _name: str, tensor: Tensor | None) -> None:
        modules[module] = None
        if type(tensor) is nn.Parameter:
            api.set_class(tensor, ColoParameter)

    with (
        module_hooks.register_module_parameter_registration_hook(convert),
        module_hooks.register_module_buffer_registration_hook(convert),
    ):
        yield
    for module in list(modules):
        for name, param in module.named_parameters(recurse=False):
            convert(module, name, param)  # some loaders bypass registration
        tensors = (*module.parameters(), *module.buffers())
        if device is not None and not any(each.is_meta for each in tensors):
            module.to(device)


def launch(
    config: Mapping[str, Any] | None,
    rank: int,
    world_size: int,
    host: str,
    port: int,
    backend: str = "nccl",
    local_rank: int | None = None,
    seed: int = 1024,
    verbose: bool = True,
) -> None:
    """Connect the ranks and seed them alike. Without an accelerator, the backend is Gloo."""
    _require_plain(config)
    device = get_current_device()
    if device.type == "cpu" or backend == "gloo":
        ignore("launch", backend=backend != "gloo")
        backend = "gloo"
    else:
        backend = f"cpu:gloo,{device.type}:{backend}"
    if device.type != "cpu":
        index = rank % torch.accelerator.device_count() if local_rank is None else local_rank
        device = torch.device(device.type, index)
    if not dist.is_initialized():
        address = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
        dist.init_process_group(backend, address, rank=rank, world_size=world_size)
    elif (dist.get_rank(), dist.get_world_size()) != (rank, world_size):
        raise ArgumentError(
            f"This process is rank {dist.get_rank()} of {dist.get_world_size()} already. "
            "Call launch() once, before anything else that joins the ranks."
        )
    init(device=device)
    current_mesh().tensor(1)  # now, so that one rank alone can ask a new parameter for its group
    torch.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


def _require_plain(config: object) -> None:
    """One-dimensional tensor parallelism may be announced; `ProcessGroup` decides its size."""
    parallel = config.get("parallel", {}) if isinstance(config, Mapping) else {}
    if config and not (
        isinstance(config, Mapping)
        and set(config) == {"parallel"}
        and set(parallel) <= {"tensor"}
        and parallel.get("tensor", {}).get("mode") in (None, "1d")
    ):
        raise ArgumentError(
            f"launch() cannot honour config={config!r}. Pass config={{}}, and choose the size of "
            "the tensor-parallel group with ProcessGroup(tp_degree=...)."
        )


def get_current_device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


class ColossalaiOptimizer(torch.optim.Optimizer):
    """Delegates to the optimizer that it is given."""

    def __init__(self, optim: torch.optim.Optimizer) -> None:
        self.optim = optim

    def __getattr__(self, name: str) -> Any:
        if name == "optim":
            raise AttributeError(name)
        return getattr(self.optim, name)

    def __getstate__(self) -> dict[str, Any]:
        return {"optim": self.optim}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        return self.optim.step(*args, **kwargs)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optim.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def backward(self, loss: Tensor) -> None:
        loss.backward()
