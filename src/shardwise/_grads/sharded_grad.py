"""`param.grad` at stages 2 and 3: the whole gradient's shape over this rank's elements of it.

Element-wise operators work on those elements. Reductions to one number also combine the ranks'
results, so every rank must call them. A view only notes its geometry, and sends nothing. Any other
operator gathers; see Note [Gathering for one operator].
"""

import sys
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._comm.agreement import digest, explain_difference
from shardwise._errors import ShardwiseError
from shardwise._grads.join import followed
from shardwise._grads.norms import norms
from shardwise._log import warn_once
from shardwise._memory.elements import dense_strides
from shardwise._params import fallback
from shardwise._params.fallback import cut_operand, describe_operands
from shardwise._params.param import ShardedParam
from shardwise._torch import tensors, wrappers
from shardwise._torch.autograd import in_backward, never_compiled
from shardwise._torch.geometry import Geometry
from shardwise._torch.tensors import Operator, leaves, map_only

aten = torch.ops.aten
_MOST_SCALARS = 16  # that are compared in a step


class EditLog:
    """The user's edits of sharded gradients, which the ranks compare."""

    def __init__(self) -> None:
        self.digest = 0
        self.scalars: dict[int, tuple[ShardedParam, Tensor]] = {}  # operands on a device

    def note(self, what: str, sparam: ShardedParam, operands: Sequence[Any] = ()) -> None:
        text = f"{what} {sparam.name} {[_number(each) for each in operands]}"
        self.digest = zlib.crc32(text.encode(), self.digest)
        for each in operands:
            is_scalar = isinstance(each, Tensor) and not (each.is_cpu or each.dim())
            if is_scalar and len(self.scalars) < _MOST_SCALARS:
                self.scalars.setdefault(id(each), (sparam, each))


class GradOwner(Protocol):
    edits: EditLog

    def prepare_use(self, sparam: ShardedParam, together: bool) -> None: ...
    def zero(self, sparam: ShardedParam) -> bool: ...


@dataclass(eq=False)
class LocalShard:
    """One rank's elements of a tensor that is laid out like a parameter."""

    sparam: ShardedParam
    local: Tensor
    owner: Callable[[], GradOwner | None] = lambda: None  # while it is the parameter's gradient
    valid: bool = True

    def detach(self, own_copy: Tensor | None) -> None:
        """The gradient was discarded, and its memory will be reused."""
        self.owner, self.valid = lambda: None, own_copy is not None
        self.local = self.local if own_copy is None else own_copy

    def read(self, together: bool = False) -> Tensor:
        if owner := self.owner():
            if in_backward():
                self._refuse_in_backward()
            owner.prepare_use(self.sparam, together)
        if not self.valid:
            raise ShardwiseError(
                f"This gradient of {self.sparam.name} was discarded before it was reduced. Clone "
                "it, or call shardwise.full_grad(param), before zero_grad()."
            )
        return self.local

    def _refuse_in_backward(self) -> None:
        message = (
            f"The gradient of {self.sparam.name} is used while backward is still summing it. If "
            "the model is wrapped in DDP, drop the wrapper or pass average_gradients=False; "
            "otherwise use shardwise.full_grad(param) after backward."
        )
        if self.sparam.bucket.on_accelerator:  # there torch turns an error in DDP into SystemError
            warn_once(message)
        raise ShardwiseError(message)

    @property
    def label(self) -> str:
        return f"the gradient of {self.sparam.name}"

    def shard(self) -> Tensor:
        return self.read(together=True)

    def store(self, whole: Tensor) -> None:
        self.local.copy_(self.sparam.cut(whole))


class ShardedGrad(fallback.ShardedValues):
    source: LocalShard
    geometry: Geometry | None  # of a view
    __torch_function__ = tensors.no_torch_function

    @staticmethod
    def __new__(cls, source: LocalShard, geometry: Geometry | None = None) -> "ShardedGrad":
        plain = Geometry(source.sparam.shape, source.sparam.strides, 0, source.local.dtype)
        with torch.inference_mode(False):  # a view must be able to share its base's version
            grad = (geometry or plain).without_storage(cls, source.local.device)
        grad.source, grad.geometry = source, None if geometry == plain else geometry
        return grad

    @property
    def covers_all(self) -> bool:
        """Whether it has each element of the gradient once, in whatever shape."""
        if (view := self.geometry) is None:
            return True
        unchanged = view.dtype == self.source.local.dtype and not (view.conjugated or view.negated)
        dense = dense_strides(self.blank()) == view.strides
        return unchanged and dense and self.numel() == self.source.sparam.shape.numel()

    def blank(self) -> Tensor:
        """The same view of a tensor on the meta device."""
        sparam, dtype = self.source.sparam, self.source.local.dtype
        whole = torch.empty_strided(sparam.shape, sparam.strides, dtype=dtype, device="meta")
        return whole if self.geometry is None else self.geometry.view_of(whole)

    @property
    def label(self) -> str:
        return self.source.label

    def finish_sync(self) -> None:
        self.source.read(together=True)

    def local_for(self, sparam: ShardedParam) -> Tensor:
        if self.geometry is None and self.source.sparam.has_same_layout(sparam):
            return self.source.read()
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
            f"Sharded gradient({'view ' if self.geometry else ''}of={self.source.sparam.name}, "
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
            "holds a shard. Call shardwise.full_grad(param) on every rank to get it as an ordinary "
            "tensor."
        )

    data_ptr = __reduce_ex__ = __dlpack__ = _needs_memory

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Operator, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (aten.detach.default, aten.alias.default):
            return ShardedGrad(args[0].source, args[0].geometry)
        if func.is_view or func is aten._unsafe_view.default:
            return _view(func, args, kwargs or {})
        return _apply(func, args, kwargs or {})


