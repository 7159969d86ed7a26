"""ColossalAI's parameters, and the specifications by which they are split."""

import contextlib
import enum
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from shardwise._comm.world import current_mesh
from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._layout.ownership import Ownership
from shardwise._log import warn_at_user_line
from shardwise._params.splitting import require_splittable, split_as
from shardwise._tensor import calls
from shardwise._tensor.parameter import SplitParameter, make_whole, split_of
from shardwise._tensor.planning import checked_dim
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import Function, SplitTensor
from shardwise._torch.autograd import in_backward, never_compiled
from shardwise._torch.subclasses import set_class
from shardwise._torch.tensors import map_only, no_torch_function
from shardwise.compat._arguments import ignore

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
    __torch_function__ = no_torch_function

    def is_model_data(self) -> bool:
        return isinstance(self, ColoParameter)


class ColoParameter(ColoTensor, nn.Parameter):
    process_group = ProcessGroup()

    def set_process_group(self, pg: ProcessGroup) -> None:
        if not isinstance(pg, ProcessGroup):
            raise ArgumentError(f"set_process_group() takes a ProcessGroup, not {pg!r}.")
        if split_of(self) and pg != self.process_group:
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
        dim = checked_dim(self, dist_spec.dims[0], "The parameter")
        if isinstance(self, SplitParameter):  # a tied weight may be named twice
            make_whole(self)
        set_class(self, nn.Parameter)
        try:
            require_splittable(self, "The parameter")
            how = Split(
                current_mesh().tensor(ranks), dim, Ownership.chunked(self.shape[dim], ranks)
            )
            split_as(self, how, _SplitColoParameter)
        finally:
            if not split_of(self):
                set_class(self, ColoParameter)


def _shows_part() -> bool:
    return not calls.running() and not in_backward()


def _part_outside_passes(name: str) -> Any:
    whole = getattr(SplitParameter, name)

    def read(self: SplitParameter) -> Any:
        reader = sys._getframe(1).f_globals.get("__name__", "")
        if not _shows_part() or reader == nn.utils.clip_grad.__name__:  # a norm needs all parts
            return whole.__get__(self)
        if reader in _NOT_ELEMENTWISE and self.sharding.group.size > 1:
            warn_at_user_line(
                ("ColoParameter", reader),
                "This optimizer's update depends on whole tensors, and it sees only this rank's "
                "part of a split ColoParameter, so the result is not that of one process. Use an "
                "element-wise optimizer, or shardwise.split and shardwise.shard.",
            )
        return getattr(self.part, name)

    def write(self: SplitParameter, value: Any) -> None:
        if _shows_part():
            setattr(self.part, name, value)
            self.follow_part()
        else:
            whole.__set__(self, value)

    return property(read, write)


class _SplitColoParameter(SplitParameter, ColoParameter):
    """The whole tensor in forward and backward, and this rank's part between them."""

    data = _part_outside_passes("data")
    grad = _part_outside_passes("grad")
    register_hook = _part_outside_passes("register_hook")

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Function, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        differentiates = func in (torch.autograd.grad, torch.autograd.backward)
        if not _shows_part() or differentiates:
            result = super().__torch_function__(func, types, args, kwargs)
            if func is torch.autograd.grad and _shows_part():
                return map_only(SplitTensor, lambda grad: grad.part, result)
            return result
        args, kwargs = map_only(cls, lambda param: param.part, (args, kwargs or {}))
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
            set_class(tensor, ColoParameter)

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
