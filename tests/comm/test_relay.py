"""A host exchange's messages, bytes and sockets grow with the logarithm of the number of ranks."""

import math
import os
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise._comm.agreement import gather_values
from shardwise._comm.handshake import neighbours_of
from shardwise._comm.host.gloo_link import GlooLink, gather_by_tree, share_by_doubling
from shardwise._comm.world import current_mesh
from shardwise._torch import gloo
from tests.comm.faults import die, message, row
from tests.simulated.wires import Wires
from tests.support.ranks import rank_outcomes, run_ranks
from tests.support.training import sharded, small_model, train


def on_threads(size, job):
    """Each rank's `job(rank, pass_on)`, and the (target, length) of the messages it sent."""
    wires, sent = {}, [[] for _ in range(size)]

    def run(rank):
        def pass_on(message, to, source):
            if to is not None:
                sent[rank].append((to, len(message)))
                wires.setdefault((rank, to), queue.SimpleQueue()).put(message)
            if source is None:
                return b""
            return wires.setdefault((source, rank), queue.SimpleQueue()).get(timeout=60)

        return job(rank, pass_on)

    with ThreadPoolExecutor(size) as pool:
        results = list(pool.map(run, range(size)))
    assert all(wire.empty() for wire in wires.values())
    for rank, messages in enumerate(sent):
        assert {to for to, _ in messages} <= neighbours_of(rank, size)
    return results, sent


