"""What kind of operation a torch function is, judged by its name."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from shardwise._torch.tensors import ignoring_subclasses


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Answered by a tensor of the right shape, dtype and device, whatever its values and strides.
METADATA = _names("""
    shape size dim ndim ndimension numel nelement dtype device layout element_size itemsize nbytes
    __len__ __hash__ __dir__ is_floating_point is_complex is_signed is_conj is_neg is_inference
    is_cpu is_cuda is_xpu is_mps is_xla is_ipu is_mtia is_maia is_vulkan is_meta is_sparse
    is_sparse_csr is_mkldnn is_quantized is_nested get_device is_same_size result_type names
    has_names name requires_grad requires_grad_ grad _grad grad_dtype grad_fn is_leaf retain_grad
    retains_grad output_nr register_hook register_post_accumulate_grad_hook _backward_hooks
    _post_accumulate_grad_hooks _version _base _is_view _cdata _has_compatible_shallow_copy_type
""")
GEOMETRY = _names("stride is_contiguous storage_offset dim_order")
# Take only shape, dtype and device from their second argument.
TEMPLATED = _names("type_as expand_as view_as reshape_as to")
CONVERSIONS = _names("to type type_as float double half bfloat16 cpu cuda xpu contiguous")
VIEWS = _names("""
    T mT t transpose permute view reshape flatten unsqueeze squeeze expand narrow select split
    chunk unbind __getitem__
""")
# Their results are no tensors, so no gradient flows through them.
READS = _names("""
    item tolist numpy __array__ __bool__ __int__ __float__ __complex__ __index__ __contains__
    __dlpack__ __cuda_array_interface__ equal allclose is_nonzero is_set_to data_ptr storage
    untyped_storage _typed_storage share_memory_ is_shared is_pinned pin_memory
""")
# Their results can write to the tensor behind torch's back.
UNGUARDED_EXPORTS = _names("__dlpack__ __cuda_array_interface__")  # arrays can be made read-only
EXPORTS = _names("numpy __array__") | UNGUARDED_EXPORTS
RANDOM_FILLS = _names("""
    uniform_ normal_ kaiming_uniform_ bernoulli_ random_ exponential_ cauchy_ log_normal_ geometric_
""")
_WRITING_SPECIAL_METHODS = _names("""
    __setitem__ __ipow__ __imod__ __ifloordiv__ __idiv__ __iand__ __ior__ __ixor__ __ilshift__
    __irshift__
""")
# Tagged point-wise in some form, but they reduce, give no tensor or two, or draw random numbers.
_MISTAGGED = _names("max min equal frexp rrelu")
_FILLS = _names("zero_ fill_ copy_ masked_fill_ clip_ constant_")
ARITHMETIC = _names("add sub mul div lerp addcmul addcdiv")
MEMORY = _names(
    "data_ptr storage untyped_storage _typed_storage share_memory_ __cuda_array_interface__"
)
# Element-wise, though torch does not tag them so under these names.
_UNTAGGED = _names("""
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __div__ __rdiv__
    __idiv__ __pow__ __rpow__ __ipow__ __neg__ __abs__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__
    __and__ __or__ __xor__ __invert__ gelu relu6 leaky_relu hardswish hardsigmoid logsigmoid
    log_sigmoid softsign tanhshrink masked_fill isfinite
""")


def name_of(function: Callable[..., Any]) -> str:
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):  # an attribute
        return str(getattr(function.__self__, "__name__", name))  # type: ignore[attr-defined]
    return name


def is_factory(name: str) -> bool:
    return name.endswith("_like") or name.startswith("new")


def selects_all(index: object) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    return all(item is ... or (isinstance(item, slice) and item == slice(None)) for item in items)


def writes_first_argument(name: str, kwargs: dict[str, Any]) -> bool:
    if name.startswith("__"):
        return name in _WRITING_SPECIAL_METHODS
    return (name.endswith("_") and name not in METADATA) or bool(kwargs.get("inplace"))


@functools.cache
def is_elementwise(name: str) -> bool:
    """Whether the operator gives the same on shards as on whole tensors."""
    if name in _FILLS | _MISTAGGED:
        return name in _FILLS
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


def acts_elementwise(name: str) -> bool:
    """`is_elementwise` for the names that Python code calls."""
    return name in _UNTAGGED or is_elementwise(name)


def can_nudge(name: str, operands: Iterable[object]) -> bool:
    """Whether its change can be lost in rounding to 16 bits. That of a mask's product cannot."""
    stem = name.removeprefix("_foreach_").strip("_").replace("true", "")
    stem = stem if stem in ARITHMETIC else stem.removeprefix("r")
    if stem != "mul" or name.startswith("_foreach_"):
        return stem in ARITHMETIC
    with ignoring_subclasses():
        return sum(isinstance(each, torch.Tensor) and each.numel() > 1 for each in operands) < 2


def in_place_form(
    name: str, args: Any, kwargs: dict[str, Any], same: Callable[[Any, Any], bool]
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]] | None:
    """The call `a.add_(b)` for `torch.add(a, b, out=a)`, and so for all arithmetic."""
    out = kwargs.get("out")
    if out is None or name not in ARITHMETIC or not (args and isinstance(args[0], torch.Tensor)):
        return None
    rest = {key: value for key, value in kwargs.items() if key != "out"}
    method = getattr(torch.Tensor, f"{name}_")
    return (method, (out, *args[1:]), rest) if same(out, args[0]) else None


def _method_of(name: str) -> str:
    method = name.removeprefix("_foreach_")
    return method.replace("maximum", "clamp_min").replace("minimum", "clamp_max")


def is_for_each(name: str, args: Any) -> bool:
    """Whether `for_each` can make this call."""
    over_first = name.startswith("_foreach_") and args and isinstance(args[0], list | tuple)
    return bool(over_first) and hasattr(torch.Tensor, _method_of(name))


def for_each(name: str, args: Any, kwargs: dict[str, Any]) -> list[Any] | None:
    """A `_foreach_` operator as one call of the method of that name for each tensor."""
    method, results = _method_of(name), []
    for index, first in enumerate(args[0]):
        rest = [arg[index] if isinstance(arg, list | tuple) else arg for arg in args[1:]]
        named = kwargs
        if method.startswith("addc") and len(rest) == 3:  # the method takes it only by name
            value = rest.pop()
            named = {"value": value[index] if isinstance(args[3], torch.Tensor) else value}
        results.append(getattr(first, method)(*rest, **named))
    return None if name.endswith("_") else results
