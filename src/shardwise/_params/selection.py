"""Which parameters can be sharded, which stay whole, and which are refused."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import TypeVar

import torch
from torch import nn

from shardwise._errors import ShardwiseError
from shardwise._log import warn_once
from shardwise._params.packed import format_of, is_part
from shardwise._params.param import stored_param
from shardwise._params.replicated.rounded import RoundedParameter
from shardwise._params.rounded_copies import CopiedParameter
from shardwise._params.stage3.building import is_building
from shardwise._params.stage3.unit import unit_of
from shardwise._tensor.tensor import SplitTensor
from shardwise._torch.fake import is_fake, keep_fake
from shardwise._torch.tensors import has_pre_hooks

Named = dict[nn.Parameter, str]
Kind = TypeVar("Kind", bound=torch.Tensor)


def is_ordinary(param: torch.Tensor) -> bool:
    known = type(param) in (nn.Parameter, RoundedParameter, CopiedParameter, torch.Tensor)
    known = known or bool(stored_param(param)) or is_building(param) or _is_plain_fake(param)
    known = known and not format_of(param)
    return known and param.layout == torch.strided and not param.is_quantized


def _is_plain_fake(param: torch.Tensor) -> bool:
    return is_fake(param) and not isinstance(param, SplitTensor)


def shardable(named: Named) -> Named:
    """Leaves out frozen parameters of unknown kinds, and integer ones that are not parts."""
    chosen = {}
    for param, name in named.items():
        if nn.parameter.is_lazy(param):
            raise ShardwiseError(
                f"{name} has no shape yet. Run the lazy module once before sharding."
            )
        if not (is_ordinary(param) or is_part(param)):
            if param.requires_grad:
                raise ShardwiseError(
                    f"{name} is a trainable {type(param).__name__} with layout {param.layout}, "
                    "which Shardwise cannot shard. Freeze it, or make it a dense nn.Parameter."
                )
        elif param.is_meta:
            raise ShardwiseError(
                f"{name} is on the meta device and has no values. Build the model inside "
                "`with shardwise.sharded_init():` instead."
            )
        elif (sparam := stored_param(param)) and sparam.is_copy:
            raise ShardwiseError(f"{name} is inside a `gathered` block. Shard it after the block.")
        elif param.is_floating_point() or param.is_complex() or is_part(param):
            keep_fake(param)
            chosen[param] = name
    for first, second in overlapping(
        param for param in chosen if not (unit_of(param) or is_part(param))
    ):
        raise ShardwiseError(
            f"{chosen[first]} and {chosen[second]} are two parameters over the same memory, and "
            "sharding would separate them. Tie them by assigning the same nn.Parameter to both."
        )
    return chosen


def check_views(model: nn.Module, named: Named) -> None:
    """A view of a weight that the model keeps would stay behind when the weight moves."""
    buffers = {buffer: name for name, buffer in model.named_buffers()}
    attributes = {
        value: f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        if not has_pre_hooks(module)  # which renew theirs, as that of `spectral_norm` does
        for name, value in vars(module).items()
        if type(value) is torch.Tensor
    }
    kept = {
        tensor: name
        for tensor, name in (attributes | buffers).items()
        if type(tensor) is torch.Tensor and is_ordinary(tensor) and not tensor.is_meta
    }
    trained: dict[torch.Tensor, str] = {
        param: name for param, name in named.items() if param.requires_grad and not unit_of(param)
    }
    for pair in overlapping([*trained, *kept]):
        for param, view in pair, pair[::-1]:
            if param in trained and view in kept:
                message = (
                    f"{kept[view]} is a view of {trained[param]}, and would not follow it once "
                    "that is sharded. Take the view in each forward pass, or keep a clone."
                )
                if view in buffers:
                    raise ShardwiseError(message)
                warn_once(message)  # an attribute may be one that each forward pass sets anew


def overlapping(params: Iterable[Kind]) -> Iterator[tuple[Kind, Kind]]:
    """Pairs that share elements. Views with gaps, such as column blocks, count by first element."""

    def end(param: torch.Tensor) -> int:
        span = 1 + sum(
            (size - 1) * stride for size, stride in zip(param.shape, param.stride(), strict=True)
        )
        return param.data_ptr() + (param.nbytes if span == param.numel() else 1)

    in_memory = (param for param in params if param.numel() and not is_fake(param))
    in_order = sorted(in_memory, key=torch.Tensor.data_ptr)
    for first, second in pairwise(in_order):
        if first.device == second.device and second.data_ptr() < end(first):
            yield first, second
