"""The built-in update rules. Each takes the arguments of its `torch.optim` class."""

import torch
from torch import Tensor

from shardwise.functional._base import Rule, State


class SGD(Rule):
    """`torch.optim.SGD`, with gradients as arguments."""

    _torch_class = torch.optim.SGD

    def _takes_sparse(self) -> bool:
        return True

    def _overwrites(self, grad: Tensor) -> bool:
        # The foreach path, the default off the CPU, adds Nesterov momentum into the gradient.
        foreach = self.defaults["foreach"]
        if foreach is None:
            foreach = not grad.is_cpu and self.defaults["fused"] is None
        return bool(foreach and self.defaults["nesterov"])


class Adam(Rule):
    """`torch.optim.Adam`, with gradients as arguments."""

    _torch_class = torch.optim.Adam


class AdamW(Rule):
    """`torch.optim.AdamW`, with gradients as arguments."""

    _torch_class = torch.optim.AdamW


class Adagrad(Rule):
    """`torch.optim.Adagrad`, with gradients as arguments."""

    _torch_class = torch.optim.Adagrad

    def _takes_sparse(self) -> bool:
        return True

    def _initial_state(self, param: Tensor) -> State:
        options = {key: self.defaults[key] for key in ("initial_accumulator_value", "fused")}
        state: State = torch.optim.Adagrad([param], **options).state[param]
        return state


class Adadelta(Rule):
    """`torch.optim.Adadelta`, with gradients as arguments."""

    _torch_class = torch.optim.Adadelta


class Adamax(Rule):
    """`torch.optim.Adamax`, with gradients as arguments."""

    _torch_class = torch.optim.Adamax


class RMSprop(Rule):
    """`torch.optim.RMSprop`, with gradients as arguments."""

    _torch_class = torch.optim.RMSprop


class Rprop(Rule):
    """`torch.optim.Rprop`, with gradients as arguments."""

    _torch_class = torch.optim.Rprop


BUILT_IN = (SGD, Adam, AdamW, Adagrad, Adadelta, Adamax, RMSprop, Rprop)
