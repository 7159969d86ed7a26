"""All that `compat` and `integrations` may use beyond the public API; import-linter enforces it.

Engines, buckets, stage-3 units and the checkpoint format stay behind the functions here, so they
can change without touching an adapter. `__all__` lists the names that are only re-exported.
"""

import contextlib
import functools
import inspect
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from shardwise._activations.logits.tensor import Logits
from shardwise._checkpoint.commit import found_altered
from shardwise._checkpoint.export_reading import load_converted
from shardwise._checkpoint.folder import SET_ASIDE, lost_manifest, survey
from shardwise._checkpoint.location import Location
from shardwise._checkpoint.model_state import MODEL, ModelState
from shardwise._checkpoint.rank_state import EXTRA
from shardwise._checkpoint.reader import Reader
from shardwise._checkpoint.recipe import recipe_for
from shardwise._checkpoint.runs import pass_over
from shardwise._checkpoint.stages import stage as io_step
from shardwise._checkpoint.staging import new_staging_folder, publish, withdraw
from shardwise._checkpoint.storage import LocalPath, PathLike, locate, make_durable
from shardwise._checkpoint.values import fingerprint
from shardwise._comm.agreement import failing_together, require_same
from shardwise._comm.cluster import Task, adopt_task, current_task
from shardwise._comm.group import Group
from shardwise._comm.loader_workers import STOP_SIGNALS, shelter
from shardwise._comm.signal_handlers import minding_signal_handlers
from shardwise._comm.stopping import listen, request_stop
from shardwise._comm.world import current_mesh, init, stop_reason
from shardwise._engine.engine import engines_of
from shardwise._engine.optimizer import Params, ShardedOptimizer, build, sharded_form
from shardwise._engine.shard import shard
from shardwise._errors import ArgumentError, CheckpointError
from shardwise._layout.ownership import Ownership
from shardwise._log import warn, warn_at_user_line, warn_once
from shardwise._optim.state_dict import gather_whole, load_whole, save_whole, whole_state_dict
from shardwise._optim.swap import REDIRECTED, parameters
from shardwise._optim.updater import OptimizerAdapter
from shardwise._params.access import full_state_dict, local_shard, parameters_in, whole_values
from shardwise._params.init.sharded_init import adopt, constructing
from shardwise._params.param import ParamClasses, stored_param
from shardwise._params.selection import is_ordinary
from shardwise._params.splitting import require_splittable, split_as
from shardwise._params.stage3 import building
from shardwise._params.stage3.placeholder import Placeholder
from shardwise._params.stage3.runtime import runtime
from shardwise._params.stage3.unit import unit_of
from shardwise._params.stage3.unsharded import UnshardedParameter
from shardwise._settings import Settings
from shardwise._tensor import calls
from shardwise._tensor.example import example_call
from shardwise._tensor.parameter import SplitParameter, local_param, make_whole, split_of
from shardwise._tensor.planning import checked_dim
from shardwise._tensor.randomness import same_random_state_after
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import SplitTensor
from shardwise._torch.autograd import in_backward, never_compiled
from shardwise._torch.checkpoint import without_compile_wrappers, without_wrappers
from shardwise._torch.random_state import random_states, set_random_states
from shardwise._torch.subclasses import CopiedAsPlain, set_class
from shardwise._torch.tensors import (
    as_leaf,
    called_by_parameter_constructor,
    leaves,
    map_only,
    no_torch_function,
    own_parameters,
)
from shardwise.functional._registry import RULES

__all__ = [  # noqa: RUF022
    # Errors and warnings.
    "ArgumentError", "warn", "warn_at_user_line", "warn_once",
    # The ranks, their launcher, and stopping on a signal.
    "Group", "current_mesh", "failing_together", "require_same", "fingerprint",
    "Task", "adopt_task", "current_task",
    "STOP_SIGNALS", "listen", "request_stop", "shelter", "stop_reason",
    # Optimizers.
    "RULES", "Params", "build", "parameters", "sharded_form",
    # Parameters, and the bases of another library's parameter classes.
    "adopt", "constructing", "parameters_in", "whole_values",
    "ParamClasses", "CopiedAsPlain", "Placeholder", "UnshardedParameter",
    "SplitParameter", "SplitTensor",
    # Checkpoint files.
    "LocalPath", "Location", "PathLike", "locate", "io_step", "load_converted",
    "make_durable", "new_staging_folder", "pass_over", "publish", "withdraw",
    # Helpers for torch.
    "as_leaf", "called_by_parameter_constructor", "leaves", "map_only", "never_compiled",
    "no_torch_function", "own_parameters", "same_random_state_after", "set_class",
    "without_wrappers", "Logits",
]  # fmt: skip

StateDict = dict[str, Any]

# Arguments, and passing them on to `init` and `shard`.


def ignore(adapter: str, **given: bool) -> None:
    """Log each argument that was given and has no effect, since it only tunes speed or memory."""
    for name in filter(given.get, given):
        warn_once(f"{adapter} ignores `{name}`, which does not change results.")


