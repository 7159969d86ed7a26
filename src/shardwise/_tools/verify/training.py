"""What runs on a rank: the user's job, plain or sharded, and a record of it."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._comm.world import current_mesh, init
from shardwise._engine.engine import full_grad
from shardwise._engine.optimizer import sharded_form
from shardwise._engine.shard import shard
from shardwise._errors import ArgumentError
from shardwise._optim.swap import parameters
from shardwise._params.access import is_sharded, whole_values
from shardwise._params.splitting import tensor_parallel
from shardwise._tensor.parameter import split_of
from shardwise._tools.verify import layers
from shardwise._tools.verify.job import Job, Step, Trace
from shardwise._tools.verify.perturbation import perturb
from shardwise._tools.verify.plain import PlainOptimizer
from shardwise._tools.verify.ranks import Progress
from shardwise._torch.random_state import random_fingerprints, seeded

_CPU = torch.device("cpu")
_NO_TIMEOUT = 1e5  # the supervisor keeps the time


def train_plain(job: Job, variant: int, progress: Progress) -> Trace | None:
    """One process trains on whole batches, several on their parts. Variants round differently."""
    world = init(device="cpu", shared_memory=False, timeout=_NO_TIMEOUT)  # for a job that asks
    vars(sys.modules["shardwise"]).update(
        sharded_init=lambda **_: contextlib.nullcontext(),
        split=lambda *_, **__: None,
        tensor_parallel=lambda *_, **__: None,
    )
    if variant:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    model = _build_model(job, progress)
    if any(map(is_sharded, model.parameters())):
        raise ArgumentError(
            "The plain run got a sharded model. In make_model, write sw.sharded_init, sw.split "
            "and sw.tensor_parallel with the module's name, so that verify() can skip them."
        )
    originals, extras = _build_optimizers(job, model, progress)
    optimizer = PlainOptimizer(model, originals, job.shard_options.get("compute_dtype"))
    if variant:
        perturb(model, optimizer, job.shard_options.get("reduce_dtype"), variant)
    recorder = _Recorder(
        model,
        optimizer,
        lambda params: [optimizer.masters.exact(param).clone() for param in params],
        lambda param: None if param.grad is None else param.grad.detach().clone(),
    )
    for original in originals:
        recorder.watch_plain(original)
    layers.watch(recorder.trace.used, job.without)
    whole = job.wholes if world.size == 1 else None
    batches = whole or [parts[world.rank] for parts in job.parts]
    recorder.train(job, batches, extras, progress)
    return recorder.trace if world.is_main else None


def train_sharded(job: Job, shared_memory: bool, read_early: bool, progress: Progress) -> Trace:
    world = init(
        tensor_parallel=job.tensor_parallel,
        replicas=job.replicas,
        device="cpu",
        shared_memory=shared_memory,
        timeout=_NO_TIMEOUT,
    )
    model = _build_model(job, progress)
    if job.tensor_parallel > 1 and not any(map(split_of, model.parameters())):
        progress("tensor_parallel")
        tensor_parallel(model, **job.split_options)
    originals, extras = _build_optimizers(job, model, progress)
    progress("shard")
    optimizer = shard(model, originals, **job.shard_options)
    recorder = _Recorder(
        model, optimizer, lambda params: [value for _, value in whole_values(params)], full_grad
    )
    # Reading a gradient applies deferred clipping, which the update should be seen to do itself.
    hook = optimizer.register_step_pre_hook if read_early else optimizer.register_step_post_hook
    hook(lambda *_: recorder.read_gradients())
    if job.without:
        layers.watch(set(), job.without)
    recorder.train(job, [parts[world.data_rank] for parts in job.parts], extras, progress)
    recorder.trace.shared_memory = (
        current_mesh().all.shares_memory or current_mesh().sharding().shares_memory
    )
    return recorder.trace


def _build_model(job: Job, progress: Progress) -> nn.Module:
    torch.set_default_dtype(job.default_dtype)
    torch.set_grad_enabled(True)
    progress("make_model")
    with seeded(_CPU, 0):
        model = job.make_model()
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"make_model must return an nn.Module, not {type(model).__name__}.")
    return model


def _build_optimizers(
    job: Job, model: nn.Module, progress: Progress
) -> tuple[list[Optimizer], list[Any]]:
    """The optimizers, and what else `make_optimizer` returned."""
    progress("make_optimizer")
    with seeded(_CPU, 1):
        made = job.make_optimizer(model.parameters() if job.optimizer_takes_params else model)
    items = list(made) if isinstance(made, list | tuple) else [made]
    if items and isinstance(items[0], list | tuple):
        originals, extras = list(items[0]), items[1:]
    else:
        originals = [item for item in items if isinstance(item, Optimizer)]
        extras = [item for item in items if not isinstance(item, Optimizer)]
    if not originals or not all(isinstance(each, Optimizer) for each in originals):
        raise ArgumentError(f"make_optimizer must return an optimizer, not {made!r}.")
    if any(map(sharded_form, originals)):
        raise ArgumentError(
            "make_optimizer must return a plain torch optimizer. verify() shards it, with the "
            "stage and other options that you pass to verify()."
        )
    return originals, extras


class _Recorder:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        read_weights: Callable[[list[Tensor]], list[Tensor]],
        read_gradient: Callable[[Tensor], Tensor | None],
    ) -> None:
        self.trace = Trace()
        self._model, self._optimizer = model, optimizer
        self._read_weights, self._read_gradient = read_weights, read_gradient
        # Clipping hides a gradient's scale from everything after it.
        optimizer.clip_grad_norm_ = self._noting_norm(optimizer.clip_grad_norm_)
        nn.utils.clip_grad_norm_ = self._noting_norm(nn.utils.clip_grad_norm_)

    def train(self, job: Job, batches: list[Any], extras: list[Any], progress: Progress) -> None:
        dtypes = {param.dtype for param in self._model.parameters() if param.is_floating_point()}
        self.trace.coarsest = max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)
        self.trace.start = self._weights()
        dist.barrier()
        for index, batch in enumerate(batches):
            progress(index)
            self.trace.steps.append(Step())
            with seeded(_CPU, job.first_seed + index):
                before = random_fingerprints(_CPU)
                job.step(self._model, self._optimizer, batch, *extras)
                if random_fingerprints(_CPU) != before:
                    self.trace.used.add(layers.RANDOM)
            self.trace.steps[-1].weights = self._weights()

    def read_gradients(self) -> None:
        """Keeps the first gradient that an optimizer gets for each parameter in this step."""
        held = set(map(id, parameters(self._optimizer)))
        gradients = self.trace.steps[-1].gradients
        for name, param in self._model.named_parameters():
            wanted = id(param) in held and name not in gradients
            if wanted and (gradient := self._read_gradient(param)) is not None:
                gradients[name] = gradient

    def watch_plain(self, original: Optimizer) -> None:
        state = gradients = None

        def before(*_: object) -> None:
            nonlocal state, gradients
            self.read_gradients()
            state, gradients = random_fingerprints(_CPU), self._fingerprint()

        def after(*_: object) -> None:
            self.trace.optimizer_draws |= random_fingerprints(_CPU) != state
            self.trace.edits_gradients |= self._fingerprint() != gradients

        original.register_step_pre_hook(before)
        original.register_step_post_hook(after)

    def _fingerprint(self) -> list[float]:
        return [p.grad.norm().item() for p in self._model.parameters() if p.grad is not None]

    def _weights(self) -> dict[str, Tensor]:
        named: dict[str, Tensor] = {
            name: param
            for name, param in self._model.named_parameters()
            if param.is_floating_point() or param.is_complex()
        }
        with torch.no_grad():
            return dict(zip(named, self._read_weights(list(named.values())), strict=True))

    def _noting_norm(self, clip: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(clip)
        def noting(*args: Any, **kwargs: Any) -> Tensor:
            norm = clip(*args, **kwargs)
            self.trace.steps[-1].norms.append(float(norm))
            return norm

        return noting
