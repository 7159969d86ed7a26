"""Errors in saving and loading: each gets a remedy, and a step fails on all ranks or on none."""

import contextlib
import errno
import gc
import threading
from collections.abc import Iterator

from shardwise._comm.agreement import failing_together
from shardwise._comm.group import Group
from shardwise._comm.signal_handlers import minding_signal_handlers
from shardwise._errors import CheckpointError, ShardwiseError

_REMEDIES = {
    errno.ENOSPC: "Free some space, or choose another folder.",
    errno.EDQUOT: "Free some space within your quota, or choose another folder.",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or choose another file system.",
    errno.EROFS: "Choose a writable folder.",
    errno.EACCES: "Check the permissions, or for a URL the credentials.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
}


@contextlib.contextmanager
def explaining_os_errors(doing: str, remedy: str) -> Iterator[None]:
    """`remedy` is for the causes that have none of their own, as a full disk has."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save reports a failed write as an error of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError) or isinstance(error, CheckpointError):
            raise
        code = errno.EACCES if isinstance(cause, PermissionError) else cause.errno
        remedy = _REMEDIES.get(code or 0, remedy)
        raise CheckpointError(f"Cannot {doing}: {str(cause).rstrip('.')}. {remedy}") from error


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Pauses the garbage collector, which would keep scanning the objects made for each tensor.

    The block must leave no large garbage, and not fork. A background save pauses nothing.
    """
    pauses = gc.isenabled() and threading.current_thread() is threading.main_thread()
    try:
        if pauses:
            gc.disable()
        yield
    finally:
        if pauses:
            gc.enable()


@contextlib.contextmanager
def stage(group: Group, label: str, doing: str, remedy: str) -> Iterator[None]:
    """Covers any error, since users' own methods run here and the other ranks would wait."""
    with minding_signal_handlers(), failing_together(group, label):
        try:
            with explaining_os_errors(doing, remedy):
                yield
        except ShardwiseError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"Cannot {doing}: {type(error).__name__}: {error}. {remedy}"
            ) from error
