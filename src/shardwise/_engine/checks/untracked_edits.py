"""Finds whole weights and gradients that ranks have edited differently, unseen by autograd.

A write through `.data` does not change the version counter. So each step samples a few elements of
each tensor, and adds their checksum to a host exchange that takes place anyway. On an accelerator
it goes with the first exchange after the sample reaches the host, so nothing waits. Scalars on a
device that have scaled sharded gradients are compared in the same way. `save` compares all weights.
"""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.agreement import require_same
from shardwise._comm.group import Group
from shardwise._comm.replies import Replies
from shardwise._log import warn_at_user_line
from shardwise._memory.elements import HostCopy, as_bytes, checksum, chunk_sums
from shardwise._params.param import Bucket, ShardedParam, sharded_param
from shardwise._params.replicated.bucket import ReplicatedBucket
from shardwise._params.rounded_copies import plain
from shardwise._tensor.parameter import split_of
from shardwise._torch.tensors import norms

WEIGHTS, GRADIENTS = "weights", "gradients"
_ELEMENTS = 8  # of each tensor
_PATTERNS = 17  # of positions, in turn; a prime, so that a bucket that skips steps gets them all
_BUCKETS_ON_ACCELERATOR = 4  # in each step, in turn: each costs a launch
_LATER_STEPS = frozenset(16**power for power in range(1, 6))  # that read all elements again
_FALSE_ALARMS = 3  # after which ranks are known to differ by rounding, and are left alone
_FLOATS = frozenset(
    {torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble}
)

_Values = tuple[Sequence[ShardedParam], Tensor]  # equally many numbers for each, in order

_REMEDIES = {
    WEIGHTS: "Make the same edit on every rank, or make it on one inside "
    "`with shardwise.gathered(param, modifier_rank=...):`.",
    GRADIENTS: "After backward it is the mean over all ranks, so edit it in the same way on each. "
    "To drop or weight one rank's batch, scale its loss.",
}


class _Sample(HostCopy):
    """One step's sampled weights or gradients, copied to the host as one tensor."""

    def __init__(self, kind: str, picks: list[_Values]) -> None:
        self.kind = kind
        self._layout = [(sparams, pick.nbytes, pick.dtype) for sparams, pick in picks]
        super().__init__(torch.cat([as_bytes(pick) for _, pick in picks]))

    def by_tensor(self) -> dict[tuple[str, int], tuple[float, list[Any]]]:
        """The elements, and their relative precision."""
        found: dict[tuple[str, int], tuple[float, list[Any]]] = {}
        seen: Counter[ShardedParam] = Counter()
        picks = self.values.split([length for _, length, _ in self._layout])
        for (listed, _, dtype), pick in zip(self._layout, picks, strict=True):
            sparams = [sparam for sparam in listed if sparam.numel]
            rows = pick.clone().view(dtype).view(len(sparams), -1)  # the clone is aligned
            precision = _precision(dtype)
            for sparam, row in zip(sparams, rows.tolist(), strict=True):
                found[sparam.name, seen[sparam]] = precision, row
                seen[sparam] += 1
        return found