def check_stage(stage: int) -> None:
    Settings(stage).check()


def _keywords_of(function: Callable[..., object]) -> list[str]:
    arguments = inspect.signature(function).parameters.values()
    return [each.name for each in arguments if each.kind is each.KEYWORD_ONLY]


INIT_OPTIONS, SHARD_OPTIONS = _keywords_of(init), _keywords_of(shard)


def take(names: Iterable[str], given: dict[str, Any]) -> dict[str, Any]:
    """Move the options with these names out of `given`."""
    return {name: given.pop(name) for name in names if name in given}


def without_offload(options: dict[str, Any]) -> dict[str, Any]:
    return options | {"offload": None, "offload_dir": None}


def shard_for_evaluation(model: nn.Module, options: dict[str, Any]) -> None:
    """Training may follow, and then shards the model again with its optimizer."""
    trained = [param for param in model.parameters() if param.requires_grad]
    options = options | {"step_in_backward": False}
    if trained and options.get("compute_dtype"):
        # Only weights that an optimizer holds keep their fp32 values.
        shard(model, SGD(trained), **options)
    else:
        shard(model, None, **without_offload(options))


# Optimizers and gradients.


def whole_weights(model: nn.Module) -> StateDict:
    """On rank 0. The others get their own state dict, so that hooks find the same keys."""
    with minding_signal_handlers():
        return full_state_dict(model, main_only=True) or model.state_dict(keep_vars=True)


def _adapter_of(optimizer: Optimizer) -> OptimizerAdapter | None:
    if (sharded := sharded_form(optimizer)) is None:
        return None
    sharded._engine.require_current()
    return next(a for a in sharded._engine.adapters if optimizer in (sharded, a.optimizer))


def whole_optimizer_state(optimizer: Optimizer) -> StateDict:
    """What the plain optimizer's `state_dict` would be, on rank 0. Every rank calls it."""
    if (adapter := _adapter_of(optimizer)) is None:
        return optimizer.state_dict()
    return whole_state_dict(current_mesh().all, adapter)


def load_optimizer_state(optimizer: Optimizer, saved: StateDict) -> None:
    if adapter := _adapter_of(optimizer):
        load_whole(adapter, saved)
    else:
        optimizer.load_state_dict(saved)


def settings_of(optimizer: ShardedOptimizer) -> Settings:
    """The options of `shard` that are in force."""
    return optimizer._engine.settings


def finish_gradient_sync(optimizer: ShardedOptimizer, label: str) -> None:
    """Reduce what `no_sync` has left unreduced. Every rank calls it."""
    optimizer._engine.require_current()
    optimizer._engine.gradients.finish_sync(label)