def held_elsewhere(grads: list[ShardedGrad]) -> list[bool]:
    """Whether anything but this list refers to each gradient, or to a view of it."""
    own = _references([object()])[0]  # what a list and the counting itself add
    sources = _references([grad.source for grad in grads])
    return [
        direct > own or through_view > own + 1
        for direct, through_view in zip(_references(grads), sources, strict=True)
    ]


def _references(objects: Sequence[object]) -> list[int]:
    return list(map(sys.getrefcount, objects))


@torch.no_grad()
def _give_memory(grad: ShardedGrad) -> None:
    """For the tensor that takes this one as its `.data`. This one itself never reads it."""
    tensors.write_data(grad, _values(grad, "tensor.data = grad"))


def install() -> Callable[[], None]:
    """Tell torch of the class. Returns what undoes as much as can be undone."""
    wrappers.before_taken_as_data(ShardedGrad, _give_memory)
    return wrappers.accept_in_foreach(ShardedGrad)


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
    return map_only(Tensor, lambda view: ShardedGrad(args[0].source, Geometry.of(view)), views)


@followed
def _values(grad: ShardedGrad, name: str) -> Tensor:
    operand = fallback.Operand(grad.source, grad.geometry)
    return fallback.as_operand(operand, fallback.gather(name, [operand]))


@followed
def _apply(func: Operator, args: Any, kwargs: Any) -> Any:
    name = func.overloadpacket.__name__
    grads = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, ShardedGrad)]
    grad, cover_all = grads[0], all(each.covers_all for each in grads)
    first, result = bool(args) and args[0] is grad, None
    if cover_all and func is tensors.check_and_unscale:
        return _check_and_unscale(*args)
    if cover_all and name == "_foreach_norm" and len(grads) == len(args[0]):
        return _norms(*args, **kwargs)
    if operators.is_for_each(name, args) and "out" not in kwargs:
        return operators.for_each(name, args, kwargs)
    if cover_all and first and name in _REDUCTIONS:
        result = _reduce(func, name, grad, args[1:], kwargs)
    elif cover_all and (name in _SAME_SHAPE or operators.is_elementwise(name)):
        result = _elementwise(func, name, grads, args, kwargs)
    if result is not None:
        return result
    if first and operators.is_factory(name):
        device = kwargs.get("device") or grad.device
        return func(grad.blank(), *args[1:], **kwargs | {"device": device})
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    operands = {id(each): fallback.Operand(each.source, each.geometry) for each in grads}
    return fallback.call_on_gathered(name, func, args, kwargs, operands)[0]


def _elementwise(
    func: Operator, name: str, grads: list[ShardedGrad], args: Any, kwargs: Any
) -> Tensor | None:
    """On this rank's elements; None if that would not give the result that is wanted."""
    grad, sparam = grads[0], grads[0].source.sparam
    target = kwargs.get("out", args[0] if tensors.writes_first_argument(func) else None)
    operands = leaves((args, kwargs))
    others = [leaf for leaf in operands if not isinstance(leaf, ShardedGrad)]
    whole = [each for each in others if isinstance(each, Tensor) and each.dim()]
    if not all(_lie_alike(grad, each) for each in grads[1:]) or (whole and grad.geometry):
        return None
    if target is None and _gives_ordinary_tensor(grad, operands, kwargs):
        return None
    if target is not None and not isinstance(target, ShardedGrad):
        return None
    owner = None if target is None else target.source.owner()
    if name == "zero_" and owner and owner.zero(sparam):
        return grad
    if whole:
        grad.finish_sync()
        label, group = f"{name} on {grad.label}", sparam.bucket.group
        facts = [(f"what `{name}` combines with {grad.label}", describe_operands(whole))]
        if len(group.all_gather_object(label, digest(facts)).distinct) > 1:
            if target is None:
                return None
            remedy = (
                "The gradient is already the mean over all ranks, so edit it in the same way on "
                "each, or work on shardwise.full_grad(param)."
            )
            explain_difference(group, label, facts, remedy)

    def local(each: Tensor) -> Tensor:
        return each.source.read() if isinstance(each, ShardedGrad) else cut_operand(sparam, each)

    local_args, local_kwargs = map_only(Tensor, local, (args, kwargs))
    local_kwargs.pop("memory_format", None)
    result = func(*local_args, **local_kwargs)
    if target is None:
        geometry = grad.geometry and grad.geometry._replace(dtype=result.dtype)
        return ShardedGrad(LocalShard(sparam, result), geometry)
    if owner:
        owner.edits.note(name, sparam, others)
    return target  # type: ignore[no-any-return]


