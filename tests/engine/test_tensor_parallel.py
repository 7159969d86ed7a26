"""Split parameters under the engine: every stage on the data axis, and what goes with it."""

import copy

import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import shardwise as sw
from shardwise._grads import cpu_direct
from tests.support import lazy_transport
from tests.support.ranks import TRANSPORTS, run_ranks
from tests.support.training import (
    assert_same_gradients,
    assert_same_weights,
    loss_of,
    one_process,
    sgd,
    sharded,
    small_model,
    train,
)

PLAN = {"0.weight": 0, "0.bias": 0, "2.weight": 1, "4.weight": 0}
STAGES = (1, 2, 3)


def on_grid(job, size=4, tensor_parallel=2, transport="shared"):
    def start(_rank):
        if transport == "lazy":
            lazy_transport.install()
        shared = transport == "shared"
        return job(sw.init(tensor_parallel=tensor_parallel, shared_memory=shared, device="cpu"))

    return run_ranks(size, start, transport=None)


def split_model(seed=0):
    model = small_model(seed)
    sw.tensor_parallel(model, PLAN)
    return model


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_two_by_two_matches_at_every_stage(transport):
    def job(world):
        assert (world.data_rank, world.tensor_rank) == divmod(world.rank, 2)
        for stage in STAGES:
            model, optimizer = sharded(split_model(seed=world.rank), stage=stage)
            train(model, optimizer, [world.data_rank])
            assert_same_weights(model, one_process(2))

    on_grid(job, transport=transport)


@pytest.mark.parametrize(("size", "tensor_parallel"), [(1, 1), (3, 3), (4, 2)])
def test_optimizers_that_need_whole_tensors_or_bring_state(size, tensor_parallel):
    def muon_beside_sgd(params):
        params = list(params)
        matrices = torch.optim.Muon([each for each in params if each.dim() == 2], lr=1e-3)
        return [matrices, sgd(each for each in params if each.dim() != 2)]

    def job(world):
        for stage in (1, 3):
            for make in torch.optim.Adafactor, torch.optim.Adagrad:
                model, optimizer = sharded(split_model(), make, stage=stage)
                train(model, optimizer, [world.data_rank])
                assert_same_weights(model, one_process(world.data_size, make), 1e-5)
            model, optimizer = sharded(split_model(), muon_beside_sgd, stage=stage)
            plain = small_model()
            loss_of(model, [world.data_rank]).backward()
            # Muon rounds to bf16, so both sides must start from the very same gradients.
            for param, own in zip(plain.parameters(), model.parameters(), strict=True):
                param.grad = sw.full_grad(own)
            for each in optimizer, *muon_beside_sgd(plain.parameters()):
                each.step()
            assert_same_weights(model, plain)

    on_grid(job, size, tensor_parallel)


def test_clipping_counts_a_replicated_parameter_once():
    def job(world):
        for stage in STAGES:
            for order in 2, 1, torch.inf, "torch":
                model, optimizer = sharded(split_model(), stage=stage)
                plain = small_model()
                loss_of(model, [world.data_rank]).backward()
                loss_of(plain, range(2)).backward()
                if order == "torch":
                    norm, order = nn.utils.clip_grad_norm_(model.parameters(), 0.1), 2
                else:
                    norm = optimizer.clip_grad_norm_(0.1, order)
                expected = nn.utils.clip_grad_norm_(plain.parameters(), 0.1, order)
                torch.testing.assert_close(norm, expected)
                assert_same_gradients(model, plain)
                optimizer.zero_grad(set_to_none=False)
                assert not any(sw.full_grad(param).any() for param in model.parameters())
                model.zero_grad()
                assert all(sw.full_grad(param) is None for param in model.parameters())

    on_grid(job)


def test_gathered_reads_and_edits_split_and_replicated_parameters():
    def job(world):
        for stage in None, *STAGES:
            model, plain = split_model(), small_model()
            if stage:
                model, optimizer = sharded(model, stage=stage)
            assert sw.is_sharded(model[0].weight)
            with sw.gathered(model, modifier_rank=3):
                assert not sw.is_sharded(model[0].weight)
                torch.testing.assert_close(model.state_dict(), plain.state_dict())
                for param in model.parameters():
                    param.data.mul_(world.rank)
            for param in plain.parameters():
                param.data.mul_(3)
            assert_same_weights(model, plain)
            with pytest.raises(sw.ShardwiseError, match="modifier_rank"), sw.gathered(model):
                model[2].weight.data[0].fill_(world.rank)
            if stage:
                train(model, optimizer, [world.data_rank], steps=1)
                assert_same_weights(model, train(plain, sgd(plain.parameters()), range(2), 1), 1e-5)
            assert bool(sw.full_state_dict(model, main_only=True)) == world.is_main

    on_grid(job)


def test_mixed_precision_keeps_masters_and_scales_together():
    def job(world):
        for stage in STAGES:
            model, optimizer = sharded(split_model(), stage=stage, compute_dtype=torch.bfloat16)
            assert {param.dtype for param in model.parameters()} == {torch.bfloat16}
            assert_same_weights(model, small_model(), tolerance=0)
            train(model, optimizer, [world.data_rank])
            assert_same_weights(model, one_process(2), tolerance=5e-3)

            before, scaler = sw.full_state_dict(model), sw.GradScaler()
            scaler.scale(loss_of(model, [world.data_rank])).backward()
            overflow = torch.zeros(model[0].weight.shape)
            overflow[-1, -1] = torch.inf  # in one rank's slice of one tensor rank's part
            model[0].weight.grad.add_(overflow)
            scaler.step(optimizer)
            torch.testing.assert_close(sw.full_state_dict(model), before, rtol=0, atol=0)

    on_grid(job)


@pytest.mark.parametrize("transport", ["shared", "lazy"])
def test_a_llama_is_built_split_trained_and_sampled(transport, monkeypatch):
    monkeypatch.setattr(cpu_direct, "SMALLEST_WEIGHT", 1)
    config = LlamaConfig(
        vocab_size=53,
        hidden_size=24,
        intermediate_size=37,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        pad_token_id=0,
    )
    batches = torch.randint(3, 53, (2, 2, 6), generator=torch.Generator().manual_seed(0))

    def fit(model, optimizer, ranks):
        model.gradient_checkpointing_enable()
        for _ in range(3):
            for rank in ranks:
                (model(batches[rank], labels=batches[rank]).loss / len(ranks)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.eval()

    def job(world):
        nonlocal batches
        batches = batches.to(world.device)
        torch.manual_seed(0)
        plain = LlamaForCausalLM(copy.deepcopy(config))
        torch.manual_seed(world.rank)
        with sw.sharded_init():
            model = LlamaForCausalLM(copy.deepcopy(config))
        assert "lm_head.weight" not in sw.tensor_parallel(model).splits  # tied: listed once
        optimizer = sw.shard(model, sgd(model.parameters()), stage=3)
        held = sum(sw.local_shard(param).numel() for param in model.parameters())
        fit(model, optimizer, [world.data_rank])
        assert_same_weights(model, fit(plain, sgd(plain.parameters()), range(2)))
        prompt, new = batches[world.data_rank], 3 + world.data_rank
        expected = plain.generate(prompt, max_new_tokens=new)
        assert torch.equal(model.generate(prompt, max_new_tokens=new), expected)
        return held, sum(param.numel() for param in plain.parameters())

    held, whole = zip(*on_grid(job, transport=transport), strict=True)
    norms = 5 * 24  # the only parameters that both tensor ranks hold
    assert sum(held) == whole[0] + norms
