"""`shard`: the entry point for a model and its optimizers."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, overload

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from shardwise._comm.agreement import failing_together
from shardwise._comm.world import current_mesh
from shardwise._engine.build import assemble
from shardwise._engine.engine import Engine
from shardwise._engine.optimizer import ShardedOptimizer, sharded_form
from shardwise._errors import ArgumentError
from shardwise._optim.swap import parameters
from shardwise._params import stock_accelerate
from shardwise._params.stage3.discovery import UnitChoice
from shardwise._settings import DEFAULT_BUCKET_MB, Settings, flag


class _NoSync:
    """`model.no_sync`. It keeps the engine alive, and does not follow the model into a copy."""

    def __init__(self, engine: Engine, optimizer: ShardedOptimizer | None) -> None:
        self._engine, self._optimizer = engine, optimizer

    def __call__(self) -> contextlib.AbstractContextManager[None]:
        return self._optimizer.no_sync() if self._optimizer else contextlib.nullcontext()

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return functools.partial, (contextlib.nullcontext,)


@overload
def shard(model: nn.Module, optimizer: None, **options: Any) -> None: ...
@overload
def shard(
    model: nn.Module, optimizer: Optimizer | Sequence[Optimizer], **options: Any
) -> ShardedOptimizer: ...
def shard(  # type: ignore[misc]
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None,
    *,
    stage: int = 3,
    compute_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    cast_inputs: bool = True,
    offload: str | None = None,
    offload_dir: str | os.PathLike[str] | None = None,
    step_in_backward: bool = False,
    units: UnitChoice | None = None,
    bucket_mb: float = DEFAULT_BUCKET_MB,
    chunked_loss: bool = False,
    recompute: bool | float = False,
    memory: int | str | None = None,
) -> ShardedOptimizer | None:
    """Shard a model in place, on this rank's device, and return the optimizer to step.

    Every rank calls it with the same model and options. Rank 0's weights and buffers win.

    Args:
        optimizer: One, a list of them, or None for a model that is not trained.
        stage: What is divided: optimizer state (1), also gradients (2), also weights (3).
        compute_dtype: The dtype of the weights that the model sees. Updates go to fp32 masters.
        reduce_dtype: The dtype in which gradients are summed and kept; by default at least fp32.
        cast_inputs: Whether the model's floating inputs are cast to `compute_dtype`. If not, only
            torch's own layers cast what reaches them.
        offload: Keep master weights and optimizer state in host memory ("cpu") or in files
            ("disk"), and update them on the host.
        offload_dir: The folder for those files, on a local disk. It is made if it is missing.
        step_in_backward: Update each bucket during backward, and keep no gradients.
        units: At stage 3, the modules that are gathered as one: modules, classes, names, or a
            function that says whether a module is one.
        bucket_mb: The most that one collective moves, in MiB, unless one parameter is larger.
            If it is left out, an accelerator takes larger buckets: a whole unit at stage 3.
        chunked_loss: Compute the output layer and its loss in chunks, without building the logits.
        recompute: Run the model's blocks again in backward instead of keeping their activations:
            all of them, or a share such as 0.5.
        memory: The most that this rank's tensors may take, such as "70GB". It turns on the chunked
            loss, and for each batch recomputes and offloads as few activations as fit.
    """
    mesh = current_mesh()
    device, group = mesh.world.device, mesh.sharding()
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers = [] if optimizer is None else optimizers
    under_ddp = isinstance(model, DistributedDataParallel)
    with failing_together(group, "shard"):
        _check_objects(model, optimizers, expected=optimizer is not None)
        is_foreign = trains_nothing_of(model, optimizers)  # type: ignore[arg-type]
        step_in_backward = flag("step_in_backward", step_in_backward)
        cast_inputs = flag("cast_inputs", cast_inputs)
        settings = Settings(
            stage,
            average_gradients=not under_ddp,
            compute_dtype=compute_dtype,
            reduce_dtype=reduce_dtype,
            cast_inputs=cast_inputs,
            step_in_backward=step_in_backward,
            bucket_mb=bucket_mb,
            prefer_fused=True,
            chunked_loss=flag("chunked_loss", chunked_loss),
            recompute=False if recompute is None else recompute,
            memory=memory,
            offload=offload,
            offload_dir=offload_dir,
        )
        settings.check()
        if offload is not None and not optimizers:
            raise ArgumentError(
                "offload moves master weights and optimizer state, and a model without an "
                "optimizer has neither. Leave it out."
            )
        if units is not None and stage != 3:
            raise ArgumentError(
                f"units= decides what stage 3 gathers; leave it out at stage {stage}."
            )
        if step_in_backward and not optimizers:
            raise ArgumentError("step_in_backward=True needs an optimizer.")
        if under_ddp and (stage != 1 or compute_dtype or reduce_dtype or step_in_backward):
            raise ArgumentError(
                "A model in a DDP wrapper can only be sharded at stage 1, with no other options. "
                "Pass the model without the wrapper: Shardwise averages the gradients itself."
            )
    engine = assemble(mesh, group, device, settings, optimizers, model, units)  # type: ignore[arg-type]
    stock_accelerate.install(mesh)
    if is_foreign:
        engine.checks.append(ForeignOptimizer(engine))
    sharded = ShardedOptimizer._of(engine) if optimizers else None
    if not under_ddp:
        vars(model)["no_sync"] = _NoSync(engine, sharded)
    return sharded


def _check_objects(model: object, optimizers: Sequence[object], expected: bool) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(
            f"shard(model, optimizer) takes an nn.Module first, not {type(model).__name__}."
        )
    if expected and not optimizers:
        raise ArgumentError(
            "The list of optimizers is empty. Pass None for a model that is not trained."
        )
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise ArgumentError(
                f"shard() takes optimizer objects, not {each!r}. Build the optimizer first."
            )
        if not hasattr(each, "param_groups"):
            raise ArgumentError(
                f"This {type(each).__name__} has no param_groups. Shard the optimizer inside it."
            )
        if sharded_form(each):
            raise ArgumentError(
                f"This {type(each).__name__} is already sharded. Call shard() once for each "
                "optimizer; for several models, pass an nn.ModuleList of them."
            )


_REMEDY = (
    "Build the optimizer from this model's parameters, after anything that replaces them. To train "
    "only weights outside the model, freeze it with model.requires_grad_(False)."
)


def trains_nothing_of(model: nn.Module, optimizers: list[Optimizer]) -> bool:
    """Whether the model could be trained, and is not. Raises for the optimizer of a copy.

    That is right for a learned prompt or a probe on top of the model, and otherwise a mix-up.
    """
    held = [param for optimizer in optimizers for param in parameters(optimizer)]
    own = list(model.parameters())
    trainable = [param for param in own if param.requires_grad]
    if not held or not trainable or set(own).intersection(held):
        return False
    if not any(map(nn.parameter.is_lazy, [*own, *held])):
        shapes = sorted(param.shape for param in held)
        if any(shapes == sorted(param.shape for param in each) for each in (own, trainable)):
            raise ArgumentError(
                f"The optimizer holds another model's parameters, and none of this one. {_REMEDY}"
            )
    return True


class ForeignOptimizer:
    """Raises at the first step if only the model has gradients."""

    def __init__(self, engine: Engine) -> None:
        self._engine: weakref.ref[Engine] | None = weakref.ref(engine)

    def __call__(self) -> None:
        if self._engine is None or (engine := self._engine()) is None:
            return
        gradients = engine.gradients
        held = (sparam for adapter in engine.adapters for sparam in adapter.groups())
        if any(map(gradients.has, gradients.params)) and not any(map(gradients.has, held)):
            raise ArgumentError(
                "The model has gradients, but the optimizer holds only parameters of another "
                f"model, which have none. {_REMEDY}"
            )
        self._engine = None
