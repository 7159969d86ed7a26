"""Private names that concern tensors and their subclasses."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree

TensorType = TypeVar("TensorType", bound=Tensor)
Operator = torch._ops.OpOverload

ignoring_subclasses = torch._C.DisableTorchFunctionSubclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
leaves = _pytree.tree_leaves
map_only = _pytree.tree_map_only
read_data = torch._C.TensorBase.data.__get__  # type: ignore[attr-defined]
write_data = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
check_and_unscale = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default


def version(tensor: Tensor) -> int:
    """Counts in-place writes to a tensor and its views."""
    return tensor._version


def versions(tensors: Iterable[Tensor]) -> Iterator[int]:
    return map(attrgetter("_version"), tensors)


def view_base(tensor: Tensor) -> Tensor:
    base = tensor._base
    return tensor if base is None else base


def is_aliased(tensor: Tensor, known: int = 0) -> bool:
    """Whether another tensor uses the same storage, besides `known` ones."""
    storage = tensor.untyped_storage()
    # One user is the tensor and one the Python object of the storage.
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2 + known)


def move_to_own_memory(tensor: Tensor) -> bool:
    """With all tensors that use its storage. Returns False before torch 2.12, which cannot."""
    storage = tensor.untyped_storage()
    if swap := getattr(storage, "_swap_data_ptr_", None):
        swap(storage.clone())
    return swap is not None


def share_storage(first: Tensor, second: Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def plain_views_in(result: object, source: Tensor) -> list[Tensor]:
    """The tensors of no subclass in an operator's result that use the storage of `source`."""
    plain = (leaf for leaf in leaves(result) if type(leaf) is Tensor and leaf is not source)
    return [tensor for tensor in plain if share_storage(tensor, source)]


def storage_id(tensor: Tensor) -> int | None:
    """Equal for tensors that share a storage, and unique for as long as that lives."""
    return torch._C._storage_id(tensor) if torch._C._has_storage(tensor) else None  # type: ignore[attr-defined]


def without_storage(
    cls: type[TensorType], shape: Sequence[int], strides: Sequence[int], like: Tensor
) -> TensorType:
    """An instance of a `__torch_dispatch__` subclass that has a shape and no memory."""
    return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=like.dtype, device=like.device)


def as_leaf(cls: type[TensorType], data: Tensor) -> TensorType:
    return Tensor._make_subclass(cls, data, False)


def flatten_as_defaultdict(cls: type) -> None:
    """`leaves` and `map_only` look inside only the exact classes that they know."""
    node = _pytree.SUPPORTED_NODES[defaultdict]
    _pytree._private_register_pytree_node(cls, node.flatten_fn, node.unflatten_fn)


def writes_first_argument(operator: Operator) -> bool:
    alias = operator._schema.arguments[0].alias_info
    return alias is not None and alias.is_write


def norms(tensors: list[Tensor], order: float, dtype: torch.dtype | None = None) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, order, dtype=dtype)) if tensors else []


def multiply_all(tensors: list[Tensor], factor: Tensor) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def zero_all(tensors: list[Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(tensors)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(tuple(targets), tuple(sources))


def misses_views(addend: Tensor) -> bool:
    """Whether `view.add_(addend)` may write elsewhere: the CPU kernel counts the offset twice."""
    return addend.is_sparse and addend.dense_dim() == 0


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """`module.parameters(recurse=False)`, fast enough for a forward hook."""
    return [param for param in module._parameters.values() if param is not None]


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def is_norm_with_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase)


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def called_by_parameter_constructor() -> bool:
    """For a `detach` method: `nn.Parameter(t)` demands a result of the same class as `t`."""
    return sys._getframe(2).f_code is nn.Parameter.__new__.__code__


def saved_tensor_hooks_allowed() -> bool:
    """`torch.func.grad` and its relatives forbid them."""
    return bool(torch._C._autograd._saved_tensors_hooks_is_enabled())  # type: ignore[attr-defined]


def flatten_subclass(tensor: Any) -> tuple[dict[str, Any], object] | None:
    """The tensors inside a wrapper subclass and the rest of what makes it, if it tells them."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return None
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def unflatten_subclass(
    cls: Any, inner: dict[str, Any], context: object, shape: torch.Size, strides: Sequence[int]
) -> Tensor:
    tensor: Tensor = cls.__tensor_unflatten__(inner, context, shape, strides)
    return tensor


def map_inside(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Apply it to the plain tensors that a wrapper subclass consists of, or to a plain tensor."""
    if (flat := flatten_subclass(tensor)) is None:
        return function(tensor)
    inner = map_only(Tensor, lambda each: map_inside(function, each), flat[0])
    return unflatten_subclass(type(tensor), inner, flat[1], tensor.shape, tensor.stride())


def rewrap_in_place(wrapper: Tensor) -> None:
    """Give a wrapper subclass the device to which the tensors inside it have moved."""
    if flat := flatten_subclass(wrapper):
        for inner in flat[0].values():
            rewrap_in_place(inner)
        new = unflatten_subclass(type(wrapper), *flat, wrapper.shape, wrapper.stride())
        with ignoring_subclasses():
            write_data(wrapper, new)


def flag_as_parameter(wrapper: Tensor) -> Tensor:
    """What `nn.Parameter(wrapper)` does, without detaching the tensors inside."""
    vars(wrapper)["_is_param"] = True
    return wrapper
