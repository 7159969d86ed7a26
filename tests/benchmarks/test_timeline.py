"""The stream model follows its own rules, and gives the figures that they imply."""

import contextlib
import io

import pytest
import torch
import torch.distributed as dist
from transformers import LlamaForCausalLM, Qwen3Config

from benchmarks import host_time, longest_sequence
from benchmarks.imagined import Job, llama_3_8b
from benchmarks.timeline import __main__ as command_line
from benchmarks.timeline.memory import Memory
from benchmarks.timeline.replay import replay
from benchmarks.timeline.streams import Device, Network
from benchmarks.timeline.tracer import tracing
from tests.support.ranks import run_ranks

FAST, SLOW = Network(360e9, 25e-6), Network(100e9, 60e-6)
MATRIX_BYTES = 4096 * 4096 * 2
PRODUCT_SECONDS = 2 * 4096**3 / 650e12


def alone(job):
    return run_ranks(1, lambda _: job(), transport=None, timeout=300)[0]


def printed(main, *arguments):
    def job():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main(list(map(str, arguments)))
        return output.getvalue()

    return alone(job)


def on_the_model(program, networks=(FAST, SLOW)):
    """Runs on the first of 16 ranks, in replicas of 8; gives the compute stream's times."""

    def job():
        device, memory = Device(networks, 8), Memory()
        with Job(16).joined(), tracing(device, memory):
            program(torch.empty(4096, 4096, dtype=torch.bfloat16))
        return device.compute.time, memory.peak

    return alone(job)


def all_reduce_seconds(network, ranks):
    return network.latency + 2 * (ranks - 1) / ranks * MATRIX_BYTES / network.bandwidth


def test_a_collective_is_hidden_only_behind_kernels_issued_before_its_wait():
    def program(matrix):
        work = dist.all_reduce(matrix, async_op=True)
        matrix @ matrix
        work.wait()
        matrix @ matrix

    times, peak = on_the_model(program, [FAST, SLOW, Network(1e15, 0)])
    exposed = [all_reduce_seconds(network, 16) + PRODUCT_SECONDS for network in (FAST, SLOW)]
    assert all_reduce_seconds(FAST, 16) < PRODUCT_SECONDS < all_reduce_seconds(SLOW, 16)
    assert times == pytest.approx([2 * PRODUCT_SECONDS, exposed[1], 2 * PRODUCT_SECONDS])
    assert peak == 2 * MATRIX_BYTES


def test_communicators_share_the_link_unless_replicas_are_given_their_own():
    def program(matrix):
        groups = dist.new_group(range(8)), dist.new_group(range(8)), dist.new_group([0, 8])
        for work in [dist.all_reduce(matrix, group=group, async_op=True) for group in groups]:
            work.wait()

    within = 2 * all_reduce_seconds(FAST, 8)
    assert on_the_model(program, [FAST])[0] == pytest.approx([within + all_reduce_seconds(FAST, 2)])
    two_links = Network(FAST.bandwidth, FAST.latency, across=SLOW)
    assert on_the_model(program, [two_links])[0] == pytest.approx(
        [max(within, all_reduce_seconds(SLOW, 2))]
    )


def test_both_engines_move_the_models_bytes_and_the_steps_add_up():
    config, block = llama_3_8b(num_hidden_layers=2, vocab_size=1024), 218_112_000
    parameters = 2 * block + 2 * 1024 * 4096 + 4096

    def job():
        setting = lambda: LlamaForCausalLM(config), Job(), [(1, 4096)], [FAST, SLOW]
        return [replay(engine, *setting) for engine in ("fsdp2", "stage3", "stage3")]

    fsdp2, ours, again = alone(job)
    assert ours == again
    assert len(fsdp2[0].collectives) == 11  # two gathers and a reduction a unit; the head stays
    for fast, slow in fsdp2, ours:
        reduced = sum(size for kind, size, *_ in fast.collectives if kind == "reduce-scatter")
        assert reduced == pytest.approx(4 * parameters, rel=1e-4)
        computing = fast.seconds - sum(fast.exposed)
        assert slow.seconds - sum(slow.exposed) == pytest.approx(computing)
        assert 1 < computing / (6 * 2 * block * 4096 / 650e12) < 2
        assert slow.seconds > fast.seconds > computing
        assert fast.peak_bytes > fast.held_bytes > 12 * parameters / 8
    # Two blocks cannot hide a slow link, so only the fast one stands for the whole model.
    assert ours[0].seconds < fsdp2[0].seconds
    assert ours[0].held_bytes < 1.05 * fsdp2[0].held_bytes
    assert len(ours[0].collectives) <= len(fsdp2[0].collectives) + 1


def test_any_configuration_is_replayed_and_called_modelled(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1000}
    Qwen3Config(**sizes, tie_word_embeddings=True).save_pretrained(tmp_path)
    options = "--layers", 1, "--replicas", 2, "--tokens", 64, "--bandwidth", 50, "--autocast"
    output = printed(command_line.main, tmp_path, *options, "--engines", "fsdp2", "stage2")
    assert output.startswith("Modelled, not measured")
    assert [line.split()[1] for line in output.splitlines()[4:6]] == ["HSDP", "stage2"]


def test_a_length_fits_by_the_bytes_on_the_device(monkeypatch):
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "vocab_size": 16000}
    config, tokens = llama_3_8b(num_hidden_layers=12, **sizes), 32768
    monkeypatch.setattr(longest_sequence, "longest", lambda attempt, *_: attempt(tokens))
    monkeypatch.setattr(longest_sequence, "LEARNING_STEPS", 1)

    def job():
        def fit(engine, limit):
            return longest_sequence.search(engine, config, Job(), limit, tokens, step=8)

        recomputing = fit(longest_sequence.RECOMPUTING, 10**12)
        less = int(0.9 * recomputing.peak_bytes)
        return recomputing, fit(longest_sequence.PEER, less), fit(longest_sequence.OFFLOADING, less)

    recomputing, fsdp2, offloading = alone(job)
    assert recomputing.peak_bytes > 12 * tokens * 1024 * 2  # the blocks' inputs
    assert fsdp2 is None
    assert offloading.host_bytes > recomputing.host_bytes == 0


def test_the_search_ends_at_the_last_length_that_fits():
    for most, expected in (70, 64), (64, 64), (8, 8), (7, None), (999, 992):
        assert longest_sequence.longest(lambda n, most=most: n * (n <= most), 32, 8) == expected


def test_host_time_compares_the_engines():
    output = printed(host_time.main, "--layers", 1, "--steps", 1)
    assert [line.split()[1] for line in output.splitlines()[4:6]] == ["fsdp2", "stage3"]
