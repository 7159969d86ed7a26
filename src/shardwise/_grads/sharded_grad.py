"""`param.grad` at stages 2 and 3: the whole gradient's shape over this rank's elements of it.

Element-wise operators work on those elements. Reductions to one number also combine the ranks'
results, so every rank must call them. A view is another handle, which notes where it lies and sends
nothing. Any other operator gathers; see Note [Gathering for one operator].
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._comm.agreement import digest, explain_difference
from shardwise._errors import ShardwiseError
from shardwise._grads.join import followed
from shardwise._grads.norms import combine_norms, local_norms
from shardwise._memory.elements import dense_strides
from shardwise._params import fallback
from shardwise._params.fallback import cut_operand, describe_operands
from shardwise._params.param import ShardedParam
from shardwise._torch import tensors
from shardwise._torch.autograd import in_backward, never_compiled
from shardwise._torch.geometry import Geometry
from shardwise._torch.subclasses import before_taken_as_data
from shardwise._torch.tensors import Operator, leaves, map_only

aten = torch.ops.aten


class Keeper(Protocol):
    def prepare_use(self, sparam: ShardedParam, together: bool) -> None: ...
    def zero(self, sparam: ShardedParam) -> bool: ...
    def note_edit(self, description: str) -> None: ...
    def note_scalar(self, sparam: ShardedParam, scalar: Tensor) -> None: ...


@dataclass(eq=False)
class Share:
    """One rank's elements of a tensor that is laid out like a parameter."""

    sparam: ShardedParam
    local: Tensor
    keeper: Callable[[], Keeper | None] = lambda: None  # while it is the parameter's gradient
    valid: bool = True

    def detach(self, own_copy: Tensor | None) -> None:
        """The gradient was discarded, and its memory will be reused."""
        self.keeper, self.valid = lambda: None, own_copy is not None
        self.local = self.local if own_copy is None else own_copy

    def read(self, together: bool = False) -> Tensor:
        if keeper := self.keeper():
            keeper.prepare_use(self.sparam, together)
        if not self.valid:
            raise ShardwiseError(
                f"This gradient of {self.sparam.name} was discarded before it was reduced. Clone "
                "it, or call shardwise.full_grad(param), before zero_grad()."
            )
        return self.local

    @property
    def label(self) -> str:
        return f"the gradient of {self.sparam.name}"

    def shard(self) -> Tensor:
        return self.read(together=True)

    def store(self, whole: Tensor) -> None:
        self.local.copy_(self.sparam.cut(whole))


class ShardedGrad(fallback.ShardedValues):
    share: Share
    geometry: Geometry | None  # of a view
    __torch_function__ = tensors.no_torch_function

    @staticmethod
    def __new__(cls, share: Share, geometry: Geometry | None = None) -> "ShardedGrad":
        plain = Geometry(share.sparam.shape, share.sparam.strides, 0, share.local.dtype)
        with torch.inference_mode(False):  # a view must be able to share its base's version
            handle = (geometry or plain).without_storage(cls, share.local.device)
        handle.share, handle.geometry = share, None if geometry == plain else geometry
        return handle

    @property
    def shows_all(self) -> bool:
        """Whether it has each element of the gradient once, in whatever shape."""
        if (view := self.geometry) is None:
            return True
        unchanged = view.dtype == self.share.local.dtype and not (view.conjugated or view.negated)
        dense = dense_strides(self.blank()) == view.strides
        return unchanged and dense and self.numel() == self.share.sparam.shape.numel()

    def blank(self) -> Tensor:
        """The same view of a tensor on the meta device."""
        sparam, dtype = self.share.sparam, self.share.local.dtype
        whole = torch.empty_strided(sparam.shape, sparam.strides, dtype=dtype, device="meta")
        return whole if self.geometry is None else self.geometry.view_of(whole)

    @property
    def label(self) -> str:
        return self.share.label

    def finish_sync(self) -> None:
        self.share.read(together=True)

    def local_for(self, sparam: ShardedParam) -> Tensor:
        if self.geometry is None and self.share.sparam.lies_like(sparam):
            return self.share.read()
        return cut_operand(sparam, _values(self, "copy"))

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            self.copy_(value)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return (
            f"Sharded gradient({'view ' if self.geometry else ''}of={self.share.sparam.name}, "
            f"shape={tuple(self.shape)}, dtype={self.dtype}; tolist() or "
            "shardwise.full_grad(param) on every rank returns its values)"
        )

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def tolist(self) -> Any:
        return _values(self, "tolist").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return fallback.read_only(_values(self, "numpy").numpy(force=force))

    def _needs_memory(self, *_: object, **__: object) -> Any:
        raise ShardwiseError(
            f"Pickling, and reading its memory, need the whole of {self.label}, of which this rank "
            "holds a slice. Call shardwise.full_grad(param) on every rank to get it as an ordinary "
            "tensor."
        )

    data_ptr = __reduce_ex__ = __dlpack__ = _needs_memory

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Operator, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (aten.detach.default, aten.alias.default):
            return ShardedGrad(args[0].share, args[0].geometry)
        if func.is_view or func is aten._unsafe_view.default:
            return _view(func, args, kwargs or {})
        return _apply(func, args, kwargs or {})


