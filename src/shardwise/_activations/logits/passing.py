"""Operators that give another stand-in: views, casts, choices of rows, element-wise functions."""

from typing import Any

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._activations.logits import rowwise
from shardwise._activations.logits.dispatch import ELEMENTWISE, rule
from shardwise._activations.logits.formula import Apply, Cast, Formula, Operand, stop_gradient
from shardwise._activations.logits.tensor import Function, Logits
from shardwise._tensor.tensor import whole_of
from shardwise._torch.stand_ins import shapes_only
from shardwise._torch.tensors import leaves, map_only, share_storage

_MOST_STEPS = 48  # a longer formula would take more time and memory than the logits
_VIEWS = """
    view reshape flatten unflatten view_as reshape_as contiguous T mT t transpose swapaxes swapdims
    permute movedim moveaxis squeeze unsqueeze narrow select split split_with_sizes tensor_split
    chunk unbind
"""


def class_axis(input: object, dim: object) -> int | None:
    """`dim`, if it is the one along which the classes of a stand-in lie."""
    if isinstance(dim, list | tuple) and len(dim) == 1:
        dim = dim[0]
    if not (isinstance(input, Logits) and (layout := input.classes) and isinstance(dim, int)):
        return None
    return layout.axis if dim in (layout.axis, layout.axis - input.dim()) else None


def derived(formula: Formula, shape: tuple[int, ...], axis: int = -1) -> Logits:
    if formula.inputs and not torch.is_grad_enabled():
        formula = Apply(stop_gradient, [formula])
    return Logits.of(formula, shape, axis)


@rule(*_VIEWS.split())
def view(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, Logits):
        return None
    if operators.name_of(func).endswith("_as"):
        func, args = getattr(Tensor, operators.name_of(func)[:-3]), (args[0].shape,)
    if any(isinstance(each, Tensor) and each.dim() for each in leaves((args, kwargs))):
        return None
    args, kwargs = map_only(Tensor, int, (args, kwargs))
    with shapes_only():
        result = func(input.geometry, *args, **kwargs)
    if result is input.geometry:
        return input
    parts = leaves(result)
    if any(each.dtype != input.dtype for each in parts):
        return None
    if all(share_storage(each, input.geometry) for each in parts):
        detached = input.detached or not torch.is_grad_enabled()
        return map_only(Tensor, lambda each: Logits.over(input.store, each, detached), result)
    if (axis := class_axis(input, -1)) is None or not result.is_contiguous():
        return None
    copy = derived(input.matrix(), input.positions(axis))
    return copy if result.shape == copy.shape else copy.view(result.shape)


@rule("detach", "data")
def detach(func: Function, input: Logits) -> Tensor:
    return Logits.over(input.store, input.geometry, detached=True)


@rule("__getitem__")
def index(func: Function, input: Tensor, key: Any) -> Tensor | None:
    items = key if isinstance(key, tuple) else (key,)
    if not isinstance(input, Logits) or any(isinstance(each, Logits) for each in leaves(key)):
        return None
    if all(map(_is_basic, items)):
        return view(func, input, key)  # type: ignore[no-any-return]
    if (axis := class_axis(input, -1)) is None:
        return None
    if not all(_is_basic(each) or isinstance(each, Tensor | list | range) for each in items):
        return None
    has_ellipsis = any(each is ... for each in items)
    if items[-1] is not ... and (has_ellipsis or sum(map(_dims_taken, items)) > axis):
        if not (isinstance(items[-1], slice) and items[-1] == slice(None)):
            return _entries(input, items)
        items = items[:-1]
    if sum(map(_dims_taken, items)) > axis:
        return None
    rows = input.rows(axis)[items]
    return derived(input.matrix(rows), rows.shape)


def _is_basic(item: object) -> bool:
    if isinstance(item, Tensor):
        return item.dim() == 0 and item.dtype == torch.int64
    return item is None or item is ... or type(item) in (int, slice)


def _dims_taken(item: object) -> int:
    if item is None or item is ...:
        return 0
    mask = torch.as_tensor(item) if isinstance(item, list) else item
    is_mask = isinstance(mask, Tensor) and mask.dtype in (torch.bool, torch.uint8)
    return mask.dim() if is_mask else 1  # type: ignore[attr-defined]


def _entries(input: Logits, items: tuple[Any, ...]) -> Tensor | None:
    """`scores[torch.arange(n), labels]`."""
    are_indices = all(isinstance(each, Tensor) and each.dtype == torch.int64 for each in items)
    if not are_indices or len(items) != input.dim():
        return None
    *places, classes = torch.broadcast_tensors(*(each.to(input.device) for each in items))
    rows = input.rows(len(places))[tuple(places)].expand(classes.shape)
    classes = torch.where(classes < 0, classes + input.shape[-1], classes)
    return derived(input.matrix(rows), rows.shape).gather(-1, classes[..., None])[..., 0]


@rule("index_select")
def index_select(func: Function, input: Tensor, dim: int, index: Tensor) -> Tensor | None:
    if not (isinstance(input, Logits) and (layout := input.classes)):
        return None
    if class_axis(input, dim) is not None:
        return None
    rows = input.rows(layout.axis).unsqueeze(layout.axis).index_select(dim, index)
    return derived(input.matrix(rows), rows.squeeze(layout.axis).shape, layout.axis)


