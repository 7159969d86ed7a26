"""One backward pass as the reducer sees it, and what the ranks compare when it ends."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwise._comm.replies import Replies
from shardwise._comm.transport import Work
from shardwise._errors import DivergenceError
from shardwise._torch.autograd import AfterBackward


class Report(NamedTuple):
    """What a rank tells the others when a round of reductions ends."""

    finished: bool  # with its backward pass
    empty: bool  # it only serves the other ranks
    inherited: str
    present: int  # a bit for each parameter that has a gradient here
    unreduced: tuple[int, ...]  # buckets
    order: tuple[int, ...]


@dataclass
class Pass:
    reduces: bool  # False under `no_sync`
    inherited: str  # a digest of the gradients that it adds to
    expected: bool  # and so not announced; see Note [Two exchanges a step]
    end: AfterBackward | None = None  # None for an empty pass
    accumulating: bool = False  # autograd has delivered a complete gradient
    abandoned: bool = False  # it stands for a backward pass that had already raised
    may_wait: Callable[[], bool] = lambda: True  # see Note [Waiting would deadlock]
    in_flight: deque[list[Work]] = field(default_factory=deque)

    @property
    def raised(self) -> bool:
        return self.abandoned or (self.end is not None and self.end.failed)

    def wait(self, leave: int) -> None:
        while len(self.in_flight) > leave:
            for work in self.in_flight.popleft():
                work.wait()


def require_one_state(states: Replies) -> None:
    if len(states.distinct) > 1:
        raise DivergenceError(
            f"Rank {states.index(states.distinct[1])} has discarded or edited gradients "
            "differently from rank 0. After backward they are sums over all ranks, so zero_grad, "
            "clipping and scaling must be the same everywhere. To drop or weight one rank's batch, "
            "scale its loss instead."
        )
