"""Lets one rank save or evaluate by itself, as scripts that were written for DDP do.

Note [Roll calls]
Under `if accelerator.is_main_process:` a script uses state that here lies on all ranks, while the
others run on. So before they next communicate, the ranks say in a host exchange what they are about
to do. Whoever is behind goes on, and the others answer again. On the way they serve its requests,
such as to save. If it reads or edits sharded weights, they make these whole until it has caught up.
Roll calls begin with an optimizer step and end when all ranks train again, so a step costs one.
A forward pass with gradients means training only where all ranks make it: one may be validating.

Within a step nobody serves. An edit of a sharded weight then needs the other ranks, and fails by
itself. One of a split model needs none and would change only this rank's part, so the next roll
call compares where the ranks that hold one model have used its weights.
"""

import atexit
import contextlib
import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from shardwise import DivergenceError, ShardwiseError, gathered, is_sharded
from shardwise import _adapter_api as api

Result = TypeVar("Result")

_LABEL = "the Accelerator's roll call"
_MADE_WHOLE = (
    "Only some ranks use the sharded weights here, so every rank holds the whole model until they "
    "are done. If it does not fit, run this code on all ranks."
)
_CAST_UNDONE = (
    "One rank has cast a sharded model to a wider dtype. That lasted only until the ranks met "
    "again, here. To keep the dtype, cast the model before accelerator.prepare()."
)
_DISCARDED = (
    "Another rank is saving a model or optimizer that this one has discarded, with its shards. "
    "Call accelerator.wait_for_everyone() before you delete it."
)


class _Doing(IntEnum):
    """In the order of who goes first."""

    USE = 0  # a weight outside forward
    INFER = 1
    TRAIN = 2
    COMMUNICATE = 3
    EXIT = 4


class _Answer(NamedTuple):
    doing: _Doing
    where: object = None

    @property
    def order(self) -> _Doing:
        return _Doing.USE if self.where or self.doing is _Doing.INFER else self.doing


class _Request(NamedTuple):
    job: Callable[..., Any]
    subject: int
    arguments: tuple[object, ...]


