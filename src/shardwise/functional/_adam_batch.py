"""The arguments that every Adam kernel takes."""

from collections.abc import Callable, Sequence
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
    """Lists with one entry for each weight. A kernel gets `steps` that count its own step."""

    masters: Sequence[Tensor]
    grads: Sequence[Tensor]
    exp_avgs: Sequence[Tensor]
    exp_avg_sqs: Sequence[Tensor]
    steps: Sequence[Tensor]
    copies: Sequence[Tensor] | None

    def sizes(self) -> list[int]:
        return list(map(Tensor.numel, self.masters))

    def addresses(self) -> list[list[int]]:
        """Of the masters, gradients, both moments and copies; absent copies have address zero."""
        rows = [list(map(Tensor.data_ptr, column)) for column in self[:4]]
        copies = list(map(Tensor.data_ptr, self.copies or ()))
        return [*rows, copies or [0] * len(self.masters)]


# Updates a batch in place and leaves its gradients as they are. The last argument scales them.
# It ignores `bias_correction`, which `adam_update` handles through `steps`.
Kernel = Callable[[AdamBatch, AdamOptions, Tensor | None], None]
