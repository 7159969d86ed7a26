"""Builds an engine. Everything is checked, on every rank, before anything is changed."""

import weakref
from collections.abc import Iterable
from types import NoneType

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._comm.agreement import failing_together, require_same
from shardwise._comm.group import Group
from shardwise._comm.mesh import Mesh
from shardwise._engine import footprint, model_hooks, precision
from shardwise._engine.checks import unsharded
from shardwise._engine.checks.per_rank_layers import PerRankLayers
from shardwise._engine.engine import Engine, engines_of
from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._experts.placement import ExpertPlacement
from shardwise._grads import cpu_direct
from shardwise._log import warn_once
from shardwise._memory import allocator
from shardwise._memory.buffers import return_to_system
from shardwise._memory.elements import dense_strides
from shardwise._optim.offload import open_store, reserve_room
from shardwise._optim.updater import OptimizerAdapter
from shardwise._params.build import Placement, adopt_first_ranks
from shardwise._params.context import check_sharding
from shardwise._params.init.meta import give_memory
from shardwise._params.param import sharded_params, stored_param, stored_tensors
from shardwise._params.quantised import placing as quantised
from shardwise._params.replicated import deferred_gather
from shardwise._params.selection import Named, check_views, is_ordinary, shardable
from shardwise._params.stage3 import building
from shardwise._params.stage3.discovery import UnitChoice, UnitPlan, plan_units
from shardwise._params.stage3.loops import serve_in_loops
from shardwise._params.stage3.runtime import keep_ranks_in_step, runtime
from shardwise._params.stage3.unit import unit_of
from shardwise._settings import Settings
from shardwise._tensor.parameter import SplitParameter, local_param
from shardwise._torch.fake import move_to

_SAME_SETUP = "Every rank must build the same model and optimizer, and pass the same options."


def assemble(
    mesh: Mesh,
    group: Group,
    device: torch.device | None,
    settings: Settings,
    optimizers: list[Optimizer],
    model: nn.Module | None = None,
    units: UnitChoice | None = None,
) -> Engine:
    """Without a device, the parameters stay where they are."""
    deferred_gather.wait_for_all()
    peers = mesh.holders(group)
    with failing_together(peers, "shard"):
        settings.check()
        if building.construction():
            raise ShardwiseError(
                "The model is still being built. Shard it after the `sharded_init` block."
            )
        if optimizers:
            check_sharding(mesh, model, group, settings.average_gradients)
        held = held_by(optimizers)
        if model is not None and device is not None:
            give_memory(model, device)
            quantised.find_parts(model, device)
        named = {} if model is None else {param: name for name, param in model.named_parameters()}
        named |= {param: name for param, name in held.items() if param not in named}
        managed = shardable(_local_params(quantised.with_parts(named)))
        if model is not None:
            check_views(model, managed)
        device = device or common_device(managed)
        plans = unit_plans(model, units, managed) if settings.stage == 3 else []
        experts = ExpertPlacement(mesh, group, named, settings.average_gradients)
        plans = experts.own_units(model, plans)
        footprint.require_room(settings, group, device, managed, optimizers)
    facts = [(f"the option {name}", repr(value)) for name, value in settings.shared().items()]
    facts += describe(named, model, optimizers)
    facts += [
        (f"unit {i}", f"{managed[p.params[0]]} and {len(p.params) - 1} more")
        for i, p in enumerate(plans)
    ]
    require_same(peers, "shard", facts, _SAME_SETUP)
    with failing_together(peers, "check optimizers"):
        store, loads = open_store(settings, device, peers), [0] * group.size
        adapters = [
            OptimizerAdapter(each, group, device, settings, loads, store) for each in optimizers
        ]
        trained, kept = _local_params(held), set()
        if model is not None and settings.compute_dtype:
            kept = set(map(local_param, precision.kept_as_they_are(model)))
        placement = Placement(
            mesh,
            experts.group_of,
            device,
            settings.bucket_size(group.uses_backend(device)),
            dtype_of=lambda param: _compute_dtype(
                param, None if param in kept else settings.compute_dtype
            ),
            is_trained=lambda param: (
                (param in trained or (bool(trained) and param.requires_grad))
                and _needs_master(param)
            ),
            store=store,
            compute_dtype=settings.compute_dtype,
            numel_of=experts.numel_of,
        )
        reserve_room(placement, managed, optimizers)

    _retire_engines_of(managed)
    if mesh.world.tensor_size > 1:
        adopt_first_ranks(mesh.tensor(), [*named, *(() if model is None else model.buffers())])
    if settings.stage == 3:
        buckets = placement.shard(
            [{param: managed[param] for param in plan.params} for plan in plans]
        )
        if settings.compute_dtype is None:
            precision.advise_against_autocast(buckets)
    else:
        buckets = placement.replicate(managed)
    gathers = any((unit := unit_of(param)) and unit.communicates for param in managed)
    engine = Engine(mesh, group, settings, adapters, gathers, bool(experts.largest))
    engine.experts.watch(model, experts, engine.gradients)
    if model is not None and engine.gradients.model_collectives:
        engine.gradients.model_collectives.look_at(model)
    engine.add(buckets)
    _link_split(named)
    for adapter in adapters:
        adapter.add(list(adapter.groups()))
    engine.experts.advise(adapters, experts)
    if model is not None:
        quantised.prepare_layers(model, device, settings.stage)
        if settings.stage == 3:
            quantised.report_whole(model, named, mesh)
        _prepare_model(model, group, device, settings, plans)
        unsharded.watch(mesh, model, group)
        footprint.save_activations(engine, model, device)
        keep_ranks_in_step(model.modules(), needed=False)
        if gathers or experts.largest:
            serve_in_loops(mesh, group, model.modules())
        batches = group.with_replicas.size // mesh.world.context_size
        if adapters and batches > 1 and not group.is_fake:
            engine.checks.append(PerRankLayers(model, group, device, batches))
    nbytes = sum(bucket.layout.size * bucket.dtype.itemsize for bucket in buckets)
    if device.type == "cpu" and nbytes >= allocator.SMALLEST_MODEL_BYTES and not group.is_fake:
        mesh.install_once(allocator.install, allocator.install)
        weakref.finalize(engine, allocator.release).atexit = False  # no step may follow
    return_to_system(nbytes)
    return engine


