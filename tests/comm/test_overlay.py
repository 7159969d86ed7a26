"""The watchdogs' network and reasoning, at sizes for which no ranks can be started."""

import concurrent.futures
import gc
import socket
import sys
import threading

import pytest

from shardwise import _source_line as source_line
from shardwise._comm import handshake
from shardwise._comm.watchdog import activity, diagnosis
from shardwise._comm.watchdog.overlay import CLOSED, Overlay
from shardwise._comm.watchdog.status import Kind, Observer, Status, StatusSnapshot, Waiting
from tests.support.ranks import LOOPBACK_INTERFACE


def test_a_question_reaches_all_and_is_answered_without_the_first_host():
    size, dead = 24, range(8)
    sockets = [{} for _ in range(size)]
    for rank in range(size):
        for other in handshake.neighbours_of(rank, size) - sockets[rank].keys():
            sockets[rank][other], sockets[other][rank] = socket.socketpair()
    overlays = [Overlay(rank, sockets[rank]) for rank in range(size)]
    for rank in dead:
        overlays[rank].close()
    alive, answers, closed = overlays[len(dead) :], [], set()
    alive[-1].broadcast("question", "first")
    for _ in range(size):
        for overlay in alive:
            for message in overlay.receive(overlay.wait(0)):
                if message.kind == "question":
                    overlay.reply(message, "answer", overlay.rank)
                elif message.kind == CLOSED:
                    closed.add(message.origin)
                else:
                    answers.append((overlay.rank, message.body))
    for overlay in alive:
        overlay.close()
    assert sorted(answers) == [(size - 1, rank) for rank in range(len(dead), size - 1)]
    assert closed == set(dead)


def test_a_rank_of_1024_has_19_neighbours():
    assert len(handshake.neighbours_of(700, 1024)) == 19


def test_callers_without_the_token_are_dropped(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    barrier, values, strangers = threading.Barrier(2, timeout=60), [None, None], []

    def connect(rank):
        def share(value):
            if rank == 0 and not strangers:
                strangers.extend(socket.create_connection(value[0], 60) for _ in range(2))
                strangers[0].sendall(bytes(32))  # the other says nothing
            values[rank] = value
            barrier.wait()
            shared = list(values)
            barrier.wait()
            return shared

        return handshake.connect_neighbours(rank, 2, share)[1 - rank]

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, second = pool.map(connect, range(2))
    with first, second, strangers[0], strangers[1]:
        assert first.getpeername() == second.getsockname()
        assert [stranger.recv(1) for stranger in strangers] == [b"", b""]


def test_a_rank_that_takes_its_operation_back_as_it_is_asked_does_not_wait_for_itself():
    observer, log = Observer(0), activity.CollectiveLog("data", [0, 1], print)
    observer.logs.append(log)
    with activity.Wait(log.issue("step")):
        log.issued -= 1
        status = observer.status({}, [], None)
    assert not StatusSnapshot(2, {0: status}).has_cycle(0)


def test_no_garbage_is_collected_while_another_threads_frames_are_read():
    with source_line.frame_of(threading.main_thread()):
        assert sys.version_info >= (3, 12) or not gc.isenabled()
    assert gc.isenabled()


@pytest.mark.parametrize("stuck", [False, True])
def test_one_odd_rank_among_1024_is_found_and_shown_in_two_lines(stuck):
    everyone = (1 << 1024) - 1
    step = Waiting(Kind.HOST, "data", 8, everyone, "step", "train.py:9", 40)
    save = Waiting(Kind.HOST, "world", 3, everyone, "save", "train.py:12", 40)
    statuses = {
        rank: Status(rank, 5, "train.py:9", [step], {"data": 8, "world": 2}, {}, [], None)
        for rank in range(1024)
    }
    issued = {"data": 7, "world": 2 + stuck}
    statuses[700] = Status(700, 5, "train.py:11", [save] * stuck, issued, {}, [], None)
    snapshot = StatusSnapshot(1024, statuses)
    assert snapshot.has_cycle(1) == stuck
    assert snapshot.culprits([step]) == ([] if stuck else [700])
    others, odd = (
        " ".join(row.split()) for row in str(diagnosis.deadlock(snapshot)).split("\n")[1:-1]
    )
    assert others == "ranks 0-699, 701-1023: step step 5 train.py:9"
    place = "save step 5 train.py:12" if stuck else "busy, not waiting step 5 train.py:11"
    assert odd == f"rank 700: {place}"
