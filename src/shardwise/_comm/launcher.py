"""What the launcher has set up: this rank's device, the store, and the default process group."""

import contextlib
import os
import re
import secrets
import socket
import time
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwise._comm.handshake import Share
from shardwise._errors import ArgumentError, RankLostError, ShardwiseError
from shardwise._torch import gloo
from shardwise._torch.distributed import LocalStore, PrefixStore, Store, rendezvous, serves

_LONGEST_PAUSE = 0.05


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        # A device without a collective backend of its own (Apple's) cannot serve several ranks.
        usable = accelerator is not None and accelerator.type != "mps"
        if accelerator and usable and dist.group.WORLD is not None:
            usable = serves(dist.group.WORLD, accelerator.type)
        device = accelerator if accelerator and usable else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device={device!r} names no device of this machine: {error}") from None
    if chosen.type == "cpu":
        return torch.device("cpu")
    if accelerator is None or chosen.type != accelerator.type:
        raise ArgumentError(f"There is no {chosen.type} device here. Leave device=None.")
    index, count = chosen.index, torch.accelerator.device_count()
    if index is None:
        index = int(os.environ.get("LOCAL_RANK", torch.accelerator.current_device_index()))
        if count == 1:  # a scheduler can show each task its own device alone
            index = 0
    if index >= count:
        raise ArgumentError(
            f"This rank needs {chosen.type}:{index}, but the host has {count} such devices. "
            "Start one rank for each device, or pass init(device=...)."
        )
    return torch.device(chosen.type, index)


def is_guess(device: torch.device | str | int | None) -> bool:
    """Whether neither the caller nor the launcher has said which device is this rank's."""
    return "LOCAL_RANK" not in os.environ and (device is None or torch.device(device).index is None)


def spread_over_devices(
    device: torch.device, guessed: bool, rank: int, share: Share
) -> torch.device:
    """Where all ranks of a host have guessed the same device, as under `spawn`, each gets its own.

    Every rank calls it.
    """
    count = torch.accelerator.device_count()
    # A rank that sees one device was either given its own, or shares the only one on purpose.
    replies = share((socket.gethostname(), device.index if guessed and count > 1 else None, count))
    hosts: dict[str, list[int]] = {}
    for other, (host, _, _) in enumerate(replies):
        hosts.setdefault(host, []).append(other)
    for host, ranks in hosts.items():
        _, guess, devices = replies[ranks[0]]
        if len(ranks) == 1 or guess is None or any(replies[each][1] != guess for each in ranks):
            continue
        if len(ranks) > devices:
            raise ArgumentError(
                f"{host} runs {len(ranks)} ranks but has {devices} {device.type} devices. Start "
                "one rank for each device, or pass init(device=...) with an index."
            )
        if rank in ranks:
            device = torch.device(device.type, ranks.index(rank))
            torch.accelerator.set_device_index(device.index)
    return device


def start_default_group(device: torch.device, timeout: float) -> None:
    backend = "gloo"
    if device.type != "cpu":
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    limit = timedelta(seconds=timeout)
    launcher = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    if os.environ.get("WORLD_SIZE", "1") == "1" and os.environ.get("RANK", "0") == "0":
        dist.init_process_group(backend, store=LocalStore(), rank=0, world_size=1, timeout=limit)
    elif missing := [name for name in launcher if name not in os.environ]:
        raise ShardwiseError(
            f"This process looks like one of several ranks, but {' and '.join(missing)} is not "
            "set. Launch it with torchrun, or unset RANK and WORLD_SIZE to run it alone."
        )
    else:
        store, rank, size = _reach_store(limit)
        store = fresh_keys(store, rank, size, timeout)
        with explaining_gloo(), making_groups(device):
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
        assert dist.group.WORLD is not None
        check_connections(dist.group.WORLD, device, timeout)


def making_groups(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Beside an accelerator, the Gloo half of torch's groups is seldom used: it connects lazily."""
    return contextlib.nullcontext() if device.type == "cpu" else gloo.lazy_connections()


def check_connections(group: dist.ProcessGroup, device: torch.device, timeout: float) -> None:
    """Of a group from `making_groups`."""
    if device.type != "cpu":
        with explaining_gloo():
            gloo.connect_neighbours(group, timeout)


@contextlib.contextmanager
def explaining_gloo() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not re.search("gloo|pair closure", str(error), re.IGNORECASE):
            raise
        rank = dist.get_rank() if dist.is_initialized() else os.environ["RANK"]
        raise ShardwiseError(
            f"Gloo could not connect rank {rank} to the others: {error}\nOn several hosts, set "
            "GLOO_SOCKET_IFNAME to an interface over which they all reach each other."
        ) from error


def _reach_store(limit: timedelta) -> tuple[Store, int, int]:
    try:
        store, rank, size = next(rendezvous("env://", timeout=limit))
    except dist.DistError as error:
        raise ShardwiseError(
            "Rank {RANK} of {WORLD_SIZE} could not join its job at {MASTER_ADDR}:{MASTER_PORT}: "
            "{error}\nEvery task of torchrun, srun or mpirun must call init(), with MASTER_ADDR "
            "the host of rank 0 and MASTER_PORT a free port there. To run each task alone, set "
            "WORLD_SIZE=1.".format_map(os.environ | {"error": str(error)})
        ) from error
    store.set_timeout(limit)
    return store, rank, size


def fresh_keys(store: Store, rank: int, size: int, timeout: float) -> Store:
    """Keys that no earlier job has used, in a store that outlives jobs. Every rank calls it.

    torchrun's store survives a restart, with the addresses of the dead ranks in it. No counter can
    tell attempts apart, since ranks may die between any two writes and hosts count restarts
    differently. So rank 0 draws a name, and gives it to everyone who takes a ticket.
    """
    if rank == 0:
        name = _hand_out(store, size, timeout)
    else:
        name = store.get(f"shardwise/ticket/{store.add('shardwise/tickets', 1)}").decode()
        store.add(f"{name}/arrived", 1)
        store.get(f"{name}/complete")  # or a next ticket could be given this name again
    own: Store = PrefixStore(name, store)
    return own


def _hand_out(store: Store, size: int, timeout: float) -> str:
    name, start = f"shardwise/{secrets.token_hex(8)}", time.monotonic()
    served = store.add("shardwise/served", 0)
    while (arrived := store.add(f"{name}/arrived", 0) + 1) < size:
        for ticket in range(served + 1, store.add("shardwise/tickets", 0) + 1):
            store.set(f"shardwise/ticket/{ticket}", name)
            served = ticket
        if (waited := time.monotonic() - start) > timeout:
            raise RankLostError(
                f"Only {arrived} of {size} ranks came to form a group within {timeout:g} s. Check "
                "that every rank has started and calls init(), or raise init(timeout=...)."
            )
        time.sleep(min(_LONGEST_PAUSE, 0.0005 + waited / 10))
    store.set("shardwise/served", str(served))
    store.set(f"{name}/complete", "")
    return name
