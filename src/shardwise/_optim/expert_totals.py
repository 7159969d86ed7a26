"""Steps one rank's experts under an optimizer that couples them only through totals.

Adafactor and LAMB scale a tensor's update by its norms. Here such a norm, sum, mean or extreme of
a stacked weight, or of a tensor computed from it, is completed across the ranks, and `numel()`
counts all experts. So only single numbers travel. A trial decides whether that is enough.
"""

import abc
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from shardwise import _operators as operators
from shardwise._errors import ShardwiseError
from shardwise._params.param import ShardedParam
from shardwise._tensor.split import Split
from shardwise._torch.tensors import leaves

Combine = Callable[[Tensor], Tensor]  # takes the ranks' parts along a new first dimension

_NORMS = frozenset({"norm", "linalg_norm", "linalg_vector_norm"})
_OTHER_TOTALS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum, "mean": torch.sum, "max": torch.amax, "amax": torch.amax,
    "min": torch.amin, "amin": torch.amin,
}  # fmt: skip
_HARMLESS = operators.METADATA | operators.CONVERSIONS | {"data", "detach", "clone"}


class Totals(TorchFunctionMode, abc.ABC):
    """For one step. `shares` has, for each weight, the experts that are here and all of them."""

    def __init__(self, optimizer: Optimizer, shares: Mapping[Tensor, tuple[int, int]]) -> None:
        self._shares, self._weight_of = shares, WeakIdKeyDictionary()
        for weight in shares:
            for each in weight, *leaves(optimizer.state.get(weight)):
                if isinstance(each, Tensor) and each.dim():
                    self._weight_of[each] = weight

    @abc.abstractmethod
    def complete(self, weight: Tensor, part: Tensor, combine: Combine) -> Tensor:
        """A total over all experts, from that over the ones here."""

    @abc.abstractmethod
    def note(self, weight: Tensor, use: str) -> None:
        """An operator is about to run that may or may not keep the experts apart."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operators.name_of(func), kwargs or {}
        tensors = (each for each in leaves((args, kwargs)) if isinstance(each, Tensor))
        weight = next((self._weight_of[each] for each in tensors if each in self._weight_of), None)
        if weight is None:
            return func(*args, **kwargs)
        if operators.is_for_each(name, args):
            with self:
                return operators.for_each(name, args, kwargs)
        held, experts = self._shares[weight]
        if name in ("numel", "nelement"):
            return func(*args, **kwargs) * experts // held
        if name in _NORMS or name in _OTHER_TOTALS:
            dims, combine = _reduction(name, args, kwargs)
            if combine:
                part = func(*args, **kwargs)
                part = part * (held / experts) if name == "mean" else part
                return self.complete(weight, part, combine)
            self.note(weight, f"{name} along {dims}")
        elif not (name in _HARMLESS or operators.acts_elementwise(name)):
            self.note(weight, name)
        result = func(*args, **kwargs)
        for each in leaves((result, args[0] if name == "__setitem__" else None)):
            if isinstance(each, Tensor) and (each.dim() or not operators.is_factory(name)):
                self._weight_of[each] = weight
        return result


def _reduction(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[object, Combine | None]:
    """Its dimensions and, if those are all, how to combine the results of parts."""
    given = dict(zip(("input", *["ord"] * (name in _NORMS), "dim"), args, strict=False)) | kwargs
    tensor, dim = given.get("input"), given.get("dim", given.get("axis"))
    if isinstance(given.get("other", dim), Tensor):  # the larger of two
        return "no dimension", None
    dims = [dim] if isinstance(dim, int) else dim
    if tensor is None or ("out" in given and given["out"] is not None):
        return dim, None
    if dims and (len(dims) < tensor.dim() or name in ("max", "min")):  # those give indices too
        return dim, None
    if name in _OTHER_TOTALS:
        return dim, functools.partial(_OTHER_TOTALS[name], dim=0)
    order = given.get("ord", given.get("p"))
    if order in (None, "fro"):
        order = 2
    elif name == "linalg_norm" or isinstance(order, str) or order <= 0:  # as of a matrix
        return dim, None
    return dim, functools.partial(torch.linalg.vector_norm, ord=order, dim=0)


class AcrossRanks(Totals):
    """`tried` has the uses of each weight that the trial has seen."""

    def __init__(self, optimizer: Optimizer, tried: Mapping[ShardedParam, Collection[str]]) -> None:
        self._tried = tried
        self._sparams: dict[Tensor, ShardedParam] = {sparam.key: sparam for sparam in tried}
        self._splits: dict[Tensor, Split] = {each.key: each.split for each in tried if each.split}
        shares = {k: (len(k), split.ownership.size) for k, split in self._splits.items()}
        super().__init__(optimizer, shares)

    def complete(self, weight: Tensor, part: Tensor, combine: Combine) -> Tensor:
        label = f"complete a total of {self._sparams[weight].name}"
        return combine(self._splits[weight].group.stack(label, part))

    def note(self, weight: Tensor, use: str) -> None:
        if use not in self._tried[sparam := self._sparams[weight]]:
            raise ShardwiseError(
                f"The step applies `{use}` to {sparam.name}, which it never did in a trial, and "
                "this rank has only some of those experts. Give them to an optimizer that "
                "treats each expert by itself, such as AdamW"
            )
