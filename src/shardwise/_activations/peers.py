"""What the ranks' memory budgets tell each other; see Note [Deciding while forward runs]."""

from collections.abc import Callable

from shardwise._comm.group import Group
from shardwise._comm.mesh import Mesh
from shardwise._comm.replies import Replies
from shardwise._errors import ShardwiseError
from shardwise._grads.order import ModelCollectives
from shardwise._log import warn_at_user_line


class Peers:
    """It is also a `Check` in the exchange before the update."""

    def __init__(self, mesh: Mesh, group: Group, trains: bool, meetings: Callable[[], int]) -> None:
        """`meetings` counts the layers of experts that the whole expert group has run together."""
        # Their blocks communicate, so they run forward in step and repeat the same blocks.
        self._partners = [mesh.tensor()] if mesh.world.tensor_size > 1 else []
        self._partners += [mesh.context()] if mesh.world.context_size > 1 else []
        # These may take different paths, and then compute for each other on request.
        self._experts = mesh.experts() if mesh.world.expert_size > 1 else None
        self._meetings, self._meetings_before = meetings, 0
        self._group = group if group.with_replicas.size > 1 and not group.is_fake else None
        self._collectives = ModelCollectives(group, suspected=False) if self._group else None
        self._rank, self._trains = mesh.world.rank, trains
        self._issued_before = 0
        self._failure: str | None = None
        self._asked_in, self._all_fit = -1, True
        self.before_exchange: Callable[[], object] = lambda: None
        # So no rank may drop a block on its own.
        self.repeat_together = bool(self._partners or self._experts)

    def _issued(self) -> int:
        return self._collectives.issued() if self._collectives else 0

    def begin(self) -> None:
        self._issued_before, self._meetings_before = self._issued(), self._meetings()

    def agree(self, dropped: list[int], failure: str | None) -> list[int]:
        """When forward ends. Returns the blocks that this rank must recompute."""
        failure = failure and f"On rank {self._rank}: {failure}"
        communicates = self._issued() != self._issued_before
        self.repeat_together |= communicates
        if self._experts and self._meetings() != self._meetings_before:
            dropped, failure = _exchange(self._experts, dropped, failure)
        for partners in self._partners:
            dropped, failure = _exchange(partners, dropped, failure)
        if self._group and communicates:
            dropped, failure = _exchange(self._group, dropped, failure)
        if failure and self._group and self._trains and not communicates:
            self._failure = failure
            warn_at_user_line("nothing fits", failure, any_rank=True)  # backward may not get there
        elif failure:
            raise ShardwiseError(failure)
        return dropped

    def all_batches_fit(self, backward: int) -> bool:
        """For `step_in_backward`, whose updates come before the exchange in `step()`."""
        if self._group and backward != self._asked_in:
            self._asked_in = backward
            self._all_fit = not _exchange(self._group, [], self._failure)[1]
        return self._all_fit

    def payload(self) -> object:
        self.before_exchange()
        return self._failure

    def compare(self, replies: Replies) -> None:
        self._failure = None
        for failure in filter(None, replies.distinct):
            raise ShardwiseError(failure)


def _exchange(
    group: Group, dropped: list[int], failure: str | None
) -> tuple[list[int], str | None]:
    replies = group.all_gather_object("fit the memory limit", (dropped, failure)).distinct
    failures = (failure for _, failure in replies if failure)
    return sorted({index for each, _ in replies for index in each}), next(failures, None)
