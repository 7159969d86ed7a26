"""Connects the ranks of one host with each other, and with nobody else."""

import contextlib
import os
import secrets
import socket
from pathlib import Path

from shardwise._comm.handshake import TOKEN_BYTES, Share, on_all_ranks

_HANDSHAKE_SECONDS = 10


def connect(rank: int, share: Share) -> dict[int, socket.socket] | str:
    """A socket to each other rank of this host, or on every rank the reason why there is none."""
    # An abstract address leaves no file behind. Anyone can connect to it, hence the token.
    address, token = b"\0shardwise-" + secrets.token_hex(16).encode(), os.urandom(TOKEN_BYTES)
    peers: dict[int, socket.socket] = {}
    listener: socket.socket
    with contextlib.ExitStack() as listening, contextlib.ExitStack() as connected:

        def listen() -> tuple[object, bytes, bytes]:
            nonlocal listener
            os.close(os.memfd_create("shardwise"))
            listener = listening.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)
            listener.settimeout(_HANDSHAKE_SECONDS)
            return _host(), address, token

        def call_lower_ranks() -> None:
            for other in near[: near.index(rank)]:
                peers[other] = connected.enter_context(socket.socket(socket.AF_UNIX))
                peers[other].connect(addresses[other])
                peers[other].sendall(token)

        def accept_higher_ranks() -> None:
            while len(peers) < len(near) - 1:
                caller, _ = listener.accept()
                caller.setblocking(False)  # every rank has sent its token by now
                with contextlib.suppress(OSError, ValueError):
                    peers[tokens.index(caller.recv(TOKEN_BYTES))] = caller
                    connected.enter_context(caller)
                    continue
                caller.close()

        try:
            hosts, addresses, tokens = zip(*on_all_ranks(rank, share, listen), strict=True)
            near = [other for other, host in enumerate(hosts) if host == hosts[rank]]
            on_all_ranks(rank, share, call_lower_ranks)
            on_all_ranks(rank, share, accept_higher_ranks)
        except OSError as error:
            return str(error)
        connected.pop_all()
    for peer in peers.values():
        peer.setblocking(True)
    return peers


def _host() -> object:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return boot, Path("/proc/self/ns/net").stat().st_ino
