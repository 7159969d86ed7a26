"""Learns the order in which the ranks take turns, so that a steady pass needs no agreement.

A stretch is the turns of one direction, up to the end of the pass or another host exchange. A
script is a stretch that has come the same way often enough to be replayed. `Scripts` hears only
what all ranks hear, so it is the same on each. `OwnPath` is this rank's, and only gives advice.
"""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Step = tuple[int, Any]  # an operation's number, and its argument
# The two latest stretches tell the passes of a loop apart. One would not: a GAN's discriminator
# runs before each of two different backward passes.
_History = tuple[frozenset[Step], frozenset[Step]]

_MOST_SCRIPTS = 256
_MOST_PATIENCE = 16


class _Key(NamedTuple):
    backward: bool
    previous: _History
    first: tuple[Step, ...]
    context: Hashable


@dataclass
class _Script:
    steps: list[Step]
    streak: int = 0  # times in a row that it has come again
    patience: int = 1  # the streak that it takes to be replayed; each miss doubles it


@dataclass
class Stretch:
    key: _Key
    steps: list[Step] = field(default_factory=list)
    replayed: int = 0  # how many of its steps came from a script
    wasted: bool = False  # no rank wanted one of those

    @property
    def backward(self) -> bool:
        return self.key.backward


class Scripts:
    def __init__(self) -> None:
        self.stretch: Stretch | None = None
        self.operations: set[int] = set()  # those in any script
        self._scripts: dict[_Key, _Script] = {}  # the least recently used first
        self._previous: _History = frozenset(), frozenset()

    def extend(
        self, backward: bool, steps: list[Step], context: Hashable, may_replay: bool
    ) -> list[Step] | None:
        """The ranks have agreed on `steps`. Returns a script that begins with them, if any."""
        if self.stretch is None or self.stretch.backward != backward:
            self.end()
            key = _Key(backward, self._previous, tuple(steps), context)
            replay = self._replay(key) if may_replay else None
            self.stretch = replay or Stretch(key)
            if replay:
                return list(replay.steps)
        self.stretch.steps += steps
        return None

    def expected(self) -> Stretch | None:
        """Between stretches: a replay of what came next the last time, if that is a script."""
        keys = () if self.stretch else reversed(self._scripts)
        key = next((each for each in keys if each.previous == self._previous), None)
        return key and self._replay(key)

    def _replay(self, key: _Key) -> Stretch | None:
        if (script := self._scripts.get(key)) and script.streak >= script.patience:
            return Stretch(key, list(script.steps), len(script.steps))
        return None

    def end(self) -> None:
        if (stretch := self.stretch) is None:
            return
        self.stretch, self._previous = None, (self._previous[1], frozenset(stretch.steps))
        script = self._scripts.pop(stretch.key, None)
        if script and script.steps == stretch.steps and not stretch.wasted:
            script.streak += 1
            if script.streak > _MOST_PATIENCE:
                script.patience = 1
        elif script and stretch.replayed:
            script.streak, script.patience = 0, min(2 * script.patience, _MOST_PATIENCE)
        else:
            script = _Script(stretch.steps, patience=script.patience if script else 1)
            self.operations.update(number for number, _ in stretch.steps)
        self._scripts[stretch.key] = script
        if len(self._scripts) > _MOST_SCRIPTS:
            del self._scripts[next(iter(self._scripts))]

    def forget(self, operations: Collection[int]) -> None:
        """Some rank can no longer serve these."""
        self.operations.difference_update(operations)
        self._scripts = {
            key: script
            for key, script in self._scripts.items()
            if not any(number in operations for number, _ in script.steps)
        }


class OwnPath:
    """What this rank has wanted in one direction, in this pass and in earlier ones."""

    def __init__(self) -> None:
        self._current: dict[Step, int] = {}  # with the place of its first turn
        self._latest: dict[Step, dict[Step, int]] = {}  # the latest earlier pass that had each

    def add(self, step: Step) -> None:
        self._current.setdefault(step, len(self._current))

    def end(self) -> None:
        self._latest.update(dict.fromkeys(self._current, self._current))
        self._current = {}

    def leads_to(self, mine: Step, other: Step) -> bool:
        """Whether this rank, which wants `mine` now, will probably want `other` later."""
        if (earlier := self._latest.get(mine)) is None:  # a detour, which will rejoin the path
            return other in self._latest and other not in self._current
        return earlier.get(other, -1) > earlier[mine]
