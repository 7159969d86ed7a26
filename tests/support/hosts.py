"""Two hosts on this machine: network namespaces without a name, joined by one cable."""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.ranks import rank_outcomes, run_ranks

ADDRESSES = ("10.77.0.1", "10.77.0.2")  # reachable only inside the namespaces
CABLE = "cable"
RANKS_PER_HOST = 2


class Hosts:
    """Jobs take the rank and call `sw.init` themselves. Ranks 0 and 1 share the first host."""

    def __init__(self, holders):
        self._holders = holders

    def run(self, job, *args, **kwargs):
        return run_ranks(2 * RANKS_PER_HOST, self._enter, job, *args, transport=None, **kwargs)

    def outcomes(self, job, *args, **kwargs):
        return rank_outcomes(2 * RANKS_PER_HOST, self._enter, job, *args, transport=None, **kwargs)

    def cut(self):
        self.ip(1, f"link set {CABLE} down")

    def bytes_on_the_cable(self):
        """Sent by the first host so far."""
        lines = Path(f"/proc/{self._holders[0].pid}/net/dev").read_text().splitlines()
        return next(int(line.split(":")[1].split()[8]) for line in lines if CABLE in line)

    def ip(self, host, command):
        inside = ["nsenter", f"--net=/proc/{self._holders[host].pid}/ns/net"]
        subprocess.run([*inside, "ip", *command.split()], check=True, capture_output=True)

    def _enter(self, rank, job, *args, **kwargs):
        host, local_rank = divmod(rank, RANKS_PER_HOST)
        with open(f"/proc/{self._holders[host].pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        os.environ.update(
            LOCAL_RANK=str(local_rank),
            LOCAL_WORLD_SIZE=str(RANKS_PER_HOST),
            MASTER_ADDR=ADDRESSES[0],
            TORCHELASTIC_USE_AGENT_STORE="False",  # the parent's store is on neither host
            GLOO_SOCKET_IFNAME=CABLE,
        )
        return job(rank, *args, **kwargs)


@contextlib.contextmanager
def two_hosts():
    with contextlib.ExitStack() as stack:
        try:
            holders = [stack.enter_context(_namespace()) for _ in ADDRESSES]
            hosts = Hosts(holders)
            hosts.ip(0, f"link add {CABLE} type veth peer name {CABLE} netns {holders[1].pid}")
            for host, address in enumerate(ADDRESSES):
                hosts.ip(host, f"address add {address}/24 dev {CABLE}")
                hosts.ip(host, f"link set {CABLE} up")
                hosts.ip(host, "link set lo up")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces cannot be made here: {error}")
        yield hosts


@contextlib.contextmanager
def _namespace():
    """A process that holds a namespace until its input closes, even if this one is killed."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec cat"], **pipes) as holder:
        if not holder.stdout.readline():
            raise OSError(holder.stderr.read().decode().strip())
        yield holder
