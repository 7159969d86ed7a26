"""The asynchronous interface of collectives, on the host and on accelerators alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

# How a rank takes part in a host exchange; see Note [A pause needs no partner].
Role = Literal["waits", "pauses", "passes", "is excused"]


class Fingerprint(NamedTuple):
    """Says which operation a rank is in, so that ranks can tell whether they are in the same."""

    label: str
    history: int  # a digest of the labels of all earlier collectives
    yields_to: str | None = None  # see Note [Joining a backward pass]
    # See Note [Taking turns].
    serves_after: object = None  # a digest, if the rank can serve others' turns from here
    asks: bool = False  # for a turn
    role: Role = "waits"
    issued: int = 0  # the program's own collectives on accelerators, if it asks or pauses
    call: int = 0  # numbers the program's collective for which it pauses or passes
    notes: str = ""  # for an error message: the events noted since the last host exchange


class UnmetError(Exception):
    """The other ranks did not pause with this one, and it is to go on."""

    def __init__(self, stalled: bool) -> None:
        self.stalled = stalled  # until the watchdog excused a rank


def must_repeat(mine: Fingerprint, seen: list[Fingerprint]) -> bool:
    """False if the exchange counts. If it does not, a rank that need not wait gets `UnmetError`."""
    roles = {each.role for each in seen}
    if roles in ({"waits"}, {"pauses"}):
        return False
    # On a device, the turns of a rank that is past the collective can come only after it.
    paused_at = max((each.issued for each in seen if each.role == "pauses"), default=0)
    is_needed = any(each.asks and each.issued <= paused_at for each in seen)
    if is_needed and roles == {"waits", "pauses"}:
        return False
    call = min((each.call for each in seen if each.role == "pauses"), default=0)
    others = (each for each in seen if each.role != "pauses")
    others_are_behind = all(each.role == "passes" and each.call < call for each in others)
    if mine.role == "waits" or (mine.role == "pauses" and (is_needed or others_are_behind)):
        return True
    raise UnmetError(stalled="is excused" in roles)


class Work(Protocol):
    def wait(self) -> object:
        """Until this returns, inputs must not be written and outputs must not be read."""


@dataclass
class Then:
    """Work, and what to do once after it."""

    work: Work | None
    finish: Callable[[], object] | None = None

    def wait(self) -> None:
        if self.work is not None:
            self.work.wait()
            self.work = None  # it may hold buffers
        finish, self.finish = self.finish, None
        if finish:
            finish()


class Transport(Protocol):
    def issue(self, name: str, fingerprint: Fingerprint, *arguments: Any) -> Work:
        """Start the collective that `Group`'s method of this name describes, with its arguments."""
