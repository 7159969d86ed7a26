"""Names in `torch.distributed` that are private or were renamed."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store as Store
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from shardwise._errors import PlatformError


def _first_existing(*names: str) -> Any:
    for name in names:
        if hasattr(dist, name):
            return getattr(dist, name)
    raise PlatformError(
        f"torch {torch.__version__} has no torch.distributed.{names[0]} here. Shardwise needs an "
        "official build of torch 2.11 or later, on Linux or macOS. On Windows, use WSL 2."
    )


reduce_scatter = _first_existing("reduce_scatter_single", "reduce_scatter_tensor")
all_gather = _first_existing("all_gather_single", "all_gather_into_tensor")
LocalStore = _first_existing("HashStore")
PrefixStore = _first_existing("PrefixStore")
rendezvous = _first_existing("rendezvous")


def serves(group: dist.ProcessGroup, device_type: str) -> bool:
    """Whether `group` has a backend that was made for this kind of accelerator."""
    native = dist.get_default_backend_for_device(torch.device(device_type))
    return native in dist.get_backend_config(group)  # its plain name may be "undefined"


def backends_of(group: dist.ProcessGroup) -> list[Any]:
    """One for each kind of device that it serves."""
    return [group._get_backend(device) for device in group._device_types]


def store_of(group: dist.ProcessGroup) -> Store:
    return distributed_c10d._get_process_group_store(group)


class RankGrid:
    """A `DeviceMesh` of all ranks, without the process groups that torch would make for it.

    Those would ignore our timeout and connect every pair of ranks, and cost threads and sockets
    even along an axis of size one.
    """

    def __init__(self, device_type: str, sizes: dict[str, int]) -> None:
        """`sizes` has the outermost axis first. One size may be -1."""
        self.axes = tuple(sizes)
        with _real_tensors():
            ranks = torch.arange(dist.get_world_size(), device="cpu").view(*sizes.values())
            self._mesh = DeviceMesh(
                device_type, ranks, mesh_dim_names=self.axes, _init_backend=False
            )
        self._sizes = dict(zip(self.axes, self._mesh.shape, strict=True))
        self._own_ranks: dict[tuple[str, ...], tuple[int, ...]] = {}

    def spanning(self, axes: tuple[str, ...]) -> tuple[str, ...]:
        """Those of `axes` that have several ranks, outermost first."""
        if not self._sizes.keys() >= set(axes):
            raise ValueError(f"{axes!r} are not among the mesh's axes {self.axes}.")
        return tuple(axis for axis in self.axes if axis in axes and self._sizes[axis] > 1)

    def partition(self, axes: tuple[str, ...]) -> list[list[int]]:
        """All ranks, in groups whose ranks differ only along `axes`."""
        inner = [self.axes.index(axis) for axis in self.spanning(axes)]
        outer = [dim for dim in range(len(self.axes)) if dim not in inner]
        with _real_tensors():
            ranks = self._mesh.mesh.permute(*outer, *inner)
            return ranks.reshape(-1, ranks.shape[len(outer) :].numel()).tolist()

    def ranks(self, axes: tuple[str, ...]) -> tuple[int, ...]:
        """This rank's group in that partition."""
        if axes not in self._own_ranks:
            rank = dist.get_rank()
            self._own_ranks[axes] = next(tuple(g) for g in self.partition(axes) if rank in g)
        return self._own_ranks[axes]

    def with_groups(self, groups: list[dist.ProcessGroup]) -> DeviceMesh:
        """With this rank's process group along each axis. It does not communicate."""
        with _real_tensors():
            mesh = self._mesh
            return DeviceMesh.from_group(
                groups, mesh.device_type, mesh.mesh, mesh_dim_names=self.axes
            )


@contextlib.contextmanager
def _real_tensors() -> Iterator[None]:
    """The caller may be under a mode that fakes, places or counts tensors."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield
