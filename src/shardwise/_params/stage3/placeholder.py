"""A stage-3 parameter while it is sharded. Each use reaches its shards or gathers it."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from shardwise import _operators as operators
from shardwise._comm.weight_use import announce
from shardwise._errors import ShardwiseError
from shardwise._params.fallback import ShardedValues
from shardwise._params.masters import can_assign, is_rounded
from shardwise._params.param import ParamClasses, ShardedParam, stored_param
from shardwise._params.rounded_copies import as_copy, casting_operands
from shardwise._params.stage3 import building, views
from shardwise._params.stage3.runtime import runtime
from shardwise._params.stage3.unit import unit_of
from shardwise._params.stage3.unsharded import UnshardedParameter
from shardwise._torch.autograd import accumulator, never_compiled
from shardwise._torch.calls import converting_a_module
from shardwise._torch.compiler import break_graph, compiled_only_inline, hide_from_compiler
from shardwise._torch.conversion import called_by_to_empty
from shardwise._torch.tensors import (
    as_leaf,
    called_by_parameter_constructor,
    ignoring_subclasses,
    leaves,
    map_only,
    read_data,
    write_data,
)

Function = Callable[..., Any]


@compiled_only_inline
class _Sharded(Tensor):
    """What a placeholder and its `.data` have in common."""

    @classmethod
    def __torch_function__(
        cls, func: Function, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        _stay_out_of_graph()
        name = operators.name_of(func)
        if name in operators.METADATA and func is not torch.autograd.grad:
            with ignoring_subclasses():
                return func(*args, **(kwargs or {}))
        kwargs = dict(kwargs or {})
        if not args and "tensor" in kwargs:  # as `nn.init` passes it
            with torch.set_grad_enabled(torch.is_grad_enabled() and not name.endswith("_")):
                return _call(func, name, (kwargs.pop("tensor"),), kwargs)
        return _call(func, name, args, kwargs)

    def detach(self) -> Tensor:
        _stay_out_of_graph()
        origin = _origin(self)
        if not isinstance(origin, _Sharded):
            return origin.detach()
        if origin is self and called_by_parameter_constructor():
            return _new_parameter(self)
        hide_from_compiler(PlaceholderData)
        alias = as_leaf(PlaceholderData, _sparam(self).placeholder)
        alias.origin = origin
        _sparam(self).data_aliases[id(alias)] = alias
        return alias

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if _origin(value) is not _origin(self):
            _assign(self, value)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        if not isinstance(_origin(self), _Sharded):
            return repr(self.detach())
        sparam = _sparam(self)
        group = sparam.bucket.group
        return (
            f"Sharded parameter(shape={tuple(sparam.shape)}, dtype={self.dtype}, "
            f"device={self.device}, requires_grad={self.requires_grad}; rank "
            f"{group.rank} of {group.size} holds {sparam.local.length} elements)"
        )

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(_origin(self), _Sharded):
            raise _refusal("Pickling", self)
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if isinstance(self, PlaceholderData):  # as in a state dict, whose copy is often pickled
            return self.detach().clone()
        return building.copied(_sparam(self), memo)

    def __create_write_items__(self, *_: object) -> NoReturn:
        """`dcp.save` asks this. Each rank would go on to gather other weights than the others."""
        raise _refusal("`dcp.save`", self)


class Placeholder(_Sharded, nn.Parameter):
    """Has the parameter's shape, dtype and identity, and none of its values."""


class PlaceholderData(_Sharded):
    """`param.data` or `param.detach()`: stands for the parameter, so that no write is lost."""

    origin: Tensor


CLASSES = ParamClasses(sharded=Placeholder, unsharded=UnshardedParameter)


def _stay_out_of_graph() -> None:
    if torch.compiler.is_compiling():
        break_graph(
            "Compiled code uses a sharded parameter away from its module, which gathers it, so "
            "fullgraph=True cannot cover it. Leave out fullgraph=True, or compile only the blocks."
        )


def _origin(tensor: Tensor) -> Tensor:
    return tensor.origin if isinstance(tensor, PlaceholderData) else tensor


def _sparam(tensor: Tensor) -> ShardedParam:
    sparam = stored_param(_origin(tensor))
    assert sparam is not None
    return sparam


def _from_construction(tensor: Tensor) -> bool:
    unit = unit_of(_origin(tensor))
    return unit is not None and unit.from_construction


