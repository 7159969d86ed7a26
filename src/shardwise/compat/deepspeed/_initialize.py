"""The calls with which a DeepSpeed script starts."""

import argparse
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from shardwise import ShardedOptimizer, init, shard
from shardwise import _adapter_api as api
from shardwise._adapter_api import ArgumentError, current_mesh, ignore, warn_once
from shardwise.compat.deepspeed._config import Config
from shardwise.compat.deepspeed._engine import DeepSpeedEngine, require_dataset
from shardwise.compat.deepspeed._source import ConfigSource

_USUAL_PORT = 29500


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[..., Optimizer] | None = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = _USUAL_PORT,
    mpu: object = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: ConfigSource | None = None,
    mesh_param: object = None,
    config_params: ConfigSource | None = None,
) -> tuple[DeepSpeedEngine, ShardedOptimizer | None, DataLoader[Any] | None, Any]:
    """Shard `model` as the configuration says. Every rank calls it.

    Args:
        args: Parsed arguments, whose `deepspeed_config` may stand for `config`.
        optimizer: An optimizer, or a function of the parameters. It overrides the configuration's.
        model_parameters: The parameters or groups to train; by default all.
        training_data: A dataset, for which a loader of this rank's micro-batches is made.
        lr_scheduler: A scheduler, or a function of the optimizer. It overrides the configuration's.
        config: A dict, or the path of a JSON file. `config_params` is its old name.

    Returns:
        The engine, the optimizer, the loader and the scheduler; None for those that there are not.
    """
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    mesh = current_mesh()
    with api.failing_together(mesh.all, "initialize"):
        if not isinstance(model, nn.Module) or isinstance(model, DeepSpeedEngine):
            raise ArgumentError(f"Pass your nn.Module as model=, not a {type(model).__name__}.")
        if mpu is not None or mesh_param is not None:
            raise ArgumentError(
                "mpu and mesh_param are not supported. For tensor parallelism, call "
                "shardwise.init(tensor_parallel=N) and shardwise.tensor_parallel(model) first."
            )
        if training_data is not None:
            require_dataset(training_data)
        settings = Config(_source(args, config_params if config is None else config))
        settings.require_filled()
        facts = [
            ("the batch sizes", str(settings.batch_sizes(mesh.world.data_size))),
            ("gradient_clipping", str(settings["gradient_clipping"])),
        ]
        options = settings.shard_options()
        params = model.parameters() if model_parameters is None else model_parameters
        plain = _optimizer(settings, optimizer, list(params))
        scheduler = _scheduler(settings, lr_scheduler, plain)
    api.require_same(mesh.all, "configuration", facts, "Give every rank the same configuration.")
    settings.report_ignored()
    if plain is None:  # there is no state to offload
        options = api.without_offload(options)
    engine = DeepSpeedEngine(model, settings, shard(model, plain, **options), plain, scheduler)
    engine.collate_fn = collate_fn
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    if hasattr(args, "local_rank"):
        args.local_rank = engine.local_rank
    return engine, engine.optimizer, engine.training_dataloader, scheduler


def _source(args: object, config: ConfigSource | None) -> ConfigSource:
    in_args = getattr(args, "deepspeed_config", None) or getattr(args, "deepscale_config", None)
    if config is not None and in_args not in (None, config):
        raise ArgumentError("There is both a config= and an args.deepspeed_config. Give only one.")
    if (source := in_args if config is None else config) is None:
        raise ArgumentError(
            "There is no configuration. Pass config=, or args= with --deepspeed_config."
        )
    return source


def _optimizer(settings: Config, given: Any, params: list[Any]) -> Optimizer | None:
    if given is None:
        return settings.optimizer(params)
    if "optimizer.type" in settings:
        warn_once("The optimizer given to initialize() overrides the configuration's.")
    optimizer = given(params) if callable(given) and not isinstance(given, Optimizer) else given
    if not isinstance(optimizer, Optimizer):
        raise ArgumentError(
            "optimizer must be a torch optimizer or a function that returns one; this gives a "
            f"{type(optimizer).__name__}."
        )
    return optimizer


def _scheduler(settings: Config, given: Any, optimizer: Optimizer | None) -> Any:
    if optimizer is None:
        if given is not None:
            raise ArgumentError("lr_scheduler needs an optimizer. Pass that as optimizer= too.")
        return None
    if given is None:
        return settings.scheduler(optimizer)
    if "scheduler.type" in settings:
        warn_once("The lr_scheduler given to initialize() overrides the configuration's.")
    is_factory = isinstance(given, type) or (callable(given) and not hasattr(given, "step"))
    scheduler = given(optimizer) if is_factory else given
    if not hasattr(scheduler, "step"):
        raise ArgumentError(
            "lr_scheduler must have step(), or be a function that returns a scheduler; this gives "
            f"a {type(scheduler).__name__}."
        )
    return scheduler


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = _USUAL_PORT,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """`shardwise.init`. The backend follows the device, and a launcher's port comes first."""
    if not dist.is_initialized():
        if dist_init_required is False:
            raise ArgumentError(
                "dist_init_required is False, but there is no process group. Leave it at None."
            )
        if init_method not in (None, "env://") or world_size != -1:
            dist.init_process_group(None, init_method, timeout, world_size, rank)
        elif distributed_port != _USUAL_PORT:
            os.environ.setdefault("MASTER_PORT", str(distributed_port))
    init() if timeout is None else init(timeout=timeout.total_seconds())
    port = int(os.environ.get("MASTER_PORT") or _USUAL_PORT)
    ignore(
        "The DeepSpeed adapter",
        dist_backend=dist_backend is not None and dist_backend not in dist.get_backend_config(),
        auto_mpi_discovery=not auto_mpi_discovery and api.current_task() is not None,
        distributed_port=distributed_port not in (_USUAL_PORT, port),
    )


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add `--deepspeed_config`, the flag `--deepspeed`, and their old names."""
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="a flag for the script's own use")
    group.add_argument("--deepspeed_config", metavar="FILE", help="the JSON configuration")
    group.add_argument("--deepscale", action="store_true", help=argparse.SUPPRESS)
    group.add_argument("--deepscale_config", help=argparse.SUPPRESS)
    return parser
