"""Puts operations that only some ranks want, such as stage 3's all-gathers, into one order.

Note [Taking turns]
A rank that wants an operation waits for its turn. Every other rank serves it then: it sends its
shard, or adds zeros. The order comes from votes. A vote is a host exchange in which each rank says
what it waits for, and from which all compute the same list of turns: one of those wanted, or the
learned script of a whole pass. Within the list a rank needs no exchange. It serves the turns that
it skips, and if it wants what the list no longer holds, it serves the rest and votes. Every other
host exchange of the group counts as a vote for nothing, and is repeated until nobody wants a turn.

No mis-pairing: a rank issues a turn only from the list, in the list's order, and finishes the list
before it enters an exchange. So at each exchange all ranks have issued the same turns, which its
digest checks. Nothing is issued on a guess that another rank has not heard of.

No deadlock: a rank that waits for a turn or in an exchange has issued all earlier turns, so the
rank that is furthest behind never waits for one. It comes to the next vote, since a pass ends with
one. And every vote grants a turn, refuses one or releases a rank. That leaves the program's own
collectives. One between passes is safe, since no rank leaves a pass while another is in one, and
most begin with an exchange; see Note [Serving before the program waits]. A rank that waits in any
other serves nobody, and the watchdog reports the cycle.

The right result: forward goes before backward. So a reduction runs only when every rank is in
backward or waits in an exchange, and has called zero_grad(). One that comes early for a rank is
repeated, and adds up. Weights change only after an exchange, so every gather reads the same ones.
The exception is `step_in_backward`, whose reductions are final: they wait for each rank that has
the unit ahead of it, and a script is replayed only while all ranks keep to the path it came from:
the same units in forward, and gradients for the same weights.

Note [Voting early]
Between passes all ranks expect the same script next. If any rank votes for it, it wins, so that
rank posts its vote and begins without waiting. The others hear nothing else of that exchange. So
backward can overtake a rank that is in forward and has yet to call zero_grad(): that one sets the
results aside until the pass ends. Forward still ends with a wait, for only then does a rank know
that no other has left the script and needs it.
"""

import contextlib
import itertools
import threading
from collections import Counter
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import torch

from shardwise._comm.group import Ballot, Group
from shardwise._comm.mesh import Mesh
from shardwise._comm.replies import Replies
from shardwise._comm.scripts import OwnPath, Scripts, Step, Stretch
from shardwise._comm.services import Services
from shardwise._comm.spans import spans
from shardwise._comm.votes import Intent, Operation, PassService, Service, Vote
from shardwise._comm.watchdog.watchdog import Watchdog
from shardwise._errors import ShardwiseError
from shardwise._torch.autograd import in_backward

_PASSES_TO_SETTLE = 3  # the one in which ranks differed, and two for their prefetchers to relearn
_PASSES_TO_WAIT = 16  # in which backward does not begin early, once it has met a forward pass


