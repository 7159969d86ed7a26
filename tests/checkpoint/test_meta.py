"""Models that are built on the meta device, and what a rank holds meanwhile."""

import pytest
import torch
from torch import nn
from torch.profiler import profile
from transformers import LlamaConfig, LlamaForCausalLM

import shardwise as sw
from tests.checkpoint.jobs import adamw, assert_same_bits
from tests.support.ranks import run_ranks
from tests.support.training import batch, sharded, small_model


def llama():
    sizes = {"hidden_size": 24, "intermediate_size": 37, "vocab_size": 53}
    options = {"num_hidden_layers": 2, "num_attention_heads": 2, "tie_word_embeddings": True}
    return LlamaForCausalLM(LlamaConfig(**sizes, **options))


def step(model, optimizer, rank):
    ids = torch.randint(53, (2, 7), generator=torch.Generator().manual_seed(rank))
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return sw.full_state_dict(model)


@pytest.mark.parametrize(("size", "transport"), [(1, "shared"), (2, "shared"), (2, "lazy")])
def test_an_empty_llama_is_filled_before_or_after_sharding(tmp_path, size, transport):
    def job(world):
        model, optimizer = sharded(llama(), adamw)
        step(model, optimizer, world.rank)
        sw.save(tmp_path, model, optimizer)
        expected = step(model, optimizer, world.rank)
        for stage in 1, 3:
            for load_first in True, False:
                for empty in torch.device("meta"), sw.sharded_init():
                    with empty:
                        model = llama()
                    optimizer = adamw(model.parameters())
                    if load_first:
                        sw.load(tmp_path, model, optimizer)
                    optimizer = sw.shard(model, optimizer, stage=stage)
                    if not load_first:
                        sw.load(tmp_path, model, optimizer)
                    assert_same_bits(step(model, optimizer, world.rank), expected)

    run_ranks(size, job, transport=transport)


class Listed(nn.Module):
    """Its parameters belong to a module that is never called."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList([torch.ones(13, 3), torch.ones(0)])
        self.register_buffer("nothing", torch.ones(0))

    def forward(self, inputs):
        return inputs @ self.weights[0]


def test_what_nothing_filled_is_neither_run_nor_saved(tmp_path):
    def job(world):
        inputs, unfilled = batch(0)[0], "meta device"
        for make in small_model, Listed:
            sw.save(tmp_path / "all", make())
            sw.save(tmp_path / "none", nn.Linear(1, 1))
            for options in {"stage": 1}, {"stage": 2, "compute_dtype": torch.bfloat16}, {}:
                with torch.device("meta"):
                    model = make()
                model, optimizer = sharded(model, **options)
                for _ in range(2):
                    with pytest.raises(sw.ShardwiseError, match=unfilled):
                        model(inputs)
                    with pytest.raises(sw.CheckpointError, match=unfilled):
                        sw.save(tmp_path / "never", model, optimizer)
                    sw.load(tmp_path / "none", model, strict=False)
                sw.load(tmp_path / "all", model)
                assert model(inputs).isfinite().all()

    run_ranks(2, job)


def peak_bytes(action):
    with profile(profile_memory=True) as profiler:
        action()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor([0, *changes]).cumsum(0).max().item()


def test_a_rank_holds_its_share_and_one_tensor(tmp_path):
    layers, tensor = 12, 301 * 301 * 4
    share = layers * tensor // 3
    small = 64 << 10  # counters, random states and padding

    def build():
        return nn.Sequential(*(nn.Linear(301, 301, bias=False) for _ in range(layers)))

    def job(world):
        model, optimizer = sharded(build(), adamw)
        model(torch.ones(301)).sum().backward()
        optimizer.step()
        assert peak_bytes(lambda: sw.save(tmp_path, model, optimizer)) <= tensor
        copied = peak_bytes(lambda: sw.save(tmp_path, model, optimizer, background=True).wait())
        assert 2.9 * share <= copied <= 3 * share + tensor
        model, optimizer = sharded(build(), adamw)
        assert (
            1.9 * share
            <= peak_bytes(lambda: sw.load(tmp_path, model, optimizer))
            <= 2 * share + tensor
        )
        with torch.device("meta"):
            model = build()
        assert peak_bytes(lambda: sw.load(tmp_path, model)) <= share + tensor + small

    run_ranks(3, job, transport="gloo")
