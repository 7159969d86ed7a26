"""Opens sockets between ranks, over a connection that they already trust.

Each rank listens, publishes its address and a secret token, and calls its lower peers with that
token. Anyone can reach a listener, so callers without a token are dropped. No listener stays open.
"""

import contextlib
import hmac
import os
import secrets
import socket
import struct
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

Share = Callable[[Any], Sequence[Any]]  # takes this rank's value, and returns every rank's
Sockets = dict[int, socket.socket]  # by rank

_TOKEN_BYTES = 32
_HANDSHAKE_SECONDS = 20
_KEEPALIVE_SECONDS = 60  # or a firewall forgets a connection that is silent for hours
_SIOCGIFADDR = 0x8915


def distances(limit: int) -> list[int]:
    return [1 << power for power in range((limit - 1).bit_length())]


def neighbours_of(rank: int, size: int) -> set[int]:
    """Those a power of two away: the rest stay connected when a rank or a whole host is lost."""
    return {(rank + sign * distance) % size for distance in distances(size) for sign in (1, -1)}


def connect_within_host(rank: int, size: int, share: Share) -> Sockets:
    """A blocking socket to each other rank of this host, or the same `OSError` on every rank."""
    links = _connect(rank, range(size), share, _local_listener)
    for link in links.values():
        link.setblocking(True)
    return links


def connect_neighbours(rank: int, size: int, share: Share) -> Sockets:
    """A non-blocking TCP socket to each neighbour, or the same `OSError` on every rank."""
    links = _connect(rank, neighbours_of(rank, size), share, lambda: (_tcp_listener(), None))
    for link in links.values():
        link.setblocking(False)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
    return links


def _connect(
    rank: int, peers: Collection[int], share: Share, listen: Callable[[], tuple[socket.socket, Any]]
) -> Sockets:
    """`listen` returns a listener and its network. Peers on other networks are left out."""
    token = os.urandom(_TOKEN_BYTES)
    links: Sockets = {}
    listener: socket.socket
    with contextlib.ExitStack() as listening, contextlib.ExitStack() as connected:

        def publish() -> tuple[Any, bytes, Any]:
            nonlocal listener
            listener, network = listen()
            address = listening.enter_context(listener).getsockname()
            return address if isinstance(address, bytes) else address[:2], token, network

        def call_lower_ranks() -> None:
            for other in (each for each in peers if each < rank):
                if isinstance(address := addresses[other], bytes):
                    links[other] = connected.enter_context(socket.socket(socket.AF_UNIX))
                    links[other].connect(address)
                else:
                    link = socket.create_connection(address, _HANDSHAKE_SECONDS)
                    links[other] = connected.enter_context(link)
                links[other].sendall(token)

        def accept_higher_ranks() -> None:
            expected = {other: tokens[other] for other in peers if other > rank}
            for other, link in _accept(listener, expected).items():
                links[other] = connected.enter_context(link)

        addresses, tokens, networks = zip(*_on_all_ranks(rank, share, publish), strict=True)
        peers = [other for other in peers if networks[other] == networks[rank]]
        _on_all_ranks(rank, share, call_lower_ranks)
        _on_all_ranks(rank, share, accept_higher_ranks)
        connected.pop_all()
    return links


def _on_all_ranks(rank: int, share: Share, action: Callable[[], Any]) -> Sequence[Any]:
    """Every rank's result, or on every rank the first rank's `OSError`."""
    try:
        outcome = action()
    except (OSError, AttributeError) as error:  # other systems lack some of these calls
        outcome = OSError(f"rank {rank}: {error}")
    outcomes = share(outcome)
    for each in outcomes:
        if isinstance(each, OSError):
            raise each
    return outcomes


def _accept(listener: socket.socket, expected: dict[int, bytes]) -> Sockets:
    """A caller that shows no expected token is dropped, and delays nobody."""
    deadline = time.monotonic() + _HANDSHAKE_SECONDS
    listener.setblocking(False)
    shown: dict[socket.socket, bytes] = {}
    links: Sockets = {}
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
                    shown[caller] += caller.recv(_TOKEN_BYTES - len(shown[caller]))
                for rank, token in expected.items():
                    if hmac.compare_digest(shown[caller], token):
                        links.setdefault(rank, caller)
        for link in links.values():
            del shown[link]
        return links
    finally:
        for caller in shown:
            caller.close()


def _local_listener() -> tuple[socket.socket, object]:
    """On an abstract address, which leaves no file behind and holds in one network namespace."""
    os.close(os.memfd_create("shardwise"))  # without it there is no use in these sockets
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    network = boot, Path("/proc/self/ns/net").stat().st_ino
    address = b"\0shardwise-" + secrets.token_hex(16).encode()
    return socket.create_server(address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN), network


def _tcp_listener() -> socket.socket:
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