def add_group(engine: Engine, adapter: OptimizerAdapter, options: dict[str, object]) -> None:
    """Give the optimizer another group. Parameters that are new to the engine stay whole."""
    optimizer, mesh, group = adapter.optimizer, engine.mesh, engine.group
    engine.require_current()
    before = len(optimizer.param_groups)
    try:
        with failing_together(group, "add_param_group"):
            try:
                type(optimizer).add_param_group(optimizer, options)
            except (TypeError, ValueError) as error:
                raise ArgumentError(f"{error}. Correct the group and add it again.") from error
            held = held_by([each.optimizer for each in engine.adapters])
            added = {param: held[param] for param in optimizer.param_groups[-1]["params"]}
            known = engine.gradients.params
            new = shardable(
                {p: n for p, n in _local_params(added).items() if stored_param(p) not in known}
            )
            experts = ExpertPlacement(mesh, group, added, engine.settings.average_gradients)
            adapter.check()
        require_same(
            group, "add_param_group", describe(added, None, [optimizer], state=False), _SAME_SETUP
        )
    except ShardwiseError:
        del optimizer.param_groups[before:]
        raise
    if new:
        if engine.settings.stage == 3:
            warn_once(
                "Parameters that are added after `shard` keep their whole weights on every rank."
            )
        engine.gradients.finish_sync("add_param_group")
        _retire_engines_of(new)
        buckets = engine.gradients.buckets
        device = buckets[0].device if buckets else common_device(new)
        placement = Placement(
            mesh,
            experts.group_of,
            device,
            engine.settings.bucket_size(group.uses_backend(device)),
            dtype_of=lambda param: _compute_dtype(param, engine.settings.compute_dtype),
            is_trained=_needs_master,
            store=adapter.store,
            compute_dtype=engine.settings.compute_dtype,
            numel_of=experts.numel_of,
        )
        if mesh.world.tensor_size > 1:
            adopt_first_ranks(mesh.tensor(), added)
        engine.experts.watch(None, experts, engine.gradients)
        engine.add(placement.replicate(new))
        _link_split(added)
    adapter.add(sharded_params(added))


def _local_params(named: Named) -> Named:
    """Of a split parameter, the engine shards this rank's local tensor."""
    return {local_param(param): name for param, name in named.items()}


def _link_split(params: Iterable[nn.Parameter]) -> None:
    for param in params:
        if isinstance(param, SplitParameter) and (sparam := stored_param(param.local_tensor)):
            sparam.set_outer(param)
            param.follow_local()


def _compute_dtype(param: nn.Parameter, wanted: torch.dtype | None) -> torch.dtype:
    return wanted if wanted and param.is_floating_point() else param.dtype


def _needs_master(param: nn.Parameter) -> bool:
    """A frozen 16-bit weight has no more bits to keep, and gets its master when it is unfrozen."""
    return param.requires_grad or param.itemsize > 2


def _retire_engines_of(params: Iterable[nn.Parameter]) -> None:
    for engine in engines_of(params):
        engine.retire()


