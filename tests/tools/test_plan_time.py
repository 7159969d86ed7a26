"""The seconds that `plan` estimates, against the stream model, and the choice that they decide."""

import dataclasses
import functools
import json

import pytest
import torch
from transformers import LlamaForCausalLM, Qwen3MoeForCausalLM

import shardwise as sw
from benchmarks.imagined import Job, llama_3_8b, qwen3_30b_a3b, tiny_llama
from benchmarks.timeline.replay import replay
from benchmarks.timeline.streams import Network
from shardwise._tools.plan.hardware import H100
from shardwise._tools.plan.report import speed
from tests.benchmarks.test_timeline import alone
from tests.support.sampling import EVERYTHING
from tests.tools.test_command_line import only_error, shardwise  # noqa: F401  (a fixture)
from tests.tools.test_plan import row
from tests.tools.test_plan_activations import room_for

MARGIN, TOKENS = 0.05, 4096
SLOW = H100.corrected("link_gb_s=60")  # so that much of the traffic is exposed
LLAMA = llama_3_8b(num_hidden_layers=2, vocab_size=32000)
MIXTURE = qwen3_30b_a3b()
MIXTURE.update({"num_hidden_layers": 2, "vocab_size": 32000})

# The strategy's name, the engine, the job, and the options of both `shard` and `plan`.
CASES = [
    ("stage 3", "stage3", Job(), {}),
    ("stage 2, 2 replicas", "stage2", Job(16, 2), {}),
    ("stage 1", "stage1", Job(), {}),
    ("stage 2", "stage2", Job(), {}),
    ("stage 3", "stage3", Job(2), {"recompute": True}),
    ("stage 3, 2 replicas", "stage3", Job(16, 2), {}),
    ("stage 3, context parallel 2", "stage3", Job(context_parallel=2), {}),
    ("stage 3, expert parallel 8", "experts", Job(expert_parallel=8), {}),
]


@pytest.mark.parametrize("case", CASES if EVERYTHING else CASES[:1])
def test_the_estimate_is_close_to_a_replay_of_the_engine(case):
    name, engine, job, options = case
    kind, config = (
        (Qwen3MoeForCausalLM, MIXTURE) if engine == "experts" else (LlamaForCausalLM, LLAMA)
    )
    # The eight ranks of a host share its network.
    across = Network(SLOW.network.bandwidth / 8, SLOW.network.latency)
    network = Network(SLOW.link.bandwidth, SLOW.link.latency, across if job.replicas > 1 else None)
    setting = functools.partial(kind, config), job, [(1, TOKENS)], [network]
    [step] = alone(lambda: replay(engine, *setting, **options))
    assert sum(step.exposed) > 2 * MARGIN * step.seconds
    plan = sw.plan(
        config,
        job.ranks,
        hosts=job.replicas,
        sequence_length=TOKENS,
        context_parallel=job.context_parallel,
        expert_parallel=job.expert_parallel,
        rates=dataclasses.asdict(SLOW),
        **options,
    )
    assert row(plan, name).estimated_seconds == pytest.approx(step.seconds, rel=MARGIN)


WIDTH, ROWS, LAYERS = 4096, 8192, 4
PARAMETERS = LAYERS * WIDTH**2
FREE = dict.fromkeys(dataclasses.asdict(H100), 1e12) | {
    "link_latency_us": 0,
    "network_latency_us": 0,
}


def plan_layers(ranks=1, memory=None, layers=LAYERS, **options):
    def block():
        return torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH, bias=False), torch.nn.GELU())

    with torch.device("meta"):
        model = torch.nn.Sequential(*(block() for _ in range(layers)))
        return sw.plan(model, ranks, memory, example_inputs=torch.ones(ROWS, WIDTH), **options)


