"""Convolutions and loops over a split sequence. Where channels stay apart, ranks divide those."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shardwise._layout.ownership import Ownership
from shardwise._tensor import recent
from shardwise._tensor.collectives import observe
from shardwise._tensor.copies import Gathered, guard_copies
from shardwise._tensor.dispatch import rule
from shardwise._tensor.rules.operands import replicated
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import ContextTensor, Function, SplitTensor, local_of, wrap

_LEAST_WIDENING = 8  # more than a feed-forward layer's, whose tokens had better stay split


class _Convolution(NamedTuple):
    """The arguments after the input."""

    weight: Tensor
    bias: Tensor | None = None
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1


@rule("conv1d", in_context=True)
def depthwise(func: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    weight, bias, *geometry, groups = _Convolution(*args, **kwargs)
    group = input.sharding.group
    if input.dim() != 3 or groups < group.size or input.shape[1] % groups or len(weight) % groups:
        observe("convolution", "gathers the sequence")
        return None
    observe("convolution", "exchanges the sequence for channels by all-to-all")
    owners = Ownership.balanced(groups, group.size)
    inputs = Split(group, 1, owners.stretched(input.shape[1] // groups))
    outputs = Split(group, 0, owners.stretched(len(weight) // groups))
    own = local_of(weight, outputs), None if bias is None else local_of(bias, outputs)
    local = func(local_of(input, inputs), *own, *geometry, owners.count(group.rank))
    return wrap(local, outputs.at(1))


def into_channels(weight: Tensor, input: Tensor) -> Tensor | None:
    """`weight @ input` that widens a few features to many channels, as for Mamba's time steps.

    Gathering those few lets all that the scan reads be computed by channels, with no exchange.
    """
    if not isinstance(input, ContextTensor) or isinstance(weight, SplitTensor):
        return None
    group, dim, _ = input.sharding
    if (weight.dim(), input.dim(), dim) != (2, 3, 2):
        return None
    if len(weight) < max(_LEAST_WIDENING, group.size) * max(weight.shape[1], 1):
        return None
    observe("scan", "divides the channels")
    rows = Split(group, 0, Ownership.balanced(len(weight), group.size))
    return wrap(local_of(weight, rows) @ input.whole(), rows.at(1))


@rule("conv2d", in_context=True)
def patches(func: Function, input: SplitTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    weight, bias, stride, padding, dilation, groups = _Convolution(*args, **kwargs)
    split, height = input.sharding, weight.shape[2]
    steps = [each[0] if isinstance(each, list | tuple) else each for each in (stride, dilation)]
    rows = Ownership.of((rank, length // height) for rank, length in split.ownership.runs)
    if (
        (input.dim(), split.dim, steps) != (4, 2, [height, 1])
        or padding not in (0, (0, 0), [0, 0], "valid")
        or rows.stretched(height) != split.ownership
        or not all(map(rows.count, range(split.group.size)))
    ):
        observe("convolution", "gathers the sequence")
        return None
    whole = replicated(weight, split), None if bias is None else replicated(bias, split)
    local = func(input.local, *whole, stride, padding, dilation, groups)
    return wrap(local, Split(split.group, 2, rows))


def at_position(tensor: SplitTensor, items: Sequence[Any], place: int) -> Tensor:
    """`tensor[items]`, where `items[place]` is one index of the split dimension.

    A scan asks for every position in turn, so one collective must serve them all.
    """
    group, dim, ownership = tensor.sharding
    before = [item for item in items[:place] if item is not None]
    channels = [at for at in range(1, dim) if before[at] == slice(None)]
    if channels and tensor.shape[channels[0]] >= group.size:
        observe("scan", "exchanges the sequence for channels by all-to-all")
        owners = Ownership.balanced(tensor.shape[channels[0]], group.size)
        copy = recent.copy(tensor, Split(group, channels[0], owners))
    elif recent.was_indexed(tensor):
        observe("scan", "gathers the sequence")
        copy = recent.copy(tensor, None)
    else:
        copy = Gathered(tensor.narrow(dim, range(ownership.size)[items[place]], 1))  # type: ignore[arg-type]
        items = [*items[:place], 0, *items[place + 1 :]]
    result = copy.whole[tuple(items)]
    guard_copies(result, [copy])
    return result
