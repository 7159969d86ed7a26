"""Ordinary habits of models and loops are right or loud under context parallelism."""

import contextlib
import copy
import signal
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwise as sw
from shardwise._comm.world import current_mesh
from shardwise._tensor.rules import elementwise
from shardwise._tensor.tensor import in_context, whole_of
from shardwise.compat.apex import DistributedFusedAdam
from tests.params import quantised
from tests.support.checks import warnings
from tests.support.sampling import EVERYTHING
from tests.tensor.context_cases import (
    assert_same_weights,
    batch,
    build,
    loss_of,
    on_ranks,
    sgd,
    train_beside,
)
from tests.tensor.context_twins import Conditioned, close, twins, values
from tests.tensor.context_twins import sampled as sampled

BLOOM = transformers.BloomForCausalLM  # imported once, and not in every rank


def own_loss(model, tokens):
    scores, latent = model(tokens)
    return F.cross_entropy(scores, tokens[:, 0].argmax(-1)) + latent.square().mean()


def accumulates_a_pooled_loss(stage, world):
    """With batch statistics over the sequence."""
    model, plain = twins(Conditioned(nn.BatchNorm1d(4)))
    optimizer, theirs = sw.shard(model, sgd(model), stage=stage), sgd(plain)
    own = copy.deepcopy(plain)
    for micro in range(3):
        with optimizer.no_sync() if micro == 1 and stage < 3 else contextlib.nullcontext():
            own_loss(model, values(10 * micro + world.data_rank)).backward()
        own(values(10 * micro + world.data_rank))
        for rank in range(world.data_size):
            (own_loss(plain, values(10 * micro + rank)) / world.data_size).backward()
    close(list(model.buffers()), list(own.buffers()))
    optimizer.step(), theirs.step()
    assert_same_weights(model, plain)


def drops_out(world):
    """Whatever their own seeds, ranks draw alike for whole tensors, and apart for their tokens."""

    class Dropping(nn.Linear):
        def forward(self, tokens):
            return F.dropout(tokens), F.dropout(torch.ones(64, device=tokens.device))

    model = nn.Sequential(Dropping(1, 1))
    sw.context_parallel(model)
    for most in 0, elementwise._MOST_DRAWS:
        torch.manual_seed(world.rank)
        with mock.patch.object(elementwise, "_MOST_DRAWS", most):
            draws = [model(torch.ones(1, 8, 32)) for _ in range(2)]
        exchange = partial(current_mesh().context().all_gather_object, "test")
        tokens, whole = draws[0]
        assert len(exchange(str(tokens.local_tensor.tolist())).distinct) == world.context_size
        assert len(exchange(str(whole.tolist())).distinct) == 1
        assert not tokens.local_tensor.equal(draws[1][0].local_tensor)


def repeats_its_dropout(world):
    """In the model's own checkpoints, also where each rank draws by itself."""
    results = []
    for how in None, {"use_reentrant": False}, {"use_reentrant": True}:
        model = build("gpt2", resid_pdrop=0.3, embd_pdrop=0.3, attn_pdrop=0.3)
        if how:
            model.gradient_checkpointing_enable(how)
        sw.context_parallel(model)
        sw.shard(model, sgd(model), stage=3)
        torch.manual_seed(world.data_rank)
        with mock.patch.object(elementwise, "_MOST_DRAWS", 0):
            loss_of(model, batch("gpt2", world.data_rank) | {"use_cache": False}).backward()
        results.append([sw.full_grad(each) for each in model.parameters()])
    close(results[1:], results[:1] * 2)


def scales_the_loss(world):
    """One rank's overflow makes all skip the step."""
    model, plain = twins(build("llama"))
    optimizer = sw.shard(model, sgd(model), stage=2, compute_dtype=torch.float16)
    scaler, before = sw.GradScaler(world.device.type, init_scale=256), copy.deepcopy(plain)
    for factor in torch.inf if world.rank == 1 else 1, 1:
        hook = model.model.norm.weight.register_hook(lambda grad, by=factor: grad * by)
        scaler.scale(loss_of(model, batch("llama", world.data_rank))).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad(), hook.remove()
    assert scaler.get_scale() == 128
    for rank in range(world.data_size):
        (loss_of(plain, batch("llama", rank)) / world.data_size).backward()
    sgd(plain).step()
    states = sw.full_state_dict(model), plain.state_dict(), before.state_dict()
    ours, theirs, start = (torch.cat([t.flatten().cpu() for t in s.values()]) for s in states)
    assert (ours - theirs).norm() < 0.02 * (theirs - start).norm()


