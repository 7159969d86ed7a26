"""What takes turns, and what a rank says in a vote; see Note [Taking turns]."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from shardwise._comm.replies import Replies


class Service(Protocol):
    def serve(self, argument: Any) -> Callable[[], object] | None:
        """Take part in a turn that this rank did not want. May return what frees the result.

        With the argument 0, as for a gather, it must leave the gradients alone.
        """


class PassService(Service, Protocol):
    """Its turns belong to a backward pass, which all ranks end together."""

    name: str
    can_set_aside: bool

    @property
    def is_in_pass(self) -> bool: ...
    def awaits(self, argument: Any) -> bool: ...
    def outlook(self) -> int:
        """In backward: a digest of the gradients that it will compute; 0 for none."""

    def set_aside(self, argument: Any) -> None:
        """Serve with zeros, and keep the result apart until the pass is concluded."""

    def report(self) -> object: ...
    def conclude(self, reports: Replies) -> None: ...


class Operation(NamedTuple):
    number: int
    label: str


class Intent(enum.IntEnum):
    """The highest goes first."""

    NOTHING = 0
    END_BACKWARD = 1
    BACKWARD = 2
    END_FORWARD = 3
    FORWARD = 4


class Vote(NamedTuple):
    intent: int = Intent.NOTHING
    subject: Any = None  # a step, or the numbers of the passes to end
    optional: bool = False
    in_span: bool = False
    elsewhere: bool = False  # its forward pass is not on the thread that sharded the model
    trail: int = 0  # a digest of its passes, if some operation is final
    used: int = 0  # a bit for each step of the latest script that this rank wanted
    lost: tuple[int, ...] = ()  # scripted operations whose service it has freed
    early: bool = False  # it has begun the expected script, and does not wait for the others