@rule("to", "type", "type_as", "float", "double", "half", "bfloat16", "cuda", "xpu")
def cast(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A copy is asked for in order to keep it, so `clone`, `cpu` and `copy=True` build."""
    if not isinstance(input, Logits) or kwargs.get("copy") or kwargs.get("memory_format"):
        return None
    sample = torch.empty(0, dtype=input.dtype, device=input.device)
    args, kwargs = map_only(Logits, lambda each: each.new_empty(0), (args, kwargs))
    result = func(sample, *args, **kwargs)
    if not isinstance(result, Tensor):
        return result  # `type()`
    if result is sample:
        return input
    layout, is_cast = input.classes, result.dtype != sample.dtype and result.is_floating_point()
    if not (layout and is_cast and result.device == sample.device):
        return None
    formula = Apply(Cast(result.dtype), [input.matrix()])
    return derived(formula, input.positions(layout.axis), layout.axis)


@rule("log_softmax", "special_log_softmax")
def log_softmax(
    func: Function,
    input: Logits,
    dim: int | None = None,
    dtype: torch.dtype | None = None,
    _stacklevel: int = 0,
) -> Tensor | None:
    if (axis := class_axis(input, dim)) is None:
        return None
    formula = input.matrix()
    if dtype not in (None, input.dtype):
        formula = Apply(Cast(dtype), [formula])
    return derived(Apply(rowwise.log_softmax, [formula]), input.positions(axis), axis)


@rule(ELEMENTWISE)
def elementwise(func: Function, *args: Any, **kwargs: Any) -> Tensor | None:
    given = [*args, *kwargs.values()]
    places = [at for at, each in enumerate(given) if isinstance(each, Tensor)]
    lead = next((each for each in given if isinstance(each, Logits)), None)
    if lead is None or (layout := lead.classes) is None:
        return None
    in_place = operators.writes_first_argument(operators.name_of(func), kwargs)
    if in_place and given[0] is not lead:
        return None
    if not all(_fits(given[at], lead, layout.axis) for at in places):
        return None
    constants = [None if at in places else each for at, each in enumerate(given)]
    count, keys = len(args), list(kwargs)

    def function(*chunks: Tensor) -> Tensor:
        values = list(constants)
        for at, chunk in zip(places, chunks, strict=True):
            values[at] = chunk.clone() if in_place and at == 0 else chunk
        result: Tensor = func(*values[:count], **dict(zip(keys, values[count:], strict=True)))
        return result

    operands = [_operand(given[at], lead, layout.axis) for at in places]
    if sum(each.steps for each in dict.fromkeys(operands)) >= _MOST_STEPS:
        return None
    if in_place:
        return _write(lead, function, operands)
    formula = Apply(function, operands)
    if not formula.dtype.is_floating_point:
        return None
    return derived(formula, lead.positions(layout.axis), layout.axis)


def _fits(tensor: Tensor, lead: Logits, axis: int) -> bool:
    """Whether it is a stand-in like `lead`, or varies only with the position or the class."""
    if isinstance(tensor, Logits):
        return tensor.shape == lead.shape and class_axis(tensor, axis) is not None
    shape = (1,) * (lead.dim() - tensor.dim()) + tuple(tensor.shape)
    if len(shape) > lead.dim() or tensor.layout != torch.strided:
        return False
    broadcasts = all(size in (1, full) for size, full in zip(shape, lead.shape, strict=True))
    return broadcasts and shape[axis] in (1, tensor.numel())


def _operand(tensor: Tensor, lead: Logits, axis: int) -> Formula:
    if isinstance(tensor, Logits):
        return tensor.matrix()
    tensor = torch.clone(whole_of(tensor))  # it may be written or resharded before it is used
    if not tensor.dim():
        return Operand(tensor, by_row=False)
    aligned = tensor[(None,) * (lead.dim() - tensor.dim())].movedim(axis, -1)
    if aligned.shape[-1] == aligned.numel():
        return Operand(aligned.reshape(1, -1), by_row=False)
    return Operand(aligned.expand(*lead.positions(axis), 1).reshape(-1, 1), by_row=True)


def _write(target: Logits, function: Function, operands: list[Formula]) -> Tensor | None:
    """Change the formula of the storage, so that all its views follow."""
    store, layout = target.store, target.classes
    assert layout is not None
    if store.formula.inputs and (target.detached or not torch.is_grad_enabled()):
        return None  # autograd is not to know of the write
    if target.detached and any(each.inputs for each in operands):
        return None
    if target.covers_storage(layout.axis):
        store.formula = Apply(function, operands)
    else:
        by_row = (not isinstance(each, Operand) or each.by_row for each in operands[1:])
        if any(by_row) or layout.columns != slice(0, store.width, 1):
            return None
        chosen = torch.zeros(store.rows, 1, dtype=torch.bool, device=store.device)
        chosen.index_fill_(0, target.rows(layout.axis).reshape(-1), True)

        def where_chosen(mask: Tensor, old: Tensor, *others: Tensor) -> Tensor:
            # The other rows get no gradient from the function, not even a NaN.
            return torch.where(mask, function(torch.where(mask, old, old.detach()), *others), old)

        store.formula = Apply(where_chosen, [Operand(chosen, True), store.formula, *operands[1:]])
    store.was_written()
    return target
