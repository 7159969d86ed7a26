"""`split` and `tensor_parallel`: turn parameters, whole or sharded, into split ones."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from shardwise._comm.agreement import failing_together, require_same
from shardwise._comm.mesh import Mesh
from shardwise._comm.world import current_mesh
from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._layout.ownership import Ownership
from shardwise._params.build import adopt_first_ranks, current_values
from shardwise._params.param import ParamState, stored_param
from shardwise._params.selection import is_ordinary
from shardwise._params.stage3 import building
from shardwise._params.stage3.discovery import find_blocks
from shardwise._params.stage3.unit import unit_of
from shardwise._tensor import calls, entries
from shardwise._tensor.example import Call, example_call, run_example
from shardwise._tensor.parameter import SplitParameter, local_param, make_split, split_of
from shardwise._tensor.planning import checked_dim, plan_from_patterns, plan_from_trace
from shardwise._tensor.report import TensorPlan, counting, describe
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import SplitTensor
from shardwise._tensor.tracing import Tracer
from shardwise._torch.autograd import has_gradient_hooks
from shardwise._torch.tensors import leaves, map_only
from shardwise._torch.wrappers import accept_in_foreach


def split(param: nn.Parameter, dim: int) -> None:
    """Split a parameter in place across the tensor-parallel group. Every rank calls it.

    It keeps its identity and its whole shape. The values of the group's first rank win.
    """
    mesh = current_mesh()
    group = mesh.tensor()
    with failing_together(group, "split"):
        require_splittable(param, "The parameter")
        dim = checked_dim(param, dim, "The parameter")
    split_as(param, Split(group, dim, Ownership.balanced(param.shape[dim], group.size)), mesh)


@entries.paused()  # the plan does not depend on a split of the sequence
def tensor_parallel(
    model: nn.Module, plan: Mapping[str, int] | None = None, *, example_inputs: object = None
) -> TensorPlan:
    """Split a model across the tensor-parallel group, before its optimizer is built.

    Args:
        plan: Patterns of parameter names, each with the dimension to split. By default the plan
            is found by tracing one forward pass.
        example_inputs: A tensor, a tuple of arguments or a dict of keywords, of the same shapes
            on every rank. Hugging Face text and image models need none.
    """
    mesh = current_mesh()
    group = mesh.tensor()
    with failing_together(group, "tensor_parallel"):
        if not isinstance(model, nn.Module):
            raise ArgumentError(
                f"tensor_parallel() takes an nn.Module, not {type(model).__name__}."
            )
        call = example_call(model, example_inputs)
        if plan is None and call is None:
            raise ArgumentError(
                f"{type(model).__name__} does not say what inputs it takes, so it cannot be "
                "traced. Pass example_inputs=, or a plan."
            )
        names = {param: name for name, param in model.named_parameters()}
        if plan is None and call is not None:
            with torch.no_grad(), Tracer() as tracer:
                run_example(model, call)
            chosen = plan_from_trace(model, tracer, group.size)
            chosen = {p: how for p, how in chosen.items() if is_ordinary(p) or split_of(p)}
        else:
            chosen = plan_from_patterns(model, plan, group.size)  # type: ignore[arg-type]
            call = call and if_accepted(model, call, guessed=example_inputs is None)
        for param in chosen:
            require_splittable(param, names[param])
    facts = [
        (f"the plan for {name}", f"{tuple(p.shape)}, split {chosen.get(p)}")
        for p, name in names.items()
    ]
    require_same(group, "tensor_parallel", facts, "Pass the same model and plan on every rank.")
    for param, (dim, ownership) in chosen.items():
        split_as(param, Split(group, dim, ownership), mesh)
    adopt_first_ranks(group, [*model.parameters(), *model.buffers()])

    report = describe(model, group.size)
    if call is not None:
        call = map_only(Tensor, lambda tensor: tensor.detach().clone(), call)
        adopt_first_ranks(group, [leaf for leaf in leaves(call) if isinstance(leaf, Tensor)])
        modules = {module: name for name, module in model.named_modules()}
        with torch.enable_grad(), counting(report, modules, find_blocks(model)):
            run_example(model, call)
    return report


def if_accepted(model: nn.Module, call: Call, guessed: bool) -> Call | None:
    """Try the inputs before splitting. A guess may fail: a manual plan only reports with it."""
    try:
        with torch.no_grad():
            run_example(model, call)
    except ArgumentError:
        if guessed:
            return None
        raise
    return call


def require_splittable(param: object, name: str) -> None:
    if not isinstance(param, nn.Parameter):
        raise ArgumentError(f"split() takes an nn.Parameter, not {type(param).__name__}.")
    if split_of(param):
        raise ShardwiseError(f"{name} is split already. Split each parameter, tied or not, once.")
    sparam, unit = stored_param(param), unit_of(param)
    if sparam and (sparam.is_copy or not (unit and unit.from_construction)):
        raise ShardwiseError(
            f"{name} is sharded already. Split before `shard`, and outside `gathered`."
        )
    if not is_ordinary(param) or param.is_meta or not param.is_floating_point():
        raise ShardwiseError(
            f"{name} is a {type(param).__name__} of {param.dtype} on {param.device}. Only dense "
            "floating-point parameters that have values can be split; leave it whole."
        )
    if has_gradient_hooks(param):
        raise ShardwiseError(f"{name} has gradient hooks. Register them after splitting it.")


def split_as(
    param: nn.Parameter, how: Split, mesh: Mesh, kind: type[SplitParameter] = SplitParameter
) -> None:
    group = how.group
    facts = [("the parameter to split", f"{tuple(param.shape)} of {param.dtype} along {how.dim}")]
    remedy = "Split the same parameters, in the same order, on every rank."
    require_same(group, "split", facts, remedy)
    if construction := building.construction():
        construction.shard([param])
    stored = local_param(param)
    sparam, unit = stored_param(stored), unit_of(stored)
    shards = mesh.expert_sharding() if how.of_experts else mesh.sharding()
    # Experts are a run of the elements, so no rank needs the whole.
    is_run = how.of_experts and stored is param and sparam is not None and sparam.row_major
    if sparam and unit and is_run:
        blank = torch.empty((), dtype=param.dtype, device=param.device)
        local = nn.Parameter(blank.expand(how.local_shape(param.shape)), param.requires_grad)
        first = next((at for rank, at, _, _ in how.ownership.placed() if rank == group.rank), 0)
        building.shard_part(sparam, first * param.shape[1:].numel(), local, shards)
    else:
        local = nn.Parameter(_local_values(param, how), param.requires_grad)
    if sparam and unit:
        sparam.set_state(ParamState.DETACHED)
        unit.retire()
    make_split(param, local, how, kind)
    if sparam and unit and not is_run:
        building.shard_alone(mesh, shards, local, sparam.name, sparam.classes)
    if how.of_experts:
        mesh.install_once(SplitTensor, lambda: accept_in_foreach(SplitTensor))
    else:
        calls.install(mesh)


@torch.no_grad()
def _local_values(param: nn.Parameter, how: Split) -> Tensor:
    (whole,) = current_values([stored := local_param(param)])
    if earlier := split_of(param):  # experts that tensor parallelism has split first
        whole = earlier.gather(whole, "undo a split")
    if not unit_of(stored):  # sharded values are the same everywhere
        whole = whole.contiguous()
        whole = whole if how.group.rank == 0 else torch.empty_like(whole)
        how.group.broadcast("start a split parameter", whole.view(-1), 0).wait()
    return how.scatter(whole).clone(memory_format=torch.contiguous_format)