@pytest.mark.parametrize(
    ("rate", "name", "options", "amount"),
    [
        # The first layer's input needs no gradient.
        ("matmul_tflops", "stage 3", {}, 2 * ROWS * WIDTH**2 * (3 * LAYERS - 1) / 1e12),
        (
            "matmul_tflops",
            "stage 3",
            {"recompute": True},
            2 * ROWS * WIDTH**2 * (4 * LAYERS - 1) / 1e12,
        ),
        ("link_gb_s", "stage 2", {"ranks": 4}, 6 * PARAMETERS * 3 / 4 / 1e9),
        ("network_gb_s", "stage 2", {"ranks": 4, "hosts": 2}, 6 * PARAMETERS * 3 / 4 / 1e9),
        ("network_gb_s", "stage 2, 2 replicas", {"ranks": 4, "hosts": 2}, 4 * PARAMETERS / 1e9),
        ("pcie_gb_s", "stage 3, offload cpu", {}, 4 * PARAMETERS / 1e9),
        ("host_memory_gb_s", "stage 3, offload cpu", {}, 30 * PARAMETERS / 1e9),
        ("disk_gb_s", "stage 3, offload disk", {"device": "cpu"}, 24 * PARAMETERS / 1e9),
    ],
)
def test_each_rate_is_charged_for_its_own_work(rate, name, options, amount):
    plan = plan_layers(rates=FREE | {rate: 2}, **options)
    assert row(plan, name).estimated_seconds == pytest.approx(amount / 2, rel=1e-3)


def test_the_rates_decide_the_recommendation():
    """Stage 3 gathers once more, and stage 2 fits only if it recomputes."""
    options = {"layers": 12, "chunked_loss": False, "tensor_parallel": 1, "context_parallel": 1}
    room = room_for(row(plan_layers(8, **options), "stage 3"))
    fast, slow = (plan_layers(8, room, rates={"link_gb_s": n}, **options) for n in (900, 1))
    assert (fast.recommended.stage, bool(fast.recommended.recompute)) == (3, False)
    assert (slow.recommended.stage, bool(slow.recommended.recompute)) == (2, True)
    for plan in fast, slow:
        fitting = [each.estimated_seconds for each in plan.strategies if each.fits and each.stage]
        assert plan.recommended.estimated_seconds == min(fitting)


def test_a_shared_batch_counts_once_and_its_traffic_takes_time():
    config = llama_3_8b(num_hidden_layers=1, vocab_size=1000)
    rates = FREE | {"link_gb_s": 1}
    best = sw.plan(config, 2, tensor_parallel=2, rates=rates).recommended
    assert best.estimated_seconds == pytest.approx(best.bytes_sent / 1e9, rel=1e-3)
    assert 2 * speed(best) == pytest.approx(1 / best.estimated_seconds)


def test_an_operator_of_the_users_may_have_a_tensor_named_beta():
    @torch.library.custom_op("plan_test::shift", mutates_args=())
    def shift(x: torch.Tensor, beta: torch.Tensor) -> torch.Tensor:
        return x + beta

    shift.register_fake(lambda x, beta: torch.empty_like(x))
    shift.register_autograd(lambda _, grad: (grad, grad.sum(0)))
    model = torch.nn.Linear(4, 4)
    model.register_forward_hook(lambda layer, _, output: shift(output, layer.bias))
    assert sw.plan(model, example_inputs=torch.ones(3, 4)).recommended.estimated_seconds


def test_the_trace_of_a_split_sequence_is_not_taken_for_a_users_hook(caplog):
    def job():
        sw.plan(tiny_llama(1), 2, context_parallel=2, sequence_length=8)
        return caplog.text

    assert "gradient hook" not in alone(job)


def test_the_command_takes_rates_and_calls_the_times_estimates(shardwise, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "error")
    llama_3_8b(num_hidden_layers=1).save_pretrained(tmp_path)
    rates = "--rates", "matmul_tflops=250, link_gb_s=20", "--rates", "link_latency_us=0"
    text = shardwise("plan", tmp_path, *rates)[1]
    assert "est. s/step" in text and "not measurements" in text and "matmul_tflops=250" in text
    result = json.loads(shardwise("plan", "7B", "--json")[1])
    assert result["recommended"]["estimated_seconds"] is None
    for given, message in [
        ("matmul=1", "Choose from matmul_tflops"),
        ("link_gb_s=0", "positive"),
        ("link_gb_s=nan", "positive"),
        ("link_gb_s", "positive"),
        ("link_latency_us=-1", "microseconds"),
        ("link_gb_s=5", "none to trace"),
    ]:
        assert message in only_error(shardwise("plan", "7B", "--rates", given))