class UntrackedEdits:
    """Every rank makes the same calls: sample buckets, finish the step, exchange checksums."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._positions: dict[Bucket, Sequence[Tensor]] = {}
        self._numbers: dict[Bucket, int] = {}
        self._picks: dict[Bucket, list[Tensor]] = {}
        self._samples: deque[_Sample | None] = deque()
        self._rounds: Counter[str] = Counter()
        self._alarms: Counter[str] = Counter()

    def sample(self, kind: str, bucket: Bucket, whole: Tensor) -> None:
        """`whole` is laid out like the bucket, and should be the same on every rank."""
        if self._alarms[kind] >= _FALSE_ALARMS or bucket in self._picks or not len(whole):
            return
        if bucket.group.with_replicas is not self._group.with_replicas:
            return  # experts differ from rank to rank; `save` compares them
        whole = _as_numbers(whole)
        picks, is_new = [], bucket not in self._positions
        if is_new:
            self._numbers[bucket] = len(self._numbers)
            self._positions[bucket] = _positions(bucket)
        if is_new or self._rounds[kind] + 1 in _LATER_STEPS:
            # Most such edits are made while setting up, and some change only a row.
            tensors = [sparam.in_bucket(whole) for sparam in bucket.sparams if sparam.numel]
            if _precision(whole.dtype):
                picks = [torch.stack(norms(tensors, 2))]
            else:  # these sums wrap around, which needs no wider copy
                picks = [torch.stack([each.sum(dtype=each.dtype) for each in tensors])]
        elif bucket.on_accelerator:
            turns = math.ceil(len(self._numbers) / _BUCKETS_ON_ACCELERATOR)
            if (self._numbers[bucket] - self._rounds[kind]) % turns:
                return
        positions = self._positions[bucket][self._rounds[kind] % _PATTERNS]
        self._picks[bucket] = [*picks, whole.index_select(0, positions)]

    def finish(self, kind: str, scalars: Sequence[tuple[ShardedParam, Tensor]] = ()) -> None:
        """All buckets of this step have been looked at."""
        self._rounds[kind] += 1
        picks, self._picks = self._picks, {}
        if self._alarms[kind] < _FALSE_ALARMS:
            listed: list[_Values] = [
                (b.sparams, pick) for b, each in picks.items() for pick in each
            ]
            listed += [([of], each.real.float().view(1)) for of, each in scalars if of.numel]
            self._samples.append(_Sample(kind, listed) if listed else None)

    def payload(self) -> tuple[int, ...]:
        arrived = takewhile(lambda each: each is None or each.has_arrived(), self._samples)
        return tuple(checksum(each.values) if each else 0 for each in arrived)

    def compare(self, replies: Replies) -> None:
        for digests in zip(*replies.distinct, strict=False):  # those that all ranks have
            sample = self._samples.popleft()
            if len(set(digests)) > 1 and 0 not in digests:
                assert sample is not None
                self._explain(sample)

    def _explain(self, sample: _Sample) -> None:
        kind = sample.kind
        self._alarms[kind] += 1
        replies = self._group.all_gather_object(f"compare {kind}", sample.by_tensor())
        first, *others = replies.distinct
        for other in others:
            for key, (precision, row) in first.items():
                if key in other and _differ(row, other[key][1], precision):
                    self._alarms[kind] = _FALSE_ALARMS
                    what = key[0] if kind == WEIGHTS else f"the gradient of {key[0]}"
                    warn_at_user_line(
                        ("untracked edit", kind),
                        f"Ranks 0 and {replies.index(other)} have edited {what} differently, "
                        "in this step or shortly before, through `.data` or with a tensor of their "
                        f"own. Each rank's edit reaches only its own shard. {_REMEDIES[kind]}",
                    )
                    return


def require_same_edits(group: Group, edited: list[ShardedParam]) -> None:
    """Of edits that autograd has counted. Each weight is compared among the ranks that hold it."""
    by_group: dict[Group, list[tuple[str, str]]] = {}
    for sparam in edited:
        if (holders := sparam.bucket.group.with_replicas).size > 1:
            fact = f"their edits of {sparam.name}", f"checksum {checksum(sparam.param)}"
            by_group.setdefault(holders, []).append(fact)
    for holders, facts in by_group.items():
        ranks = group if holders is group.with_replicas else holders
        require_same(ranks, "compare edited weights", facts, _REMEDIES[WEIGHTS])


def compare_whole_weights(named: Mapping[Tensor, list[str]]) -> None:
    """Compare the replicated weights of stages 1 and 2 before a save. Every rank calls it."""
    groups: dict[Group, dict[str, Tensor]] = {}
    for param, (name, *_) in named.items():
        if (sparam := sharded_param(param)) and isinstance(sparam.bucket, ReplicatedBucket):
            holders, mesh = [sparam.bucket.group.with_replicas], sparam.bucket.mesh
            if mesh.world.tensor_size > 1 and not split_of(param):
                holders.append(mesh.tensor())
            for group in (each for each in holders if each.size > 1 and not each.is_fake):
                sparam.bucket.wait_for_weights()
                groups.setdefault(group, {})[name] = _as_numbers(plain(sparam.param))
    for group, weights in groups.items():
        sums = [chunk_sums(weight).sum() for weight in weights.values()]
        replies = group.all_gather_object("compare weights", torch.stack(sums).tolist())
        for (name, weight), *checksums in zip(weights.items(), *replies.distinct, strict=True):
            if len(set(checksums)) > 1 and (rank := _rank_that_differs(group, name, weight)):
                warn_at_user_line(
                    ("untracked edit", "saved"),
                    f"Ranks 0 and {rank} have edited {name} differently, and the checkpoint gets "
                    f"each rank's own shard. {_REMEDIES[WEIGHTS]}",
                )
                break


def _rank_that_differs(group: Group, name: str, weight: Tensor) -> int:
    """The first rank whose weight differs from rank 0's by more than rounding, or 0."""
    first = weight.clone(memory_format=torch.contiguous_format)
    group.broadcast(f"compare {name}", first.view(-1), 0).wait()
    differs = not torch.equal(weight, first)
    if differs and (precision := _precision(weight.dtype)):
        limit = precision * first.abs().nan_to_num(0, 0).max().item() + 1e-7
        differs = not torch.allclose(weight, first, 0, limit, equal_nan=True)
    verdicts = group.all_gather_object(f"compare {name}", differs)
    return verdicts.index(True) if True in verdicts.distinct else 0


def _as_numbers(tensor: Tensor) -> Tensor:
    """Dtypes with few operators, such as float8 and bool, are compared by their bits."""
    if tensor.dtype in _FLOATS:
        return tensor
    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))


def _precision(dtype: torch.dtype) -> float:
    return max(1e-5, 2 * torch.finfo(dtype).eps) if dtype in _FLOATS else 0


def _positions(bucket: Bucket) -> Sequence[Tensor]:
    """Each pattern is spread evenly over each tensor, and lies far from the one before."""
    spans = [(sparam.start, sparam.numel) for sparam in bucket.sparams if sparam.numel]
    starts, sizes = torch.tensor(spans, device="cpu").T[..., None]
    offsets = torch.arange(_PATTERNS, device="cpu")[:, None, None] * 7 % _PATTERNS
    places = torch.arange(_ELEMENTS, device="cpu") * _PATTERNS + offsets
    positions = starts + sizes * places // (_ELEMENTS * _PATTERNS)
    return list(positions.flatten(1).to(bucket.device, non_blocking=True))


def _differ(first: list[Any], second: list[Any], precision: float) -> bool:
    """By more than the rounding that is left when each rank adds something and takes it away."""
    limit = precision * max(map(abs, first)) + 1e-7
    return any(abs(one - other) > limit for one, other in zip(first, second, strict=True))
