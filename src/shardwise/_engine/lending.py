"""Runs the user's own optimizer object on other tensors than the parameters it was given.

Keeping that object keeps its schedulers, its state and whatever else its class has set up.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping

from torch import Tensor
from torch.optim import Optimizer

from shardwise._torch.optim import without_step_hooks

# Methods that Shardwise replaces on the instance. `train` and `eval` are those of schedule-free
# optimizers, which rewrite the weights.
REDIRECTED = (
    "step",
    "zero_grad",
    "add_param_group",
    "state_dict",
    "load_state_dict",
    "train",
    "eval",
)


@contextlib.contextmanager
def lent(optimizer: Optimizer, stand_ins: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """The optimizer holds only these parameters, each in the form of its stand-in."""
    originals = [group["params"] for group in optimizer.param_groups]
    redirections = {
        name: vars(optimizer).pop(name) for name in REDIRECTED if name in vars(optimizer)
    }
    for group in optimizer.param_groups:
        group["params"] = [stand_ins[param] for param in group["params"] if param in stand_ins]
    _rekey(optimizer, stand_ins)
    try:
        with without_step_hooks(optimizer):
            yield
    finally:
        _rekey(optimizer, {stand_in: param for param, stand_in in stand_ins.items()})
        for group, params in zip(optimizer.param_groups, originals, strict=True):
            group["params"] = params
        vars(optimizer).update(redirections)


def _rekey(optimizer: Optimizer, keys: Mapping[Tensor, Tensor]) -> None:
    state: defaultdict[Tensor, object] = optimizer.state
    for old, new in keys.items():
        if old is not new and old in state:
            state[new] = state.pop(old)
