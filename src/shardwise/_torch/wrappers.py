"""What torch must be told about a wrapper subclass. Each function returns what undoes it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._foreach_utils import _foreach_supported_types


def accept_in_foreach(kind: type[Tensor]) -> Callable[[], None]:
    """Make torch's gradient utilities pass whole lists of this class to one operator."""
    _foreach_supported_types.append(kind)
    return lambda: _foreach_supported_types.remove(kind)


def before_taken_as_data(kind: type[Tensor], listener: Callable[[Any], None]) -> None:
    """Call `listener(value)` in `tensor.data = value`, if only `value` is of this class."""
    _data_listeners()[0][kind] = listener


@functools.cache  # which also keeps the registration alive
def _data_listeners() -> tuple[dict[type, Callable[[Any], None]], object]:
    """An operator takes one kernel for a key, so all classes share this one.

    The assignment asks neither class, and takes the storage even of a wrapper that has none. It
    does run one operator, and only a tensor with `__torch_dispatch__` has this key. The kernel is
    never removed, or assigning a tensor that has outlived its world would crash.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default
    python_keys = torch.DispatchKeySet(torch.DispatchKey.PythonTLSSnapshot)
    python_keys = python_keys.add(torch.DispatchKey.Python)
    listeners: dict[type, Callable[[Any], None]] = {}

    def kernel(target: Tensor, value: Tensor) -> Any:
        for kind, listener in listeners.items():
            if isinstance(value, kind) and not isinstance(target, kind):
                listener(value)
        with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(python_keys):
            return operator(target, value)

    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, kernel, "PythonTLSSnapshot")
    return listeners, library
