"""Run a function on several ranks, forked from this process and set up as torchrun would.

A rank that has finished stays alive until all have, so that its peers never report it as lost.
A job that wants to be lost calls `os._exit` or sends itself a signal.
With the transport "simulated", and under `pytest --simulated` or `--gpu`, the ranks compute on an
accelerator; see `devices`.

Note [A fork's thread pool]
After a fork, torch renews its thread pool at the next use, without a lock. Autograd's device
threads all use it as they start, and one that finds no pool aborts the process. A CUDA build
without a GPU starts eight of them once anything has been compiled, since fake tensors make it
pretend to have eight devices. So a rank renews the pool while it still has one thread.
"""

import contextlib
import faulthandler
import functools
import gc
import importlib
import math
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

import shardwise as sw
from tests.support import devices

TRANSPORTS = ("shared", "gloo", "lazy")
LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
ORPHAN_GRACE_SECONDS = 30


class RankDiedError(Exception):
    """A rank ended without a result. `exitcode` is minus the signal's number if one killed it."""

    def __init__(self, rank, exitcode):
        how = signal.Signals(-exitcode).name if exitcode < 0 else f"exit code {exitcode}"
        super().__init__(f"rank {rank} ended with {how}")
        self.exitcode = exitcode


class RankHungError(Exception):
    """Ranks were still running when time ran out. The message shows where."""


class RankTraceback(Exception):
    """The `__cause__` of an exception from a rank: its traceback there, as text."""


def run_ranks(size, job, *args, transport="shared", timeout=60, **kwargs):
    """Return every rank's `job(world, *args, **kwargs)`, or raise the first failure.

    `transport` is one of TRANSPORTS or "simulated". None skips `sw.init` and passes the rank.
    """
    results, timeout = {}, devices.patience(timeout)
    with _launch(size, lambda world: job(world, *args, **kwargs), transport, timeout) as ranks:
        for rank, failed, value in _arrivals(ranks, timeout):
            if failed:
                raise value
            results[rank] = value
        if hung := [rank for rank in ranks if rank.number not in results]:
            raise _hung_error(hung, timeout)
    return [results[rank] for rank in range(size)]


def rank_outcomes(size, job, *args, transport="shared", timeout=60, **kwargs):
    """Like `run_ranks`, but wait for every rank and return its result or its exception."""
    timeout = devices.patience(timeout)
    with _launch(size, lambda world: job(world, *args, **kwargs), transport, timeout) as ranks:
        outcomes = {rank: value for rank, _, value in _arrivals(ranks, timeout)}
        return [
            outcomes[rank.number] if rank.number in outcomes else _hung_error([rank], timeout)
            for rank in ranks
        ]


def capture(error):
    """Pack an exception and its traceback for another process; `restore` unpacks it."""
    text = "".join(traceback.format_exception(error))
    try:
        return pickle.loads(pickle.dumps(error)), text
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}"), text


def restore(captured, rank):
    error, text = captured
    # Not a note: `pytest.raises(match=...)` would search the quoted source lines too.
    error.__cause__ = RankTraceback(f"on rank {rank}\n{text}")
    return error


class _Rank:
    """The parent's handle on one forked rank."""

    def __init__(self, number, work, stacks, lifetime):
        context = multiprocessing.get_context("fork")
        self.number, self.stacks = number, stacks
        self.pipe, writer = context.Pipe(duplex=False)
        self.process = context.Process(target=_serve, args=(work, writer, stacks, lifetime))
        self.process.start()
        writer.close()

    def receive(self):
        """Return whether the job failed, and its exception or result."""
        try:
            failed, value = pickle.loads(self.pipe.recv_bytes())
        except EOFError:
            self.process.join()
            return True, RankDiedError(self.number, self.process.exitcode)
        return failed, restore(value, self.number) if failed else value

    def stack(self):
        os.kill(self.process.pid, signal.SIGUSR1)
        time.sleep(0.3)  # the dump has no end marker to wait for
        self.stacks.seek(0)
        return self.stacks.read().decode(errors="replace")

    def reap(self):
        self.process.kill()
        self.process.join()
        self.process.close()
        self.pipe.close()


def _serve(work, pipe, stacks, lifetime):
    gc.freeze()  # a collection would touch, and so copy, every object of the parent
    torch.set_num_threads(torch.get_num_threads())  # see Note [A fork's thread pool]
    # The alarm ends a rank whose parent was killed before it could.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(lifetime)
    faulthandler.register(signal.SIGUSR1, stacks)
    try:
        # Plain pickle: the pipe's own would pass tensors as handles into this process.
        message = pickle.dumps((False, devices.for_the_parent(work())))
    except BaseException as error:  # pytest's own failures are not Exceptions
        message = pickle.dumps((True, capture(error)))
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send_bytes(message)
    wait([multiprocessing.parent_process().sentinel])


def _join_and_run(rank, size, listener, transport, job):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        MASTER_ADDR=LOOPBACK,
        MASTER_PORT=str(listener.getsockname()[1]),
        TORCHELASTIC_USE_AGENT_STORE="True",
        TORCHELASTIC_RESTART_COUNT="0",
        GLOO_SOCKET_IFNAME=LOOPBACK_INTERFACE,
        NCCL_SOCKET_IFNAME=LOOPBACK_INTERFACE,
    )
    listener.close()
    devices.enter_rank(rank, size, transport)
    if transport is None:
        return job(rank)
    if transport == "lazy":
        importlib.import_module("tests.support.lazy_transport").install()
    return job(sw.init(device="cpu", shared_memory=transport == "shared"))


@contextlib.contextmanager
def _launch(size, job, transport, timeout):
    if transport not in (known := (*TRANSPORTS, "simulated", None)):
        raise ValueError(f"transport must be one of {known}, not {transport!r}")
    devices.prepare(transport)
    lifetime = math.ceil(timeout) + ORPHAN_GRACE_SECONDS
    ranks, store = [], None
    try:
        with contextlib.ExitStack() as cleanup:
            # Like torchrun's agent, the parent hosts the store. Its port is never released
            # between choosing and using it, so no other process can take it.
            listener = cleanup.enter_context(socket.create_server((LOOPBACK, 0)))
            for number in range(size):
                work = functools.partial(_join_and_run, number, size, listener, transport, job)
                stacks = cleanup.enter_context(tempfile.TemporaryFile(buffering=0))
                ranks.append(_Rank(number, work, stacks, lifetime))
                cleanup.callback(ranks[-1].reap)
            store = dist.TCPStore(
                *listener.getsockname(),
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
            yield ranks
    finally:
        del store  # its thread must be gone before the next fork, even if a traceback lives on


def _arrivals(ranks, timeout):
    """Yield (rank, failed, value) as ranks finish, until all have or time runs out."""
    pending = {rank.pipe: rank for rank in ranks}
    deadline = time.monotonic() + timeout
    while pending and (ready := wait(list(pending), max(0, deadline - time.monotonic()))):
        for pipe in ready:
            rank = pending.pop(pipe)
            yield rank.number, *rank.receive()


def _hung_error(ranks, timeout):
    stacks = "".join(f"\n--- rank {rank.number}\n{rank.stack()}" for rank in ranks)
    numbers = [rank.number for rank in ranks]
    return RankHungError(f"ranks {numbers} still running after {timeout:g} s{stacks}")
