"""The two kinds of `Location`, local paths and URLs, and which of them a user's argument means."""

import contextlib
import errno
import io
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from shardwise._checkpoint.location import Listed, Location
from shardwise._errors import ArgumentError, CheckpointError

PathLike = str | os.PathLike[str]

_URL = re.compile(r"(?:[a-z][\w+.-]*::)*([a-z][\w+.-]+):(//?)", re.IGNORECASE)
_BLOCK_BYTES = 1 << 20
_REQUEST_BYTES = 32 << 20


def locate(path: PathLike | Location, *, resolve: bool = True) -> Location:
    """Resolving pins a local path, whatever becomes of links and the working directory.

    Without it, nothing is looked up.
    """
    if isinstance(path, Location):
        return path
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or "\0" in text:
        hint = " latest_checkpoint() found none." if path is None else ""
        raise ArgumentError(
            f"The first argument must be a folder's path or URL, not {type(path).__name__}.{hint}"
        )
    if match := _URL.match(text):
        import fsspec

        if match[1] in ("file", "local"):
            text = fsspec.core.strip_protocol(text)
        elif match[2] == "//":
            return Url.checked(text)
        elif match[1] in fsspec.available_protocols():
            raise ArgumentError(
                f"{text} looks like a URL that has lost a slash, as in a pathlib.Path. Pass it "
                f"as a string that starts with {match[1]}://, or ./{text} for a local folder."
            )
    local = os.path.expanduser(text)
    return LocalPath(Path(os.path.realpath(local) if resolve else local))


@dataclass(frozen=True)
class LocalPath(Location):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> "LocalPath":
        return LocalPath(self.path.parent)

    def __truediv__(self, name: str) -> "LocalPath":
        return LocalPath(self.path / name)

    def absolute(self) -> "LocalPath":
        return LocalPath(self.path.absolute())

    def _revalidate(self) -> None:
        """NFS caches "no such file" for up to a minute, or until the parent is opened."""
        for parent in reversed(self.path.absolute().parents):
            with contextlib.suppress(OSError), os.scandir(parent):
                pass

    def listing(self) -> dict[str, Listed]:
        for is_last in False, True:
            with (
                contextlib.suppress(FileNotFoundError, NotADirectoryError),
                os.scandir(self.path) as entries,
            ):
                return {
                    each.name: Listed(os.path.isdir(each), True)
                    if each.is_symlink()
                    else Listed(each.is_dir())
                    for each in entries
                }
            if not is_last:
                self._revalidate()
        return {}

    def is_folder(self) -> bool:
        if self.path.is_dir():
            return True
        self._revalidate()
        return self.path.is_dir()

    def size(self) -> int | None:
        if not self.path.is_file():
            self._revalidate()
        with contextlib.suppress(FileNotFoundError):
            return self.path.stat().st_size if self.path.is_file() else None
        return None

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        with self.path.open("rb") as file:
            if start:
                file.seek(start)
            return file.read(length)

    def open_range(self, start: int, length: int) -> io.FileIO:
        file = self.path.open("rb", buffering=0)
        file.seek(start)
        return file

    def blocks(self, size: int) -> Iterator[memoryview]:
        block = memoryview(bytearray(_BLOCK_BYTES))
        with self.path.open("rb", buffering=0) as file:
            while count := file.readinto(block):
                yield block[:count]

    @contextlib.contextmanager
    def creating(self) -> Iterator[IO[bytes]]:
        with self.path.open("xb") as file:  # which never writes through a link
            yield file
            file.flush()
            _sync(file.fileno())

    @contextlib.contextmanager
    def replacing(self) -> Iterator[IO[bytes]]:
        unfinished = self.parent / f".{self.name}.{secrets.token_hex(4)}.unfinished"
        try:
            with unfinished.creating() as file:
                yield file
            unfinished.move(self)
        finally:
            unfinished.remove()
        self.parent.sync_folder()

    def create(self, data: bytes = b"") -> None:
        if data:
            super().create(data)
        else:
            self.path.touch(exist_ok=False)  # nothing to sync

    def make_folder(self) -> bool:
        """Makes it before looking it up, since NFS would cache a miss."""
        try:
            self.path.mkdir()
        except FileNotFoundError:
            self.parent.make_folder()
            self.path.mkdir(exist_ok=True)
        except OSError:
            if self.is_folder():
                return False
            if os.path.lexists(self.path):
                raise
            self.path.mkdir(exist_ok=True)  # another job has just removed it
        return True

    def sync_folder(self) -> None:
        make_durable(self.path)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def move(self, target: Location) -> None:
        assert isinstance(target, LocalPath)
        if self.path.is_symlink():  # a relative link would point elsewhere
            target.remove()
            target.path.symlink_to(os.path.realpath(self.path))
        else:
            try:
                self.path.replace(target.path)
                return
            except FileNotFoundError:
                raise
            except OSError:
                self.copy(target)
        self.remove()

    def copy(self, target: Location) -> None:
        with self.path.open("rb") as source:
            target.remove()
            with target.creating() as copy:
                shutil.copyfileobj(source, copy)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some mounts cannot
            raise