@pytest.mark.parametrize("kinds", [1, 3, 100])
def test_every_rank_learns_every_message_in_order(kinds):
    for size in range(1, 20):
        said = [b"x" * (rank // 2 % kinds) for rank in range(size)]
        replies, _ = on_threads(
            size, lambda r, f, said=said: share_by_doubling(r, len(said), said[r], f)
        )
        for each in replies:
            assert each == said
            assert each.distinct == list(dict.fromkeys(said))


@pytest.mark.parametrize("size", [6, 100, 257])
def test_rounds_and_bytes_are_logarithmic_and_one_odd_rank_is_known_to_all(size):
    usual, odd = b"u" * 200, b"o" * 200
    replies, sent = on_threads(
        size, lambda rank, f: share_by_doubling(rank, size, odd if rank == size - 2 else usual, f)
    )
    assert {len(messages) for messages in sent} == {math.ceil(math.log2(size))}
    assert max(length for messages in sent for _, length in messages) < 2 * 200 + 60
    for each in replies:
        assert each.runs() == [(usual, size - 2), (odd, 1), (usual, 1)]


@pytest.mark.parametrize(("size", "to"), [(1, 0), (2, 1), (7, 0), (8, 5), (13, 12)])
def test_a_gather_reaches_one_rank_through_its_neighbours(size, to):
    said = [b"%d" % rank for rank in range(size)]
    results, _ = on_threads(size, lambda rank, f: gather_by_tree(rank, size, said[rank], to, f))
    assert results == [said if rank == to else [] for rank in range(size)]


@pytest.mark.parametrize("transport", ["shared", "gloo"])
def test_values_of_any_length_travel_between_real_ranks(transport):
    said = [bytes([rank]) * length for rank, length in enumerate([0, 3 << 20, 1, 2000, 0])]

    def job(world):
        link = current_mesh().all._channel.link
        assert current_mesh().all.all_gather_object("notes", said[world.rank]) == said
        assert gather_values(current_mesh().all, "notes", said[world.rank], 3) == (
            said if world.rank == 3 else []
        )
        for length in 503, 504, 505, 1015, 1016, 1017:  # around the end of a frame
            assert link.gather(b"x" * length, 0) == [b"x" * length] * 5 * world.is_main

    run_ranks(5, job, transport=transport)


def connections():
    found = psutil.Process().net_connections("tcp")
    return sum(each.status == psutil.CONN_ESTABLISHED for each in found)


def calls_of(owner, name):
    calls, method = [], getattr(owner, name)

    def counted(*arguments):
        calls.append(arguments)
        return method(*arguments)

    setattr(owner, name, counted)
    return calls


def test_a_job_on_accelerators_opens_no_mesh_of_sockets(tmp_path):
    size, rounds, neighbours = 6, 3, 4

    def job(world):
        communicators, calls = calls_of(Wires, "_connect"), calls_of(GlooLink, "_start")
        current_mesh().all.all_gather_object("counted", "the same")
        assert sum(verb == "send" for _, verb, *_ in calls) == rounds
        model, optimizer = sharded(small_model(), stage=2)
        train(model, optimizer, [world.rank], steps=2)
        sw.save(tmp_path / "run", model, optimizer)
        sw.load(tmp_path / "run", model, optimizer)
        count = connections() - 2 * (size - 1) * len(communicators)  # those stand in for NCCL's
        current_mesh().all.all_gather_object("counted")
        total = torch.ones(1, device="cpu")
        dist.all_reduce(total)  # torch's own group connects when it must
        return count, total.item(), "TORCH_GLOO_LAZY_INIT" in os.environ

    # Host exchanges, the watchdog, the two neighbours in torch's group, and the store.
    expected = 2 * neighbours + 2 + 1, size, False
    assert run_ranks(size, job, transport="simulated", timeout=200) == [expected] * size


def test_host_tensors_connect_the_other_pairs_when_they_first_travel():
    def job(world):
        before, whole = connections(), torch.empty(6)
        current_mesh().all.all_gather_object("counted")
        current_mesh().all.all_gather("ranks", whole, torch.tensor([float(world.rank)])).wait()
        return connections() - before, whole.tolist()

    assert run_ranks(6, job, transport="gloo") == [(1, [0, 1, 2, 3, 4, 5])] * 6


def test_a_rank_that_differs_is_named_to_ranks_that_it_never_talks_to():
    def job(world):
        current_mesh().all.all_gather_object("save" if world.rank == 4 else "step")

    for outcome in rank_outcomes(6, job, transport="gloo"):
        text = message(outcome, sw.DivergenceError)
        assert "save" in row(text, "rank 4")
        assert "step" in row(text, "ranks 0-3, 5")


@pytest.mark.parametrize("fault", ["dies", "is late"])
def test_ranks_that_only_pass_messages_on_are_not_blamed(fault):
    def job(world):
        current_mesh().all.all_gather_object("start")
        if world.rank == 4:
            die() if fault == "dies" else time.sleep(60)
        if fault == "is late":
            current_mesh().watchdog.timeout = 2
        current_mesh().all.all_gather_object("step")

    for rank, outcome in enumerate(rank_outcomes(6, job, transport="gloo")):
        if rank != 4:
            head = message(outcome).splitlines()[0]
            assert ("Rank 4 ended" if fault == "dies" else " s for rank 4 ") in head


def test_a_broken_link_ends_the_waits_of_distant_ranks_in_the_background():
    """The watchdog leaves a background save alone unless a rank was killed."""

    def job(world):
        group = current_mesh().background()
        current_mesh().all.all_gather_object("start")
        if world.rank == 4:
            return group._channel.link.interrupt()
        with ThreadPoolExecutor(1, "shardwise-test") as pool:
            return pool.submit(group.all_gather_object, "write").exception()

    outcomes = rank_outcomes(6, job, transport="gloo", timeout=40)
    assert all(isinstance(each, sw.RankLostError) for each in outcomes[:4] + outcomes[5:])


def test_a_rank_that_is_never_dialled_gives_up():
    def job(rank):
        dist.init_process_group("gloo")
        store = dist.PrefixStore("test", dist.group.WORLD.get_group_store())
        greet = gloo.connect
        gloo.connect = lambda *arguments: greet(*arguments) if rank == 0 else None
        if rank == 0:
            with pytest.raises(sw.ShardwiseError, match="GLOO_SOCKET_IFNAME"):
                GlooLink(rank, 4, store, timeout=0.5)
        else:
            link = GlooLink(rank, 4, store, timeout=60)  # noqa: F841  (keeps its port open)
        dist.barrier()

    run_ranks(4, job, transport=None)
