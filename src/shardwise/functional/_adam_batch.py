"""The arguments that every Adam kernel takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class AdamOptions:
    """One group's hyperparameters. `decoupled` selects AdamW's weight decay over Adam's."""

    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    bias_correction: bool = True
    maximize: bool = False

    def lr_beside(self, tensor: Tensor) -> float | Tensor:
        """The learning rate in a form that `tensor`'s device reads without a wait on the host."""
        if isinstance(self.lr, Tensor) and not self.lr.is_cpu and not tensor.is_cpu:
            return self.lr.to(tensor.device).float()
        return float(self.lr)


class AdamBatch(NamedTuple):
    """Lists with one entry for each weight. `steps` already count the step being taken."""

    masters: Sequence[Tensor]
    grads: Sequence[Tensor]
    exp_avgs: Sequence[Tensor]
    exp_avg_sqs: Sequence[Tensor]
    steps: Sequence[Tensor]
    copies: Sequence[Tensor] | None
