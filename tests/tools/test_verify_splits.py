"""`verify` with context and expert parallelism."""

import pytest
import torch

import shardwise as sw
from tests.experts.models import WORDS, family
from tests.support.training import sgd

BATCHES = list(torch.randint(1, WORDS, (1, 4, 7), generator=torch.Generator().manual_seed(0)))


def make_model():
    return family("Qwen3Moe", num_hidden_layers=1)


def step(model, optimizer, batch):
    output = model(batch, labels=batch, output_hidden_states=True)
    if sw.init().size == 4:
        assert len(batch) == 2 and type(output.hidden_states[0]) is not torch.Tensor
        assert optimizer.stats()["tokens_received"]
    output.loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def test_a_split_sequence_and_divided_experts_agree():
    options = {"ranks": 4, "context_parallel": 2, "expert_parallel": 2, "recompute": True}
    report = sw.verify(make_model, lambda params: sgd(params), step, BATCHES, **options)
    assert report.verdict == "agrees", report
    assert "context_parallel=2" in str(report) and "expert_parallel=2" in str(report)


def test_options_that_would_do_nothing_are_refused():
    for options, message in [
        ({"experts": "mlp"}, "experts= needs expert_parallel"),
        ({"context_parallel": 2, "expert_parallel": 2}, "multiple of .* which is 4"),
    ]:
        with pytest.raises(sw.ShardwiseError, match=message):
            sw.verify(make_model, torch.optim.SGD, step, BATCHES, **options)
