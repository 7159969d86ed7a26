"""`param.grad` at stages 2 and 3: the whole gradient's shape over this rank's elements of it.

Element-wise operators work on those elements. Reductions to one number also combine the ranks'
results, so every rank must call them. Nothing else can be right, and raises.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._comm.agreement import require_same
from shardwise._engine.join import followed
from shardwise._engine.norms import combine_norms, local_norms
from shardwise._errors import ShardwiseError
from shardwise._params.edits import cut_operand, describe_operands
from shardwise._params.slot import Slot
from shardwise._torch import tensors
from shardwise._torch.autograd import never_compiled
from shardwise._torch.tensors import Operator, leaves, map_only

aten = torch.ops.aten


class Keeper(Protocol):
    def prepare_use(self, slot: Slot, together: bool) -> None: ...
    def zero(self, slot: Slot) -> bool: ...
    def note_edit(self, description: str) -> None: ...


@dataclass(eq=False)
class Share:
    """One rank's elements of a tensor that is laid out like a parameter."""

    slot: Slot
    local: Tensor
    keeper: Callable[[], Keeper | None] = lambda: None  # while it is the parameter's gradient
    valid: bool = True

    def detach(self, own_copy: Tensor | None) -> None:
        """The gradient was discarded, and its memory will be reused."""
        self.keeper, self.valid = lambda: None, own_copy is not None
        self.local = self.local if own_copy is None else own_copy

    def read(self, together: bool = False) -> Tensor:
        if keeper := self.keeper():
            keeper.prepare_use(self.slot, together)
        if not self.valid:
            raise _refusal("Using a gradient that was discarded before it was reduced", self.slot)
        return self.local


class GradientHandle(Tensor):
    share: Share
    __torch_function__ = tensors.no_torch_function

    @staticmethod
    def __new__(cls, share: Share, flat: bool = False) -> "GradientHandle":
        slot = share.slot
        shape, strides = ((slot.shape.numel(),), (1,)) if flat else (slot.shape, slot.strides)
        with torch.inference_mode(False):  # a view must be able to share its base's version
            handle = tensors.without_storage(cls, shape, strides, like=share.local)
        handle.share = share
        return handle

    def local_for(self, slot: Slot) -> Tensor:
        if not self.share.slot.lies_like(slot):
            raise _refusal(f"Combining it with the gradient of {slot.name}", self.share.slot)
        return self.share.read()

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            self.copy_(value)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return (
            f"Sharded gradient(of={self.share.slot.name}, shape={tuple(self.shape)}, "
            f"dtype={self.dtype}; shardwise.full_grad(param) returns its values)"
        )

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def _needs_memory(self, *_: object, **__: object) -> Any:
        raise _refusal("Reading its memory", self.share.slot)

    numpy = tolist = data_ptr = __array__ = __reduce_ex__ = __dlpack__ = _needs_memory

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Operator, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (aten.detach.default, aten.alias.default):
            return GradientHandle(args[0].share, flat=args[0].shape != args[0].share.slot.shape)
        return _apply(func, args, kwargs or {})


def held_elsewhere(handles: list[GradientHandle]) -> list[bool]:
    """Whether anything but this list refers to each handle, or to a view of it."""
    own = _references([object()])[0]  # what a list and the counting itself add
    shares = _references([handle.share for handle in handles])
    return [
        direct > own or through_view > own + 1
        for direct, through_view in zip(_references(handles), shares, strict=True)
    ]


def _references(objects: Sequence[object]) -> list[int]:
    return list(map(sys.getrefcount, objects))


tensors.accept_in_foreach(GradientHandle)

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


@followed
def _apply(func: Operator, args: Any, kwargs: Any) -> Any:
    name = func.overloadpacket.__name__
    if func is tensors.check_and_unscale:
        return _check_and_unscale(*args)
    if name == "_foreach_norm" and all(isinstance(each, GradientHandle) for each in args[0]):
        return _norms(*args, **kwargs)
    if name.startswith("_foreach_"):
        return operators.for_each(name, args, kwargs)
    handle = next(leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, GradientHandle))
    first = args[0] is handle
    if first and name in ("view", "_unsafe_view") and list(args[1]) in ([-1], [handle.numel()]):
        if handle.is_contiguous():
            return GradientHandle(handle.share, flat=True)
    elif first and name in _REDUCTIONS:
        if (result := _reduce(func, name, handle, args[1:], kwargs)) is not None:
            return result
    elif name in _SAME_SHAPE or operators.is_elementwise(name):
        target = kwargs.get("out", args[0] if tensors.writes_first_argument(func) else None)
        if target is None or isinstance(target, GradientHandle):
            return _elementwise(func, name, handle, target, args, kwargs)
    # Inference mode hands over operators that autograd would have taken apart.
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    raise _refusal(f"`{name}`", handle.share.slot)


