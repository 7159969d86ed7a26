"""How a library renames and rearranges weights when it saves them, as plain data.

Note [Conversions are data]
transformers saves many models in another layout than they have in memory: it renames weights,
splits fused experts, and permutes the rows of attention heads. Its code for that needs the model
and the whole state dict. So it runs once on stand-ins (see `trace`), and what it did is
kept in two primitives: a strided view, and a concatenation. Replaying those needs a few tensors at
a time, and neither the model nor the library, and a checkpoint that holds them holds no code.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._torch.tensors import no_torch_function, without_storage

Shape = tuple[int, ...]
ZEROS = -1  # the buffer of a view that is padding
aten = torch.ops.aten


class View(NamedTuple):
    buffer: int  # counts a step's inputs, and then its concatenations; all are contiguous
    offset: int
    shape: Shape
    strides: Shape

    def of(self, buffers: Sequence[Tensor]) -> Tensor:
        if self.buffer == ZEROS:
            return buffers[0].new_zeros(self.shape)
        whole = buffers[self.buffer]
        return whole.as_strided(self.shape, self.strides, int(whole.storage_offset()) + self.offset)

    def fits(self, buffers: Sequence[Shape]) -> bool:
        numbers = self.offset, *self.shape, *self.strides
        if not all(type(each) is int and each >= 0 for each in numbers):
            return False
        last = self.offset + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        if self.buffer == ZEROS:
            return True
        if not 0 <= self.buffer < len(buffers):
            return False
        size = math.prod(buffers[self.buffer])
        return 0 in self.shape or (last < size and math.prod(self.shape) <= size)


class Concat(NamedTuple):
    """A new buffer. With one view, it is a contiguous copy."""

    dim: int
    views: tuple[View, ...]

    @property
    def shape(self) -> Shape:
        first, dim = self.views[0].shape, self.dim
        if len(self.views) == 1:
            return first
        return *first[:dim], sum(view.shape[dim] for view in self.views), *first[dim + 1 :]

    def fits(self, buffers: Sequence[Shape]) -> bool:
        others = {(*p.shape[: self.dim], *p.shape[self.dim + 1 :]) for p in self.views}
        return (
            all(view.fits(buffers) and 0 <= self.dim < len(view.shape) for view in self.views)
            and len(others) == 1
        )


class Layout(NamedTuple):
    """Makes a step's outputs from its inputs. The layers of a model share one."""

    concats: tuple[Concat, ...]
    outputs: tuple[View, ...]

    def buffer_shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return [*inputs, *(concat.shape for concat in self.concats)]

    def fits(self, inputs: Sequence[Shape]) -> bool:
        buffers = list(inputs)
        for concat in self.concats:
            if not concat.fits(buffers):
                return False
            buffers.append(concat.shape)
        return all(view.fits(buffers) and view.buffer != ZEROS for view in self.outputs)

    def apply(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        buffers = [each.contiguous() for each in inputs]
        for dim, views in self.concats:
            buffers.append(torch.cat([view.of(buffers) for view in views], dim).contiguous())
        return [view.of(buffers) for view in self.outputs]

    def undo(self, outputs: Sequence[Tensor], inputs: Sequence[Shape]) -> list[Tensor]:
        """The inputs, of the given shapes. An element that is in no output is zero."""
        dtype = outputs[0].dtype
        bits = getattr(torch, f"int{8 * dtype.itemsize}")
        buffers = [outputs[0].new_zeros(shape, dtype=bits) for shape in self.buffer_shapes(inputs)]
        for view, value in zip(self.outputs, outputs, strict=True):
            view.of(buffers).copy_(value.to(dtype).view(bits))
        for dim, views in reversed(self.concats):
            values = buffers.pop().split([view.shape[dim] for view in views], dim)
            for view, value in zip(views, values, strict=True):
                view.of(buffers).bitwise_or_(value)  # so that unused elements erase nothing
        return [each.view(dtype) for each in buffers]


class Step(NamedTuple):
    """Tensors of the model that are converted together. Without a layout, one is just renamed."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    layout: Layout | None = None


def encode_steps(steps: Sequence[Step]) -> dict[str, Any]:
    """For JSON."""
    numbers: dict[Layout, int] = {}
    rows = [
        (inputs, outputs, None if layout is None else numbers.setdefault(layout, len(numbers)))
        for inputs, outputs, layout in steps
    ]
    return {"steps": rows, "layouts": list(numbers)}


def decode_steps(fields: Mapping[str, Any], shapes: Mapping[str, Shape]) -> list[Step] | None:
    """None unless the fields, which may come from a file, convert tensors of these shapes."""

    def parsed(rows: Any) -> tuple[View, ...]:
        return tuple(View(int(a), b, tuple(c), tuple(d)) for a, b, c, d in rows)

    try:
        layouts = [
            Layout(tuple(Concat(dim, parsed(views)) for dim, views in concats), parsed(outputs))
            for concats, outputs in fields["layouts"]
        ]
        steps = [
            Step(tuple(inputs), tuple(outputs), None if number is None else layouts[number])
            for inputs, outputs, number in fields["steps"]
        ]
        for inputs, outputs, layout in steps:
            counts = (len(inputs), len(layout.outputs)) if layout else (1, 1)
            if (len(inputs), len(outputs)) != counts or not (inputs and outputs):
                return None
            if layout and not layout.fits([shapes[name] for name in inputs]):
                return None
        made = [name for step in steps for name in step.outputs]
        is_whole = sorted(name for step in steps for name in step.inputs) == sorted(shapes)
        are_names = len(set(made)) == len(made) and all(isinstance(name, str) for name in made)
    except (TypeError, ValueError, LookupError, OverflowError):
        return None
    return steps if is_whole and are_names else None


class NotARearrangement(Exception):
    """The message says what the function did besides moving elements."""


@dataclass(eq=False)
class _Buffer:
    """A tensor of the state dict, a concatenation of views, or else zeros."""

    inputs: tuple[str, ...]  # the tensors of the state dict that its elements come from
    views: Sequence["_StandIn"] = ()
    dim: int = 0


class _StandIn(Tensor):
    """A view of a buffer. It claims to be on the CPU so that lists of indices keep their values."""

    buffer: _Buffer
    geometry: Tensor  # on the meta device, where torch works out the strides of views

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *rest = args
        if func.is_view or func.overloadpacket.__name__ == "_unsafe_view":
            result = func(first.geometry, *rest, **kwargs or {})
            if isinstance(result, Tensor) and result.dtype == first.dtype:
                return _view(first.buffer, result)
            if not isinstance(result, Tensor):
                return [_view(first.buffer, each) for each in result]
        elif func is aten.clone.default:
            return _concatenated([first], 0) if first.dim() else first
        elif func is aten.cat.default:
            return _concatenated(first, *rest or [0])
        elif func is aten.stack.default:
            return _concatenated([each.unsqueeze(*rest or [0]) for each in first], *rest or [0])
        elif func is aten.new_zeros.default:
            return _new(_Buffer(()), rest[0], first.dtype)
        elif func is aten.index.Tensor:
            *whole, index = rest[0]
            if all(each is None for each in whole) and _is_list(index):
                return _concatenated(
                    [first.narrow(len(whole), i, 1) for i in index.tolist()], len(whole)
                )
        elif func is aten.index_select.default and _is_list(rest[1]):
            return _concatenated([first.narrow(rest[0], i, 1) for i in rest[1].tolist()], rest[0])
        raise NotARearrangement(f"it calls {func}")


def _is_list(index: Tensor) -> bool:
    return type(index) is Tensor and index.dim() == 1 and index.dtype == torch.int64


def _view(buffer: _Buffer, geometry: Tensor) -> _StandIn:
    like = torch.empty(0, dtype=geometry.dtype, device="cpu")
    view = without_storage(_StandIn, geometry.shape, geometry.stride(), like)
    view.buffer, view.geometry = buffer, geometry
    return view


def _new(buffer: _Buffer, shape: Sequence[int], dtype: torch.dtype) -> _StandIn:
    return _view(buffer, torch.empty(shape, dtype=dtype, device="meta"))


def _concatenated(views: Sequence[Any], dim: int) -> _StandIn:
    if not all(isinstance(view, _StandIn) for view in views):
        raise NotARearrangement("it adds values of its own")
    shape, dim = list(views[0].shape), dim % views[0].dim()
    shape[dim] = sum(view.shape[dim] for view in views)
    inputs = dict.fromkeys(name for view in views for name in view.buffer.inputs)
    return _new(_Buffer(tuple(inputs), views, dim), shape, views[0].dtype)


def trace(
    convert: Callable[[dict[str, Tensor]], Mapping[str, Any]], tensors: Mapping[str, Tensor]
) -> list[Step]:
    """The steps, in the order of what `convert` returns. Only shapes and dtypes are looked at."""
    with torch.inference_mode(False), torch.no_grad():
        given = {name: _new(_Buffer((name,)), t.shape, t.dtype) for name, t in tensors.items()}
        results = convert(dict(given))
    together: dict[str, tuple[str, ...]] = {}  # an input belongs to one step, which can be undone
    for name, result in results.items():
        if not isinstance(result, _StandIn) or not result.buffer.inputs:
            raise NotARearrangement(f"it makes up {name}")
        sources = (each for n in result.buffer.inputs for each in together.get(n, (n,)))
        inputs = tuple(dict.fromkeys(sources))
        together |= dict.fromkeys(inputs, inputs)
    if lost := sorted(given.keys() - together.keys()):
        raise NotARearrangement(f"it loses {lost[0]}")
    groups: dict[tuple[str, ...], dict[str, _StandIn]] = {}
    for name, result in results.items():
        groups.setdefault(together[result.buffer.inputs[0]], {})[name] = result
    return [
        Step(inputs, tuple(made), _layout([given[name] for name in inputs], list(made.values())))
        for inputs, made in groups.items()
    ]


def _layout(inputs: list[_StandIn], outputs: list[_StandIn]) -> Layout | None:
    if len(outputs) == 1 and outputs[0] is inputs[0]:
        return None
    numbers = {each.buffer: number for number, each in enumerate(inputs)}
    concats: list[Concat] = []

    def described(view: _StandIn) -> View:
        buffer, geometry = view.buffer, view.geometry
        if buffer.views and buffer not in numbers:
            concats.append(Concat(buffer.dim, tuple(map(described, buffer.views))))
            numbers[buffer] = len(numbers)
        shape: Shape = tuple(geometry.shape)
        offset = int(geometry.storage_offset())
        return View(numbers.get(buffer, ZEROS), offset, shape, geometry.stride())

    made = tuple(map(described, outputs))  # first, since it fills `concats`
    return Layout(tuple(concats), made)
