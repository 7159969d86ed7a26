"""A stage-3 parameter while its module runs: whole, and watched for what forward writes to it.

Such a write reaches only the all-gathered copy, so resharding must find it and store it. Most show
in the version counter. NumPy, a kernel that is given a pointer, and the `.data` of some views leave
no trace there, so values are compared in a unit's first passes, and from then on if they differ.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._errors import ShardwiseError
from shardwise._layout.buckets import aligned
from shardwise._log import warn_at_user_line
from shardwise._params.param import Bucket, ShardedParam, stored_param
from shardwise._torch.compiler import (
    compiled_only_inline,
    compiler_at_work,
    not_compiled_alone,
)
from shardwise._torch.fake import faking
from shardwise._torch.subclasses import CopiedAsPlain, GuardedView
from shardwise._torch.tensors import no_torch_function, write_data


def _data_aliases(tensor: Tensor) -> Any:
    """The tensors that `.data` has returned, kept with the storage that they share."""
    return vars(tensor.untyped_storage()).setdefault("aliases", weakref.WeakValueDictionary())


@compiled_only_inline
class _CountingWrites(Tensor):
    """Writes through the real `.data` leave the version as it is, and would reach no shard."""

    __torch_function__ = no_torch_function

    @property
    def data(self) -> Tensor:
        alias = self.detach()
        if type(alias) is UnshardedView:
            _data_aliases(alias)[id(alias)] = alias
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise ShardwiseError(
                f"A sharded parameter of shape {tuple(self.shape)} and {self.dtype} cannot "
                "change either during forward. Resize and cast the model before `shard`."
            )
        if value.is_set_to(self):
            return
        sparam, values = stored_param(self), self.detach()
        too_late = sparam is not None and sparam.saved and not values.equal(value)
        for alias in list(_data_aliases(self).values()):
            if alias is not self and alias.is_set_to(self):
                write_data(alias, values.clone())  # it keeps the old values, as in torch
        values.copy_(value)
        if sparam and too_late:
            raise ShardwiseError(
                f"Forward assigned {sparam.name}.data after using it, so backward would see other "
                "values than forward did. Compute with a new tensor, such as "
                "`weight + (other - weight).detach()`, or shard at stage 2."
            )


class UnshardedView(_CountingWrites, GuardedView):
    pass


def _passing_on(name: str) -> object:
    """A view method whose results count writes too."""
    member = getattr(Tensor, name)
    is_method = callable(member)
    take_view = member if is_method else member.__get__

    @not_compiled_alone
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # the tracer would resolve `take_view` to this method
            found = getattr(torch.ops.aten.alias(self), name)
            return found(*args, **kwargs) if is_method else found
        result = take_view(self, *args, **kwargs)
        if not compiler_at_work():
            UnshardedView.guard(result, self)
        return result

    return method if is_method else property(method)


for _name in (*operators.VIEWS, "detach"):
    setattr(_CountingWrites, _name, _passing_on(_name))


class UnshardedParameter(_CountingWrites, CopiedAsPlain):
    """It has no `__torch_function__`, so operators are as fast as on a plain parameter."""


_LATER_PASSES = frozenset(16**power for power in range(1, 6))  # few, since the host waits


class UnseenWrites:
    def __init__(self) -> None:
        self._passes: Counter[bool] = Counter()  # with and without gradients
        self._found = self._late = False
        self._before: list[tuple[Bucket, Tensor, Tensor]] = []

    def begin(self, wholes: Sequence[tuple[Bucket, Tensor]]) -> None:
        training = torch.is_grad_enabled()
        self._passes[training] += 1
        self._late = self._passes[training] in _LATER_PASSES
        if (self._found or self._late or self._passes[training] == 1) and not faking():
            self._before = [(b, whole, _sums(b, whole)) for b, whole in wholes if not whole.is_meta]

    def end(self, counted: set[ShardedParam]) -> list[ShardedParam]:
        """The weights that have changed since `begin`, besides those whose writes were counted."""
        before, self._before = self._before, []
        changed = [
            sparam
            for bucket, whole, sums in before
            for sparam, same in zip(
                bucket.sparams, (_sums(bucket, whole) == sums).tolist(), strict=True
            )
            if not same and sparam not in counted
        ]
        if changed and self._late and not self._found:
            warn_at_user_line(
                "unseen write in forward",
                f"Forward writes to {changed[0].name} in a way that torch does not count, such as "
                "through NumPy or a pointer. From now on that is kept, but earlier writes may have "
                "been lost. Write with torch's in-place operators.",
                any_rank=True,
            )
        self._found = self._found or bool(changed)
        return changed


def _sums(bucket: Bucket, whole: Tensor) -> Tensor:
    spans = (
        whole[sparam.start : sparam.start + aligned(sparam.shape.numel())]
        for sparam in bucket.sparams
    )
    return torch.stack([span.view(torch.int64).sum() for span in spans])