@never_compiled
def _call(func: Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func in (torch.autograd.grad, torch.autograd.backward):
        args, kwargs = map_only(Placeholder, _edge, (args, kwargs))
        return func(*args, **kwargs)
    if call := operators.in_place_form(name, args, kwargs, lambda a, b: _origin(a) is _origin(b)):
        (func, args, kwargs), name = call, f"{name}_"
    tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    ours = [tensor for tensor in tensors if isinstance(_origin(tensor), _Sharded)]
    if any(isinstance(tensor, PlaceholderData) and tensor.requires_grad for tensor in tensors):
        raise _refusal("Making a new parameter", next(t for t in tensors if _origin(t) is not t))
    if not ours:
        return _on_whole(func, args, kwargs)
    first = args[0] if args and args[0] is ours[0] else None

    if len(ours) == 1 and _needs_no_values(name, is_first=first is not None):
        args, kwargs = map_only(_Sharded, lambda tensor: _blank(tensor, name), (args, kwargs))
        return func(*args, **kwargs)
    target = None
    if first is not None and name in operators.CONVERSIONS:
        sample = torch.empty([0] * first.dim(), dtype=first.dtype, device=first.device)
        target = func(sample, *args[1:], **kwargs)
        if not isinstance(target, Tensor):
            return target  # `type()`
        if target is sample and _keeps_layout(first, name, kwargs):
            return first
    if first is not None and name == "detach_":
        return first.requires_grad_(False)

    if announce(in_forward=False):
        return _call(func, name, args, kwargs)
    running = views.model_is_running()
    if (
        (construction := building.construction())
        and not running
        and all(map(_from_construction, ours))
    ):
        construction.make_whole([_sparam(tensor) for tensor in ours], [*map(_origin, tensors)])
        return _on_whole(func, args, kwargs)
    if running:
        return _in_units(func, args, kwargs, ours)
    writes = any(
        isinstance(each, views.GatheredView) or isinstance(_origin(each), _Sharded)
        for each in views.targets_of(func, args, kwargs)
    )
    if not writes and _is_differentiable(name, tensors):
        views.refresh(name, tensors)
        result = _in_units(func, args, kwargs, ours)
        return (
            as_copy(result) if name == "clone" and is_rounded(_sparam(ours[0]).bucket) else result
        )
    if operators.is_for_each(name, args):
        return operators.for_each(name, args, kwargs)
    if first is not None and name == "__setitem__" and operators.selects_all(args[1]):
        name = "copy_" if isinstance(args[2], Tensor) else "fill_"
        func, args = getattr(Tensor, name), (first, args[2])
    in_place = operators.writes_first_argument(name, kwargs)
    if first is not None and in_place and operators.is_elementwise(name):
        return _edit(func, name, args, kwargs)
    if first is not None and target is not None and _from_construction(first):
        sparam = _sparam(first)
        if target.is_meta:
            return torch.empty_strided(
                sparam.shape, sparam.strides, dtype=target.dtype, device="meta"
            )
        if _keeps_layout(first, name, kwargs):
            return building.converted(sparam, target.dtype, target.device).detach()
        (whole,) = sparam.bucket.read([sparam], exact=True)
        param = nn.Parameter(func(whole, *args[1:], **kwargs), requires_grad=False)
        building.shard_alone(
            sparam.bucket.mesh, sparam.bucket.group, param, sparam.name, sparam.classes
        )
        return param.detach()
    if first is not None and name == "detach":  # called as a function, as for a split parameter
        return first.detach()
    if target is not None and converting_a_module():
        raise _refusal("Casting or moving the model", ours[0])
    if name in operators.MEMORY or name in operators.UNGUARDED_EXPORTS:
        raise _refusal(f"`{name}`", ours[0])

    if name == "lerp_" and first is None and any(is_rounded(_sparam(each).bucket) for each in ours):
        func = casting_operands(func)

    def current(data: PlaceholderData) -> Tensor:
        return data if isinstance(data.origin, _Sharded) else data.origin.detach()

    args, kwargs = map_only(PlaceholderData, current, (args, kwargs))
    return views.on_gathered(func, args, kwargs, {id(tensor): _sparam(tensor) for tensor in ours})


def _keeps_layout(tensor: Tensor, name: str, kwargs: dict[str, Any]) -> bool:
    default = torch.contiguous_format if name == "contiguous" else torch.preserve_format
    layout = kwargs.get("memory_format") or default
    return layout == torch.preserve_format or tensor.is_contiguous(memory_format=layout)


def _new_parameter(tensor: Tensor) -> Tensor:
    """`nn.Parameter(tensor)`, which shares the values, as `weight_norm` has it."""
    construction = building.construction()
    if construction is None or not _from_construction(tensor):
        raise _refusal("Making a new parameter", tensor)
    construction.make_whole([_sparam(tensor)])
    return as_leaf(type(tensor), read_data(tensor))


def _edge(param: Tensor) -> GradientEdge:
    """Names the parameter in autograd's `inputs=` without gathering it."""
    if not param.requires_grad:
        raise ShardwiseError(
            f"{_sparam(param).name} does not require grad; leave it out of `inputs`."
        )
    return GradientEdge(accumulator(param), 0)


def _needs_no_values(name: str, is_first: bool) -> bool:
    if is_first:
        return name in operators.GEOMETRY or operators.is_factory(name)
    return name in operators.TEMPLATED


def _blank(tensor: Tensor, name: str) -> Tensor:
    sparam = _sparam(tensor)
    device = "meta" if name in operators.GEOMETRY else tensor.device
    return torch.empty_strided(sparam.shape, sparam.strides, dtype=tensor.dtype, device=device)


def _is_differentiable(name: str, tensors: list[Tensor]) -> bool:
    if not torch.is_grad_enabled() or name in operators.READS:
        return False
    # A view or cast of a frozen weight may yet meet an input that requires grad.
    may_meet_one = name in operators.VIEWS or name in operators.CONVERSIONS
    may_meet_one = may_meet_one and isinstance(tensors[0], Placeholder)
    return may_meet_one or any(tensor.requires_grad for tensor in tensors)


def _on_whole(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = map_only(PlaceholderData, lambda data: data.origin.detach(), (args, kwargs))
    return func(*args, **kwargs)


def _in_units(
    func: Function, args: tuple[Any, ...], kwargs: dict[str, Any], ours: list[Tensor]
) -> Any:
    """Gathers as a module does, so that backward can gather again."""
    params = [_origin(tensor) for tensor in ours]
    with runtime.using([unit for param in params if (unit := unit_of(param))]):
        result = _on_whole(func, args, kwargs)
        for param in params:
            data = read_data(param)
            views.guard_views(result, _sparam(param), data, data.storage_offset() * data.itemsize)
        return result


def _edit(func: Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    target: Tensor = args[0]
    views.require_writable(func, target, _sparam(target))

    def operand(tensor: Tensor) -> ShardedParam | Tensor:
        if isinstance(tensor, ShardedValues):
            tensor.finish_sync()
        return _sparam(tensor) if isinstance(_origin(tensor), _Sharded) else tensor.detach()

    views.edit_shards(_sparam(target), func, name, *map_only(Tensor, operand, (args[1:], kwargs)))
    return target


def _assign(target: Tensor, value: Tensor) -> None:
    """`target.data = value`, which is also how `Module.to` converts a parameter."""
    if isinstance(target, PlaceholderData):
        raise _refusal("Assigning to `.data.data`", target)
    if not _from_construction(target) and called_by_to_empty():
        return  # the values are to be replaced, and the shards already have their memory
    if (
        _from_construction(target)
        and isinstance(value, PlaceholderData)
        and _from_construction(value)
    ):
        building.converted(_sparam(value), value.dtype, value.device, into=_sparam(target).param)
    elif _from_construction(target) and (construction := building.construction()):
        construction.make_whole([_sparam(target)], [value])
        target.data = value.detach()
    elif value.shape == target.shape and can_assign(_sparam(target), value.dtype):
        _detach_aliases(_sparam(target))
        target.detach().copy_(value.detach())
        _sparam(target).assignments += 1
    else:
        raise _refusal("Changing the shape or dtype", target)


def _detach_aliases(sparam: ShardedParam) -> None:
    """A `.data` taken before an assignment keeps the old values, as a backup relies on."""
    held = list(sparam.data_aliases.values())
    if any(sparam.bucket.group.all_gather_object(f"assign to {sparam.name}.data", bool(held))):
        (old,) = sparam.bucket.read([sparam], exact=False)
        for alias in held:
            vars(alias)["origin"] = old
            with ignoring_subclasses():
                write_data(alias, old)  # for `other.data = alias`, which asks no class
        sparam.data_aliases.clear()


def _refusal(what: str, tensor: Tensor) -> ShardwiseError:
    sparam = stored_param(_origin(tensor))
    return ShardwiseError(
        f"{what} needs the whole of {sparam.name if sparam else 'a parameter'}, which is "
        "sharded across the ranks. Do it inside `with shardwise.gathered(param_or_module):` on "
        "every rank, with modifier_rank=0 to keep edits. shardwise.full_state_dict(model) copies "
        "all weights; to cast or move a model, do so before `shard`."
    )