class Turns:
    def __init__(self, group: Group, watchdog: Watchdog) -> None:
        self._group, self._services = group, Services(watchdog)
        self._scripts, self._paths = Scripts(), (OwnPath(), OwnPath())
        self._list: list[Step] = []
        self._position = self._used = 0
        self._replaying = self._forgets = self._is_overtaken = False
        self._needed: set[Step] = set()  # by some rank, at the latest vote
        self.ahead: dict[int, None] = {}  # operations of the forward passes since a backward pass
        self._passes_alike = 0  # backward passes since the ranks last differed
        self._passes_to_wait = 0
        self._trail = 0  # a digest of those, with their order and repeats
        self.is_inside = False  # a turn, where all ranks do the same
        self.has_run = False
        self.stands_aside = False
        self.own_turn: int | None = None  # numbers the one that this rank is busy with
        self._own_turns = itertools.count()
        self.owes_end = False  # this rank's backward has taken turns, or could have
        self.thread = threading.current_thread()  # that sharded the latest model
        self.runs_elsewhere = False  # some rank's latest forward pass was on another thread

    def add(self, service: Service, label: str) -> Operation:
        """Every rank adds the same in the same order. The service is held weakly."""
        self.thread = threading.current_thread()
        return Operation(self._services.add(service), label)

    def add_pass(self, service: PassService, label: str, final: bool) -> Operation:
        """`final`: a turn cannot be repeated, so it must not come early for any rank."""
        operation = self.add(service, label)
        self._services.passes.add(operation.number)
        if final:
            self._services.final.add(operation.number)
        self.forget()  # it may replace another, which each rank then frees at its own time
        return operation

    # What a rank can ask for.

    @contextlib.contextmanager
    def turn(
        self, operation: Operation, argument: Any = 0, optional: bool = False
    ) -> Iterator[bool]:
        """The block issues the operation, if it is given True.

        An `optional` turn, as for a prefetch, is refused rather than waited for. A final one is
        refused if it would be early for another rank.
        """
        if self.is_inside:
            yield True
            return
        backward = in_backward()
        step, self.own_turn = (operation.number, argument), next(self._own_turns)
        try:
            granted = self._wait_for(step, operation.label, backward, optional)
            self.is_inside = True
            yield granted
            if not (self._replaying and self._goes(backward)):
                self._play_to(len(self._list))
        finally:
            self.own_turn, self.is_inside = None, False

    def note_use(self, operation: Operation) -> None:
        """In forward, so backward will probably come to it."""
        self.ahead[operation.number] = None
        self._trail = hash((self._trail, operation.number, torch.is_grad_enabled()))

    def adopt(self, operation: Operation) -> None:
        """This rank uses the result of a turn that it has only served."""
        self._paths[in_backward()].add((operation.number, 0))

    def is_needed(self, operation: Operation) -> bool:
        """Whether some rank is known to depend on the turn that is being served."""
        return (operation.number, 0) in self._needed

    def discarded(self, what: str) -> ShardwiseError:
        return self._services.discarded(what)

    def leave(self) -> None:
        """End a forward pass: serve until every rank has."""
        if self.is_inside:
            return
        if spans.open:
            spans.open[-1][self.leave] = None
        self._paths[False].end()
        while not self._vote("end of forward", Vote(Intent.END_FORWARD)):
            pass

    def end_backward(self, passes: tuple[int, ...] | None = None) -> None:
        """Serve until every rank's backward has ended, and conclude `passes` or all that run."""
        if self.is_inside:
            return
        self._paths[True].end()
        numbers = set(passes or ())
        while True:
            self._play_to(len(self._list))
            if passes is None:
                alive = self._services.among(self._services.passes)
                numbers.update(n for n, service in alive.items() if service.is_in_pass)
            mine = Vote(Intent.END_BACKWARD, tuple(sorted(numbers)))
            services: list[PassService] = [self._services[number] for number in mine.subject]
            label = " for ".join(["end of backward", *(service.name for service in services)])
            reports = tuple(service.report() for service in services)
            replies = self._group.vote(label, self._ballot(mine), reports)
            votes = self._count(replies.map(itemgetter(2)))
            if all(vote[:2] == mine[:2] for vote in votes):
                break
            first, asked = self._decide(votes, mine)
            if first == Intent.END_BACKWARD and not asked:
                self.owes_end = False
                return
            numbers.update(asked)
        self._end_stretch()
        self.owes_end = False
        if services:
            self.ahead, self._trail = {}, 0
            self._passes_alike += 1
            self._passes_to_wait -= 1
        reports_by_rank = self._group.receive(replies)
        for index, service in enumerate(services):
            service.conclude(reports_by_rank.map(itemgetter(index)))

    # In the group's other exchanges; see `Server`.

    def forget(self) -> None:
        """At the next vote, all ranks drop their scripts for backward passes that reduce."""
        self._forgets = True

    def stand_aside(self) -> None:
        """Reductions follow that take no turns, among which an exchange has no common place."""
        self.owes_end, self.stands_aside = False, True

    def ballot(self) -> Ballot | None:
        return None if self.is_inside else self._ballot(Vote())

    def serve(self, ballots: Replies) -> bool:
        votes = self._count(ballots)
        first, asked = self._decide(votes, Vote())
        if asked:
            self.end_backward(asked)
        return first != Intent.NOTHING

    # Following the list.

    def _wait_for(self, step: Step, label: str, backward: bool, optional: bool) -> bool:
        intent, has_voted = Intent.BACKWARD if backward else Intent.FORWARD, False
        if (expected := self._scripts.expected()) and self._may_begin(expected, step, backward):
            self._group.post_vote(label, self._ballot(Vote(intent, step, optional, early=True)))
            self._begin(expected, needed=set(), is_overtaken=False)
        while (index := self._find(step, backward)) is None:
            if optional and (has_voted or (self._replaying and self._goes(backward))):
                return False
            if self._vote(label, Vote(intent, step, optional)):
                return False
            has_voted = True
        if optional and self._replaying and index != self._position:
            return False  # it may be a wrong guess, which must not pass what will be needed
        if index > self._position:
            self._play_to(index)
        self._position, self._used = index + 1, self._used | 1 << index
        self._paths[backward].add(step)
        return True

    def _may_begin(self, script: Stretch, step: Step, backward: bool) -> bool:
        """See Note [Voting early]."""
        if script.backward != backward or script.steps[0] != step:
            return False
        if backward and (self._services.final or self._forgets or self._passes_to_wait > 0):
            return False
        return not backward or self._services.can_serve_in_forward(script.steps)

    def _begin(self, script: Stretch, needed: set[Step], is_overtaken: bool) -> None:
        self._scripts.stretch, self._list, self._replaying = script, list(script.steps), True
        self._needed, self._is_overtaken = needed, is_overtaken

    def _goes(self, backward: bool) -> bool:
        return (stretch := self._scripts.stretch) is not None and stretch.backward == backward

    def _find(self, step: Step, backward: bool) -> int | None:
        try:
            return self._list.index(step, self._position) if self._goes(backward) else None
        except ValueError:
            return None

    def _play_to(self, stop: int) -> None:
        while self._position < stop:
            self._position += 1
            with self._inside():
                self._services.serve(self._list[self._position - 1], self._is_overtaken)

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        self.is_inside = True
        try:
            yield
        finally:
            self.is_inside = False

    # Voting.

    def _vote(self, label: str, mine: Vote) -> bool:
        """Returns whether this rank is to stop asking: it is released, or its turn is refused."""
        votes = self._count(self._group.vote(label, self._ballot(mine)).map(itemgetter(2)))
        first, asked = self._decide(votes, mine)
        if asked:
            self.end_backward(asked)
        if mine.intent == Intent.END_FORWARD and not spans.open:
            return first == mine.intent and not any(vote.in_span for vote in votes)
        return first == mine.intent and not self._list

    def _ballot(self, mine: Vote) -> Ballot:
        self._play_to(len(self._list))
        lost = self._services.hold(self._scripts.operations)
        lost.update(self._services.passes if self._forgets else ())
        asks, self.stands_aside = mine.intent != Intent.NOTHING, False
        message = (
            int(mine.intent),
            mine.subject,
            mine.optional,
            asks and bool(spans.open),
            mine.intent >= Intent.END_FORWARD and threading.current_thread() is not self.thread,
            self._whole_trail() if self._services.final and mine.intent == Intent.BACKWARD else 0,
            self._used if self._replaying else 0,
            tuple(sorted(lost)),
            mine.early,
        )
        return Ballot(self._group.histories, asks, message)

    def _whole_trail(self) -> int:
        """Where backward begins, and a script may be chosen, it also says where that will go."""
        final = self._services.among(() if self._goes(backward=True) else self._services.final)
        return self._trail + sum(service.outlook() for service in final.values())

    def _count(self, ballots: Replies) -> list[Vote]:
        """The distinct votes. A rank that ends forward outside a span waits for those in one."""
        votes = list(map(Vote._make, ballots.distinct))
        if early := [vote for vote in votes if vote.early]:
            return early
        if len({(vote.intent, vote.subject, vote.used, vote.trail) for vote in votes}) > 1:
            self._passes_alike = 0
        if len({vote.intent >= Intent.END_FORWARD for vote in votes if vote.intent}) > 1:
            self._passes_to_wait = _PASSES_TO_WAIT
        if forward := [vote.elsewhere for vote in votes if vote.intent >= Intent.END_FORWARD]:
            self.runs_elsewhere = any(forward)
        if self._replaying and (stretch := self._scripts.stretch):
            used = 0
            for vote in votes:
                used |= vote.used
            stretch.wasted = used.bit_count() < stretch.replayed
        self._list, self._position, self._used, self._replaying = [], 0, 0, False
        self._forgets = self._is_overtaken = False
        if lost := {number for vote in votes for number in vote.lost}:
            self._scripts.end()
            self._scripts.forget(lost)
        if any(vote.in_span for vote in votes):
            return [
                Vote() if vote.intent == Intent.END_FORWARD and not vote.in_span else vote
                for vote in votes
            ]
        return votes

    def _decide(self, votes: list[Vote], mine: Vote) -> tuple[int, tuple[int, ...]]:
        """Makes the next list. Returns the intent that goes first, and the passes to end."""
        first = max(vote.intent for vote in votes)
        votes = [vote for vote in votes if vote.intent == first]
        if votes[0].early and (expected := self._scripts.expected()):
            needed = {vote.subject for vote in votes if not vote.optional}
            self._begin(expected, needed, is_overtaken=mine.intent >= Intent.END_FORWARD)
            return first, ()
        if first in (Intent.FORWARD, Intent.BACKWARD):
            self._make_list(votes, mine if mine.intent == first else None)
            return first, ()
        self._end_stretch()
        return first, tuple(sorted({number for vote in votes for number in vote.subject or ()}))

    def _make_list(self, votes: list[Vote], mine: Vote | None) -> None:
        backward = votes[0].intent == Intent.BACKWARD
        steps = sorted({vote.subject for vote in votes}, reverse=backward)
        if len(steps) > 1:
            steps = self._most_urgent(steps, mine)
        if steps:
            self.has_run = True
            self._needed = {vote.subject for vote in votes if not vote.optional}
            trails = frozenset(vote.trail for vote in votes)
            is_final = backward and bool(self._services.final)
            is_safe = not is_final or self._passes_alike >= _PASSES_TO_SETTLE
            script = self._scripts.extend(backward, steps, trails, may_replay=is_safe)
            self._list, self._replaying = script or steps, script is not None
        if not self._replaying:
            self._services.hold(set())

    def _most_urgent(self, steps: list[Step], mine: Vote | None) -> list[Step]:
        """Those that the fewest ranks expect to want later, so that ranks come together again."""
        later = tuple(step for step in steps if mine and self._expects(mine, step))
        with self._inside():
            replies = self._group.vote("choose among different paths", None, later)
        counts = Counter(step for each in replies.map(itemgetter(0)).distinct for step in each)
        steps = [step for step in steps if not (counts[step] and step[0] in self._services.final)]
        fewest = min((counts[step] for step in steps), default=0)
        return [step for step in steps if counts[step] == fewest]

    def _expects(self, mine: Vote, step: Step) -> bool:
        if step == mine.subject:
            return False
        if step[0] in self._services.passes:
            return bool(self._services[step[0]].awaits(step[1]))
        return self._paths[mine.intent == Intent.BACKWARD].leads_to(mine.subject, step)

    def _end_stretch(self) -> None:
        self._scripts.end()
        # Another rank may begin the next script early. To hold a reducer would hold its model.
        steps = expected.steps if (expected := self._scripts.expected()) else []
        self._services.hold({number for number, _ in steps} - self._services.passes)
        self._services.free_served(keep=0)


def turns_of(mesh: Mesh, group: Group) -> Turns | None:
    """The order of a group's operations. Those of experts have their place in the mesh's own."""
    own = mesh.sharding()
    if group.with_replicas is own.with_replicas or (
        mesh.world.expert_size > 1 and group is mesh.expert_sharding()
    ):
        group = own
    everyone = group.with_replicas
    if everyone.size > 1 and everyone.server is None:
        everyone.server = Turns(group, mesh.watchdog)
        if group is own and mesh.all is not everyone:
            mesh.all.first_meets = own
    return everyone.server if isinstance(everyone.server, Turns) else None
