from shardwise._params.operators import *
from shardwise._params.operators import _names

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


def acts_elementwise(name: str) -> bool:
    """`is_elementwise` for the names that Python code calls."""
    return name in _UNTAGGED or (is_elementwise(name) and name not in ("max", "min"))


def for_each(name, args, kwargs):
    """A `_foreach_` operator as one call of the method of that name for each tensor."""
    method, results = name.removeprefix("_foreach_"), []
    for index, first in enumerate(args[0]):
        rest = [arg[index] if isinstance(arg, list | tuple) else arg for arg in args[1:]]
        results.append(getattr(first, method)(*rest, **kwargs))
    return None if name.endswith("_") else results