def make_durable(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class Url(Location):
    """Reached through fsspec. It keeps no file system object, since those break in a fork."""

    url: str

    @classmethod
    def checked(cls, url: str) -> "Url":
        import fsspec

        protocols, _, rest = url.partition("://")
        for protocol in protocols.split("::"):
            try:
                fsspec.get_filesystem_class(protocol)
            except (ImportError, ValueError) as error:
                raise CheckpointError(
                    f"{url} needs fsspec's driver for {protocol}://, which is not installed "
                    f"({error}). Install it on every host, or correct the URL."
                ) from error
        return cls(f"{protocols}://{rest.rstrip('/')}")

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        above = self.url.rpartition("/")[0]
        return Url(above) if above.partition("://")[2] else self

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.url}/{name}")

    @contextlib.contextmanager
    def driver(self) -> Iterator[tuple[Any, str]]:
        import fsspec

        with _as_os_errors():
            driver, path = fsspec.core.url_to_fs(self.url)
            driver.invalidate_cache()  # its listings know nothing of other processes' writes
            yield driver, path

    def _info(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError), self.driver() as (driver, path):
            return dict(driver.info(path))  # `exists` would take any error for a no
        return {}

    def listing(self) -> dict[str, Listed]:
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            self.driver() as (driver, path),
        ):
            return {
                each["name"].rstrip("/").rpartition("/")[2]: Listed(
                    each["type"] == "directory", bool(each.get("islink")), each.get("size")
                )
                for each in driver.ls(path, detail=True)
                if each["name"].strip("/") != path.strip("/")  # a file, or a folder's placeholder
            }
        return {}

    def is_folder(self) -> bool:
        return self._info().get("type") == "directory"

    def size(self) -> int | None:
        info = self._info()
        return int(info["size"]) if info.get("type") == "file" else None

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        if length == 0:
            return b""
        with self.driver() as (driver, path):
            if length and not start:  # pyarrow's drivers fail at that range in `cat_file`
                with driver.open(path, "rb", cache_type="none") as file:
                    return bytes(file.read(length))
            end = None if length is None else start + length
            return bytes(driver.cat_file(path, start=start or None, end=end))

    def open_range(self, start: int, length: int) -> io.BytesIO:
        return io.BytesIO(self.read(start, length))

    def blocks(self, size: int) -> Iterator[memoryview]:
        for start in range(0, size, _REQUEST_BYTES):
            yield memoryview(self.read(start, min(_REQUEST_BYTES, size - start)))

    @contextlib.contextmanager
    def creating(self) -> Iterator[Any]:
        with self.driver() as (driver, path):
            file = driver.open(path, "wb")
        try:
            yield _Upload(file)
            with _as_os_errors():
                file.close()
        except BaseException:
            # Closing it, as the garbage collector does, would publish the part that was written.
            with contextlib.suppress(Exception):
                file.discard()
            with contextlib.suppress(AttributeError):
                file.closed = True
            raise

    replacing = creating  # an object appears whole, when its upload ends

    def make_folder(self) -> bool:
        with self.driver() as (driver, path):
            if path.startswith("/"):  # otherwise it starts with a bucket, and needs no folders
                driver.makedirs(path, exist_ok=True)
        return True

    def sync_folder(self) -> None:
        pass

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError), self.driver() as (driver, path):
            driver.rm_file(path)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError), self.driver() as (driver, path):
            if path.startswith("/") and not self.listing():  # HDFS's would remove a full one
                driver.rmdir(path)

    def move(self, target: Location) -> None:
        assert isinstance(target, Url)
        with self.driver() as (driver, path), target.driver() as (_, new_path):
            driver.cp_file(path, new_path)  # `mv` would take brackets in a name for a pattern
        self.remove()


class _Upload:
    def __init__(self, file: Any) -> None:
        self._file = file

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        with _as_os_errors():
            self._file.write(view)
        return len(view)

    def flush(self) -> None:
        """The driver sends each block when it is full."""


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """Drivers have exceptions of their own, for missing credentials or a dead endpoint."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error
