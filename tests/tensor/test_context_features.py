"""Context parallelism with the rest of Shardwise, what it costs, and what a user gets to see.

SHARDWISE_ALL_CASES=1 runs more families and combinations.
"""

import contextlib
import copy
import gc
import logging
import pickle
import weakref
from functools import partial
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import shardwise as sw
from shardwise._activations.logits import tensor as stand_in
from shardwise._comm.world import current_mesh
from shardwise._log import logger
from shardwise._tensor.tensor import in_context, whole_of
from tests.support import devices
from tests.support.sampling import EVERYTHING
from tests.tensor.attention_cases import counting_saved
from tests.tensor.context_cases import (
    FAMILIES,
    WORDS,
    assert_same_weights,
    batch,
    build,
    loss_of,
    on_ranks,
    sgd,
    split,
    train_beside,
    trains_alike,
)

close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)
ONE_STEP = [(11, "padded")]


def pair(world, family="llama", **options):
    plain = build(family, **options)
    model = copy.deepcopy(plain)
    split(model, world, family)
    return model, plain


def logged():
    return mock.patch.object(logger, "warning", spec=logging.Logger.warning)


# With other features.


def saves_activations(world):
    with logged() as warning:
        trains_alike(world, "llama", stage=3, chunked_loss=True, recompute=True)
        trains_alike(world, "gpt2", ONE_STEP, stage=2, chunked_loss=True)
    assert "logits" not in str(warning.call_args_list)
    trains_alike(world, "t5", ONE_STEP, stage=1, recompute=True)

    def own_loss(model, inputs):
        logits, labels = model(inputs["input_ids"]).logits, inputs["input_ids"][:, 1:]
        shifted = logits[:, :-1].contiguous().div_(2)
        chosen = logits[:, :-1].log_softmax(-1).gather(-1, labels[..., None])
        return F.cross_entropy(shifted.view(-1, WORDS), labels.flatten()) - chosen.mean()

    model, plain = pair(world)
    optimizer = sw.shard(model, sgd(model), stage=2, chunked_loss=True)
    with mock.patch.object(stand_in, "_build", side_effect=AssertionError("built")):
        train_beside(world, model, optimizer, plain, [partial(batch, "llama")], own_loss)


def keeps_a_memory_limit(world):
    limit, batches = 1 << 33, [partial(batch, "llama", length=151, kind="full")]
    for _ in range(4):  # what a batch needs also depends on the limit
        model, plain = pair(world, num_hidden_layers=4)
        optimizer = sw.shard(model, sgd(model), stage=3, memory=limit)
        train_beside(world, model, optimizer, plain, batches)
        if optimizer.stats()["recomputed_blocks"]:
            return
        needed = optimizer.stats()["expected_peak_bytes"]
        limit = int(0.8 * max(current_mesh().all.all_gather_object("test", needed)))
    pytest.fail("no limit made it recompute")


def never_waits(world):
    model, inputs = pair(world, "encoder")[0], batch("encoder", 0)
    optimizer = sw.shard(model, sgd(model), stage=3)
    for step in range(3):
        with devices.refusing_waits() if step == 2 else contextlib.nullcontext():
            loss_of(model, inputs).backward()
            optimizer.step()


def checkpoints_itself(family, reentrant, stage, world):
    def make():
        model = build(family)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    trains_alike(world, family, ONE_STEP, make, stage=stage)


def trains_adapters(world):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    plain = build("llama")
    plain.gradient_checkpointing_enable()
    model = copy.deepcopy(plain)
    sw.context_parallel(model)  # the wrapper calls `forward` and not the model
    pairs = []
    for each in model, plain:
        torch.manual_seed(0)
        pairs.append(peft.get_peft_model(each, config))
    optimizer = sw.shard(pairs[0], sgd(pairs[0]), stage=3)
    train_beside(world, pairs[0], optimizer, pairs[1], [partial(batch, "llama")])
    assert in_context(pairs[0](**batch("llama", 0)).logits)


