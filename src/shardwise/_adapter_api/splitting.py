"""Tensor, context and expert parallelism."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from shardwise._activations.logits.tensor import Logits
from shardwise._comm.mesh import SAME_BATCH_AXES, World
from shardwise._comm.world import current_mesh
from shardwise._errors import ArgumentError
from shardwise._experts.finding import ExpertChoice
from shardwise._experts.local import is_expert
from shardwise._experts.splitting import expert_parallel
from shardwise._layout.ownership import Ownership
from shardwise._log import warn_once
from shardwise._params.context import context_parallel
from shardwise._params.splitting import (
    require_splittable,
    split_as,
    tensor_parallel,
)
from shardwise._tensor import calls, entries
from shardwise._tensor.example import example_call
from shardwise._tensor.parameter import SplitParameter, make_whole, split_of
from shardwise._tensor.planning import checked_dim
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import SplitTensor, whole_of
from shardwise._torch.autograd import in_backward
from shardwise._torch.random_state import random_states, set_random_states
from shardwise._torch.subclasses import set_class
from shardwise._torch.tensors import leaves, map_only


def group_size(world: World) -> int:
    """How many neighbouring ranks share a batch."""
    return world.size // world.data_size


def leads_group(world: World) -> bool:
    return world.rank % group_size(world) == 0


def materialized(values: Any, purpose: str = "Gathering for metrics") -> Any:
    """Lazy logits and split tensors as ordinary ones. All ranks of a group call it together."""

    def plain(tensor: Tensor) -> Tensor:
        return whole_of(tensor.copy_of_values(purpose) if isinstance(tensor, Logits) else tensor)

    has_any = any(isinstance(each, Logits | SplitTensor) for each in leaves(values))
    return map_only(Tensor, plain, values) if has_any else values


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


def split_over_mesh(
    models: Sequence[nn.Module],
    example_inputs: Callable[[nn.Module], object],
    required: bool,
    parts: Callable[[nn.Module], list[nn.Module]] | None = None,
    experts: ExpertChoice | None = None,
) -> None:
    """Split each model along those axes of the world that it is not split along yet.

    An axis that fits none of them is an error if it is `required`. Otherwise that is logged.
    With `parts`, those modules are traced in a model's place, and `example_inputs` is asked about
    each. Without, it is asked only about a model that does not say what inputs it takes.
    """
    world = current_mesh().world
    if experts is not None and world.expert_size == 1:
        warn_once("experts= divides nothing unless expert_parallel= is more than 1.")

    def traced(model: nn.Module) -> list[tuple[nn.Module, object]]:
        if parts:
            return [(part, example_inputs(part)) for part in parts(model)]
        return [(model, None if has_example_inputs(model) else example_inputs(model))]

    def by_tensor(model: nn.Module) -> None:
        if any(split_of(param) and not is_expert(param) for param in model.parameters()):
            return
        for part, inputs in traced(model):
            if inputs is None and not has_example_inputs(part):
                raise ArgumentError(
                    f"{type(part).__name__} does not say what inputs it takes, so it cannot be "
                    "traced. First call shardwise.tensor_parallel(model, example_inputs=...) "
                    "yourself."
                )
            tensor_parallel(part, example_inputs=inputs)

    def by_context(model: nn.Module) -> None:
        for part, inputs in () if entries.are_in(model) else traced(model):
            context_parallel(part, example_inputs=inputs)

    def by_experts(model: nn.Module) -> None:
        if not any(map(is_expert, model.parameters())):
            expert_parallel(model, experts=experts)

    for name, size, split in (
        ("tensor_parallel", world.tensor_size, by_tensor),
        ("context_parallel", world.context_size, by_context),
        ("expert_parallel", world.expert_size, by_experts),
    ):
        failures = []
        for model in models if size > 1 else ():
            try:
                split(model)
            except ArgumentError as error:  # raised on every rank, before anything is changed
                failures.append(str(error))
        if required and len(failures) == len(models):
            raise ArgumentError(f"{name}={size} does not fit the model. {failures[0]}")
        for failure in failures:
            warn_once(f"{name}={size} leaves one of the models as it is. {failure}")


def share_random_state_in_group() -> None:
    """Ranks that share a batch take their first one's generators. Every rank calls it."""
    mesh = current_mesh()
    if mesh.world.data_size < mesh.world.size:
        group, device = mesh.group(SAME_BATCH_AXES), mesh.world.device
        own = None if group.rank else random_states(device)
        set_random_states(group.all_gather_object("share random state", own)[0], device)