class RollCall:
    """One for a world. Unless it is enabled, all ranks must make a request together."""

    def __init__(self) -> None:
        self.is_enabled = self._is_due = self._is_paused = False
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._count = itertools.count()
        self._shared_paths: set[object] = set()  # where all ranks use weights, since the last call
        self._training_paths: set[object] = set()  # where all ranks have begun a step
        self._uses_in_step: Counter[Any] = Counter()  # of a split model's weights, by path
        self._kept: object = None
        self._whole: contextlib.ExitStack | None = None

    def enable(self) -> None:
        mesh = api.current_mesh()
        if mesh.world.size > 1:
            self.is_enabled = self._is_due = True
            mesh.install_once(RollCall, self._install)

    def _install(self) -> Callable[[], None]:
        undo = contextlib.ExitStack()
        undo.callback(api.observe_weight_use(self._before_weights))
        undo.callback(atexit.unregister, atexit.register(self._at_exit))
        return undo.close

    def enrol(self, subject: object) -> None:
        """Every rank enrols the same objects in the same order, so that requests can name them."""
        if subject not in self._numbers:
            self._numbers[subject] = next(self._count)

    def keep(self, owner: object) -> None:
        """In place of the last one. A rank whose `main()` has returned may yet have to serve."""
        self._kept = owner if self.is_enabled else None

    # What a rank is about to do.

    def train(self, where: object = None) -> None:
        if self._is_due and not self._is_paused:
            self._answer(_Answer(_Doing.TRAIN, where))

    def begin(self) -> None:
        """At a place that all ranks pass."""
        self._is_due = self.is_enabled

    def communicate(self) -> None:
        if self._is_due:
            self.barrier()

    def barrier(self) -> None:
        if not self._is_paused:
            self._answer(_Answer(_Doing.COMMUNICATE))

    def request(self, job: Callable[..., Result], subject: object, *arguments: object) -> Result:
        """Have all ranks run `job(subject, callers, *arguments)`, which lists those that asked."""
        number = self._numbers.get(subject)
        if number is None or self._is_paused:
            self.communicate()
            return job(subject, list(range(api.current_mesh().world.size)), *arguments)
        result: Result = self._answer(_Request(job, number, arguments))
        return result

    @contextlib.contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        """For a block that all ranks enter together."""
        before, self._is_paused = self._is_paused, is_paused
        try:
            yield
        finally:
            self._is_paused = before

    @property
    def is_in_users_block(self) -> bool:
        """Whether the program itself has entered `gathered`."""
        return self._whole is None and api.in_gathered_block()

    def _before_weights(self, in_forward: bool) -> bool:
        """Returns whether they have just become whole."""
        if self._is_paused or api.in_pass_or_construction():
            return False
        if not self._is_due:
            is_own = in_forward or api.in_gathered_block() or api.in_forward_or_backward()
            if not is_own and _ranks_of_split_model() > 1:
                self._uses_in_step[api.call_path()] += 1
            return False
        if in_forward and torch.is_grad_enabled() and not self.is_in_users_block:
            path = api.call_path()
            self.train(None if path in self._training_paths else path)
            return False
        if api.in_gathered_block():
            return False
        if in_forward:
            if api.current_mesh().world.tensor_size > 1:  # else any exchange serves a pass
                self._answer(_Answer(_Doing.INFER))
        elif api.in_forward_or_backward():  # of a split model, below stage 3
            return False
        elif (path := api.call_path()) not in self._shared_paths:
            self._answer(_Answer(_Doing.USE, path))
        return self._whole is not None

    def _at_exit(self) -> None:
        if self._is_due and not hasattr(sys, "last_value"):  # which an uncaught error leaves
            with contextlib.suppress(ShardwiseError):
                if api.has_world():
                    self._answer(_Answer(_Doing.EXIT))

    # The exchange.

    def _answer(self, own: _Answer | _Request) -> Any:
        group = api.current_mesh().all
        with self.paused(), torch.inference_mode(False):
            while True:
                uses, self._uses_in_step = dict(self._uses_in_step), Counter()
                messages = group.all_gather_object(_LABEL, (own, uses))
                _require_same_uses(messages.map(itemgetter(1)))
                replies = messages.map(itemgetter(0))
                distinct = replies.distinct
                self._reshard()
                if isinstance(own, _Answer) and own.doing is _Doing.USE and len(distinct) == 1:
                    self._shared_paths.add(own.where)
                    return None
                self._shared_paths.clear()
                requests = [each for each in distinct if isinstance(each, _Request)]
                results = [self._serve(each, list(replies)) for each in requests]
                if isinstance(own, _Request):
                    return results[requests.index(own)]
                if not requests and self._may_go_on(own, distinct, replies):
                    return None

    def _serve(self, request: _Request, replies: list[Any]) -> Any:
        subject = {number: each for each, number in self._numbers.items()}.get(request.subject)
        with api.failing_together(api.current_mesh().all, "find what to save"):
            if subject is None:
                raise ShardwiseError(_DISCARDED)
        callers = [rank for rank, reply in enumerate(replies) if reply == request]
        return request.job(subject, callers, *request.arguments)

    def _may_go_on(self, own: _Answer, answers: list[_Answer], by_rank: Sequence[_Answer]) -> bool:
        rank_of, size = by_rank.index, api.current_mesh().world.tensor_size
        if len(answers) == 1:
            if own.doing is _Doing.TRAIN:
                self._is_due = False
                self._training_paths.add(own.where)
            return True
        # Of those that use or run the model, the lowest rank is taken to be behind.
        first = min(answers, key=lambda each: (each.order, rank_of(each)))
        if first.doing <= _Doing.INFER:
            users = [answer for answer in answers if answer.doing <= _Doing.INFER]
            infers = [answer.doing is _Doing.INFER for answer in by_rank]
            in_groups = all(each == infers[rank - rank % size] for rank, each in enumerate(infers))
            if not in_groups or any(answer.doing is _Doing.USE for answer in users):
                self._unshard(rank_of(first))
            return own in users
        # A rank that has finished can serve a forward pass, but cannot join in anything else.
        return own == first or (own.doing is _Doing.EXIT and first.where is None)

    def _unshard(self, modifier: int) -> None:
        models = {number: m for m, number in self._numbers.items() if isinstance(m, nn.Module)}
        # A discarded model may have been collected on only some ranks.
        alive = api.current_mesh().all.all_gather_object("list the models", sorted(models))
        chosen = [models[number] for number in sorted(set(models).intersection(*alive.distinct))]
        api.warn_once(_MADE_WHOLE)
        whole = contextlib.ExitStack()
        sharded: Any = [model for model in chosen if any(map(is_sharded, model.parameters()))]
        whole.enter_context(gathered(sharded, modifier_rank=modifier))
        whole.callback(_undo_upcasts, {p: p.dtype for each in sharded for p in each.parameters()})
        self._whole = whole

    def _reshard(self) -> None:
        whole, self._whole = self._whole, None
        if whole:
            whole.close()


def _undo_upcasts(dtypes: dict[nn.Parameter, torch.dtype]) -> None:
    """Scripts cast up to save. Shards keep their dtype; `gathered` refuses a cast that rounds."""
    for param, dtype in dtypes.items():
        if dtype != param.dtype == torch.promote_types(dtype, param.dtype):
            api.warn_at_user_line("lone cast", _CAST_UNDONE, any_rank=True)
            param.data = param.data.to(dtype)


def _ranks_of_split_model() -> int:
    """How many neighbouring ranks hold different parts of one model; 1 if it is not split."""
    world = api.current_mesh().world
    parts = world.tensor_size * world.expert_size
    return parts * world.context_size if parts > 1 else 1


def _require_same_uses(replies: Any) -> None:
    """Ranks may do the same from different lines, so these count only if the totals differ too."""
    if len(replies.distinct) == 1:
        return
    by_rank, size = list(replies), _ranks_of_split_model()
    for rank in range(len(by_rank)):
        first = rank - rank % size
        fewer, more = sorted((first, rank), key=lambda each: sum(by_rank[each].values()))
        paths = [path for path in by_rank[more] if path not in by_rank[fewer]]
        if paths and sum(by_rank[more].values()) > sum(by_rank[fewer].values()):
            lines = ", called from ".join(f"{name}:{line}" for name, line in paths[0][:3])
            raise DivergenceError(
                f"Within the last step, rank {more} used the weights of a split model at {lines}, "
                f"and rank {fewer} did not. An edit there has changed only that rank's part. Do it "
                "on every rank, after optimizer.step(), or after accelerator.wait_for_everyone()."
            )


_of_world: weakref.WeakKeyDictionary[object, RollCall] = weakref.WeakKeyDictionary()


def roll_call() -> RollCall:
    if (mesh := api.current_mesh()) not in _of_world:
        _of_world[mesh] = RollCall()
    return _of_world[mesh]