def held_elsewhere(handles: list[ShardedGrad]) -> list[bool]:
    """Whether anything but this list refers to each handle, or to a view of it."""
    own = _references([object()])[0]  # what a list and the counting itself add
    shares = _references([handle.share for handle in handles])
    return [
        direct > own or through_view > own + 1
        for direct, through_view in zip(_references(handles), shares, strict=True)
    ]


def _references(objects: Sequence[object]) -> list[int]:
    return list(map(sys.getrefcount, objects))


@torch.no_grad()
def _give_memory(handle: ShardedGrad) -> None:
    """For the tensor that takes the handle as its `.data`. The handle itself never reads it."""
    tensors.write_data(handle, _values(handle, "tensor.data = grad"))


tensors.accept_in_foreach(ShardedGrad)
before_taken_as_data(ShardedGrad, _give_memory)

_SAME_SHAPE = frozenset({"_to_copy", "clone", "zeros_like", "ones_like", "full_like", "empty_like"})
# How the ranks' results combine, and what a rank without elements contributes.
_REDUCTIONS: dict[str, tuple[Callable[[Tensor], Tensor], float]] = {
    "sum": (torch.sum, 0),
    "mean": (torch.sum, 0),
    "count_nonzero": (torch.sum, 0),
    "_local_scalar_dense": (torch.sum, 0),
    "max": (torch.max, -torch.inf),
    "amax": (torch.max, -torch.inf),
    "min": (torch.min, torch.inf),
    "amin": (torch.min, torch.inf),
    "any": (torch.any, 0),
    "all": (torch.all, 1),
    "linalg_vector_norm": (torch.sum, 0),
}


def _view(func: Operator, args: Any, kwargs: Any) -> Any:
    # Inference mode hands over operators that autograd would have taken apart, and some copy.
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    views = func(args[0].blank(), *args[1:], **kwargs)
    return map_only(Tensor, lambda view: ShardedGrad(args[0].share, Geometry.of(view)), views)


@followed
def _values(handle: ShardedGrad, name: str) -> Tensor:
    operand = fallback.Operand(handle.share, handle.geometry)
    return fallback.as_operand(operand, fallback.gather(name, [operand]))


@followed
def _apply(func: Operator, args: Any, kwargs: Any) -> Any:
    name = func.overloadpacket.__name__
    handles = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, ShardedGrad)]
    handle, show_all = handles[0], all(each.shows_all for each in handles)
    first, result = bool(args) and args[0] is handle, None
    if show_all and func is tensors.check_and_unscale:
        return _check_and_unscale(*args)
    if show_all and name == "_foreach_norm" and len(handles) == len(args[0]):
        return _norms(*args, **kwargs)
    if operators.is_for_each(name, args) and "out" not in kwargs:
        return operators.for_each(name, args, kwargs)
    if show_all and first and name in _REDUCTIONS:
        result = _reduce(func, name, handle, args[1:], kwargs)
    elif show_all and (name in _SAME_SHAPE or operators.is_elementwise(name)):
        result = _elementwise(func, name, handles, args, kwargs)
    if result is not None:
        return result
    if first and operators.is_factory(name):
        device = kwargs.get("device") or handle.device
        return func(handle.blank(), *args[1:], **kwargs | {"device": device})
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    operands = {id(each): fallback.Operand(each.share, each.geometry) for each in handles}
    return fallback.call_on_gathered(name, func, args, kwargs, operands)[0]


def _elementwise(
    func: Operator, name: str, handles: list[ShardedGrad], args: Any, kwargs: Any
) -> Tensor | None:
    """On this rank's elements; None if that would not give the result that is wanted."""
    handle, sparam = handles[0], handles[0].share.sparam
    target = kwargs.get("out", args[0] if tensors.writes_first_argument(func) else None)
    operands = leaves((args, kwargs))
    others = [leaf for leaf in operands if not isinstance(leaf, ShardedGrad)]
    whole = [each for each in others if isinstance(each, Tensor) and each.dim()]
    if not all(_lie_alike(handle, each) for each in handles[1:]) or (whole and handle.geometry):
        return None
    if target is None and _gives_ordinary_tensor(handle, operands, kwargs):
        return None
    if target is not None and not isinstance(target, ShardedGrad):
        return None
    keeper = None if target is None else target.share.keeper()
    if name == "zero_" and keeper and keeper.zero(sparam):
        return handle
    if whole:
        handle.finish_sync()
        label, group = f"{name} on {handle.label}", sparam.bucket.group
        facts = [(f"what `{name}` combines with {handle.label}", describe_operands(whole))]
        if len(group.all_gather_object(label, digest(facts)).distinct) > 1:
            if target is None:
                return None
            remedy = (
                "The gradient is already the mean over all ranks, so edit it in the same way on "
                "each, or work on shardwise.full_grad(param)."
            )
            explain_difference(group, label, facts, remedy)

    def local(operand: Tensor) -> Tensor:
        is_handle = isinstance(operand, ShardedGrad)
        return operand.share.read() if is_handle else cut_operand(sparam, operand)  # type: ignore[attr-defined]

    local_args, local_kwargs = map_only(Tensor, local, (args, kwargs))
    local_kwargs.pop("memory_format", None)
    result = func(*local_args, **local_kwargs)
    if target is None:
        geometry = handle.geometry and handle.geometry._replace(dtype=result.dtype)
        return ShardedGrad(Share(sparam, result), geometry)
    if keeper:
        keeper.note_edit(f"{name} {sparam.name} {[_number(each) for each in others]}")
        for each in others:
            if isinstance(each, Tensor) and not (each.is_cpu or each.dim()):
                keeper.note_scalar(sparam, each)
    return target  # type: ignore[no-any-return]


