"""What a quantised weight consists of: its parts, which are dense tensors of codes and scales.

A wrapper subclass, such as torchao's, names its parts through `__tensor_flatten__`. A weight of
bitsandbytes is its own first part, and keeps the others in attributes.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._torch.tensors import flatten_subclass, ignoring_subclasses

FOUR_BIT, EIGHT_BIT = "Params4bit", "Int8Params"
_IS_PART = "_shardwise_part"


class Place(NamedTuple):
    """Where a weight keeps one of its tensors."""

    name: str
    owner: object
    attribute: str

    def get(self) -> Any:
        return getattr(self.owner, self.attribute)

    def set(self, value: Tensor) -> None:
        setattr(self.owner, self.attribute, value)


@functools.cache
def bitsandbytes_class(kind: type) -> Any:
    """The library's own class among the bases, or None. It imports nothing."""
    ours = (base for base in kind.__mro__ if base.__module__.startswith("bitsandbytes."))
    return next((base for base in ours if base.__name__ in (FOUR_BIT, EIGHT_BIT)), None)


def format_of(weight: Tensor) -> str:
    """`FOUR_BIT`, `EIGHT_BIT`, or nothing."""
    return kind.__name__ if (kind := bitsandbytes_class(type(weight))) else ""


def is_quantised(weight: Any) -> bool:
    """Whether it is frozen, and stored in parts that we know how to find."""
    kind = format_of(weight)
    if not kind and not hasattr(type(weight), "__tensor_flatten__"):
        return False
    with ignoring_subclasses():
        if weight.requires_grad or weight.is_meta:
            return False
        if kind == EIGHT_BIT:
            return weight.dtype == torch.int8 and getattr(weight, "SCB", None) is not None
    if kind == FOUR_BIT:
        # Once it is repacked for inference on a CPU, it has lost bits of its scales.
        state = weight.quant_state
        return state is not None and not getattr(state, "packing_format_for_cpu", False)
    # A DTensor wraps one rank's share, and is no copy of the other ranks'.
    inner = [] if hasattr(weight, "device_mesh") else [each.get() for each in places(weight)]
    return bool(inner) and all(map(_is_dense, inner))


def _is_dense(part: object) -> bool:
    if not isinstance(part, Tensor):
        return False
    with ignoring_subclasses():
        is_strided = part.layout == torch.strided and not part.is_quantized
    return is_strided and (type(part) is Tensor or isinstance(part, nn.Parameter))


def places(weight: Any) -> Iterator[Place]:
    """Those of the parts, besides the weight itself."""
    if (kind := format_of(weight)) == FOUR_BIT:
        yield Place("absmax", weight.quant_state, "absmax")
        if weight.quant_state.nested:
            yield Place("nested_absmax", weight.quant_state.state2, "absmax")
    elif kind == EIGHT_BIT:
        yield Place("SCB", weight, "SCB")
    elif flat := flatten_subclass(weight):
        for name, inner in flat[0].items():
            if flatten_subclass(inner):
                yield from (each._replace(name=f"{name}.{each.name}") for each in places(inner))
            else:
                yield Place(name, weight, name)


def parts_of(weight: Tensor) -> dict[str, Any]:
    """By what their names add to the weight's."""
    own = {"": weight} if format_of(weight) else {}
    return own | {f".{place.name}": place.get() for place in places(weight)}


def tables_of(weight: Any) -> dict[str, Place]:
    """Tensors of at most 1 KiB that stay whole, since `state_dict()` reads their values."""
    if format_of(weight) != FOUR_BIT:
        return {}
    state = weight.quant_state
    found = [Place("quant_map", state, "code")]
    if state.nested:
        found += [Place("nested_quant_map", state.state2, "code")]
        found += [Place("nested_offset", state, "offset")]
    return {f".{place.name}": place for place in found}


def take_apart(module: Any) -> list[nn.Parameter]:
    """Make parameters of the parts of the module's own quantised weights, which it returns."""
    return [each for each in module.parameters(recurse=False) if take_weight_apart(module, each)]


def take_weight_apart(module: Any, weight: Any) -> bool:
    """Whether it is quantised. The model computes the same afterwards."""
    state = getattr(module, "state", None) if format_of(weight) == EIGHT_BIT else None
    if state is not None and getattr(weight, "SCB", None) is None and state.CB is not None:
        weight.SCB = state.SCB  # the first forward pass has moved it there
    if not is_quantised(weight):
        return False
    for place in places(weight):
        if not isinstance(place.get(), nn.Parameter):
            place.set(nn.Parameter(place.get(), requires_grad=False))
    for part in parts_of(weight).values():
        vars(part)[_IS_PART] = True
    if format_of(weight) == EIGHT_BIT:
        weight.CB = None  # it would keep the whole codes, and forward would move them to `state`
    if state is not None:
        kind: Any = type(weight)
        is_placed = kind is not bitsandbytes_class(kind)  # so its memory changes
        state.CB, state.SCB = weight if is_placed else weight.data, weight.SCB
    return True


def is_part(tensor: Tensor) -> bool:
    """Its bits must be kept as they are, whatever its dtype."""
    return _IS_PART in vars(tensor)


def is_8_bit_float(tensor: Tensor) -> bool:
    """A code that its layer multiplies with a scale, but only while it has this dtype."""
    return tensor.is_floating_point() and tensor.itemsize == 1


def dense_shape(weight: Any) -> torch.Size:
    return torch.Size(weight.quant_state.shape if format_of(weight) == FOUR_BIT else weight.shape)
