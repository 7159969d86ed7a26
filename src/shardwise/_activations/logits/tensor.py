"""The tensor that stands in for logits.

Note [A view of a matrix that is not built]
As in torch, a stand-in is a shape, strides and an offset into a storage. The storage is a row-major
matrix with a formula for its rows. A view operator runs on a meta tensor, and the strides then tell
which rows and columns the result has. Once a storage is built, its stand-ins forward every operator
to real views of it, so writes reach the aliases that they would reach in torch.

Losses take their gradient straight to the layer. A custom autograd function sees only the stand-in,
and returns a whole gradient for it; so each stand-in has an autograd node of its own.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._activations.logits import chunks
from shardwise._activations.logits.counted import Rows
from shardwise._activations.logits.formula import (
    Apply,
    Formula,
    Reindex,
    device_of,
    note_built,
    stop_gradient,
)
from shardwise._activations.logits.snapshot import Carry
from shardwise._errors import ShardwiseError
from shardwise._tensor.collectives import TypedFunction
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.observation import keeping_version, write_counter
from shardwise._torch.stand_ins import refuse_pointer, shapes_only, with_autograd
from shardwise._torch.tensors import ignoring_subclasses, map_only, without_storage, write_data
from shardwise._torch.wrappers import before_taken_as_data

Function = Callable[..., Any]


class Storage:
    def __init__(self, formula: Formula, rows: int) -> None:
        self.formula, self.rows, self.width = formula, rows, formula.width
        self.device = device_of(formula)
        self.built: Tensor | None = None
        self.writes: Callable[[], int] = lambda: 0  # to what is built
        self.is_bypassed = False  # some gradient goes to the layer without passing its stand-ins
        self.views = weakref.WeakValueDictionary[int, "Logits"]()

    def ids(self) -> Tensor:
        return torch.arange(self.rows, device=self.device)

    def build(self, cause: str) -> Tensor:
        if self.built is None:
            self.built = _build(self.formula, self.ids(), cause)
            self.writes = write_counter(self.built)
        return self.built

    def was_written(self) -> None:
        for view in list(self.views.values()):
            if not view.has_foreign_history:
                view.attach()


def _build(formula: Formula, ids: Tensor, cause: str) -> Tensor:
    """With its history, in whatever mode it is first read."""
    if before_build := formula.layers[0].usage.before_build:
        before_build(4 * len(ids) * formula.width)
    with torch.inference_mode(False), torch.enable_grad():
        values = chunks.compute(formula, Rows(ids))
    note_built(formula, len(ids), cause)
    return values


class Layout(NamedTuple):
    axis: int  # along which the classes lie
    columns: slice


@compiled_only_inline
class Logits(Tensor):
    store: Storage
    geometry: Tensor  # on the meta device
    detached: bool
    node: object = None  # its own `grad_fn`
    _real: tuple[object, Tensor] | None = None  # its values, and what they are valid for

    # Set by the dispatcher, which needs this class.
    dispatch: Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]

    @classmethod
    def __torch_function__(
        cls, func: Function, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return Logits.dispatch(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Function, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Native code has got hold of one. Autograd has already linked it to its own node."""

        def values(each: Logits) -> Tensor:
            with with_autograd():
                return each.view_of(each.store.build(f"`{func}`").detach())

        args, kwargs = map_only(Logits, values, (args, kwargs or {}))
        return func(*args, **kwargs)

    @staticmethod
    def of(formula: Formula, shape: tuple[int, ...], axis: int = -1) -> "Logits":
        """`shape` is without the classes, which lie along `axis`."""
        with shapes_only():
            geometry = torch.empty(*shape, formula.width, dtype=formula.dtype, device="meta")
            geometry = geometry.movedim(-1, axis)
        return Logits.over(Storage(formula, torch.Size(shape).numel()), geometry, False)

    @staticmethod
    def over(store: Storage, geometry: Tensor, detached: bool) -> "Logits":
        like = torch.empty(0, dtype=geometry.dtype, device=store.device)
        with torch.inference_mode(False):
            view = without_storage(Logits, geometry.shape, geometry.stride(), like)
        refuse_pointer(view)
        before_taken_as_data(Logits, _give_memory)
        view.store, view.geometry, view.detached = store, geometry, detached
        store.views[id(view)] = view
        view.attach()
        return view

    def attach(self) -> None:
        """Give it the autograd node for what its storage holds now."""
        store = self.store
        inputs = store.formula.inputs if store.built is None else (store.built,)
        if not self.detached and any(each.requires_grad for each in inputs):
            with ignoring_subclasses(), torch.inference_mode(False), torch.enable_grad():
                with keeping_version(self):
                    _Whole.apply(self, *inputs)
                self.node = self.grad_fn

    @property
    def has_foreign_history(self) -> bool:
        """As the result of a custom function has, or after `requires_grad_` or `detach_`."""
        with ignoring_subclasses():
            return self.grad_fn is not self.node or (self.node is None and self.requires_grad)

    @property
    def is_lazy(self) -> bool:
        return self.store.built is None and not self.has_foreign_history

    @property
    def classes(self) -> Layout | None:
        """None if this view has lost the classes, or has mixed them with the rows."""
        geometry, width = self.geometry, self.store.width
        shape, strides = geometry.shape, geometry.stride()
        axes = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim] % width]
        if len(axes) != 1:
            return None
        axis, first = axes[0], int(geometry.storage_offset()) % width
        last = first + strides[axis] * (shape[axis] - 1)
        return Layout(axis, slice(first, last + 1, strides[axis])) if last < width else None

    def positions(self, axis: int) -> tuple[int, ...]:
        shape = self.geometry.shape
        return (*shape[:axis], *shape[axis + 1 :])

    def rows(self, axis: int) -> Tensor:
        """For each position, its row of the storage."""
        width = self.store.width
        strides = [each // width for dim, each in enumerate(self.geometry.stride()) if dim != axis]
        start = int(self.geometry.storage_offset()) // width
        return self.store.ids().as_strided(self.positions(axis), strides, start)

    def covers_storage(self, axis: int) -> bool:
        """All of it, and in its order."""
        with shapes_only():
            in_order = self.geometry.movedim(axis, -1).is_contiguous()
        return in_order and self.geometry.numel() == self.store.rows * self.store.width

    def matrix(self, rows: Tensor | None = None) -> Formula:
        """A row for each position, or for each of these rows of the storage."""
        layout, formula = self.classes, self.store.formula
        assert layout is not None
        if self.detached and formula.inputs:
            formula = Apply(stop_gradient, [formula])
        with torch.enable_grad():
            if layout.columns != slice(0, formula.width, 1):
                formula = Apply(lambda chunk: chunk[:, layout.columns], [formula])
        if rows is None and self.covers_storage(layout.axis):
            return formula
        return Reindex(formula, (self.rows(layout.axis) if rows is None else rows).reshape(-1))

    def view_of(self, matrix: Tensor) -> Tensor:
        geometry = self.geometry
        if geometry.is_contiguous() and geometry.numel() == matrix.numel():
            return matrix.view(geometry.shape)  # its backward is cheaper
        return matrix.as_strided(geometry.shape, geometry.stride(), geometry.storage_offset())

    def real_values(self, cause: str) -> Tensor:
        """A real view of the storage, which is built for that."""
        with ignoring_subclasses():
            history = self.has_foreign_history and (self.grad_fn, self.requires_grad)
            is_leaf = self.is_leaf
        if self._real is None or self._real[0] != history:
            built = self.store.build(cause)
            with torch.inference_mode(False), torch.enable_grad(), ignoring_subclasses():
                real = self.view_of(built.detach() if self.detached or history else built)
                self._real = history, Carry.apply(self, real) if history and not is_leaf else real
        if not (history and is_leaf):
            return self._real[1]
        # A leaf's history holds the leaf. Kept here, it would be a cycle that no collector sees.
        with torch.inference_mode(False), torch.enable_grad(), ignoring_subclasses():
            return Carry.apply(self, self._real[1])

    def follow(self, real: Tensor) -> None:
        """After a write to its real values, which may have got another shape or other memory."""
        assert self._real is not None
        if real is not self._real[1]:
            self._real = self._real[0], real.detach()
        place = real.shape, real.stride(), real.storage_offset()
        if place[:2] != (self.geometry.shape, self.geometry.stride()):
            size = real.untyped_storage().nbytes() // real.itemsize
            with shapes_only():
                self.geometry = self.geometry.new_empty(size).as_strided(*place)
            with ignoring_subclasses():
                write_data(self, real.detach())

    def copy_of_values(self, cause: str) -> Tensor:
        """For reading. If it has only some of the storage's rows, only those are computed."""
        layout, store = self.classes, self.store
        if not (layout and self.is_lazy) or self.geometry.numel() == store.rows * store.width:
            return self.real_values(cause)
        if self._real is None or self._real[0] is not store.formula:
            shape = self.positions(layout.axis)
            ids = torch.arange(torch.Size(shape).numel(), device=store.device)
            with torch.inference_mode(False), torch.enable_grad():
                real = _build(self.matrix(), ids, cause)
                real = real.view(*shape, real.shape[1]).movedim(-1, layout.axis)
            self._real, store.is_bypassed = (store.formula, real), True
        return self._real[1]

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        """It neither raises nor communicates, since one rank may print alone."""
        layers = self.store.formula.layers
        if self._real or self.store.built is not None or not any(each.split for each in layers):
            try:
                return repr(self.copy_of_values("Printing"))
            except ShardwiseError:
                pass
        return f"Logits(shape={tuple(self.shape)}, dtype={self.dtype}, not built)"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec or not self.dim() else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.copy_of_values("Copying").detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.copy_of_values("Pickling").detach().__reduce_ex__(protocol)


def _give_memory(logits: Logits) -> None:
    """For the tensor that takes these as its `.data`. They themselves never read it."""
    values = logits.real_values("`tensor.data = logits`").detach()
    with ignoring_subclasses():
        write_data(logits, values)


@compiled_only_inline
class _Whole(TypedFunction):
    """Takes a whole gradient for a stand-in."""

    @staticmethod
    def forward(ctx: Any, view: Logits, *inputs: Tensor) -> Tensor:
        store = ctx.store = view.store
        ctx.geometry, ctx.writes = view.geometry, store.writes()
        ctx.formula = store.formula if store.built is None else None
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(view)
        return view

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        store, geometry = ctx.store, ctx.geometry
        if store.writes() != ctx.writes:
            raise ShardwiseError(
                "The logits were edited in place, and also went to a custom autograd function. "
                "Pass it `logits.clone()`, or shard without chunked_loss."
            )
        if geometry.is_contiguous() and geometry.numel() == store.rows * store.width:
            whole = grad.reshape(store.rows, store.width)
        else:
            place = geometry.shape, geometry.stride(), geometry.storage_offset()
            whole = grad.new_zeros(store.rows, store.width).as_strided_scatter(grad, *place)
        if ctx.formula is None:
            return None, whole
        return None, *chunks.pull_back(ctx.formula, Rows(store.ids()), whole)
