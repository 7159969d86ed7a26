"""The one-pass Adam update on the CPU, and the choice of its kernel."""

import dataclasses
import logging
import shutil
import sys

import pytest
import torch
from hypothesis import given, settings

from shardwise import _log
from shardwise._errors import ArgumentError
from shardwise.functional import _adam_choice, _adam_chunked, _adam_native, _fused_adam
from shardwise.functional._adam_chunked import chunked_update
from shardwise.functional._fused_adam import adam_update, supports
from tests.functional.adam_checks import (
    ADAMW,
    CPU,
    HALVES,
    cases,
    check_against_torch,
    check_casts,
    fresh,
)

CHUNK = 256
SIZES = [0, 1, 49, 200, CHUNK, CHUNK + 1, 3 * CHUNK + 7]

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def use_chunks(patch):
    patch.setattr(_fused_adam, "choose_kernel", lambda batch: chunked_update)


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(cases(SIZES, [torch.float32, torch.float64]))
def test_chunked_kernel_equals_torch(case):
    with pytest.MonkeyPatch.context() as patch:
        use_chunks(patch)
        patch.setattr(_adam_chunked, "CPU_CHUNK_PER_THREAD", CHUNK)
        check_against_torch(**case)


@needs_compiler
@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(cases(SIZES, [torch.float32]))
def test_native_kernel_equals_torch(case):
    dtypes = case["grad_dtype"] or torch.float32, case["copy_dtype"]
    assert _adam_choice.checked_kernel(CPU, *dtypes) is not chunked_update
    check_against_torch(**case)


def test_fp64_is_updated_in_fp64():
    check_against_torch(SIZES, ADAMW, torch.float64, None, None, 0.37)


def test_casts_as_torch_does():
    check_casts(CPU)


@needs_compiler
def test_native_bits_depend_neither_on_cuts_nor_on_threads(monkeypatch):
    whole, cut = fresh([sum(SIZES)]), fresh(SIZES)
    for _ in range(3):
        adam_update(*whole, None, ADAMW)
    monkeypatch.setattr(_adam_native, "ELEMENTS_PER_THREAD", 100)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    for _ in range(3):
        adam_update(*cut, None, ADAMW)
    assert torch.equal(torch.cat(cut[0]), whole[0][0])


def test_chunks_give_the_bits_of_torchs_fused_optimizer(monkeypatch):
    use_chunks(monkeypatch)
    size = 2 * _adam_chunked.CPU_CHUNK_PER_THREAD + 77
    arguments = fresh([size], torch.bfloat16)
    param, factor = arguments[0][0].clone(), torch.tensor(0.37)
    param.grad = arguments[1][0].float() * factor
    oracle = torch.optim.AdamW([param], lr=0.1, weight_decay=0.1, fused=True)
    for _ in range(3):
        oracle.step()
        adam_update(*arguments, None, ADAMW, factor)
    assert torch.equal(arguments[0][0], param)


def test_scratch_space_is_one_chunk(monkeypatch):
    use_chunks(monkeypatch)
    chunk = _adam_chunked.CPU_CHUNK_PER_THREAD * torch.get_num_threads()
    arguments = fresh([4 * chunk], torch.bfloat16)
    copies = [torch.empty(4 * chunk, dtype=torch.bfloat16)]
    with torch.profiler.profile(profile_memory=True) as profile:
        adam_update(*arguments, copies, ADAMW, torch.tensor(0.5))
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert 0 < allocated < 4 * chunk + 1024


def test_supports_only_wide_masters_on_devices_with_a_kernel():
    assert supports(CPU, torch.float32)
    assert supports(CPU, torch.float64)
    assert not supports(CPU, torch.bfloat16)
    assert not supports(CPU, torch.complex64)
    assert not supports(torch.device("meta"), torch.float32)
    with pytest.raises(ArgumentError, match="fp32 master"):
        adam_update(*([t.half() for t in column] for column in fresh([4])), None, ADAMW)


def test_no_tensors_is_no_work():
    assert adam_update([], [], [], [], [], None, ADAMW) is None


@pytest.mark.parametrize(
    "wrong",
    [
        None,
        torch.zeros(3),
        torch.zeros(4).half(),
        torch.zeros(8)[::2],
        torch.zeros(4, device="meta"),
    ],
)
def test_state_that_does_not_fit_raises_before_anything_changes(wrong):
    masters, grads, exp_avgs, (first, _), steps = fresh([4, 4])
    exp_avg_sqs = [first] if wrong is None else [first, wrong]
    with pytest.raises(ArgumentError, match="exp_avg_sqs"):
        adam_update(masters, grads, exp_avgs, exp_avg_sqs, steps, None, ADAMW)
    assert not any(steps)


def wrong_decay(batch, options, factor):
    chunked_update(batch, dataclasses.replace(options, decoupled=True), factor)


def no_copies(batch, options, factor):
    chunked_update(batch._replace(copies=None), options, factor)


def crashing(batch, options, factor):
    raise OSError("no driver")


@pytest.fixture
def fallback_warning(monkeypatch, caplog):
    """Choose a kernel twice, expect torch's, and return the only warning."""
    monkeypatch.setattr(_log, "_said", set())

    def choose(device=CPU):
        random_state = torch.get_rng_state()
        with caplog.at_level(logging.WARNING, "shardwise"):
            for dtype in HALVES:
                assert (
                    _adam_choice.checked_kernel.__wrapped__(device, dtype, dtype) is chunked_update
                )
        assert torch.equal(torch.get_rng_state(), random_state)
        (message,) = caplog.messages
        return message

    return choose


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [(wrong_decay, "disagrees"), (no_copies, "disagrees"), (crashing, "no driver")],
)
def test_bad_kernel_is_dropped(kernel, cause, monkeypatch, fallback_warning):
    monkeypatch.setattr(_adam_native, "build", lambda *dtypes: kernel)
    assert cause in fallback_warning()


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_compiler_is_optional(compiler, monkeypatch, fallback_warning):
    monkeypatch.setenv("CC", compiler)
    assert compiler in fallback_warning()


def test_triton_is_optional(monkeypatch, fallback_warning):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "version of Triton" in fallback_warning(torch.device("cuda", 0))
