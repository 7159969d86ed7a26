"""All-gathered copies of split tensors. A write to one, or to a view, reaches the original."""

from typing import Any

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._errors import ShardwiseError
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import Function, SplitTensor, innermost, local_of, wrap
from shardwise._torch.autograd import never_compiled
from shardwise._torch.compiler import compiled_only_inline, hide_from_compiler
from shardwise._torch.observation import write_counter
from shardwise._torch.subclasses import GuardedView, in_classes
from shardwise._torch.tensors import leaves


class Gathered:
    def __init__(self, source: SplitTensor, split: Split | None = None) -> None:
        """With `split`, the copy is not whole but resharded."""
        self.source = source
        self.whole = wrap(local_of(source, split), split) if split else source.whole()
        self.edits = write_counter(innermost(self.whole))
        self.source_edits = write_counter(innermost(source))
        self._history = innermost(self.whole).grad_fn

    def write_back(self) -> None:
        history = innermost(self.whole).grad_fn
        with torch.set_grad_enabled(history is not self._history):
            self.source.copy_(self.whole)
        self._history = history
        self.source_edits = write_counter(innermost(self.source))


@compiled_only_inline
class GatheredCopy(GuardedView):
    """A view of a gathered copy. In one process it would be a view of the split tensor itself."""

    origin: Gathered

    @classmethod
    def __torch_function__(
        cls, func: Function, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return cls._call(func, args, kwargs)

    @classmethod
    @never_compiled
    def _call(cls, func: Function, args: tuple[Any, ...], kwargs: Any) -> Any:
        name, kwargs = operators.name_of(func), kwargs or {}
        copies = {id(leaf): leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, cls)}
        if name not in operators.METADATA and any(c.origin.source_edits() for c in copies.values()):
            raise ShardwiseError(
                "A split tensor was edited after this view of it had been gathered, so the view "
                "is out of date. Take the view again, or clone() it to keep the old values."
            )
        # Disabling subclasses instead would also hide the split tensors from a backward pass.
        origins = {key: vars(copy).pop("origin") for key, copy in copies.items()}
        try:
            with in_classes(copies.values(), {cls: Tensor}):
                result = func(*args, **kwargs)
                for target in written_by(name, args, kwargs):
                    if id(target) in origins:
                        origins[id(target)].write_back()
        finally:
            for key, copy in copies.items():
                copy.origin = origins[key]
        if name not in operators.METADATA:
            guard_copies(result, list(origins.values()))
        return result


def guard_copies(result: object, origins: list[Gathered]) -> None:
    hide_from_compiler(GatheredCopy)
    found = [innermost(leaf) for leaf in leaves(result) if isinstance(leaf, Tensor)]
    for origin in origins:
        GatheredCopy.guard(found, innermost(origin.whole), origin=origin)


def written_by(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors a call writes. Versions miss inference tensors and fused optimizers' writes."""
    if not operators.writes_first_argument(name, kwargs):
        return leaves(kwargs.get("out"))
    first = args[0] if args else next(each for each in kwargs.values() if isinstance(each, Tensor))
    return leaves(args if isinstance(first, list | tuple) else first)
