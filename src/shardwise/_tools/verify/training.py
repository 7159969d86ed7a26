"""What runs on a rank: the user's job, plain or sharded, and a record of it."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from shardwise._comm.mesh import World
from shardwise._comm.world import current_mesh, init
from shardwise._engine.engine import full_grad
from shardwise._engine.optimizer import sharded_form
from shardwise._engine.shard import shard
from shardwise._errors import ArgumentError
from shardwise._experts.splitting import expert_parallel
from shardwise._optim.swap import parameters
from shardwise._params.access import is_sharded, whole_values
from shardwise._params.context import context_parallel
from shardwise._params.splitting import tensor_parallel
from shardwise._tensor import entries
from shardwise._tensor.parameter import split_of
from shardwise._tools.verify.job import BATCH_NORM, DROPOUT, RANDOM, Job, Step, Trace
from shardwise._tools.verify.plain import PlainOptimizer, perturb
from shardwise._tools.verify.processes import Progress
from shardwise._torch.random_state import random_fingerprints, seeded

_CPU = torch.device("cpu")
_NO_TIMEOUT = 1e5  # the supervisor keeps the time


def train_plain(job: Job, variant: int, progress: Progress) -> Trace | None:
    """One process trains on whole batches, several on local ones. Variants round differently."""
    world = init(device="cpu", shared_memory=False, timeout=_NO_TIMEOUT)  # for a job that asks
    vars(sys.modules["shardwise"]).update(
        sharded_init=lambda **_: contextlib.nullcontext(),
        split=lambda *_, **__: None,
        tensor_parallel=lambda *_, **__: None,
        context_parallel=lambda *_, **__: None,
        expert_parallel=lambda *_, **__: None,
    )
    if variant:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    model = _build_model(job, progress)
    if any(map(is_sharded, model.parameters())):
        raise ArgumentError(
            "The plain run got a sharded model. In make_model, write sw.sharded_init, sw.split, "
            "sw.tensor_parallel and the like with the module's name, so that verify() can skip "
            "them."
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
    _watch_layers(recorder.trace.used, job.without)
    whole = job.global_batches if world.size == 1 else None
    batches = whole or [each[world.data_rank] for each in job.local_batches]
    recorder.train(job, batches, extras, progress)
    return recorder.trace if world.is_main else None


def train_sharded(job: Job, shared_memory: bool, read_early: bool, progress: Progress) -> Trace:
    world = init(
        **job.world_options,  # type: ignore[arg-type]
        device="cpu",
        shared_memory=shared_memory,
        timeout=_NO_TIMEOUT,
    )
    model = _build_model(job, progress)
    _split(model, world, progress, **job.split_options)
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
        _watch_layers(set(), job.without)
    recorder.train(job, [each[world.data_rank] for each in job.local_batches], extras, progress)
    mesh = current_mesh()
    recorder.trace.shared_memory = mesh.all.shares_memory or mesh.sharding().shares_memory
    return recorder.trace


def _split(
    model: nn.Module, world: World, progress: Progress, plan: Any, example_inputs: Any, experts: Any
) -> None:
    """In each way that `make_model` has not."""
    of_experts = {split.of_experts for split in filter(None, map(split_of, model.parameters()))}
    if world.tensor_size > 1 and False not in of_experts:
        progress("tensor_parallel")
        tensor_parallel(model, plan=plan, example_inputs=example_inputs)
    if world.context_size > 1 and not entries.are_in(model):
        progress("context_parallel")
        context_parallel(model, example_inputs=example_inputs)
    if world.expert_size > 1 and True not in of_experts:
        progress("expert_parallel")
        expert_parallel(model, experts=experts)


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
                    self.trace.used.add(RANDOM)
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
            state, gradients = random_fingerprints(_CPU), self._gradient_norms()

        def after(*_: object) -> None:
            self.trace.optimizer_draws |= random_fingerprints(_CPU) != state
            self.trace.edits_gradients |= self._gradient_norms() != gradients

        original.register_step_pre_hook(before)
        original.register_step_post_hook(after)

    def _gradient_norms(self) -> list[float]:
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


def _watch_layers(used: set[str], without: Collection[str]) -> None:
    """From now on, add dropout and batch norm to `used` if they run, or skip those in `without`.

    It replaces functions of torch, so it is for processes that end with the run.
    """

    def is_off(layer: str) -> bool:
        if layer not in without:
            used.add(layer)
        return layer in without

    def dropout(given: dict[str, Any]) -> Tensor | None:
        active = given["training"] and given["p"] > 0
        return given["input"] if active and is_off(DROPOUT) else None

    def batch_norm(given: dict[str, Any]) -> Tensor | None:
        if not (given["training"] and is_off(BATCH_NORM)):
            return None
        inputs, weight, bias = given["input"], given["weight"], given["bias"]
        result: Tensor = inputs.movedim(1, -1).tanh()  # as bounded, and each sample's own
        result = result if weight is None else result * weight
        return (result if bias is None else result + bias).movedim(-1, 1).to(inputs.dtype)

    for name in "dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout":
        _intercept(name, dropout)
    _intercept("batch_norm", batch_norm)
    attend = functional.scaled_dot_product_attention

    def attention(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) > 4 and args[4] and is_off(DROPOUT):
            args = (*args[:4], 0.0, *args[5:])
        elif kwargs.get("dropout_p") and is_off(DROPOUT):
            kwargs["dropout_p"] = 0.0
        return attend(*args, **kwargs)

    functional.scaled_dot_product_attention = attention


def _intercept(name: str, replace: Callable[[dict[str, Any]], Tensor | None]) -> None:
    original = getattr(functional, name)
    signature = inspect.signature(original)

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        if (result := replace(given.arguments)) is not None:
            return result
        setattr(functional, name, original)  # it names itself to tensor subclasses by this name
        try:
            return original(*args, **kwargs)
        finally:
            setattr(functional, name, intercepted)

    setattr(functional, name, intercepted)