def _elementwise(
    func: Operator,
    name: str,
    handle: GradientHandle,
    target: GradientHandle | None,
    args: Any,
    kwargs: Any,
) -> Tensor:
    slot, keeper = handle.share.slot, None if target is None else target.share.keeper()
    if name == "zero_" and keeper and keeper.zero(slot):
        return handle
    others = [leaf for leaf in leaves((args, kwargs)) if not isinstance(leaf, GradientHandle)]
    if whole := [each for each in others if isinstance(each, Tensor) and each.dim()]:
        if handle.shape != slot.shape:
            raise _refusal(f"`{name}` on a flattened handle", slot)
        handle.share.read(together=True)
        subject = f"what `{name}` combines with the gradient of {slot.name}"
        require_same(
            slot.bucket.group,
            f"{name} on the gradient of {slot.name}",
            [(subject, describe_operands(whole))],
            "The gradient is already the mean over all ranks, so edit it in the same way on each, "
            "or work on shardwise.full_grad(param).",
        )

    def local(operand: Tensor) -> Tensor:
        if not isinstance(operand, GradientHandle):
            return cut_operand(slot, operand)
        if operand.shape != handle.shape:
            raise _refusal(f"`{name}` between handles of different shapes", slot)
        return operand.local_for(slot)

    local_args, local_kwargs = map_only(Tensor, local, (args, kwargs))
    local_kwargs.pop("memory_format", None)
    result = func(*local_args, **local_kwargs)
    if target is None:
        return GradientHandle(Share(slot, result), flat=handle.shape != slot.shape)
    if keeper:
        keeper.note_edit(f"{name} {slot.name} {[_number(each) for each in others]}")
    return target


def _number(operand: object) -> object:
    """The value of a scalar operand, where reading it waits for no device."""
    if not isinstance(operand, Tensor):
        return operand
    return operand.item() if operand.is_cpu and not operand.dim() else None


def _reduce(func: Operator, name: str, handle: GradientHandle, args: Any, kwargs: Any) -> Any:
    """The reduction over all elements, or None if this one keeps a dimension."""
    slot = handle.share.slot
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
    total = combine(slot.bucket.group.stack(f"{name} of the gradient of {slot.name}", mine))
    return (total / handle.numel() if name == "mean" else total).view(expected.shape)


def _norms(
    handles: list[GradientHandle], order: float = 2, dtype: torch.dtype | None = None
) -> list[Tensor]:
    group = handles[0].share.slot.bucket.group
    pieces = [handle.share.read(together=not index) for index, handle in enumerate(handles)]
    label = f"norm of the gradient of {handles[0].share.slot.name}"
    norms = combine_norms(group.stack(label, local_norms(pieces, order)), order)
    return [norm.to(dtype or piece.real.dtype) for norm, piece in zip(norms, pieces, strict=True)]


def _check_and_unscale(grads: list[Tensor], found_inf: Tensor, factor: Tensor) -> None:
    """Torch's own GradScaler: an overflow in any rank's slice must make all ranks skip."""
    handles = [grad for grad in grads if isinstance(grad, GradientHandle)]
    handles[0].share.read(together=True)
    pieces = [grad.share.read() if isinstance(grad, GradientHandle) else grad for grad in grads]
    tensors.check_and_unscale(pieces, found_inf, factor)
    found_inf.copy_(handles[0].share.slot.bucket.group.stack("overflow check", found_inf).amax(0))


def _refusal(what: str, slot: Slot) -> ShardwiseError:
    return ShardwiseError(
        f"{what} needs the whole gradient of {slot.name}, of which this rank holds a slice. Call "
        "shardwise.full_grad(param) on every rank to get it as an ordinary tensor."
    )
