"""The asynchronous interface of collectives, on the host and on accelerators alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol


class Fingerprint(NamedTuple):
    """Says which operation a rank is in, so that ranks can tell whether they are in the same."""

    label: str
    history: int  # a digest of the labels of all earlier collectives
    yields_to: str | None = None  # see Note [Joining a backward pass]
    # See Note [Taking turns].
    serves_after: object = None  # a digest, if the rank can serve others' turns from here
    asks: bool = False  # for a turn
    notes: str = ""  # for an error message: the events noted since the last host exchange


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