def starts_sharded_and_clips(world):
    with sw.sharded_init():
        model = build("llama")
    plain = build("llama")
    with sw.gathered(model):
        plain.load_state_dict(model.state_dict())
    sw.context_parallel(model)
    if world.tensor_size > 1:  # in either order
        sw.tensor_parallel(model)
    optimizer = sw.shard(model, sgd(model), stage=3)
    train_beside(world, model, optimizer, plain, [partial(batch, "llama")] * 2, clip=0.1)


def computes_in_16_bits(world):
    for options in {"compute_dtype": torch.bfloat16, "chunked_loss": True}, {}:
        model, plain = pair(world)
        optimizer = sw.shard(model, sgd(model), stage=2, **options)
        with torch.autocast(world.device.type, torch.bfloat16, enabled=not options):
            loss = loss_of(model, batch("llama", 0))
        loss.backward()
        loss_of(plain, batch("llama", 0)).backward()
        ours = torch.cat([sw.full_grad(each).flatten().float() for each in model.parameters()])
        theirs = torch.cat([each.grad.flatten() for each in plain.parameters()])
        assert (ours - theirs).norm() < 0.02 * theirs.norm()
        optimizer.step()


def runs_experts(implementation, world):
    make = partial(build, "mixtral", experts_implementation=implementation, intermediate_size=48)
    report = trains_alike(world, "mixtral", [(11, "padded"), (2, "full")], make, stage=3)
    assert not report.gathers


def writes_gradients_into_the_bucket(world):
    make = partial(build, "llama", vocab_size=11_000, tie_word_embeddings=True)
    trains_alike(world, "llama", ONE_STEP, make, stage=2)


def weighs_by_tokens(world):
    model, plain = pair(world)
    optimizer, theirs = sw.shard(model, sgd(model), stage=2), sgd(plain)
    batches = [batch("llama", rank, 6 + 5 * rank) for rank in range(world.data_size)]
    counts = [(each["labels"][:, 1:] != -100).sum() for each in batches]
    total = sum(loss_of(plain, each) * n for each, n in zip(batches, counts, strict=True))
    (total / sum(counts)).backward()
    sw.weighted(loss_of(model, batches[world.data_rank]), counts[world.data_rank]).backward()
    optimizer.step()
    theirs.step()
    assert_same_weights(model, plain)
    first = next(iter(sw.Sampler(range(40), 2)))
    assert len(current_mesh().context().all_gather_object("test", first).distinct) == 1
    assert not sw.should_stop()


def test_composes_on_two_ranks():
    checks = [
        saves_activations,
        never_waits,
        keeps_a_memory_limit,
        trains_adapters,
        starts_sharded_and_clips,
    ]
    if EVERYTHING:
        checks += [computes_in_16_bits, writes_gradients_into_the_bucket]
        families = [each for each in FAMILIES if each != "encoder"]
        for how in (True, 3), (False, 3), (False, 1):
            checks += [partial(checkpoints_itself, each, *how) for each in families]
        options = {"shapes": ONE_STEP, "recompute": True, "chunked_loss": True, "stage": 3}
        checks += [partial(trains_alike, family=each, **options) for each in FAMILIES]
    on_ranks(2, checks, context_parallel=2)


def test_every_implementation_of_experts_stays_split():
    checks = [partial(runs_experts, each) for each in ("eager", "batched_mm", "grouped_mm")]
    on_ranks(3, checks if EVERYTHING else checks[-1:], context_parallel=3)


def test_composes_with_tensor_parallelism():
    checks = [lambda w: trains_alike(w, "llama", ONE_STEP, chunked_loss=True, recompute=True)]
    if EVERYTHING:
        checks += [starts_sharded_and_clips, keeps_the_logits_split]
        checks += [keeps_a_memory_limit, computes_in_16_bits, generates]
        checks += [partial(checkpoints_itself, "llama", each, 3) for each in (True, False)]
    on_ranks(4, checks, context_parallel=2, tensor_parallel=2)


