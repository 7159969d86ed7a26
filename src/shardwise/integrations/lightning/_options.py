"""What both strategies share in setting up: their options, `init`, `shard` and the launcher."""

import contextlib
import difflib
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise import ShardwiseError, init, shard, sharded_init
from shardwise import _adapter_api as api
from shardwise._adapter_api import ArgumentError

_OF_LIGHTNING = (
    "accelerator",
    "parallel_devices",
    "cluster_environment",
    "checkpoint_io",
    "process_group_backend",
)


class Options:
    def __init__(
        self, stage: int, state_dict_type: str, given: dict[str, Any], precision_name: str
    ) -> None:
        """`precision_name` is the keyword by which the base strategy takes its plug-in."""
        api.check_stage(stage)
        if state_dict_type not in ("full", "sharded"):
            raise ArgumentError(
                f"state_dict_type must be 'full' or 'sharded', not {state_dict_type!r}."
            )
        self.stage, self.saves_folders = stage, state_dict_type == "sharded"
        self._has_split = False
        rest = dict(given)
        self._experts = rest.pop("experts", None)
        of_base, of_shard = [*_OF_LIGHTNING, precision_name], api.SHARD_OPTIONS
        of_init = [name for name in api.INIT_OPTIONS if name != "device"]
        self.for_lightning, self._for_init = api.take(of_base, rest), api.take(of_init, rest)
        self._for_shard = api.take(of_shard, rest) | {"stage": stage}
        if rest:
            name = next(iter(rest))
            known = [*of_shard, *of_init, "experts", "state_dict_type", *of_base]
            close = difflib.get_close_matches(name, known, n=1)
            remedy = f"Did you mean {close[0]}?" if close else f"It has {', '.join(known)}."
            raise ArgumentError(f"The strategy has no option {name}. {remedy}")
        if isinstance(timeout := self._for_init.get("timeout"), timedelta):
            self._for_init["timeout"] = timeout = timeout.total_seconds()
        if isinstance(timeout, int | float):
            self.for_lightning["timeout"] = timedelta(seconds=timeout)

    def init_world(self, device: torch.device, ranks: int) -> None:
        """Adopt the process group that Lightning has made, or has found."""
        world = init(device=device, **self._for_init)
        if world.size != ranks:
            raise ShardwiseError(
                f"Lightning expects {ranks} ranks, but this process is already one of "
                f"{world.size}. Make devices times num_nodes the number of ranks. If Lightning "
                "starts them, call nothing of Shardwise before it has: build a large model in "
                "configure_model() or under fabric.init_module()."
            )

    def construction(self) -> contextlib.AbstractContextManager[None]:
        return sharded_init() if self.stage == 3 else contextlib.nullcontext()

    def split(self, model: nn.Module) -> None:
        """Apply each kind of parallelism that is asked for, unless the user has."""
        is_first, self._has_split = not self._has_split, True  # a second model may well be small
        api.split_over_mesh([model], _example_inputs, is_first, _traceable_parts, self._experts)

    def shard(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Calls on the optimizers then reach the sharded one, so Lightning can keep them."""
        if optimizers:
            shard(model, list(optimizers), **self._for_shard)
        else:
            api.shard_for_evaluation(model, api.without_offload(self._for_shard))


def sampler_options() -> dict[str, Any]:
    world = init()
    return {"num_replicas": world.data_size, "rank": world.data_rank}


def _example_inputs(module: nn.Module) -> object:
    """Lightning converts `example_input_array` before it uses it. So must we."""
    like = next((param for param in module.parameters() if param.is_floating_point()), None)
    inputs = getattr(module, "example_input_array", None)
    if like is None:
        return inputs
    device, dtype = like.device, like.dtype
    return api.map_only(
        Tensor, lambda each: each.to(device, dtype if each.is_floating_point() else None), inputs
    )


def _traceable_parts(model: nn.Module) -> list[nn.Module]:
    """A step may call these, and never the model's own `forward`."""
    if parts := _outermost_traceable(model):
        return parts
    raise ArgumentError(
        f"The inputs of {type(model).__name__} are not known. Give it an example_input_array, or "
        "call shardwise.tensor_parallel(...) or shardwise.context_parallel(...) yourself: in the "
        "setup() or configure_model() hook, or before fabric.setup()."
    )


def _outermost_traceable(module: nn.Module) -> list[nn.Module]:
    if api.has_example_inputs(module):
        return [module]
    inside = (each for child in module.children() for each in _outermost_traceable(child))
    return list(dict.fromkeys(inside))


class _TaskEnvironment(TorchElasticEnvironment):
    def __init__(self, task: api.Task) -> None:
        if "LOCAL_RANK" not in os.environ:
            raise ShardwiseError(
                f"Lightning needs a task's rank within its host, which this {task.launcher} does "
                "not give. Set LOCAL_RANK in every task, or launch with torchrun."
            )
        self._node = task.rank // (task.local_size or 1)

    def node_rank(self) -> int:
        return self._node


class FindsTasks:
    """Makes a strategy see `mpirun` and `srun` tasks that Lightning would take for whole jobs."""

    _environment: ClusterEnvironment | None = None

    @property
    def cluster_environment(self) -> ClusterEnvironment | None:
        return self._environment

    @cluster_environment.setter
    def cluster_environment(self, environment: ClusterEnvironment | None) -> None:
        self._environment = environment
        if (task := api.current_task()) is None or task.size == 1:
            return
        # It sees MPI only with mpi4py, and in an allocation takes mpirun's daemons for the tasks.
        mistaken = type(environment) is SLURMEnvironment and task.launcher != "srun"
        if mistaken or type(environment) is LightningEnvironment:
            api.adopt_task()
            if os.environ["WORLD_SIZE"] != "1":
                self._environment = _TaskEnvironment(task)
