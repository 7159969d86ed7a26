"""The one-pass Adam update against plain `torch.optim.Adam`."""

import dataclasses
import logging
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise import _log
from shardwise._errors import ArgumentError
from shardwise.functional import _adam_choice, _adam_chunked, _fused_adam
from shardwise.functional._fused_adam import AdamOptions, adam_update, supports

CPU = torch.device("cpu")
ADAMW = AdamOptions(0.1, 0.9, 0.999, 1e-8, 0.1, decoupled=True)
HALVES = [torch.bfloat16, torch.float16]
CHUNK = 256

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def cases(sizes, dtypes):
    return st.fixed_dictionaries(
        {
            "sizes": st.lists(st.sampled_from(sizes), min_size=1, max_size=6),
            "options": st.builds(
                AdamOptions,
                lr=st.sampled_from([1e-3, 0.5, torch.tensor(0.25)]),
                beta1=st.sampled_from([0.0, 0.3, 0.9]),
                beta2=st.sampled_from([0.0, 0.5, 0.999]),
                eps=st.sampled_from([1e-3, 0.5]),
                weight_decay=st.sampled_from([0.0, 0.25]),
                decoupled=st.booleans(),
                bias_correction=st.booleans(),
                maximize=st.booleans(),
            ),
            "dtype": st.sampled_from(dtypes),
            "grad_dtype": st.sampled_from([None, *HALVES]),
            "copy_dtype": st.sampled_from([None, *HALVES]),
            "factor": st.sampled_from([None, 0.0, 0.37, 2.0**-10]),
        }
    )


def oracle_step(master, grad, exp_avg, exp_avg_sq, step, options):
    """What `torch.optim.Adam` makes of copies of these tensors."""
    lr, eps, decay = float(options.lr), options.eps, options.weight_decay
    if not options.bias_correction:
        # These settings cancel the corrections that torch always applies.
        first = 1 - options.beta1 ** (step + 1)
        root_second = (1 - options.beta2 ** (step + 1)) ** 0.5
        lr, eps = lr * first / root_second, eps / root_second
        decay = decay * root_second / first if options.decoupled else decay
    param = master.clone()
    param.grad = grad
    oracle = torch.optim.Adam(
        [param],
        lr,
        (options.beta1, options.beta2),
        eps,
        decay,
        maximize=options.maximize,
        decoupled_weight_decay=options.decoupled,
    )
    moments = {"exp_avg": exp_avg.clone(), "exp_avg_sq": exp_avg_sq.clone()}
    oracle.state[param] = {"step": torch.tensor(float(step)), **moments}
    oracle.step()
    return param, *moments.values()


def check_against_torch(sizes, options, dtype, grad_dtype, copy_dtype, factor, device=CPU):
    generator = torch.Generator().manual_seed(0)

    def column(dtype, low=-1.0):
        # Views of one buffer, as in a bucket: an overrun lands in a neighbour and is seen.
        flat = torch.empty(sum(sizes)).uniform_(low, 1, generator=generator)
        return list(flat.to(device, dtype).split(sizes))

    masters, exp_avgs, exp_avg_sqs = column(dtype), column(dtype), column(dtype, low=0.1)
    copies = copy_dtype and column(copy_dtype)
    steps = [torch.tensor(3.0 * index, device=device) for index in range(len(sizes))]
    grad_factor = None if factor is None else torch.tensor(factor, device=device)
    tolerance = 2e-6 if dtype == torch.float32 else 1e-13
    for step in range(2):
        grads = column(grad_dtype or dtype)
        untouched = torch.cat(grads)
        counts = [3 * index + step for index in range(len(sizes))]
        scaled = [grad.to(dtype) * (1 if factor is None else grad_factor) for grad in grads]
        rows = zip(masters, scaled, exp_avgs, exp_avg_sqs, counts, strict=True)
        expected = [oracle_step(*row, options) for row in rows]

        adam_update(masters, grads, exp_avgs, exp_avg_sqs, steps, copies, options, grad_factor)

        actual = list(zip(masters, exp_avgs, exp_avg_sqs, strict=True))
        # The update is lr * m / (sqrt(v) + eps): its error grows with its own size.
        largest = max((float(row[0].abs().max()) for row in expected if row[0].numel()), default=1)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * largest)
        assert [int(count) - 1 for count in steps] == counts
        assert torch.equal(torch.cat(grads), untouched)
        if copies:
            assert torch.equal(torch.cat(copies), torch.cat(masters).to(copy_dtype))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(cases([0, 1, 49, 200, CHUNK, CHUNK + 1, 3 * CHUNK + 7], [torch.float32, torch.float64]))
def test_equals_torch(case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_adam_chunked, "CPU_CHUNK_PER_THREAD", CHUNK)
        check_against_torch(**case)


def fresh(sizes, grad_dtype=torch.float32, device=CPU):
    """The first five arguments of `adam_update`."""
    generator = torch.Generator().manual_seed(0)
    masters, grads = torch.randn(2, sum(sizes), generator=generator).to(device)
    flats = (masters, grads.to(grad_dtype), torch.zeros_like(masters), torch.zeros_like(masters))
    steps = [torch.zeros((), device=device) for _ in sizes]
    return [*(list(flat.split(sizes)) for flat in flats), steps]


def test_chunks_give_the_bits_of_torchs_fused_optimizer():
    size = 2 * _adam_chunked.CPU_CHUNK_PER_THREAD + 77
    arguments = fresh([size], torch.bfloat16)
    param, factor = arguments[0][0].clone(), torch.tensor(0.37)
    param.grad = arguments[1][0].float() * factor
    oracle = torch.optim.AdamW([param], lr=0.1, weight_decay=0.1, fused=True)
    for _ in range(3):
        oracle.step()
        adam_update(*arguments, None, ADAMW, factor)
    assert torch.equal(arguments[0][0], param)


