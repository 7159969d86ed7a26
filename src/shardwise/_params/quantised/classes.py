"""The classes of a part in each state. A weight of bitsandbytes stays an instance of its class."""

import functools
from typing import Any

from torch import Tensor

from shardwise._params.packed import bitsandbytes_class
from shardwise._params.param import ParamClasses
from shardwise._params.stage3.placeholder import CLASSES


def classes_of(part: Tensor) -> ParamClasses:
    return _mixed_with(kind) if (kind := bitsandbytes_class(type(part))) else CLASSES


@functools.cache
def _mixed_with(kind: Any) -> ParamClasses:
    def mixed(*ours: type) -> Any:
        # PEFT and transformers go by the name. The library's `to` makes another parameter even
        # where nothing changes, and DoRA would put that in the model.
        return type(kind)(kind.__name__, (*ours, kind), {"to": Tensor.to, "__module__": __name__})

    return ParamClasses(
        detached=kind,
        sharded=mixed(CLASSES.sharded),
        unsharded=mixed(CLASSES.unsharded),
        gathered=mixed(),
    )
