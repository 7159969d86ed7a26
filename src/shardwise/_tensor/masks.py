"""Keeps a model's dense attention masks split by rows, so that a rank holds only its queries'."""

from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwise import _operators as operators
from shardwise._comm.group import Group
from shardwise._layout.ownership import Ownership
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import Function, SplitTensor, local_of, whole_on, wrap
from shardwise._torch.autograd import in_function_transform
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.tensors import storage_id, version

_OUTER = "lt le gt ge eq ne sub and or logical_and logical_or bitwise_and bitwise_or"
_OUTER_NAMES = frozenset(form for name in _OUTER.split() for form in (name, f"__{name}__"))
_WIDEST_HEAD = 512  # zeros with no more columns may be a state or an output, and are small anyway


@compiled_only_inline
class RowMasks(TorchFunctionMode):
    """Splits the result where a column of query positions is compared with a row of key positions.

    That is how transformers builds its masks and T5 its position buckets, and whatever is computed
    from them stays split. So do the zeros that T5 has for a bias in cross attention.
    `lengths` are those of the sequences that are split.
    """

    def __init__(self, group: Group, lengths: set[int]) -> None:
        super().__init__()
        self.group, self.lengths = group, lengths

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.zeros and (split := self._rows_of_bias(args, kwargs or {})):
            return wrap(func(split.local_shape(args[0]), **(kwargs or {})), split)
        if len(args) == 2 and not (kwargs or torch.compiler.is_compiling()):
            args = self._with_split_column(func, args)
        return func(*args, **(kwargs or {}))

    def _rows_of_bias(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Split | None:
        if torch.compiler.is_compiling() or in_function_transform():
            return None
        match args:
            case [(1, int(), int(rows), int(columns))] if kwargs.keys() <= {"device", "dtype"}:
                if {rows, columns} <= self.lengths and columns > _WIDEST_HEAD:
                    return Split(self.group, 2, Ownership.zigzag(rows, self.group.size))
        return None

    def _with_split_column(self, func: Function, args: tuple[Any, ...]) -> tuple[Any, ...]:
        is_plain = all(isinstance(t, Tensor) and not isinstance(t, SplitTensor) for t in args)
        if not is_plain or operators.name_of(func) not in _OUTER_NAMES or in_function_transform():
            return args
        for column, row in args, args[::-1]:
            if (
                column.dim() >= 2
                and column.shape[-1] == 1
                and column.shape[-2] in self.lengths
                and row.shape[-1:] in [(length,) for length in self.lengths]
                and row.shape[-2:-1] in ((), (1,))
            ):
                owners = Ownership.zigzag(column.shape[-2], self.group.size)
                split = Split(self.group, column.dim() - 2, owners)
                own = wrap(local_of(column, split), split)
                return tuple(own if each is column else each for each in args)
        return args


def compact(mask: Tensor) -> Tensor:
    """Without the dimensions that `expand` has stretched."""
    if isinstance(mask, SplitTensor) or mask.requires_grad:
        return mask
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


def has_rows(mask: Tensor | None) -> bool:
    return mask is not None and mask.dim() > 1 and mask.shape[-2] > 1


# Every layer saves its mask, so layers that are given one mask must share one cut of it.
_recent_rows: deque[tuple[object, Tensor, Tensor]] = deque(maxlen=2)


def own_rows(mask: Tensor, queries: Split) -> Tensor:
    """What a rank's queries need of the mask."""
    if not has_rows(mask):
        return whole_on(mask, queries)
    split = queries.at(mask.dim() - 2)
    if isinstance(mask, SplitTensor) or mask.requires_grad or mask.is_inference():
        return local_of(mask, split)
    place = storage_id(mask), mask.storage_offset(), mask.shape, mask.stride(), mask.dtype
    key = place, version(mask), split
    for its_key, _, rows in _recent_rows:
        if its_key == key:
            return rows
    _recent_rows.append((key, mask, local_of(mask, split)))  # the mask keeps its storage's id
    return _recent_rows[-1][2]


def forget_rows() -> None:
    _recent_rows.clear()
