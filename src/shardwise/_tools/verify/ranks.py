"""Forks the processes of one run, and says why if one of them raises, dies or hangs."""

import contextlib
import faulthandler
import functools
import os
import pickle
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

import torch.distributed as dist

from shardwise._errors import RankLostError
from shardwise._tools.verify.isolation import flush, fork
from shardwise._tools.verify.job import RunFailed

Progress = Callable[[str | int], None]  # the name of a phase, or the index of a step
Work = Callable[[Progress], Any]

_GRACE_SECONDS = 0.3
_SETUP_SECONDS = 60  # the least for joining and building, which import much
_DIED, _RAISED, _LOST_ANOTHER = range(3)  # the likeliest cause first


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


def run(name: str, size: int, work: Work, timeout: float, caller: Connection) -> list[Any]:
    """Every rank's result. Each has a Gloo process group, and `timeout` seconds for a step."""
    with tempfile.TemporaryDirectory(prefix="shardwise-") as folder, contextlib.ExitStack() as end:
        ranks: list[_Rank] = []
        for number in range(size):
            reader, writer = Pipe(duplex=False)
            stack = Path(folder, f"stack-{number}")
            inherited = [caller, reader, *(rank.pipe for rank in ranks)]
            with writer:
                pid = fork(functools.partial(_serve, number, size, work, writer, stack, inherited))
            label = f"Rank {number} of {name}" if size > 1 else name[0].upper() + name[1:]
            ranks.append(_Rank(label, pid, end.enter_context(reader), stack))
            end.callback(ranks[-1].reap)
        return _collect(ranks, timeout, caller)


def _serve(
    rank: int, size: int, work: Work, pipe: Connection, stack: Path, inherited: list[Connection]
) -> None:
    def send(kind: str, value: object) -> None:
        flush()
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