def _lie_alike(first: ShardedGrad, second: ShardedGrad) -> bool:
    same_view = (first.shape, first.stride()) == (second.shape, second.stride())
    return same_view and first.source.sparam.has_same_layout(second.source.sparam)


def _gives_ordinary_tensor(grad: ShardedGrad, operands: list[Any], kwargs: Any) -> bool:
    """A result is of the kind of its first operand: `grad + decay` may become a gradient.

    Autograd is never given a sharded one, since it would add other ranks' gradients to it.
    """
    given = [each for each in operands if isinstance(each, Tensor)]
    if in_backward() or (torch.is_grad_enabled() and any(each.requires_grad for each in given)):
        return True
    layout = kwargs.get("memory_format") or torch.preserve_format
    if layout != torch.preserve_format and not grad.is_contiguous(memory_format=layout):
        return True
    if len(given) == 1:
        return False
    like_it = (each for each in given if each.shape == grad.shape and each.dtype != torch.bool)
    grows = torch.broadcast_shapes(*(each.shape for each in given)) != grad.shape
    return grows or not isinstance(next(like_it, grad), ShardedGrad)


def _number(operand: object) -> object:
    """The value of a scalar operand, where reading it waits for no device."""
    if not isinstance(operand, Tensor):
        return operand
    return operand.item() if operand.is_cpu and not operand.dim() else None


def _reduce(func: Operator, name: str, grad: ShardedGrad, args: Any, kwargs: Any) -> Any:
    """The reduction over all elements, or None if this one keeps a dimension."""
    sparam = grad.source.sparam
    if name == "_local_scalar_dense":
        return grad.sum().to(grad.dtype).item()
    if any(isinstance(arg, Tensor) for arg in (*args, *kwargs.values())):
        return None
    expected = func(torch.empty(grad.shape, dtype=grad.dtype, device="meta"), *args, **kwargs)
    if not isinstance(expected, Tensor) or expected.numel() != 1:
        return None
    if name == "linalg_vector_norm":
        return _norms([grad], args[0] if args else 2, expected.dtype)[0].view(expected.shape)
    (combine, neutral), local = _REDUCTIONS[name], grad.source.read(together=True)
    if not local.is_floating_point() and neutral in (torch.inf, -torch.inf):
        return None
    mine = local.new_full((), neutral, dtype=expected.dtype)
    if local.numel():
        mine = combine((local != 0 if name == "count_nonzero" else local).to(expected.dtype))
    total = combine(sparam.bucket.group.stack(f"{name} of the gradient of {sparam.name}", mine))
    return (total / grad.numel() if name == "mean" else total).view(expected.shape)


def _norms(
    grads: list[ShardedGrad], order: float = 2, dtype: torch.dtype | None = None
) -> list[Tensor]:
    shards = [grad.source.read(together=not index) for index, grad in enumerate(grads)]
    sparams = [grad.source.sparam for grad in grads]
    found = norms(f"norm of the gradient of {sparams[0].name}", sparams, shards, order)
    return [norm.to(dtype or shard.real.dtype) for norm, shard in zip(found, shards, strict=True)]


def _check_and_unscale(grads: list[Tensor], found_inf: Tensor, factor: Tensor) -> None:
    """Torch's own GradScaler: an overflow in any rank's shard must make all ranks skip."""
    sources = [grad.source for grad in grads if isinstance(grad, ShardedGrad)]
    sources[0].read(together=True)
    shards = [grad.source.read() if isinstance(grad, ShardedGrad) else grad for grad in grads]
    tensors.check_and_unscale(shards, found_inf, factor)
    for group in dict.fromkeys(source.sparam.bucket.group for source in sources):
        found_inf.copy_(group.stack("overflow check", found_inf).amax(0))
