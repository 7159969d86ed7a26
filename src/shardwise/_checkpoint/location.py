"""A path or a URL, with the few operations that disks, mounts and object stores all have.

Every failure is an `OSError`, and an outage is never mistaken for a missing file.
"""

import abc
import contextlib
import io
from collections.abc import Iterator
from typing import IO, NamedTuple


class Listed(NamedTuple):
    is_folder: bool
    is_link: bool = False
    size: int | None = None  # where a listing tells it for free


class Location(abc.ABC):
    """`str()` of it can be shown, and passed to `locate` again."""

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @property
    @abc.abstractmethod
    def parent(self) -> "Location":
        """The root of a disk or a bucket is its own parent."""

    @abc.abstractmethod
    def __truediv__(self, name: str) -> "Location": ...

    def absolute(self) -> "Location":
        """Independent of the working directory, without looking anything up."""
        return self

    @abc.abstractmethod
    def listing(self) -> dict[str, Listed]:
        """What the folder holds at this moment; nothing if there is no such folder."""

    @abc.abstractmethod
    def is_folder(self) -> bool: ...

    @abc.abstractmethod
    def size(self) -> int | None:
        """None unless it is a file."""

    @abc.abstractmethod
    def read(self, start: int = 0, length: int | None = None) -> bytes: ...

    @abc.abstractmethod
    def open_range(self, start: int, length: int) -> io.FileIO | io.BytesIO:
        """A file that holds at least this range, and stands at its start."""

    @abc.abstractmethod
    def blocks(self, size: int) -> Iterator[memoryview]:
        """A whole file of this size, in bounded memory. A block is valid until the next."""

    @abc.abstractmethod
    def creating(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        """A new file, to be written from front to back. It is durable after the block."""

    @abc.abstractmethod
    def replacing(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Like `creating`, but a file of this name stays until the block has succeeded."""

    @abc.abstractmethod
    def make_folder(self) -> bool:
        """With its parents, but never a bucket. False if it is known to have been there."""

    @abc.abstractmethod
    def sync_folder(self) -> None:
        """Make the names in it durable."""

    @abc.abstractmethod
    def remove(self) -> None:
        """A file if it exists, or a link but not its target."""

    @abc.abstractmethod
    def remove_if_empty(self) -> None: ...

    @abc.abstractmethod
    def move(self, target: "Location") -> None:
        """A file, within its storage. It is copied where it cannot be renamed."""

    def create(self, data: bytes = b"") -> None:
        with self.creating() as file:
            file.write(data)
