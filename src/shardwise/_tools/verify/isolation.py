"""Moves the whole check out of the caller, into a supervisor with a process group of its own.

Note [Fork or start afresh]
A fork takes along any closure and every import, at no cost. But it cannot run autograd once its
parent has done so beside an accelerator, nor replace its parent's process group. There the
supervisor is a new interpreter that sees no GPU, and gets the job by value. Either way it trains
nothing itself, so it can fork every run.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._tools.verify.job import Job

Check = Callable[[Job, Connection], Any]

_LAUNCHER_PREFIXES = ("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_", "GLOO_")
_SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_CLEANUP_SECONDS = 3
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"


def supervised(check: Check, job: Job) -> Any:
    """Return `check(job, line)`. The line becomes readable when the caller has gone."""
    if not hasattr(os, "fork"):
        raise ShardwiseError("verify() needs a system that can fork. On Windows, run it in WSL.")
    payload = None if _can_fork() else _by_value(check, job)
    ours, theirs = Pipe()
    with ours, theirs:
        if payload is None:
            torch.optim.SGD([torch.empty(0)])  # its imports take seconds; later calls keep them
            pid = fork(lambda: _supervise_forked(check, job, ours, theirs))
            reap: Callable[[], object] = lambda: os.waitpid(pid, 0)  # noqa: E731
        else:
            process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                env=_environment(),
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            pid, reap = process.pid, process.wait
        try:
            theirs.close()
            if payload is not None:
                ours.send_bytes(payload)
            result = pickle.loads(ours.recv_bytes())
        except (EOFError, ConnectionError):
            raise ShardwiseError(
                "The process that supervises verify() ended without a report. If it was out of "
                "memory, verify a smaller model or fewer steps."
            ) from None
        except BaseException:
            with contextlib.suppress(OSError):  # let it reap its ranks and remove its files
                ours.send_bytes(b"")
                ours.poll(_CLEANUP_SECONDS)
            raise
        finally:
            for kill in os.killpg, os.kill:  # it may not have made its group yet
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    kill(pid, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):
                reap()
    if isinstance(result, ShardwiseError):
        raise result
    return result


def fork(work: Callable[[], object]) -> int:
    """The child never returns into its parent's code, nor runs its exit handlers."""
    flush()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if pid == 0:
        try:
            work()
        finally:
            os._exit(1)
    return pid


def flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _can_fork() -> bool:
    return sys.platform == "linux" and not (
        dist.is_initialized() or torch.accelerator.is_available()
    )


def _environment() -> dict[str, str]:
    kept = {k: value for k, value in os.environ.items() if not k.startswith(_LAUNCHER_PREFIXES)}
    return kept | _SETTINGS


def _by_value(check: Check, job: Job) -> bytes:
    import cloudpickle  # type: ignore[import-untyped]

    with contextlib.ExitStack() as registered:
        for module in set(_unimportable_modules(job)):
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps((check, job)))
        except Exception as error:
            raise ArgumentError(
                "Here verify() must send your functions to a new process, and they refer to "
                f"something that cannot be pickled: {error}. Create it inside the functions."
            ) from error


def _unimportable_modules(job: Job) -> Iterator[Any]:
    """Test runners load modules from files that are not on the path."""
    for function in job.make_model, job.make_optimizer, job.step:
        name = getattr(getattr(function, "func", function), "__module__", None) or ""
        if name in sys.modules and not PathFinder.find_spec(name.partition(".")[0]):
            yield sys.modules[name]


def serve() -> NoReturn:
    """The new interpreter's main function."""
    line = Connection(int(sys.argv[1]))

    def work() -> Any:
        try:
            check, job = pickle.loads(line.recv_bytes())
        except Exception as error:
            raise ArgumentError(
                f"A new process without a GPU could not load your functions: {error!r}. They must "
                "not refer to tensors on a GPU, or to modules that cannot be imported."
            ) from error
        torch.optim.SGD([torch.empty(0)])  # import once, not in every run
        return check(job, line)

    _answer(work, line)


def _supervise_forked(check: Check, job: Job, callers: Connection, line: Connection) -> NoReturn:
    os.setsid()
    callers.close()
    signal.set_wakeup_fd(-1)
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGCHLD:
        signal.signal(number, signal.SIG_DFL)
    environment = _environment()
    os.environ.clear()
    os.environ.update(environment)
    _answer(lambda: check(job, line), line)


def _answer(work: Callable[[], Any], line: Connection) -> NoReturn:
    try:
        torch.set_num_threads(1)  # a fork has its parent's thread pool without the threads
        try:
            result = work()
        except ShardwiseError as error:
            result = error
        except Exception:
            result = ShardwiseError(f"verify() itself failed:\n{traceback.format_exc()}")
        line.send_bytes(pickle.dumps(result))
    finally:
        os.killpg(0, signal.SIGKILL)  # this process, and whatever the job has started
        os._exit(1)