def no_sync(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """`no_sync` of the optimizer that the model is sharded with, if there is one."""
    engine = next(engines_of(model.parameters()), None)
    return engine.gradients.no_sync() if engine else contextlib.nullcontext()


def redirected_methods(optimizer: Optimizer) -> dict[str, Any]:
    """The methods that `shard` has set on a user's optimizer, which lead to the sharded one."""
    return {name: vars(optimizer)[name] for name in REDIRECTED if name in vars(optimizer)}


# ZeRO stage 1 under a DDP wrapper, around one plain optimizer.


def shard_state_only(
    sharded: ShardedOptimizer, plain: Optimizer, process_group: dist.ProcessGroup | None
) -> tuple[int, int]:
    """Initialise `sharded`, which averages no gradients. Returns its rank and its group's size."""
    sharded._shard(plain, Settings(stage=1, average_gradients=False), process_group)
    return sharded._engine.group.rank, sharded._engine.group.size


def step_with(sharded: ShardedOptimizer, closure: Any, options: dict[str, Any]) -> Any:
    """For a subclass's `step`. `options` go to the plain optimizer's."""
    (adapter,) = sharded._engine.adapters
    adapter.step_options = options
    try:
        return sharded._step(closure)
    finally:
        adapter.step_options = {}


def gather_state(sharded: ShardedOptimizer, to: int) -> dict[Tensor, StateDict] | None:
    """Each parameter's full state on rank `to`, and None on the others. Every rank calls it."""
    sharded._engine.require_current()
    return gather_whole(sharded._engine.group, sharded._engine.adapters[0], to)


def plain_state_dict(sharded: ShardedOptimizer, state: dict[Tensor, StateDict]) -> StateDict:
    """The result of `gather_state`, in the format of the plain optimizer's `state_dict`."""
    return save_whole(sharded._engine.adapters[0], state)


def load_plain_state_dict(sharded: ShardedOptimizer, state_dict: StateDict) -> None:
    sharded._engine.require_current()
    load_whole(sharded._engine.adapters[0], state_dict)


# Sharded parameters.


def went_through_shard(model: nn.Module) -> bool:
    return "no_sync" in vars(without_wrappers(model))


def is_all_sharded(model: nn.Module) -> bool:
    """Whether each parameter that `shard` would take belongs to a call that is still in force."""
    params = map(local_param, model.parameters())
    sparams = [stored_param(p) for p in params if is_ordinary(p) and p.is_floating_point()]
    return bool(sparams) and all(sparam and sparam.bucket.owner() for sparam in sparams)


def is_managed(param: nn.Parameter) -> bool:
    """Whether `shard` or `sharded_init` has taken it, at any stage."""
    return bool(stored_param(param) or building.is_building(param))


def forward_all_gathers(model: nn.Module) -> bool:
    """Whether its forward pass unshards parameters, and so needs the other ranks."""
    units = (unit_of(local_param(param)) for param in model.parameters())
    return any(unit and unit.communicates for unit in units)


def as_forward() -> contextlib.AbstractContextManager[object]:
    """A block that counts as a forward pass: stage 3 unshards the parameters that it reads."""
    return runtime.using([])


def unshard_during_forward(module: nn.Module, param: nn.Parameter) -> None:
    runtime.add_needs(module, [param])


def in_sharded_init() -> bool:
    return building.construction() is not None


def final_local_shard(param: nn.Parameter) -> Tensor:
    """`local_shard`; inside `sharded_init`, as it will be after the block."""
    if (construction := building.construction()) is None:
        return local_shard(param)
    construction.shard([param])
    return local_shard(param).to(construction.final_dtype(param))


# Tensor parallelism.


def any_split(params: Iterable[Tensor]) -> bool:
    """Also inside `gathered`."""
    return any(map(split_of, params))


def has_example_inputs(module: nn.Module) -> bool:
    """Whether `tensor_parallel` can trace it without being given inputs."""
    return example_call(module, None) is not None


def in_forward_or_backward() -> bool:
    return bool(calls.running() or in_backward())


def split_again(
    param: nn.Parameter, dim: int, ranks: int, kind: type[SplitParameter], fallback: type[Any]
) -> None:
    """Split it, split already or not. Its class becomes `kind`, or `fallback` if that fails."""
    dim = checked_dim(param, dim, "The parameter")
    if isinstance(param, SplitParameter):
        make_whole(param)
    set_class(param, nn.Parameter)
    try:
        require_splittable(param, "The parameter")
        group = current_mesh().tensor(ranks)
        split_as(
            param,
            Split(group, dim, Ownership.chunked(param.shape[dim], ranks)),
            current_mesh(),
            kind,
        )
    finally:
        if not split_of(param):
            set_class(param, fallback)


# Checkpoints.


def random_state_restorer() -> Callable[[], None]:
    """A function that puts the generators of torch, Python and NumPy back as they are now."""
    device = current_mesh().world.device
    return functools.partial(set_random_states, random_states(device), device)


def read_extra(path: PathLike) -> object:
    return Reader(path).read((EXTRA,))


def saved_names(path: PathLike) -> set[str]:
    """The keys of the model's state dict that a checkpoint holds."""
    return set(map(str, Reader(path).children((MODEL,))))


def has_checkpoint(folder: Path, is_expected: Callable[[], bool]) -> bool:
    """Raises for a damaged one, and if there is none although the caller's own files expect one."""
    saves = survey(locate(folder))  # first, since it gets past a miss that NFS has cached
    expected, current = is_expected(), saves.require_current()
    if expected and not current:
        raise lost_manifest(folder)
    return current is not None


def set_aside_if_damaged(
    folder: Path, check: Callable[[Path], object], marks: Sequence[str]
) -> bool:
    """Damaged: a load found wrong checksums, or `check` raises. `marks` are as for `withdraw`."""
    if not (saves := survey(locate(folder))).listing:
        return False
    damage = "Its checksums did not match."
    if not any((saves.path, save_id) in found_altered for save_id in saves.saves):
        try:
            check(folder)
            return False
        except CheckpointError as error:
            damage = str(error)
    aside = folder.with_name(f"{SET_ASIDE}{secrets.token_hex(8)}")
    withdraw(folder, aside, marks)
    warn(f"{folder} held a damaged checkpoint, which is set aside in {aside}. {damage}")
    return True


def can_export(model: nn.Module) -> bool:
    """Whether `export` writes just what the model's own `save_pretrained` would."""
    recipe = recipe_for(ModelState(model))
    return not (recipe.obstacle or recipe.caveat)


def exported_names(model: nn.Module) -> set[str]:
    return set(recipe_for(ModelState(model)).names.values())


@contextlib.contextmanager
def without_frozen_base(
    model: nn.Module, optimizer: Optimizer | None, keep: set[str]
) -> Iterator[None]:
    """Hide a PEFT model's frozen parameters from its state dict, except those named in `keep`."""
    model = without_wrappers(model)
    if not recipe_for(ModelState(model)).is_adapter:
        yield
        return
    named = list(model.named_parameters(remove_duplicate=False))
    kept = set(map(id, parameters(optimizer) if optimizer else ()))
    kept |= {
        id(p) for name, p in named if p.requires_grad or without_compile_wrappers(name) in keep
    }

    def hide(_module: nn.Module, state: StateDict, *_: object) -> None:
        for name, param in named:
            if id(param) not in kept:
                state.pop(name, None)

    with model.register_state_dict_post_hook(hide):
        yield
