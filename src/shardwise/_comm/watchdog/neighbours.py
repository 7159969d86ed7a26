"""Connects each rank to about 2 log N others over TCP, and to nobody else."""

import contextlib
import hmac
import os
import socket
import struct
import time

from shardwise._comm.handshake import TOKEN_BYTES, Share, on_all_ranks
from shardwise._comm.host.relay import neighbours_of

_HANDSHAKE_SECONDS = 20
_KEEPALIVE_SECONDS = 60  # or a firewall forgets a connection that is silent for hours
_SIOCGIFADDR = 0x8915


def connect(rank: int, size: int, share: Share) -> dict[int, socket.socket]:
    """A socket to each neighbour, or the same `OSError` on every rank. No port stays open."""
    token, neighbours = os.urandom(TOKEN_BYTES), neighbours_of(rank, size)
    links: dict[int, socket.socket] = {}
    listener: socket.socket
    with contextlib.ExitStack() as listening, contextlib.ExitStack() as connected:

        def listen() -> tuple[tuple[str, int], bytes]:
            nonlocal listener
            listener = listening.enter_context(_listener())
            return listener.getsockname()[:2], token

        def call_lower_ranks() -> None:
            for other in neighbours:
                if other < rank:
                    link = socket.create_connection(addresses[other], _HANDSHAKE_SECONDS)
                    links[other] = connected.enter_context(link)
                    link.sendall(token)

        def accept_higher_ranks() -> None:
            expected = {other: tokens[other] for other in neighbours if other > rank}
            for other, link in _accept(listener, expected).items():
                links[other] = connected.enter_context(link)

        addresses, tokens = zip(*on_all_ranks(rank, share, listen), strict=True)
        on_all_ranks(rank, share, call_lower_ranks)
        on_all_ranks(rank, share, accept_higher_ranks)
        connected.pop_all()
    for link in links.values():
        link.setblocking(False)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
    return links


def _accept(listener: socket.socket, expected: dict[int, bytes]) -> dict[int, socket.socket]:
    """Anyone can call. A caller that shows no expected token is dropped, and delays nobody."""
    deadline = time.monotonic() + _HANDSHAKE_SECONDS
    listener.setblocking(False)
    shown: dict[socket.socket, bytes] = {}
    links: dict[int, socket.socket] = {}
    try:
        while len(links) < len(expected):
            if time.monotonic() > deadline:
                raise TimeoutError(f"no call from ranks {sorted(expected.keys() - links)}")
            try:
                caller, _ = listener.accept()
                caller.setblocking(False)
                shown[caller] = b""
            except (BlockingIOError, ConnectionError):
                time.sleep(0.002)
            for caller in shown:
                with contextlib.suppress(OSError):
                    shown[caller] += caller.recv(TOKEN_BYTES - len(shown[caller]))
                for rank, token in expected.items():
                    if hmac.compare_digest(shown[caller], token):
                        links.setdefault(rank, caller)
        for link in links.values():
            del shown[link]
        return links
    finally:
        for caller in shown:
            caller.close()


def _listener() -> socket.socket:
    """On the address that Gloo chooses, which the other ranks are known to reach."""
    for host in _interface_address, socket.gethostname:
        with contextlib.suppress(OSError, ImportError, KeyError):
            for family, *_, address in socket.getaddrinfo(host(), 0, type=socket.SOCK_STREAM):
                with contextlib.suppress(OSError):
                    return socket.create_server(address, family=family)
    return socket.create_server(("127.0.0.1", 0))


def _interface_address() -> str:
    import fcntl  # not on every system

    name = os.environ["GLOO_SOCKET_IFNAME"].split(",")[0]
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
    return socket.inet_ntoa(reply[20:24])
