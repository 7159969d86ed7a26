"""A tensor that has its whole shape and holds one rank's local tensor, much as a DTensor does.

Note [Two ways for a gradient]
Operator rules compute on local tensors, which carry the ordinary autograd history. But a custom
autograd function sees only the split tensor, and returns whole gradients for it. So each split
tensor also has a node of its own, `_FromLocal`, whose backward scatters a whole gradient. If the
split tensor is a leaf, or got its history elsewhere, rules reach its local tensor through
`_ToLocal`, whose backward gathers.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._comm.group import Group
from shardwise._errors import ShardwiseError
from shardwise._layout.ownership import Ownership
from shardwise._tensor import collectives, terms
from shardwise._tensor.collectives import TypedFunction, tracked
from shardwise._tensor.split import Split
from shardwise._torch.autograd import observe_gradient, quick_apply
from shardwise._torch.compiler import break_graph, compiled_only_inline
from shardwise._torch.fake import class_for
from shardwise._torch.observation import keeping_version, read_grad, write_counter, write_grad
from shardwise._torch.subclasses import Unpacked, set_class
from shardwise._torch.tensors import ignoring_subclasses, view_base, write_data
from shardwise._torch.unreadable import unreadable

Function = Callable[..., Any]

NOT_IN_ONE_GRAPH = (
    "Operators on split tensors run uncompiled, so fullgraph=True cannot cover a module that is "
    "split for tensor or context parallelism. Leave out fullgraph=True, or compile only modules "
    "that are not split."
)


@compiled_only_inline
class SplitTensor(Tensor):
    sharding: Split
    local_tensor: Tensor  # the local tensor; `local` also connects it to autograd
    local_node: object  # this tensor's `grad_fn` when it was last connected to its local tensor

    # Set by the dispatcher, which needs this class.
    dispatch: Callable[[Function, tuple[type, ...], tuple[Any, ...], dict[str, Any]], Any]

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            break_graph(NOT_IN_ONE_GRAPH)
        if _is_metadata(func):
            with ignoring_subclasses():
                return func(*args, **(kwargs or {}))
        return SplitTensor.dispatch(func, types, args, kwargs or {})

    @property
    def local(self) -> Tensor:
        with ignoring_subclasses():
            if not tracked(self):
                return self.local_tensor
            node = self.grad_fn
        if node is None:
            return _ToLocal.apply(self)
        if node is not self.local_node:
            self.local_tensor, self.local_node = _ToLocal.apply(self), node
        return self.local_tensor

    def gradient_reaches_local(self) -> bool:
        """Whether the gradient ends at the local tensor, rather than at this tensor itself."""
        return getattr(self.grad_fn, "leads_to_local", False)

    def become(self, local: Tensor, split: Split) -> Tensor:
        """Take on the result of an in-place operator, with its history."""
        self.local_tensor, self.sharding = local, split
        self.follow_local()
        if tracked(local):
            with ignoring_subclasses(), keeping_version(self):
                _FromLocal.apply(self, local, split)
                self.local_node = self.grad_fn
        return self

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Any:
        """The hook is given the whole gradient."""
        if not self.gradient_reaches_local():
            return super().register_hook(hook)  # type: ignore[no-untyped-call]
        split = self.sharding
        factor = split.group.size if split.in_context else 1

        def on_local(grad: Tensor | None) -> Tensor | None:
            if grad is None:
                return None
            whole = collectives.whole_gradient(grad, split)
            replaced = hook(whole)
            local = local_of(whole if replaced is None else replaced, split).contiguous()
            return local if factor == 1 else local * factor

        if split.in_context:  # it sees no term, so nothing must take it for a user's hook
            return observe_gradient(self.local_tensor, on_local)
        return self.local_tensor.register_hook(on_local)

    def retain_grad(self) -> None:
        if self.is_leaf or not self.gradient_reaches_local():
            super().retain_grad()
        elif not self.retains_grad:
            super().retain_grad()  # lets `.grad` be read
            self.register_hook(functools.partial(_retain, weakref.ref(self), []))

    def whole(self) -> Tensor:
        return collectives.gather_from(self.local, self.sharding)

    @property
    def data(self) -> Tensor:
        return wrap(self.local_tensor.data, self.sharding)

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape:
            raise ShardwiseError(
                f"A split tensor of shape {tuple(self.shape)} cannot take the shape "
                f"{tuple(value.shape)}. Resize parameters before splitting them."
            )
        if not isinstance(value, SplitTensor) or value.local_tensor is not self.local_tensor:
            with torch.no_grad():
                local = local_of(value, self.sharding)
                self.local_tensor.data = local if isinstance(value, SplitTensor) else local.clone()
        self.follow_local()

    def follow_local(self) -> None:
        """Take on the local tensor's current dtype and device."""
        with ignoring_subclasses():
            write_data(self, placeholder(self.local_tensor, self.sharding))

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        group = self.sharding.group
        return (
            f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, split along "
            f"{self.sharding.dim}; rank {group.rank} of {group.size} holds "
            f"{tuple(self.local_tensor.shape)})"
        )

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return wrap(self.local_tensor.detach().clone(), self.sharding)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if in_context(self):
            return whole_of(self).detach().__reduce_ex__(protocol)
        raise refusal("Pickling")


