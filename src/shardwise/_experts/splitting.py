"""`expert_parallel`: divides a model's experts among the ranks of an expert-parallel group."""

from collections.abc import Callable

from torch import nn

from shardwise._comm.agreement import failing_together, require_same
from shardwise._comm.group import Group
from shardwise._comm.turns import turns_of
from shardwise._comm.world import current_mesh
from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._experts.asking import Asking
from shardwise._experts.finding import ExpertChoice, Found, find_experts
from shardwise._experts.layer import ENDING_FORWARD, forwards_in
from shardwise._experts.local import divided, is_expert
from shardwise._experts.owner import Gathered
from shardwise._experts.parameter import ExpertParameter
from shardwise._experts.rounds import Listed, Loop
from shardwise._experts.stacked import Stacked
from shardwise._layout.ownership import Ownership
from shardwise._params.splitting import require_splittable, split_as
from shardwise._params.stage3.loops import serve_in_loops
from shardwise._tensor.parameter import local_param
from shardwise._tensor.split import Split
from shardwise._torch.tensors import is_norm_with_statistics


def expert_parallel(model: nn.Module, *, experts: ExpertChoice | None = None) -> None:
    """Divide each layer's experts among the ranks, before `shard`. Every rank calls it.

    Tokens then travel to their experts and back. A weight keeps its name and its whole shape.

    Args:
        experts: Lists of experts, or modules or parameters that stack them along their first
            dimension: the objects, classes, names or patterns of names. By default, the modules
            that are built and called as transformers' experts are.
    """
    mesh = current_mesh()
    with failing_together(mesh.all, "expert_parallel"):
        if not isinstance(model, nn.Module):
            raise ArgumentError(
                f"expert_parallel() takes an nn.Module, not {type(model).__name__}."
            )
        layers = find_experts(model, experts)
        names = {param: name for name, param in model.named_parameters()}
        for layer in layers if mesh.world.expert_size > 1 else ():
            _check(layer, names)
    facts = [
        (f"the experts of layer {number}", f"{layer.size} in {layer.name or 'the model'}")
        for number, layer in enumerate(layers)
    ]
    require_same(mesh.all, "expert_parallel", facts, "Pass the same model and experts everywhere.")
    if mesh.world.expert_size == 1:
        return
    earlier = list(forwards_in(model))
    divide(model, layers, mesh.experts(), lambda p, how: split_as(p, how, mesh, ExpertParameter))
    turns, gathered = turns_of(mesh, mesh.sharding()), Gathered()
    for forward in forwards_in(model):
        if isinstance(forward, Asking) and forward not in earlier:
            forward.take_part_in(turns)
            forward.gathered = gathered
    ENDING_FORWARD.add_to(model)
    serve_in_loops(mesh, mesh.sharding(), model.modules())


def _check(layer: Found, names: dict[nn.Parameter, str]) -> None:
    for param in layer.params:
        if is_expert(param):
            raise ShardwiseError(
                f"{names[param]} is divided already. Call expert_parallel() once for each layer."
            )
        require_splittable(local_param(param), names[param])
    if any(is_norm_with_statistics(m) for expert, _ in layer.listed for m in expert.modules()):
        raise ShardwiseError(
            f"The experts of {layer.name} keep running statistics, which only the rank that holds "
            "one would update. Use a norm without them, or leave out expert_parallel()."
        )


def divide(
    model: nn.Module,
    layers: list[Found],
    group: Group,
    split_param: Callable[[nn.Parameter, Split], None],
) -> None:
    """Split the layers' weights, and replace the `forward` of the modules that use them."""
    names = {module: name for name, module in model.named_modules()}
    for layer in layers:
        split = divided(group, layer.size)
        ownerships = {p: split.ownership.stretched(len(p) // layer.size) for p in layer.stacked}
        owners = [rank for rank, length in split.ownership.runs for _ in range(length)]
        for (expert, params), owner in zip(layer.listed, owners, strict=False):
            ownerships |= {param: Ownership.of([(owner, len(param))]) for param in params}
            if not any(isinstance(each, Listed) for each in forwards_in(expert)):
                vars(expert)["forward"] = Listed(expert, names[expert], group, owner)
        for param, ownership in ownerships.items():
            if not is_expert(param):  # layers may share their experts
                split_param(param, Split(group, 0, ownership))
        if layer.module:
            vars(layer.module)["forward"] = Stacked(layer.module, layer.name, split)
    for loop in dict.fromkeys(each for layer in layers for each in layer.loops):
        vars(loop)["forward"] = Loop(loop, names[loop], group)
