"""Keeps a write to a gathered copy from being lost."""

from typing import Any

from torch import Tensor

from shardwise import _operators as operators
from shardwise._errors import ShardwiseError
from shardwise._tensor.tensor import Function
from shardwise._torch import tensors
from shardwise._torch.tensors import ignoring_subclasses, leaves


class GatheredCopy(Tensor):
    """A view of a gathered operand. Writing to it would not reach the split tensor."""

    @classmethod
    def __torch_function__(
        cls, func: Function, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = operators.name_of(func), kwargs or {}
        if any(kind is not cls for kind in types):
            return NotImplemented  # the other subclass goes first
        if operators.writes_first_argument(name, kwargs) and args and isinstance(args[0], cls):
            raise ShardwiseError(
                f"`{name}` would write to a gathered copy of a split tensor, not to the tensor. "
                "Assign instead (tensor[index] = ...), or use the out-of-place form."
            )
        with ignoring_subclasses():
            result = func(*args, **kwargs)
            guard_copies(result, [leaf for leaf in leaves(args) if isinstance(leaf, cls)])
        return result


def guard_copies(result: object, sources: list[Tensor]) -> None:
    for tensor in leaves(result):
        if type(tensor) is Tensor and any(tensors.share_storage(tensor, each) for each in sources):
            tensor.__class__ = GatheredCopy