@compiled_only_inline
class ContextTensor(SplitTensor):
    """Split across a context-parallel group. Its local tensor is always an ordinary one.

    A tensor that is also split across a tensor-parallel group has one of these as its local tensor.
    """

    def map_local(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        result = function(local := self.local)
        return self if result is local else wrap(result, self.sharding)

    def follow_views(self) -> Tensor:
        """For a buffer that is filled through views, whose history it then shares."""
        vars(self.local_tensor)["split_tensor"] = weakref.ref(self)
        return self

    def become(self, local: Tensor, split: Split) -> Tensor:
        owner = vars(view_base(local)).get("split_tensor", lambda: None)()
        if owner is not None and owner is not self and tracked(local) and not owner.requires_grad:
            owner.become(owner.local_tensor, owner.sharding)
        return super().become(local, split)

    def requires_grad_(self, mode: bool = True, **named: bool) -> Tensor:
        """As fine-tuning does to a frozen embedding's output. No whole gradient is formed."""
        if named.get("requires_grad", mode) and not self.requires_grad and terms.in_model():
            with torch.enable_grad():
                return self.become(self.local_tensor.detach().requires_grad_(), self.sharding)
        with ignoring_subclasses():
            return Tensor.requires_grad_(self, named.get("requires_grad", mode))

    @property
    def grad(self) -> Tensor | None:
        local = self.local_tensor
        if local.is_leaf and local.grad is not None:
            return wrap(local.grad / self.sharding.group.size, self.sharding)
        with ignoring_subclasses():
            return read_grad(self)  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if self.local_tensor.is_leaf:
            self.local_tensor.grad = None
        with ignoring_subclasses():
            write_grad(self, None if value is None else whole_of(value))


@functools.lru_cache(maxsize=4096)
def _is_metadata(func: Function) -> bool:
    return operators.name_of(func) in operators.METADATA and func is not torch.autograd.grad


def _retain(reference: Callable[[], Tensor | None], seen: list[Tensor], grad: Tensor) -> None:
    """Replaces what torch retains, which lacks what went straight to the local tensor."""
    if (tensor := reference()) is not None:
        seen[:] = [seen[0] + grad if seen and tensor.grad is not None else grad]
        tensor.grad = seen[0].clone()


def refusal(what: str) -> ShardwiseError:
    return ShardwiseError(
        f"{what} needs the whole of a tensor that is split across ranks. Do it inside "
        "`with shardwise.gathered(param_or_module):` on every rank, or on the copies that "
        "shardwise.full_state_dict(model) returns."
    )


def placeholder(local: Tensor, split: Split) -> Tensor:
    return unreadable(split.whole_shape(local.shape), local.dtype, local.device).data


def wrap(local: Tensor, split: Split) -> SplitTensor:
    tensor: Any = _from_local(None, local, split) if tracked(local) else placeholder(local, split)
    tensor.local_node, tensor.local_tensor, tensor.sharding = tensor.grad_fn, local, split
    set_class(tensor, class_for(tensor, ContextTensor) if split.in_context else SplitTensor)
    return tensor  # type: ignore[no-any-return]


def whole_of(tensor: Tensor) -> Tensor:
    while isinstance(tensor, SplitTensor):
        tensor = tensor.whole()
    return tensor


def whole_on(tensor: Tensor, split: Split) -> Tensor:
    """Whole for the group of `split`. For a tensor-parallel one, its sequence can stay split."""
    if not split.in_context:
        return tensor.whole() if splits_features(tensor) else tensor
    if isinstance(tensor, SplitTensor):
        return whole_of(tensor)
    if tracked(tensor):
        terms.meet(tensor, split.group)
    return tensor


def splits_features(tensor: object) -> TypeGuard[SplitTensor]:
    """Whether it is split across a tensor-parallel group."""
    return isinstance(tensor, SplitTensor) and not isinstance(tensor, ContextTensor)


def in_context(tensor: object) -> bool:
    """Whether it is split across a context-parallel group, and perhaps across another too."""
    return isinstance(getattr(tensor, "local_tensor", None), ContextTensor) or isinstance(
        tensor, ContextTensor
    )


def innermost(tensor: Tensor) -> Tensor:
    """The ordinary tensor that holds this rank's values."""
    while isinstance(tensor, SplitTensor):
        tensor = tensor.local_tensor
    return tensor


def splits_of(tensor: Tensor) -> list[Split]:
    """Innermost first, which is the order in which to `wrap`."""
    if not isinstance(tensor, SplitTensor):
        return []
    return [*splits_of(tensor.local_tensor), tensor.sharding]


def unpacked(tensor: Tensor) -> Tensor:
    """For an unpack hook to return. A checkpoint's inputs must keep their split of the sequence."""
    if not in_context(tensor):
        return whole_of(tensor)
    local, splits = innermost(tensor).detach(), splits_of(tensor)
    make = functools.partial(functools.reduce, wrap, splits, local)
    return Unpacked.of(make, tensor) if tensor.requires_grad else make()


def wrap_inside(local: Tensor, split: Split) -> SplitTensor:
    """`wrap` on a context group, for what a layer with split weights may have returned."""
    if isinstance(local, SplitTensor):
        return wrap(wrap(local.local, split), local.sharding)
    return wrap(local, split)


def local_of(tensor: Tensor, split: Split) -> Tensor:
    """This rank's local tensor under `split`, however the tensor is split now."""
    if isinstance(tensor, SplitTensor):
        if tensor.sharding == split:
            return tensor.local
        if splits_features(tensor):
            tensor = tensor.whole()
        if isinstance(tensor, ContextTensor) and split.in_context:
            return collectives.reshard(tensor.local, tensor.sharding, split)
    return collectives.scatter_to(whole_on(tensor, split), split)


def split_along(tensor: Tensor, group: Group, dim: int) -> SplitTensor:
    """Split along this dimension on a context group: as it is, if it is, and else evenly."""
    if isinstance(tensor, ContextTensor) and tensor.sharding.dim == dim:
        return tensor
    split = Split(group, dim, Ownership.zigzag(tensor.shape[dim], group.size))
    return wrap(local_of(tensor, split), split)


@compiled_only_inline
class _FromLocal(TypedFunction):
    @staticmethod
    def forward(ctx: Any, edited: Tensor | None, local: Tensor, split: Split) -> Tensor:
        ctx.split, ctx.writes, ctx.leads_to_local = split, write_counter(local), True
        ctx.on_context_group = split.in_context
        ctx.set_materialize_grads(False)
        if edited is None:
            return placeholder(local, split)
        ctx.mark_dirty(edited)
        return edited

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None, None]:
        if grad is None:
            return None, None, None
        if ctx.writes():
            raise ShardwiseError(
                "A split activation was edited in place, and also went to a custom autograd "
                "function. Use the out-of-place form of the operator."
            )
        if isinstance(grad, SplitTensor) and not ctx.split.in_context:
            return None, whole_of(local_of(grad, ctx.split)), None
        return None, collectives.gather_backward(whole_of(grad), ctx.split), None


_from_local = quick_apply(_FromLocal)  # once for every operator


@compiled_only_inline
class _ToLocal(TypedFunction):
    @staticmethod
    def forward(ctx: Any, tensor: SplitTensor) -> Tensor:
        ctx.split = tensor.sharding
        local = tensor.local_tensor
        return local.data if isinstance(local, SplitTensor) else local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return collectives.whole_gradient(grad, ctx.split)
