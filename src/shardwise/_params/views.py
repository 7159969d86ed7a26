"""Views that outlive the gather they were taken from."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from shardwise import _operators as operators
from shardwise._errors import ShardwiseError
from shardwise._params.slot import Slot
from shardwise._torch.autograd import never_compiled
from shardwise._torch.compiler import compiled_only_inline, hide_from_compiler
from shardwise._torch.tensors import ignoring_subclasses, leaves, plain_views_in


@compiled_only_inline
class GatheredView(Tensor):
    """Reads like any tensor. A write would reach no slice, so it raises."""

    slot: Slot
    generation: int

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: Any = None,
    ) -> Any:
        return cls._call(func, types, args, kwargs)

    @classmethod
    @never_compiled
    def _call(
        cls, func: Callable[..., Any], types: tuple[type, ...], args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        name, kwargs = operators.name_of(func), kwargs or {}
        if name not in operators.METADATA and any(kind is not cls for kind in types):
            return NotImplemented  # a partitioned parameter among the operands goes first
        views = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, GatheredView)]
        may_write = operators.writes_first_argument(name, kwargs) or name in operators.EXPORTS
        for view in leaves((args[:1] if may_write else (), kwargs.get("out"))):
            if isinstance(view, GatheredView):
                raise ShardwiseError(
                    f"`{name}` could write to a view of {view.slot.name}, which is partitioned. "
                    "Do it inside `with shardwise.gathered(param, modifier_rank=0):`."
                )
        for view in views:
            if view.generation != view.slot.generation and name not in operators.METADATA:
                raise ShardwiseError(
                    f"This view of {view.slot.name} was taken before the parameter changed. Take "
                    "it again, or clone it inside `with shardwise.gathered(param):`."
                )
        with ignoring_subclasses():
            result = func(*args, **kwargs)
            guard_views(result, {view.slot: view for view in views})
        return result


def guard_views(result: object, sources: Mapping[Slot, Tensor]) -> None:
    for slot, source in sources.items():
        for view in plain_views_in(result, source):
            hide_from_compiler(GatheredView)
            view.__class__ = GatheredView
            vars(view).update(slot=slot, generation=slot.generation)