def _lie_alike(first: ShardedGrad, second: ShardedGrad) -> bool:
    same_view = (first.shape, first.stride()) == (second.shape, second.stride())
    return same_view and first.share.sparam.lies_like(second.share.sparam)


def _gives_ordinary_tensor(handle: ShardedGrad, operands: list[Any], kwargs: Any) -> bool:
    """A result is of the kind of its first operand: `grad + decay` may become a gradient.

    Autograd is never given a handle, since it would add other ranks' gradients to it.
    """
    given = [each for each in operands if isinstance(each, Tensor)]
    if in_backward() or (torch.is_grad_enabled() and any(each.requires_grad for each in given)):
        return True
    layout = kwargs.get("memory_format") or torch.preserve_format
    if layout != torch.preserve_format and not handle.is_contiguous(memory_format=layout):
        return True
    if len(given) == 1:
        return False
    like_it = (each for each in given if each.shape == handle.shape and each.dtype != torch.bool)
    grows = torch.broadcast_shapes(*(each.shape for each in given)) != handle.shape
    return grows or not isinstance(next(like_it, handle), ShardedGrad)


def _number(operand: object) -> object:
    """The value of a scalar operand, where reading it waits for no device."""
    if not isinstance(operand, Tensor):
        return operand
    return operand.item() if operand.is_cpu and not operand.dim() else None


def _reduce(func: Operator, name: str, handle: ShardedGrad, args: Any, kwargs: Any) -> Any:
    """The reduction over all elements, or None if this one keeps a dimension."""
    sparam = handle.share.sparam
    if name == "_local_scalar_dense":
        return handle.sum().to(handle.dtype).item()
    if any(isinstance(arg, Tensor) for arg in (*args, *kwargs.values())):
        return None
    expected = func(torch.empty(handle.shape, dtype=handle.dtype, device="meta"), *args, **kwargs)
    if not isinstance(expected, Tensor) or expected.numel() != 1:
        return None
    if name == "linalg_vector_norm":
        return _norms([handle], args[0] if args else 2, expected.dtype)[0].view(expected.shape)
    (combine, neutral), local = _REDUCTIONS[name], handle.share.read(together=True)
    if not local.is_floating_point() and neutral in (torch.inf, -torch.inf):
        return None
    mine = local.new_full((), neutral, dtype=expected.dtype)
    if local.numel():
        mine = combine((local != 0 if name == "count_nonzero" else local).to(expected.dtype))
    total = combine(sparam.bucket.group.stack(f"{name} of the gradient of {sparam.name}", mine))
    return (total / handle.numel() if name == "mean" else total).view(expected.shape)


def _norms(
    handles: list[ShardedGrad], order: float = 2, dtype: torch.dtype | None = None
) -> list[Tensor]:
    group = handles[0].share.sparam.bucket.group
    pieces = [handle.share.read(together=not index) for index, handle in enumerate(handles)]
    label = f"norm of the gradient of {handles[0].share.sparam.name}"
    norms = combine_norms(group.stack(label, local_norms(pieces, order)), order)
    return [norm.to(dtype or piece.real.dtype) for norm, piece in zip(norms, pieces, strict=True)]


def _check_and_unscale(grads: list[Tensor], found_inf: Tensor, factor: Tensor) -> None:
    """Torch's own GradScaler: an overflow in any rank's slice must make all ranks skip."""
    handles = [grad for grad in grads if isinstance(grad, ShardedGrad)]
    handles[0].share.read(together=True)
    pieces = [grad.share.read() if isinstance(grad, ShardedGrad) else grad for grad in grads]
    tensors.check_and_unscale(pieces, found_inf, factor)
    found_inf.copy_(handles[0].share.sparam.bucket.group.stack("overflow check", found_inf).amax(0))