def test_resumes_on_another_layout(tmp_path):
    def save(world):
        weighs_by_tokens(world)
        model, plain = pair(world)
        optimizer = sw.shard(model, sgd(model), stage=3)
        train_beside(world, model, optimizer, plain, [partial(batch, "llama")])
        torch.manual_seed(100 + world.data_rank)
        sw.save(tmp_path / "step", model, optimizer)
        if world.is_main:
            torch.save(plain.state_dict(), tmp_path / "plain")

    def load(world):
        model, plain = pair(world)
        torch.manual_seed(world.data_rank)
        sw.load(tmp_path / "step", model, sw.shard(model, sgd(model), stage=1))
        assert torch.initial_seed() == 100 + world.data_rank
        plain.load_state_dict(torch.load(tmp_path / "plain"))
        assert_same_weights(model, plain)

    on_ranks(4, [save], context_parallel=2)
    on_ranks(2, [load])


# What it costs.


def saves_its_share(family, limit, lengths, world):
    model, plain = pair(world, family)
    for length in lengths:
        inputs, sizes = batch(family, 0, length, "full"), []
        for each in model, plain:
            with counting_saved(each) as saved:
                loss = loss_of(each, inputs)
            sizes.append(sum(saved.values()))
            del loss
        if EVERYTHING and world.is_main:
            print(f"{family}, {length} tokens, {world.size} ranks: {sizes[0] / sizes[1]:.3f}")
        assert sizes[0] <= limit * sizes[1], (family, length, sizes[0] / sizes[1])


@pytest.mark.parametrize(("size", "limit"), [(4, 0.3), (2, 0.55)])
def test_a_rank_saves_its_share_for_backward(size, limit):
    families = [each for each in FAMILIES if each != "vit"] if EVERYTHING else ["llama"]
    checks = [partial(saves_its_share, each, limit, (48, 480)) for each in families]
    if size == 2 and not EVERYTHING:  # these come closest to the limit
        checks += [partial(saves_its_share, each, limit, [48]) for each in ("mamba", "encoder")]
    on_ranks(size, checks, context_parallel=size)


def keeps_the_logits_split(world):
    """Nor is there a collective for any weight."""
    traffic = []
    for words in WORDS, 20 * WORDS:
        model, plain = pair(world, vocab_size=words)
        sw.shard(model, sgd(model), stage=2)
        group, inputs = current_mesh().context(), batch("llama", 0)
        before = group.collectives, group.bytes_sent
        output = model(**inputs)
        own = F.cross_entropy(
            output.logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()
        )
        (output.loss + own).backward()
        traffic.append((group.collectives - before[0], group.bytes_sent - before[1]))
    assert traffic[0] == traffic[1]
    assert world.tensor_size > 1 or traffic[0][0] <= 2 * 4 + 2 * 2  # attention, and two losses
    logits = plain(**inputs).logits
    close([own, output.logits.argmax(-1).tolist()], [output.loss, logits.argmax(-1).tolist()])
    close([output.logits, pickle.loads(pickle.dumps(output.logits))], [logits] * 2)


# What a user sees.


def keeps_documents_apart(world):
    model, _ = pair(world)
    inputs, outputs = batch("llama", 0, 13, "packed"), []
    for _ in range(2):
        outputs.append(whole_of(model(**inputs).logits))
        inputs["input_ids"][:, 1] = inputs["input_ids"][:, 1] % 50 + 1
    assert outputs[0][:, 4:].equal(outputs[1][:, 4:])
    assert not outputs[0][:, 3].equal(outputs[1][:, 3])


def generates(world):
    for family, cache in ("llama", True), ("llama", False), ("t5", True), ("mamba", True):
        if family != "llama" and not EVERYTHING:
            continue
        model, plain = pair(world, family)
        sw.shard(model, sgd(model), stage=3)
        prompt, options = (
            batch(family, 0, 5)["input_ids"],
            {"max_new_tokens": 3, "use_cache": cache},
        )
        assert model.generate(prompt, **options).equal(plain.generate(prompt, **options))