def test_scratch_space_is_one_chunk():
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


@pytest.mark.parametrize("wrong", [[torch.zeros(4)], [torch.zeros(4), torch.zeros(3)]])
def test_state_of_the_wrong_size_raises_before_anything_changes(wrong):
    masters, grads, exp_avgs, _, steps = fresh([4, 4])
    with pytest.raises(ArgumentError, match="exp_avg_sqs"):
        adam_update(masters, grads, exp_avgs, wrong, steps, None, ADAMW)
    assert not any(steps)


def wrong_decay(batch, options, factor):
    _adam_chunked.chunked_update(batch, dataclasses.replace(options, decoupled=True), factor)


def no_copies(batch, options, factor):
    _adam_chunked.chunked_update(batch._replace(copies=None), options, factor)


def crashing(batch, options, factor):
    raise OSError("no driver")


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (wrong_decay, "disagrees"),
        (no_copies, "disagrees"),
        (crashing, "no driver"),
        (None, "Error"),
    ],
)
def test_bad_or_missing_triton_kernel_is_dropped_with_one_warning(
    kernel, message, monkeypatch, caplog
):
    module = kernel and type("Module", (), {"triton_update": staticmethod(kernel)})
    monkeypatch.setitem(sys.modules, "shardwise.functional._adam_triton", module)
    monkeypatch.setattr(_log, "_said", set())
    random_state = torch.get_rng_state()
    with caplog.at_level(logging.WARNING, "shardwise"):
        for dtype in HALVES:
            chosen = _adam_choice.checked_triton_kernel.__wrapped__(CPU, dtype, dtype)
            assert chosen is _adam_chunked.chunked_update
    assert [message in record.message for record in caplog.records] == [True]
    assert torch.equal(torch.get_rng_state(), random_state)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(case=cases([0, 1, 49, 1024, 2048, 2500], [torch.float32]))
def check_triton(device, case):
    check_against_torch(**case, device=device)


def check_triton_rounds_like_torch(device):
    # Ties in both directions, overflow, a subnormal, and a NaN whose rounding would carry.
    bits = [0x3F808000, 0x3F818000, 0x3F801000, 0x3F803000, 0x7F7FFFFF, 0x7F800000, 0x7FFFFFFF, 99]
    for dtype in HALVES:
        arguments = fresh([len(bits)], device=device)
        values = torch.tensor(bits, dtype=torch.int32, device=device).view(torch.float32)
        arguments[0][0].copy_(values)
        copy = torch.zeros_like(values, dtype=dtype)
        adam_update(*arguments, [copy], dataclasses.replace(ADAMW, lr=0.0))
        torch.testing.assert_close(copy, values.to(dtype), rtol=0, atol=0, equal_nan=True)


def interpret():
    from shardwise.functional._adam_triton import triton_update

    assert _adam_choice.checked_triton_kernel(CPU, torch.bfloat16, torch.bfloat16) is triton_update
    _fused_adam.choose_kernel = lambda batch: triton_update
    check_triton(CPU)
    check_triton_rounds_like_torch(CPU)


def compile_for_gpus():
    import triton
    from triton.backends.compiler import GPUTarget

    from shardwise.functional._adam_triton import BLOCK, TRITON_DTYPES, adam_kernel

    types = ["*i64", "*fp32", "i32", *["fp32"] * 5, *["constexpr"] * 3]
    signature = dict(zip(adam_kernel.arg_names, types, strict=True))
    for capability in (80, 90):
        for dtype, grad in TRITON_DTYPES.items():
            copy = None if dtype == torch.float32 else grad
            constants = {"GRAD": grad, "COPY": copy, "BLOCK": BLOCK}
            source = triton.compiler.ASTSource(adam_kernel, signature, constants)
            compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
            assert compiled.asm["cubin"]
            assert f"sm_{capability}" in compiled.asm["ptx"]
            assert "ld.global.v4" in compiled.asm["ptx"], "aligned blocks lost their wide loads"


@needs_triton
@pytest.mark.parametrize(("check", "interpreted"), [(interpret, "1"), (compile_for_gpus, "0")])
def test_triton_kernel_without_a_gpu(check, interpreted, tmp_path):
    # Triton reads its mode at import, and starts threads that a process which forks must not have.
    settings = {"TRITON_INTERPRET": interpreted, "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, Path(__file__), check.__name__],
        env=os.environ | settings,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr


@needs_gpu
@pytest.mark.parametrize("kernel", [pytest.param("triton", marks=needs_triton), "torch"])
def test_on_a_gpu(kernel):
    # A process that has used CUDA cannot fork ranks.
    command = [sys.executable, Path(__file__), "run_on_gpu", kernel]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


def run_on_gpu(kernel):
    gpu = torch.device("cuda", 0)
    if kernel == "torch":
        sys.modules["triton"] = None
    chosen = _adam_choice.checked_triton_kernel(gpu, torch.bfloat16, None)
    assert (chosen is _adam_chunked.chunked_update) == (kernel == "torch")
    check_triton(gpu)
    check_triton_rounds_like_torch(gpu)

    arguments, half = fresh([5000, 3], torch.bfloat16, gpu), torch.tensor(0.5, device=gpu)
    torch.cuda.set_sync_debug_mode("error")
    adam_update(*arguments, None, dataclasses.replace(ADAMW, lr=half), half)


if __name__ == "__main__":
    torch.set_num_threads(1)
    globals()[sys.argv[1]](*sys.argv[2:])
