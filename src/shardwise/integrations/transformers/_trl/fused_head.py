"""TRL's kernels for the output layer and its loss, when ranks share a batch."""

import contextlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from shardwise._adapter_api import call_row_wise, current_mesh
from shardwise.integrations.transformers._private import replaced

# Each kernel's module and name, and which of its arguments have a row for each token.
_KERNELS = (
    ("trl.trainer.utils", "_ChunkedLogProbFunction", (0, 3, 9, 10)),
    ("trl.trainer.distillation_trainer", "ChunkedDivergenceFunction", (0, 3)),
)


@contextlib.contextmanager
def dividing_tokens() -> Iterator[None]:
    """In the block each rank computes its share of the tokens, and gathers the weight once."""
    world = current_mesh().world
    with contextlib.ExitStack() as stack:
        for module_name, name, by_row in _KERNELS if world.data_size != world.size else ():
            module = sys.modules.get(module_name)
            if isinstance(kernel := getattr(module, name, None), type):  # or it is ours already
                stack.enter_context(replaced(module, **{name: _divided(kernel, by_row)}))
        yield


def _divided(kernel: Any, by_row: tuple[int, ...]) -> object:
    def apply(*args: Any) -> Any:
        return call_row_wise(current_mesh(), kernel.apply, args, by_row)

    return SimpleNamespace(apply=apply)