def gives_true_gradients(world):
    """To inputs, hooks and `autograd.grad`, and to parameters that no engine has."""
    model, plain = pair(world, auto=transformers.AutoModel)
    results = []
    for each in model, plain:
        torch.manual_seed(1)
        head, seen = nn.Linear(24, 3), []
        embeddings = torch.randn(2, 7, 24, requires_grad=True)
        output = each(inputs_embeds=embeddings, output_hidden_states=True)
        output.hidden_states[1].retain_grad()
        output.last_hidden_state.register_hook(
            lambda grad, seen=seen: seen.append(grad) or 2 * grad
        )
        loss = head(output.last_hidden_state).square().mean()
        asked = torch.autograd.grad(loss, [each.norm.weight], retain_graph=True)
        loss.backward()
        grads = [param.grad for param in (*each.parameters(), *head.parameters())]
        results.append([embeddings.grad, output.hidden_states[1].grad, seen, asked, grads])
    close(*results)
    sw.shard(model, sgd(model), stage=2)
    ids = batch("llama", 0)["input_ids"]
    losses = [(each(ids).last_hidden_state.sum(), each.norm.weight) for each in (model, plain)]
    close(*(torch.autograd.grad(*each) for each in losses))


class Tagger(nn.Module):
    """Token ids with the sequence first, and attention of its own."""

    def __init__(self):
        super().__init__()
        self.embedding, self.qkv, self.head = nn.Embedding(9, 8), nn.Linear(8, 24), nn.Linear(8, 9)

    def forward(self, ids):
        query, key, value = self.qkv(self.embedding(ids)).transpose(0, 1).chunk(3, -1)
        return self.head(((query @ key.mT).softmax(-1) @ value).transpose(0, 1))


def finds_the_sequence(world):
    report = sw.context_parallel(Tagger(), example_inputs=torch.ones(3, 5, dtype=torch.int64))
    assert report.cuts == {"embedding": 0} and "along 0 in the input of embedding" in str(report)
    model = Tagger()
    assert "not counted" in str(sw.context_parallel(model))
    copied = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    assert copied(torch.ones(7, 2, dtype=torch.int64)).sharding.dim == 0
    assert not in_context(model.embedding(torch.ones(7, 2, dtype=torch.int64)))
    gc.disable()
    model(torch.ones(7, 2, dtype=torch.int64)).sum().backward()
    reference = weakref.ref(model.head.weight)
    del model
    assert reference() is None
    gc.enable()


def classifies_sequences(world):
    def loss(model, inputs):
        return model(**inputs | {"labels": inputs["input_ids"][:, 0] % 2}).loss

    for family in ("llama", "bert") if EVERYTHING else ["llama"]:
        model, plain = pair(world, family, auto=transformers.AutoModelForSequenceClassification)
        optimizer = sw.shard(model, sgd(model), stage=3)
        train_beside(world, model, optimizer, plain, [partial(batch, family)], loss)


def is_loud(world):
    def layers():
        return nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    with pytest.raises(sw.ShardwiseError, match="found no sequence in Sequential"):
        sw.context_parallel(layers(), example_inputs=torch.ones(3, 4))
    sw.context_parallel(model := layers())
    with pytest.raises(sw.ShardwiseError, match="found no sequence in Sequential"):
        model(torch.ones(3, 4))
    with logged() as warning:
        sw.shard(model := layers(), sgd(model))
    assert not world.is_main or "context_parallel(model)" in warning.call_args[0][0]
    model, _ = pair(world)
    with pytest.raises(sw.DivergenceError, match="context-parallel group must be fed the same"):
        for _ in range(4):  # an accelerator's values are compared later
            output = model(**batch("llama", world.rank))
    if world.device.type == "cpu":
        output = model(**batch("llama", 0))
        with pytest.raises(sw.DivergenceError, match="the loss's targets"):
            F.cross_entropy(output.logits.mT, batch("llama", world.rank)["labels"])


def test_what_a_user_sees():
    checks = [keeps_the_logits_split, keeps_documents_apart, generates, gives_true_gradients]
    on_ranks(2, [*checks, finds_the_sequence, classifies_sequences, is_loud], context_parallel=2)
