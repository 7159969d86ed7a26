"""What the user's edits of a 16-bit weight do to its fp32 master, at every stage.

Note [Edits and masters]
Arithmetic in place runs on the master, so small changes add up. A frozen weight gets its master
from the first such edit. An overwrite brings only 16 bits, and is often undone: an average is
swapped in for evaluation, or a perturbation is taken back. So an edit first sets the master aside,
and an overwrite with exactly the values that the model saw then brings it back. A step drops
these backups.

A weight that is read, and then overwritten, was probably computed from its 16 bits. That loses
small changes, which is reported once it has happened in several steps in a row.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise import _operators as operators
from shardwise._log import warn_at_user_line
from shardwise._memory.elements import master_dtype
from shardwise._offload.store import HOST
from shardwise._params.param import Bucket, ShardedParam
from shardwise._torch.calls import converting_a_module
from shardwise._torch.fake import faking
from shardwise._torch.tensors import ignoring_subclasses, leaves, map_only

_FILLS = ("zero_", "fill_", "constant_", "masked_fill_")
HABIT = 3  # lossy steps in a row that get a warning
_MOST_PASSES = 8  # backward passes with updates by hand and no step, before a warning


class _Backup(NamedTuple):
    master: Tensor
    rounded: Tensor | None  # see `ShardedParam.rounded`


@dataclass
class Edits:
    """The user's edits of one weight between two optimizer steps."""

    changes: int = 0  # by arithmetic in place
    overwrites: int = 0
    # Since the last edit, and outside forward:
    read_as: torch.dtype | None = None  # an overwrite in this dtype may be computed from it
    was_nudged: bool = False  # the last operator to read it could be a small update (`can_nudge`)
    is_rounded: bool = False  # the last overwrite came from such an update, made in 16 bits
    nudges: set[str] = field(default_factory=set)  # the in-place operators of small updates
    passes: int = 0  # backward passes that were followed by an update
    last_pass: int = -1
    unseen: bool = False  # it was written in a way that could not be repeated on the master
    backups: list[_Backup] = field(default_factory=list)  # the first and the latest
    # From the steps before:
    lossy_steps: int = 0
    is_swapped: bool = False  # it was overwritten, as when an average is swapped in
    is_only_changed: bool = False  # it was edited, and never overwritten


class _History:
    """What has happened since the last steps, of all engines."""

    def __init__(self) -> None:
        self.steps = self.passes = 0  # optimizer steps; backward passes
        self.edits: weakref.WeakKeyDictionary[ShardedParam, Edits] = weakref.WeakKeyDictionary()
        # Stale buckets that no optimizer steps. Their parameters are kept alive until a step, since
        # the ranks would not all collect them at the same time.
        self.untrained: dict[Bucket, list[Tensor]] = {}


history = _History()


def edits_of(sparam: ShardedParam) -> Edits:
    return history.edits.get(sparam) or history.edits.setdefault(sparam, Edits())


def merge(master: Tensor, rounded: Tensor, before: Tensor | None = None) -> Tensor:
    """An edit to rounded weights replaces the elements that it changed, and no others."""
    rounded = rounded.to(master.device)
    if master.dtype == rounded.dtype:
        return rounded
    before = master.to(rounded.dtype) if before is None else before.to(master.device)
    return torch.where(rounded == before, master, rounded)


def is_rounded(bucket: Bucket) -> bool:
    """Whether its weights stand for fp32 values. Those of a frozen 16-bit model do not."""
    return master_dtype(bucket.dtype) != bucket.dtype and (bucket.rounds or bucket.has_master)


def can_assign(sparam: ShardedParam, dtype: torch.dtype) -> bool:
    """Whether `.data` takes values of this dtype: its own, or outside a cast its master's."""
    bucket = sparam.bucket
    is_exact = dtype == master_dtype(bucket.dtype) and is_rounded(bucket)
    return dtype == bucket.dtype or (is_exact and not converting_a_module())


def before_change(sparam: ShardedParam, name: str, args: Any, kwargs: Any) -> None:
    """Call it before arithmetic in place."""
    bucket = sparam.bucket
    if not is_rounded(bucket):
        return
    edits = edits_of(sparam)
    if not bucket.has_master:
        # Merging an adapter, and taking it out again, are no small changes that add up.
        is_sum = name in ("add_", "sub_") and not kwargs and all(type(x) is Tensor for x in args)
        if name not in _FILLS and (not is_sum or name == sparam.last_sum):
            bucket.ensure_master()
            bucket.edited_by_hand = True
        sparam.last_sum = name
    if bucket.has_master and not edits.backups and not edits.is_only_changed:
        _back_up(sparam, on_host=False)
    edits.changes += 1
    edits.read_as, edits.was_nudged = None, False


def is_updated_by_hand(sparam: ShardedParam, name: str) -> bool:
    """Count one update by the operator `name`. True once such updates replace optimizer steps."""
    edits = edits_of(sparam)
    edits.nudges.add(name)
    edits.passes += edits.last_pass != history.passes
    edits.last_pass = history.passes
    is_undone = edits.nudges == {"add_", "sub_"}  # a perturbation
    return edits.passes > _MOST_PASSES and sparam.param.requires_grad and not is_undone


