"""`context_parallel`: marks where a model's sequence is cut, and reports what that costs."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardwise._comm.agreement import failing_together, require_same
from shardwise._comm.group import Group
from shardwise._comm.mesh import Mesh
from shardwise._comm.world import current_mesh
from shardwise._errors import ArgumentError
from shardwise._log import warn_once
from shardwise._params.build import adopt_first_ranks
from shardwise._params.param import sharded_params
from shardwise._params.splitting import if_accepted
from shardwise._params.stage3.discovery import find_blocks
from shardwise._tensor import calls, entries, per_token, terms
from shardwise._tensor.example import Call, example_call, run_example
from shardwise._tensor.parameter import local_param
from shardwise._tensor.report import ContextPlan, counting
from shardwise._tensor.rules.attention import refusals
from shardwise._tensor.tensor import ContextTensor
from shardwise._torch.compiler import hide_from_compiler
from shardwise._torch.tensors import leaves, map_only


def context_parallel(model: nn.Module, *, example_inputs: object = None) -> ContextPlan:
    """Split a model's activations along the sequence, across the context-parallel group.

    Every rank calls it. The values of the group's first rank win.

    Args:
        example_inputs: A tensor, a tuple of arguments or a dict of keywords, of the same shapes
            on every rank. They fill the report, and show which dimension is the sequence. Hugging
            Face text and image models need none.
    """
    mesh = current_mesh()
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"context_parallel() takes an nn.Module, not {type(model).__name__}.")
    if mesh.world.context_size == 1:
        warn_once(
            "context_parallel() splits nothing, since each group has one rank. Call "
            "shardwise.init(context_parallel=k) first."
        )
        return ContextPlan(1)
    group = mesh.context()
    with failing_together(group, "context_parallel"):
        refusals.check(model)
        call = example_call(model, example_inputs)
    found = entries.find(model, find_blocks(model))
    facts = [("the example inputs", str(_shapes(call)))]
    facts += [("the model's layers", type(each).__name__) for each in found]
    require_same(group, "context_parallel", facts, "Pass the same model and inputs on every rank.")
    adopt_first_ranks(group, [*map(local_param, model.parameters()), *model.buffers()])
    if call is not None:
        call = map_only(Tensor, lambda tensor: tensor.detach().clone(), call)
        adopt_first_ranks(group, [leaf for leaf in leaves(call) if isinstance(leaf, Tensor)])
    call = split_sequence(model, mesh, call, guessed=example_inputs is None)
    return _report(model, group, call)


def split_sequence(model: nn.Module, mesh: Mesh, call: Call | None, guessed: bool) -> Call | None:
    """Puts the hooks on the model. Returns the example call, unless it was a wrong guess."""
    entries.unmark(model)
    if not (found := entries.find(model, find_blocks(model))):
        raise entries.nothing_to_split(model)
    finder = entries.Finder(found)
    with finder.hooks, finder:
        call = call and if_accepted(model, call, guessed)
    is_batch_first = any(hasattr(each, "main_input_name") for each in model.modules())
    default = 1 if is_batch_first else None
    dims = {each: default if (dim := finder.dim_of(each)) is None else dim for each in found}
    entries.mark(model, dims)
    for module in filter(per_token.is_known, model.modules()):
        per_token.mark(module)
    hide_from_compiler(ContextTensor)
    mesh.install_once(_is_managed, _tell_of_engines)
    calls.install(mesh)
    return call


def check_sharding(mesh: Mesh, model: nn.Module | None, group: Group, averages: bool) -> None:
    """For an engine that trains; see Note [Gradients on a context group]."""
    if mesh.world.context_size == 1:
        return
    averaging = group.with_replicas.process_group
    if isinstance(model, DistributedDataParallel):
        averaging = model.process_group
    elif not averages:
        warn_once(
            "With context parallelism and average_gradients=False, each rank has only a term of "
            "its batch's gradient. Average them over all ranks, and not only over the data ranks."
        )
    sharing = dist.get_process_group_ranks(mesh.context().process_group)
    if not set(sharing) <= set(dist.get_process_group_ranks(averaging)):
        raise ArgumentError(
            "With context parallelism, gradients must be averaged over the ranks of a context "
            "group, which this process_group does not hold. Leave out process_group."
        )
    if model is not None and not entries.are_in(model):
        warn_once(
            f"init(context_parallel={mesh.world.context_size}) gives the ranks of a group the same "
            f"batch, but {type(model).__name__} does not split it, so each does all of the work. "
            "Call shardwise.context_parallel(model) before shard()."
        )


def _report(model: nn.Module, group: Group, call: Call | None) -> ContextPlan:
    report = ContextPlan(group.size)
    if call is not None:
        names = {module: name for name, module in model.named_modules()}
        try:
            with torch.enable_grad(), counting(report, names, find_blocks(model)):
                run_example(model, call)
        except (
            ArgumentError
        ) as error:  # the model took these inputs before, so they are not at fault
            entries.unmark(model)
            raise error.__cause__ or error from None
    return report


def _shapes(call: Call | None) -> list[tuple[int, ...]]:
    return [tuple(leaf.shape) for leaf in leaves(call) if isinstance(leaf, Tensor)]


def _is_managed(param: Tensor) -> bool:
    return bool(sharded_params([param]))


def _tell_of_engines() -> Callable[[], None]:
    terms.engines.append(_is_managed)
    return terms.stop_averaging
