"""`plan` on jobs whose activations do not fit: what it tries, and the recipe that it prints."""

import functools
import math
import textwrap

import peft
import pytest
import torch

import shardwise as sw
from shardwise._activations.recompute import Recompute
from shardwise._tools.plan.report import HEADROOM
from shardwise._tools.plan.search import share_of
from tests.support.ranks import run_ranks
from tests.tools.test_plan import BATCH, llama, row, second_step

BLOCKS, WORDS, TOKENS = 5, 60_000, 8192
WIDE = {"vocab_size": WORDS, "hidden_size": 512, "num_hidden_layers": BLOCKS, "use_cache": False}


@functools.cache
def plan_wide(memory=None, **options):
    with torch.device("meta"):
        model = llama(**WIDE, max_position_embeddings=TOKENS)
    return sw.plan(model, 2, memory, sequence_length=TOKENS, compute_dtype=None, **options)


def room_for(strategy):
    return math.ceil(strategy.total_bytes / (1 - HEADROOM)) + 1


def test_the_logits_are_shown_apart():
    plan = plan_wide()
    plain, chunked = row(plan, "stage 2"), plan_wide(chunked_loss=True).recommended
    # The log-probabilities, their gradient and that of the logits.
    assert plain.logit_bytes == pytest.approx(3 * TOKENS * WORDS * 4, rel=0.01)
    assert chunked.logit_bytes < plain.logit_bytes / 4
    others = plain.activation_bytes - plain.logit_bytes
    assert chunked.activation_bytes - chunked.logit_bytes == pytest.approx(others, rel=0.25)
    header, *rows = (line.split() for line in str(plan).splitlines() if "  " in line[1:])
    assert header[-6:-4] == ["activations", "logits"]
    assert rows[2][-5:-3] == [f"{each / 1e9:.2f}" for each in (others, plain.logit_bytes)]


def test_the_chunked_loss_and_the_fewest_recomputed_blocks_come_first():
    assert plan_wide(room_for(row(plan_wide(), "stage 2"))).recommended.name == "stage 2"
    chunked = plan_wide(chunked_loss=True).recommended
    assert plan_wide(room_for(chunked)).recommended.name == "stage 2, chunked loss"
    two = row(plan_wide(chunked_loss=True, recompute=0.4), "stage 3")
    best = plan_wide(room_for(two)).recommended
    assert best.name.endswith(", chunked loss, recompute 0.4")
    assert (best.chunked_loss, best.recompute) == (True, 0.4)
    ruled_out = plan_wide(
        room_for(two), chunked_loss=False, recompute=False, tensor_parallel=1, context_parallel=1
    )
    assert ruled_out.recommended is None


def test_a_printed_share_recomputes_the_blocks_that_were_planned():
    for blocks in 3, 7, 32, 126:
        layer = functools.partial(torch.nn.Linear, 1, 1)
        model = torch.nn.Sequential(*(torch.nn.Sequential(layer()) for _ in range(blocks)))
        counts = list(range(0, blocks + 1, 1 + blocks // 40))
        assert [Recompute(model, share_of(n, blocks)).count for n in counts] == counts


def test_the_recipe_sets_up_the_job_that_was_planned():
    options = {"example_inputs": BATCH, "device": "cpu", "shared_memory": False, "lora": 3}
    options |= {"optimizer": "sgd-momentum", "reduce_dtype": "bf16", "memory": "1GB"}
    model = llama()
    plan = sw.plan(model, 2, chunked_loss=True, recompute=0.5, **options)
    assert all(param.requires_grad and not param.is_meta for param in model.parameters())
    recipe = textwrap.dedent("\n".join(note for note in plan.notes if note.startswith(" ")))
    assert "chunked_loss=True, recompute=0.5" in recipe

    def job(_rank):
        names = {"sw": sw, "torch": torch, "peft": peft, "model": llama()}
        exec(recipe, names)
        return second_step(names["model"], names["optimizer"])

    real = run_ranks(2, job, transport=None)[0]
    assert {key: getattr(plan.recommended, key) for key in real} == real
