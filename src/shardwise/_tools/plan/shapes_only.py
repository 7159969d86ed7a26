"""Runs a model whose weights are on the meta device.

Models branch on their masks, positions and routing, so small integer tensors keep real values.
Any other value that the model asks for reads as zero.
"""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from shardwise._tools.plan import costs
from shardwise._tools.plan.hardware import Rates
from shardwise._torch import tracing
from shardwise._torch.tensors import map_only

aten = torch.ops.aten

_MOST_REAL_ELEMENTS = 1 << 22
_CPU, _META = torch.device("cpu"), torch.device("meta")


class ShapesOnly(tracing.DispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._results: dict[object, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = costs.tensors_in((*args, *kwargs.values()))
        result = self._run(func, args, kwargs, tensors)
        self.observe(func, tensors, costs.tensors_in([result]))
        return result

    def observe(self, func: Any, operands: list[Tensor], results: list[Tensor]) -> None:
        """For subclasses."""

    def _run(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        known = not any(tensor.is_meta for tensor in tensors)
        if "device" in kwargs:
            shape = func(*_on_meta(args), **kwargs | {"device": _META})
            keeps_values = known and isinstance(shape, Tensor) and _deserves_values(shape, kwargs)
            return func(*args, **kwargs | {"device": _CPU}) if keeps_values else shape
        if known and not _grows_large(func, tensors):
            with contextlib.suppress(NotImplementedError):  # the model chose it for another device
                return func(*args, **kwargs)
        if func in _GUESSES:
            return _GUESSES[func](*_on_meta(args), **kwargs)
        if all(tensor.is_meta for tensor in tensors):
            return self._remembering(func, args, kwargs)
        result = self._remembering(func, _on_meta(args), _on_meta(kwargs))
        return args[0] if tracing.writes_arguments(func) and result is not None else result

    def _remembering(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Torch works shapes out slowly, and a model's blocks repeat the same calls."""
        if not tracing.returns_new_tensors(func):
            return func(*args, **kwargs)
        call = func, repr(_geometries([args, *kwargs.items()]))
        if known := self._results.get(call):
            return torch.empty_strided(known[0], known[1], dtype=known[2], device=_META)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            self._results[call] = _geometry(result)
        return result


class Clock(ShapesOnly):
    """Also adds up how long the operators would take."""

    def __init__(self, rates: Rates) -> None:
        super().__init__()
        self.rates, self.seconds = rates, 0.0

    def _run(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        result = super()._run(func, args, kwargs, tensors)
        self.seconds += costs.seconds(self.rates, func, args, kwargs, result)
        return result


def _geometry(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...], torch.dtype]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _geometries(value: object) -> object:
    """An operator's arguments nest only in lists, and torch's tree functions are slow."""
    if isinstance(value, list | tuple):
        return [_geometries(each) for each in value]
    return _geometry(value) if isinstance(value, Tensor) else value


def _on_meta(values: Any) -> Any:
    return map_only(Tensor, lambda each: each if each.is_meta else each.to(_META), values)


def _is_small(shape: torch.Size) -> bool:
    return len(shape) < 2 or math.prod(shape) <= _MOST_REAL_ELEMENTS


def _deserves_values(result: Tensor, kwargs: dict[str, Any]) -> bool:
    if result.is_floating_point() or result.is_complex():
        return result.numel() == 1 and kwargs["device"] != _META  # a coin that is tossed
    return _is_small(result.shape)


def _grows_large(func: Any, tensors: list[Tensor]) -> bool:
    if torch.Tag.pointwise not in func.tags or tracing.writes_arguments(func):
        return False
    return not _is_small(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)))


def _evenly_routed(scores: Tensor, count: int, dim: int = -1, *rest: bool) -> tuple[Tensor, Tensor]:
    best, indices = torch.topk(scores, count, dim, *rest)
    if _is_small(indices.shape):
        indices = torch.arange(indices.numel(), device=_CPU).view(indices.shape) % scores.size(dim)
    return best, indices


def _grouped_product(left: Tensor, right: Tensor, *rest: Any, **options: Any) -> Tensor:
    """Its meta kernel takes only the dtype that GPUs do."""
    product: Tensor = tracing.GROUPED_PRODUCT(left.bfloat16(), right.bfloat16(), *rest, **options)
    return product.to(left.dtype)


def _lie_alike(first: Tensor, second: Tensor) -> bool:
    places = {(id(t.untyped_storage()), t.storage_offset(), _geometry(t)) for t in (first, second)}
    return len(places) == 1


_GUESSES: dict[object, Any] = {
    tracing.READ_SCALAR: lambda tensor: torch.zeros((), dtype=tensor.dtype, device=_CPU).item(),
    aten.equal.default: lambda first, second: first.shape == second.shape,
    aten.is_set_to.default: _lie_alike,
    aten.nonzero.default: lambda mask: mask.new_empty(mask.numel(), mask.dim(), dtype=torch.int64),
    aten.topk.default: _evenly_routed,
    tracing.GROUPED_PRODUCT: _grouped_product,
}
