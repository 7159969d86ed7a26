"""Notices, and can switch off, the layers whose result depends on how a batch is divided.

It replaces functions of torch, so it is for processes that end with the run.
"""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor
from torch.nn import functional

DROPOUT, BATCH_NORM, RANDOM = "dropout", "batch norm", "random numbers"


def watch(used: set[str], without: Collection[str]) -> None:
    """From now on, add the layers that run to `used`, and skip those in `without`."""

    def is_off(layer: str) -> bool:
        if layer not in without:
            used.add(layer)
        return layer in without

    def dropout(given: dict[str, Any]) -> Tensor | None:
        active = given["training"] and given["p"] > 0
        return given["input"] if active and is_off(DROPOUT) else None

    def batch_norm(given: dict[str, Any]) -> Tensor | None:
        if not (given["training"] and is_off(BATCH_NORM)):
            return None
        inputs, weight, bias = given["input"], given["weight"], given["bias"]
        result: Tensor = inputs.movedim(1, -1).tanh()  # as bounded, and each sample's own
        result = result if weight is None else result * weight
        return (result if bias is None else result + bias).movedim(-1, 1).to(inputs.dtype)

    for name in "dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout":
        _intercept(name, dropout)
    _intercept("batch_norm", batch_norm)
    attend = functional.scaled_dot_product_attention

    def attention(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) > 4 and args[4] and is_off(DROPOUT):
            args = (*args[:4], 0.0, *args[5:])
        elif kwargs.get("dropout_p") and is_off(DROPOUT):
            kwargs["dropout_p"] = 0.0
        return attend(*args, **kwargs)

    functional.scaled_dot_product_attention = attention


def _intercept(name: str, replace: Callable[[dict[str, Any]], Tensor | None]) -> None:
    original = getattr(functional, name)
    signature = inspect.signature(original)

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        if (result := replace(given.arguments)) is not None:
            return result
        setattr(functional, name, original)  # it names itself to tensor subclasses by this name
        try:
            return original(*args, **kwargs)
        finally:
            setattr(functional, name, intercepted)

    setattr(functional, name, intercepted)