def refuses_a_group_without_the_context_ranks(world):
    model, _ = twins(Conditioned())
    ranks = [list(range(first, world.size, 2)) for first in (0, 1)]
    data = [dist.new_group(each) for each in ranks][world.context_rank]
    with pytest.raises(sw.ShardwiseError, match="ranks of a context group"):
        DistributedFusedAdam(model.parameters(), process_group=data)
    if world.device.type == "cpu":
        wrapped = DistributedDataParallel(model, process_group=data)
        with pytest.raises(sw.ShardwiseError, match="ranks of a context group"):
            sw.shard(wrapped, sgd(model), stage=1)
    with warnings() as said:
        sw.ShardedOptimizer(
            Conditioned().parameters(), torch.optim.SGD, stage=1, average_gradients=False
        )
    assert not world.is_main or "over all ranks" in said[0]


def stops_together(world):
    model, _ = twins(Conditioned())
    optimizer, answers = sw.shard(model, sgd(model), stage=3), []
    for step in range(4):
        if (step, world.rank) == (2, world.size - 1):
            signal.raise_signal(signal.SIGTERM)
        own_loss(model, values(world.data_rank)).backward()
        optimizer.step()
        answers.append(sw.should_stop())
    assert answers == [False, False, True, True]


def test_loops_with_data_parallelism():
    checks = [partial(accumulates_a_pooled_loss, stage) for stage in (2, 1, 3)]
    checks = checks if EVERYTHING else checks[:1]
    checks += [
        drops_out,
        scales_the_loss,
        stops_together,
        refuses_a_group_without_the_context_ranks,
    ]
    on_ranks(4, checks, context_parallel=2)


def continues_from_its_own_cache(world):
    ids, results = batch("llama", 0)["input_ids"], []
    for each in twins(build("llama").eval()):
        with torch.no_grad():
            cache = each(ids[:, :7]).past_key_values
            results.append(whole_of(each(ids[:, 7:], past_key_values=cache).logits))
    close(*results)


def reads_outputs_on_the_host(world):
    ids = batch("llama", 0)["input_ids"]
    close(*(each(ids).logits.detach().cpu().numpy() for each in twins(build("llama"))))


def keeps_blooms_gelu_split(world):
    plain = BLOOM(transformers.BloomConfig(vocab_size=53, hidden_size=16, n_layer=1, n_head=2))
    model = copy.deepcopy(plain)
    assert not sw.context_parallel(model).gathers
    train_beside(world, model, sw.shard(model, sgd(model)), plain, [partial(batch, "llama")])


def test_models_on_two_ranks():
    checks = [repeats_its_dropout, continues_from_its_own_cache, keeps_blooms_gelu_split]
    on_ranks(2, [*checks, reads_outputs_on_the_host], context_parallel=2)


def trains_over_4_bits(folder, adapts_first, world):
    plain = quantised.moved(quantised.adapted(quantised.load(folder, "nf4")), world.device)
    model = quantised.load_sharded(folder, "nf4")
    model = quantised.adapted(model) if adapts_first else model
    assert not sw.context_parallel(model).gathers
    model = model if adapts_first else quantised.adapted(model)
    quantised.train(plain, quantised.sgd(plain), [0])
    with warnings() as said:
        quantised.train(model, sw.shard(model, quantised.sgd(model), stage=3), [0])
    quantised.assert_same_state(model, plain)
    assert "gathers" not in str(said)


def test_adapters_over_a_quantised_base(tmp_path):
    folder = quantised.save_base(tmp_path, layers=1)
    checks = [partial(trains_over_4_bits, folder, each) for each in (True, False)]
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes compiles on unknown devices
        on_ranks(2, checks if EVERYTHING else checks[:1], context_parallel=2)


def compiles(part, stage, world):
    model, plain = twins(build("llama", num_hidden_layers=1))
    optimizer = sw.shard(model, sgd(model), stage=stage)
    model.get_submodule(part).compile(backend="aot_eager" if EVERYTHING else "eager")
    train_beside(world, model, optimizer, plain, [partial(batch, "llama")] * 2)
    assert in_context(model(**batch("llama", 0)).logits)


def refuses_one_graph(world):
    model, _ = twins(build("llama", num_hidden_layers=1))
    torch.compiler.reset()
    model.model.layers[0].compile(backend="eager", fullgraph=True)
    with pytest.raises(sw.ShardwiseError, match="Leave out fullgraph"):
        loss_of(model, batch("llama", 0))


def test_compiled_modules_are_right_or_loud():
    cases = [("model.layers.0", 3), ("model.layers.0.mlp", 2), ("", 2), ("model", 3)]
    checks = [partial(compiles, *each) for each in (cases if EVERYTHING else cases[:1])]
    on_ranks(2, [*checks, refuses_one_graph], context_parallel=2)