@torch.no_grad()
def _prepare_model(
    model: nn.Module, group: Group, device: torch.device, settings: Settings, plans: list[UnitPlan]
) -> None:
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            # On a GPU, `to` and many a forward pass would move the weights out of their buckets.
            # This does nothing, and can be pickled with the model.
            vars(module)["flatten_parameters"] = NoneType
    escaped = {each: each.data_escaped for each in sharded_params(model.parameters())}
    move_to(model, device)  # what is left to move: buffers, and parameters that stay whole
    for sparam, before in escaped.items():
        sparam.data_escaped = before  # `to` assigns each `.data` to itself, and keeps nothing
    adopt_first_ranks(group, [*model.parameters(), *model.buffers()])
    for module in model.modules():
        if plans and next(module.parameters(), None) is not None:
            runtime.watch(module)
        else:
            runtime.unwatch(module)  # as `sharded_init` may have left it
    for plan in plans:
        for module in plan.modules:
            runtime.add_needs(module, plan.params[:1])
    model_hooks.install(model, group, device, settings.step_in_backward)
    if group.uses_backend(device) and not plans and group.size > 1:
        deferred_gather.watch(model)
    if settings.compute_dtype:
        precision.cast_inputs(model, settings.compute_dtype, settings.cast_inputs)
    cpu_direct.install(model)


def held_by(optimizers: list[Optimizer]) -> Named:
    held: Named = {}
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for number, group in enumerate(groups):
        for index, param in enumerate(group["params"]):
            names = group.get("param_names")
            name = names[index] if names else f"parameter {index} of group {number}"
            if param in held:
                raise ArgumentError(
                    f"{name} is also {held[param]}. Give each parameter to one group, once."
                )
            held[param] = name
    return held


def common_device(named: Named) -> torch.device:
    devices = {param.device for param in named}
    if len(devices) > 1:
        raise ArgumentError(f"The parameters are on several devices ({devices}). Move them to one.")
    return devices.pop() if devices else torch.device("cpu")


def unit_plans(model: nn.Module | None, units: UnitChoice | None, managed: Named) -> list[UnitPlan]:
    if model is None:
        raise ArgumentError("Stage 3 needs the model. Call shardwise.shard(model, optimizer).")
    try:
        found = plan_units(model, units)
    except ShardwiseError:
        raise
    except Exception as error:
        if units is None:
            raise
        raise ArgumentError(
            f"units={units!r} raised {type(error).__name__}: {error}. A function must take one "
            "module and say whether it is a unit; or pass modules, their classes or their names."
        ) from error
    plans = [
        UnitPlan([t for p in plan.params for t in stored_tensors(p)], plan.modules)
        for plan in found
    ]
    planned = {param for plan in plans for param in plan.params}
    plans.append(UnitPlan([param for param in managed if param not in planned], []))
    plans = [
        UnitPlan([param for param in plan.params if param in managed], plan.modules)
        for plan in plans
    ]
    return [plan for plan in plans if plan.params]


def describe(
    named: Named, model: nn.Module | None, optimizers: list[Optimizer], state: bool = True
) -> list[tuple[str, str]]:
    def tensor(value: Tensor) -> str:
        sparam = stored_param(value)
        strides = sparam.strides if sparam else dense_strides(value) if is_ordinary(value) else ()
        return f"shape {tuple(value.shape)}, strides {strides}, {value.dtype}"

    def option(value: object) -> str:
        simple = isinstance(value, int | float | str | tuple | None) or (
            isinstance(value, Tensor) and value.numel() == 1
        )
        return (
            repr(value.item() if isinstance(value, Tensor) and simple else value)
            if simple
            else type(value).__name__
        )

    facts = [(name, f"{tensor(p)}, requires_grad={p.requires_grad}") for p, name in named.items()]
    if model is not None:
        facts += [(f"the buffer {name}", tensor(buffer)) for name, buffer in model.named_buffers()]
    for number, optimizer in enumerate(optimizers):
        facts.append((f"optimizer {number}", type(optimizer).__name__))
        for index, group in enumerate(optimizer.param_groups):
            where = f"group {index} of optimizer {number}"
            facts += [
                (f"member {i} of {where}", named.get(p, "")) for i, p in enumerate(group["params"])
            ]
            facts += [
                (f"{key} of {where}", option(value))
                for key, value in sorted(group.items())
                if key != "params"
            ]
        if state:
            states = [
                (name, sorted(optimizer.state[p]))
                for p, name in named.items()
                if optimizer.state.get(p)
            ]
            facts += [
                (f"the optimizer state of {name}", repr(keys)) for name, keys in sorted(states)
            ]
    return facts
