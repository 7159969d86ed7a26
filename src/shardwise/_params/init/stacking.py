"""Loads a checkpoint's separate experts into one stacked weight, of which a rank reads its shard.

transformers would read all of a layer's experts, stack them and join the stacks, and so hold the
weight twice. Here its converter runs on one expert at a time.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from shardwise._comm.agreement import failing_together
from shardwise._errors import ShardwiseError
from shardwise._params.stage3 import building

Converted = dict[str, Tensor]  # by the parameter's name


def stack_in_shards(converter_class: Any) -> Callable[[], None]:
    """Returns what undoes it."""
    plain = converter_class.convert

    @functools.wraps(plain)
    def convert(converter: Any, *args: Any, **kwargs: Any) -> Any:
        construction = building.construction()
        count = _separate_experts(converter) if construction else 0
        if not (construction and count and construction.mesh.all.size > 1):
            return plain(converter, *args, **kwargs)
        sources = dict(converter.collected_tensors)

        def run(experts: slice) -> Any:
            converter.collected_tensors.update({key: sources[key][experts] for key in sources})
            return plain(converter, *args, **kwargs)

        return _in_shards(construction, kwargs.get("model"), run, count) or run(slice(None))

    converter_class.convert = convert
    return functools.partial(setattr, converter_class, "convert", plain)


def _separate_experts(converter: Any) -> int:
    """Their number, if it stacks them first and then keeps them apart. Otherwise 0."""
    first, *rest = ((type(op).__name__, getattr(op, "dim", 0)) for op in converter.operations)
    if first != ("MergeModulelist", 0) or any(n != "Concatenate" or dim < 1 for n, dim in rest):
        return 0
    if converter.quantization_operation is not None:  # its scales may span the experts
        return 0
    sources = converter.collected_tensors.values()
    counts = set(map(len, sources))
    is_unread = all(callable(each) for source in sources for each in source)
    return counts.pop() if is_unread and len(counts) == 1 else 0


def _in_shards(
    construction: building.Construction, model: Any, run: Callable[[slice], Converted], count: int
) -> Converted | None:
    (name, first), *more = run(slice(1)).items()
    if more or first.is_meta or not first.is_floating_point() or not first.numel():
        return None
    if type(operator.attrgetter(name)(model)) is not nn.Parameter:  # such as a buffer of scales
        return None
    param = nn.Parameter(first.new_empty(()).expand(count, *first.shape[1:]))
    sparam, size = construction.add_blank(param, name), first.numel()
    shard, start = sparam.in_shard(sparam.bucket.shard), sparam.local.in_tensor
    with failing_together(construction.mesh.all, f"loading {name}"):
        for expert in range(start // size, -(-(start + len(shard)) // size)):
            try:
                values = run(slice(expert, expert + 1))[name]
            except Exception as error:  # transformers would skip the weight, on this rank alone
                raise ShardwiseError(_damaged(name, expert)) from error
            if values.shape != first.shape:
                raise ShardwiseError(_damaged(name, expert))
            own = values.reshape(-1)[max(0, start - expert * size) :]
            place = shard[max(0, expert * size - start) :][: len(own)]
            place.copy_(own[: len(place)])
    return {name: param}


def _damaged(name: str, expert: int) -> str:
    return f"Expert {expert} of {name} cannot be read, or is unlike the first. Check the files."
