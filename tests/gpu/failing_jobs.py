"""Two-rank jobs that run to the interpreter's exit: `failing_jobs FOLDER CARDS`.

Without cards they use the simulated device. Each rank is a fork, so one import serves all.
"""

import atexit
import gc
import json
import os
import signal
import socket
import sys
import threading
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it on first use
import torch.distributed as dist

import shardwise as sw
from shardwise._comm.watchdog import exits
from shardwise._comm.world import current_mesh
from shardwise._torch import collectives
from tests import simulated
from tests.comm.faults import die
from tests.support.ranks import LOOPBACK, LOOPBACK_INTERFACE

CASES = "finishes raises destroys_at_exit destroys_in_finally stuck exits outlives killed"
LIFETIME_SECONDS = 200  # far below the timeout of a collective, so a rank that hangs is seen


def join(rank, port, cards):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK=str(rank))
    os.environ.update(MASTER_ADDR=LOOPBACK, MASTER_PORT=str(port))
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0")
    os.environ["NCCL_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    if not cards:
        simulated.install()
    elif cards == 1:  # NCCL lets ranks share a card if it takes them for different hosts
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    return sw.init()


def run(case, world):
    assert world.device.type != "cpu"
    model = torch.nn.Linear(5, 3)
    optimizer = sw.shard(model, torch.optim.SGD(model.parameters(), lr=0.1), stage=3)
    model(torch.ones(2, 5, device=world.device)).sum().backward()
    optimizer.step()
    total, ones = (torch.ones(4, device=world.device) for _ in range(2))
    current_mesh().all.all_reduce("connect", total, ones).wait()
    assert total.sum().item() == 8
    current_mesh().all.all_gather_object("ready")

    if case == "finishes":
        return
    if case == "killed":
        if world.rank == 1:
            die()
        current_mesh().all.all_reduce("lonely", total, ones).wait()
        total.sum().item()
        current_mesh().all.all_gather_object("next")
    if world.rank == (0 if case == "outlives" else 1):
        current_mesh().all.all_reduce("lonely", total, ones)
    if world.rank == 0:
        if case != "outlives":
            current_mesh().all.all_gather_object("next")
        return
    if case == "exits":
        sys.exit(3)
    if case == "destroys_at_exit":  # as Lightning does
        atexit.register(dist.destroy_process_group)
    if case == "stuck":  # as when NCCL's abort waits for a lock that the destroy holds
        collectives._abort = lambda *_: threading.Event().wait()
        type(dist.group.WORLD).shutdown = lambda _: threading.Event().wait()
        exits.LAST_ABORT_SECONDS = 1
    try:
        raise ValueError("bad batch")
    finally:
        if case in ("destroys_in_finally", "stuck"):
            dist.destroy_process_group()


def serve_store(listener):
    """As torchrun's agent does. The port is never released, so nothing else can take it."""
    options = {"is_master": True, "wait_for_workers": False}
    return dist.TCPStore(*listener.getsockname(), **options, master_listen_fd=listener.detach())


def main(folder, cards):
    gc.freeze()  # or each exit would copy all that was imported
    listeners, ranks = {case: socket.create_server((LOOPBACK, 0)) for case in CASES.split()}, {}
    for case, listener in listeners.items():
        for rank in range(2):
            if (pid := os.fork()) == 0:
                os.dup2(os.open(folder / f"{case}-{rank}", os.O_WRONLY | os.O_CREAT), 2)
                signal.alarm(LIFETIME_SECONDS)
                return run(case, join(rank, listener.getsockname()[1], cards))
            ranks[f"{case}-{rank}"] = pid
    _stores = [serve_store(listener) for listener in listeners.values()]
    codes = {name: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for name, pid in ranks.items()}
    return print(json.dumps(codes))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
