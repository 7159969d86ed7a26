"""The processes of `verify`: a supervisor outside the caller's session, and the ranks it forks.

Note [Fork or start afresh]
A fork takes along any closure and every import, at no cost. But it cannot run autograd once its
parent has done so beside an accelerator, nor replace its parent's process group. There the
supervisor is a new interpreter that sees no GPU, and gets the job by value. Either way it trains
nothing itself, so it can fork every run.
"""

import contextlib
import faulthandler
import functools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from importlib.machinery import PathFinder
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from shardwise._errors import ArgumentError, RankLostError, ShardwiseError
from shardwise._tools.verify.job import Job, RunFailed
from shardwise._tools.verify.report import Report

Check = Callable[[Job, Connection], Report]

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
Progress = Callable[[str | int], None]  # the name of a phase, or the index of a step
Work = Callable[[Progress], Any]

_GRACE_SECONDS = 0.3
_SETUP_SECONDS = 60  # the least for connecting and building, which import much
_DIED, _RAISED, _LOST_ANOTHER = range(3)  # the likeliest cause first


def supervised(check: Check, job: Job) -> Report:
    """Return `check(job, line)`. The line becomes readable when the caller has gone."""
    if not hasattr(os, "fork"):
        raise ShardwiseError("verify() needs a system that can fork. On Windows, run it in WSL.")
    payload = None if _can_fork() else _by_value(check, job)
    ours, theirs = Pipe()
    with ours, theirs:
        if payload is None:
            torch.optim.SGD([torch.empty(0)])  # its imports take seconds; later calls keep them
            pid = _fork(lambda: _supervise_forked(check, job, ours, theirs))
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
            result: Report | ShardwiseError = pickle.loads(ours.recv_bytes())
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


def _fork(work: Callable[[], object]) -> int:
    """The child never returns into its parent's code, nor runs its exit handlers."""
    _flush()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if pid == 0:
        try:
            work()
        finally:
            os._exit(1)
    return pid


def _flush() -> None:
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


@dataclass
class _Rank:
    name: str
    pid: int
    pipe: Connection
    stack: Path
    phase: str | int = "start-up"
    reaped: bool = False

    def failure(self, what: str, detail: str) -> RunFailed:
        step = self.phase if isinstance(self.phase, int) else None
        where = self.phase if step is None else f"step {step}"
        return RunFailed(f"{self.name} {what} in {where}{detail}", step)

    def reap(self) -> int:
        """Returns the exit code, which is still its own if it had already ended."""
        if self.reaped:
            return 0
        self.reaped = True
        os.kill(self.pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def run_ranks(name: str, size: int, work: Work, timeout: float, caller: Connection) -> list[Any]:
    """Every rank's result, or `RunFailed` if one raises, dies or takes `timeout` for a step."""
    with tempfile.TemporaryDirectory(prefix="shardwise-") as folder, contextlib.ExitStack() as end:
        ranks: list[_Rank] = []
        for number in range(size):
            reader, writer = Pipe(duplex=False)
            stack = Path(folder, f"stack-{number}")
            inherited = [caller, reader, *(rank.pipe for rank in ranks)]
            with writer:
                pid = _fork(
                    functools.partial(_rank_main, number, size, work, writer, stack, inherited)
                )
            label = f"Rank {number} of {name}" if size > 1 else name[0].upper() + name[1:]
            ranks.append(_Rank(label, pid, end.enter_context(reader), stack))
            end.callback(ranks[-1].reap)
        return _collect(ranks, timeout, caller)


def _rank_main(
    rank: int, size: int, work: Work, pipe: Connection, stack: Path, inherited: list[Connection]
) -> None:
    def send(kind: str, value: object) -> None:
        _flush()
        pipe.send_bytes(pickle.dumps((kind, value)))  # `send` would share the tensors' memory

    try:
        for connection in inherited:
            connection.close()
        faulthandler.register(signal.SIGUSR1, os.open(stack, os.O_WRONLY | os.O_CREAT), False)
        os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
        os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)))
        store = dist.FileStore(str(stack.with_name("store")), size)  # type: ignore[attr-defined]
        dist.init_process_group("gloo", None, timedelta(days=1), size, rank, store)
        send("result", work(functools.partial(send, "phase")))
    except BaseException as error:  # also sys.exit(), and pytest's failures
        summary = traceback.format_exception_only(error)[0].strip()
        order = _LOST_ANOTHER if isinstance(error, RankLostError) else _RAISED
        send("error", (order, f": {summary}\n\n{traceback.format_exc()}"))
    while True:  # its peers must not find it gone
        signal.pause()


def _collect(ranks: list[_Rank], timeout: float, caller: Connection) -> list[Any]:
    pending = {rank.pipe: rank for rank in ranks}
    results: dict[str, Any] = {}
    failures: list[tuple[int, RunFailed]] = []
    while pending:
        stepping = all(isinstance(rank.phase, int) for rank in pending.values())
        patience = timeout if stepping else max(timeout, _SETUP_SECONDS)
        ready = wait([caller, *pending], _GRACE_SECONDS if failures else patience)
        if caller in ready:
            raise SystemExit
        if not ready:
            if failures:
                break
            raise _hang(list(pending.values()), patience)
        for rank in [rank for pipe, rank in pending.items() if pipe in ready]:
            try:
                kind, value = pickle.loads(rank.pipe.recv_bytes())
            except (EOFError, OSError):
                kind, value = "death", rank.reap()
            if kind == "phase":
                rank.phase = value
                continue
            del pending[rank.pipe]
            if kind == "result":
                results[rank.name] = value
            elif kind == "error":
                failures.append((value[0], rank.failure("raised", value[1])))
            else:
                how = f"exit code {value}" if value >= 0 else signal.Signals(-value).name
                failures.append((_DIED, rank.failure(f"ended with {how}", ".")))
    if failures:
        raise min(failures, key=lambda failure: failure[0])[1]
    return [results[rank.name] for rank in ranks]


def _hang(ranks: list[_Rank], seconds: float) -> RunFailed:
    for rank in ranks:
        os.kill(rank.pid, signal.SIGUSR1)
    deadline = time.monotonic() + 10 * _GRACE_SECONDS
    while time.monotonic() < deadline and not all(map(_stack_of, ranks)):
        time.sleep(0.05)
    time.sleep(_GRACE_SECONDS)  # a dump has no end marker
    each = [rank.failure("hangs", f", innermost call first:\n{_stack_of(rank)}") for rank in ranks]
    headline = f"No progress for {seconds:g} s. If the job is only slow, raise timeout=."
    return RunFailed("\n\n".join([headline, *map(str, each)]), each[0].step)


def _stack_of(rank: _Rank) -> str:
    lines = rank.stack.read_text(errors="replace").splitlines()[1:] if rank.stack.exists() else []
    ours = next((i for i, line in enumerate(lines) if __file__ in line), None)
    return "\n".join(lines[:ours])
