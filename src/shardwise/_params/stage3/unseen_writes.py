"""Finds what a forward pass writes into its weights without torch counting it.

NumPy, a kernel that is given a pointer, and the `.data` of some views leave no trace in a weight's
version. Only the values tell, so they are compared in a unit's first passes, and from then on if
that has found something.
"""

from collections import Counter

import torch
from torch import Tensor

from shardwise._layout.buckets import aligned
from shardwise._log import warn_at_user_line
from shardwise._params.param import ShardedParam
from shardwise._params.stage3.unit import ShardedBucket
from shardwise._torch.fake import faking

_LATER_PASSES = frozenset(16**power for power in range(1, 6))  # few, since the host waits


class UnseenWrites:
    def __init__(self) -> None:
        self._passes: Counter[bool] = Counter()  # with and without gradients
        self._found = self._late = False
        self._before: list[tuple[ShardedBucket, Tensor, Tensor]] = []

    def begin(self, buckets: list[ShardedBucket], wholes: list[Tensor]) -> None:
        training = torch.is_grad_enabled()
        self._passes[training] += 1
        self._late = self._passes[training] in _LATER_PASSES
        if (self._found or self._late or self._passes[training] == 1) and not faking():
            pairs = zip(buckets, wholes, strict=True)
            self._before = [(b, whole, _sums(b, whole)) for b, whole in pairs if not whole.is_meta]

    def end(self, counted: set[ShardedParam]) -> list[ShardedParam]:
        """The weights that have changed since `begin`, besides those whose writes were counted."""
        before, self._before = self._before, []
        changed = [
            sparam
            for bucket, whole, sums in before
            for sparam, same in zip(
                bucket.sparams, (_sums(bucket, whole) == sums).tolist(), strict=True
            )
            if not same and sparam not in counted
        ]
        if changed and self._late and not self._found:
            warn_at_user_line(
                "unseen write in forward",
                f"Forward writes to {changed[0].name} in a way that torch does not count, such as "
                "through NumPy or a pointer. From now on that is kept, but earlier writes may have "
                "been lost. Write with torch's in-place operators.",
                any_rank=True,
            )
        self._found = self._found or bool(changed)
        return changed


def _sums(bucket: ShardedBucket, whole: Tensor) -> Tensor:
    spans = (
        whole[sparam.start : sparam.start + aligned(sparam.shape.numel())]
        for sparam in bucket.sparams
    )
    return torch.stack([span.view(torch.int64).sum() for span in spans])