@torch.no_grad()
def change(sparam: ShardedParam, func: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """Run `func` on the master's local shard. The operands are cut like that shard."""
    master = sparam.in_shard(sparam.bucket.master)
    exact = master.to(master_dtype(master.dtype))

    def fit(operand: Tensor) -> Tensor:
        both_float = operand.dim() and operand.is_floating_point() and exact.is_floating_point()
        return operand.to(exact.device, exact.dtype if both_float else None)

    args, kwargs = map_only(Tensor, fit, (args, kwargs))
    func(exact, *args, **kwargs)
    sparam.bucket.evict(master if exact is master else master.copy_(exact))


@torch.no_grad()
def overwrite(sparam: ShardedParam, values: Tensor, exact: Tensor | None = None) -> None:
    """Take the local shard of new values. If they are another weight's, `exact` is its master."""
    bucket = sparam.bucket
    master = sparam.in_shard(bucket.master)
    if not is_rounded(bucket):
        bucket.write_master(sparam, values if exact is None else exact)
        return
    edits = edits_of(sparam)
    is_computed = exact is None and edits.read_as == values.dtype
    note_overwrite(sparam, values.dtype, is_weight=exact is not None)
    if not bucket.has_master:
        master.copy_(values)
        return
    values = values.to(master.device)

    def matches(state: _Backup) -> bool:
        return same(
            values, state.master.to(bucket.dtype) if state.rounded is None else state.rounded
        )

    # After a change too small for 16 bits, a mask or a clamp would look like a swap back.
    is_first = edits.changes and edits.overwrites == 1
    if is_computed and is_first and matches(_Backup(master, sparam.rounded)):
        return
    for index, backup in reversed(list(enumerate(edits.backups))):
        if matches(backup):
            bucket.write_master(sparam, backup.master)
            del edits.backups[index:]
            edits.passes = 0
            return
    _back_up(sparam, on_host=not edits.is_swapped)
    if is_computed or (exact is None and values.dtype == bucket.dtype):
        seen = (
            master.to(bucket.dtype) if sparam.rounded is None else sparam.rounded.to(master.device)
        )
        exact = torch.where(values == seen, master, values)
    bucket.write_master(sparam, values if exact is None else exact)


def note_overwrite(sparam: ShardedParam, dtype: torch.dtype, is_weight: bool) -> None:
    edits = edits_of(sparam)
    edits.overwrites += 1
    # An fp32 average that is copied into a frozen weight has lost nothing.
    may_lose = sparam.param.requires_grad or dtype == sparam.bucket.dtype
    edits.is_rounded = edits.was_nudged and may_lose and not is_weight
    edits.read_as, edits.was_nudged, sparam.last_sum = None, False, ""
    if edits.is_rounded and is_updated_by_hand(sparam, "copy_"):
        warn_of_rounding(sparam.name, sparam.bucket.dtype)


def computes_from(name: str, result: object) -> dict[torch.Size, torch.dtype]:
    """Shapes and dtypes of the results that could be written back to a weight as its new value."""
    stem = name.removeprefix("_foreach_")
    if stem == "clone" or operators.writes_first_argument(stem, {}):
        return {}
    outputs = leaves(result) if operators.acts_elementwise(stem) else []
    with ignoring_subclasses():
        floats = [each for each in outputs if isinstance(each, Tensor) and each.is_floating_point()]
        return {each.shape: each.dtype for each in floats}


def note_read(
    sparams: Iterable[ShardedParam], name: str, operands: list[Any], result: object
) -> None:
    shapes = computes_from(name, result)
    for sparam in (each for each in sparams if each.shape in shapes):
        edits = edits_of(sparam)
        edits.read_as, edits.was_nudged = shapes[sparam.shape], operators.can_nudge(name, operands)


def same(values: Tensor, others: Tensor) -> bool:
    return not faking() and torch.equal(values, others.to(values.device))


def _back_up(sparam: ShardedParam, on_host: bool) -> None:
    """After a load the backup lasts through a backward pass, where the device has no room."""
    bucket = sparam.bucket
    master = sparam.in_shard(bucket.master)
    if bucket.store:
        copy = bucket.store.copy_of(master)
    else:
        copy = master.to(HOST if on_host else master.device, copy=True)
    edits_of(sparam).backups[1:] = [_Backup(copy, sparam.rounded)]


def mark_stale(bucket: Bucket) -> None:
    """See Note [Editing whole weights]."""
    bucket.is_stale = True
    if not trainer_of(bucket) and bucket not in history.untrained:
        history.untrained[bucket] = [sparam.param for sparam in bucket.sparams if sparam.active]


def trainer_of(bucket: Bucket) -> object:
    """The engine that steps it, if any. For other weights, a step of any engine counts."""
    owner = bucket.owner()
    return owner if owner and owner.trains else None


def begin_step(engine: object) -> None:
    """Drop the backups, and warn of weights that keep losing small updates."""
    history.steps += 1
    for sparam, edits in list(history.edits.items()) if history.edits else ():
        if trainer_of(sparam.bucket) not in (None, engine):
            continue
        del history.edits[sparam]
        if not sparam.active or not (edits.changes or edits.overwrites or edits.unseen):
            continue
        is_trained = trainer_of(sparam.bucket) and sparam.param.requires_grad
        lossy = (edits.unseen and not is_trained) or (edits.overwrites == 1 and edits.is_rounded)
        history.edits[sparam] = Edits(
            lossy_steps=edits.lossy_steps + 1 if lossy else 0,
            is_swapped=bool(edits.overwrites),
            is_only_changed=not edits.overwrites,
        )
        if history.edits[sparam].lossy_steps >= HABIT:
            warn_of_rounding(sparam.name, sparam.bucket.dtype)


def warn_of_rounding(name: str, dtype: torch.dtype) -> None:
    warn_at_user_line(
        "rounded update",
        f"{name} keeps being updated by hand with a result that is computed from its values in "
        f"{dtype}. Small changes are rounded away, so a moving average stops moving. Update the "
        "whole tensor in place and outside compiled code, as in `average.lerp_(weight, 1 - decay)` "
        "or `weight.data.mul_(1 - decay)`: that runs on an fp32 master. AveragedModel does so with "
        "a multi_avg_fn.",
    )
