"""The two tensor-parallel engines of the benchmark train the same model."""

import pytest
import torch

from benchmarks.training.engines import ENGINES
from benchmarks.training.job import Job
from benchmarks.training.models import MODELS, make_batch
from tests.support.ranks import run_ranks


def losses(_rank, engine):
    torch.manual_seed(0)
    job = Job("llama-tiny", ranks=2, threads=1, tokens=8, steps=3, bf16=False)
    model = MODELS[job.model]()
    batch, step = make_batch(model, job.tokens, 0), ENGINES[engine].prepare(model, job)
    return [step(batch).item() for _ in range(job.steps)]


def test_shardwise_and_dtensor_agree():
    ours, theirs = (run_ranks(2, losses, e, transport=None) for e in ("tensor-stage2", "dtensor"))
    assert ours[0] == ours[1] == pytest.approx(theirs[0], rel=1e-5)
    assert ours[0][-1] < ours[0][0]
