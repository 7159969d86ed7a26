"""`chunked_loss=True` trains unmodified models to the weights of one process."""

import copy
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise._activations.chunked_loss import ChunkedLoss
from tests import simulated
from tests.activations.logits import WIDTH, WORDS, Products, Tiny, batch, cross_entropy
from tests.engine.test_tensor_parallel import on_grid
from tests.params import families
from tests.params.checks import case
from tests.support import devices
from tests.support.checks import warnings
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_gradients, assert_same_weights, sgd, sharded

RARE = slice(40, None)  # words
_DECODER = families.FAMILIES["llama"][1] | {"num_hidden_layers": 1}
FAMILIES = {name: families.FAMILIES[name][:2] for name in ("gpt2", "bert", "t5", "bart", "mixtral")}
FAMILIES |= {
    "llama": (hf.LlamaForCausalLM, _DECODER),
    "gemma2": (hf.Gemma2ForCausalLM, _DECODER | {"head_dim": 8, "final_logit_softcapping": 0.3}),
    "cohere": (hf.CohereForCausalLM, _DECODER | {"logit_scale": 3.0}),
    "granite": (hf.GraniteForCausalLM, _DECODER | {"logits_scaling": 0.4}),
    "phi": (hf.PhiForCausalLM, _DECODER),  # with a bias
    "qwen3": (hf.Qwen3ForCausalLM, _DECODER | {"head_dim": 8, "tie_word_embeddings": True}),
    "mamba": families.FAMILIES["mamba"][:2],
}


def build(family):
    kind, options = FAMILIES[family]
    torch.manual_seed(0)
    return kind(kind.config_class(**options))


def own_loss(model, rank, step):
    ids, labels = batch(rank, step)
    torch.manual_seed(100 * step + rank)  # for dropout
    options = {"num_items_in_batch": 40} if step and not model.config.is_encoder_decoder else {}
    return model(input_ids=ids, labels=labels, **options).loss


def loop_loss(model, rank, step):
    ids, labels = batch(rank, step)
    torch.manual_seed(100 * step + rank)
    return cross_entropy(model(ids), labels)


def train(model, optimizer, loss_of, ranks):
    for step in range(2):
        for rank in ranks:
            (loss_of(model, rank, step) / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def compare(world, make, loss_of, stages=(1, 2, 3), prepare=None, built=False, **options):
    plain = make()
    train(plain, sgd(plain.parameters()), loss_of, range(world.data_size))
    for stage in stages:
        model = make()
        if prepare:
            prepare(model)
        with case(f"stage {stage}"), warnings() as said:
            _, optimizer = sharded(model, stage=stage, chunked_loss=True, bucket_mb=1, **options)
            train(model, optimizer, loss_of, [world.data_rank])
            assert_same_weights(model, plain, 3e-6)
            assert world.rank or any("chunked" in line for line in said) == built, said


@pytest.mark.parametrize("transport", ["lazy", "simulated"])
def test_thirteen_families(transport):
    def job(world):
        for at, family in enumerate(FAMILIES):
            in_turn = transport == "simulated" and not devices.simulating  # to save time
            stages = (1 + at % 3,) if in_turn else (1, 2, 3)
            with case(family):
                compare(world, lambda family=family: build(family), own_loss, stages)
        compare(world, seeded(Tiny), loop_loss)

    run_ranks(2, job, transport=transport)


def seeded(make, *args, **options):
    def seeded_make():
        torch.manual_seed(0)
        return make(*args, **options)

    return seeded_make


class Functional(Tiny):
    def __init__(self, product):
        super().__init__()
        self.head, self.product = None, product

    def forward(self, ids):
        return self.product(self.hidden(ids), self.embed.weight)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = (nn.Parameter(torch.randn(s) / 3) for s in [(2, WIDTH), (WORDS, 2)])

    def forward(self, states):
        return self.base(states) + 0.5 * (states @ self.down.T @ self.up.T)


class Checkpointed(Tiny):
    def forward(self, ids):
        return checkpoint(self.head, self.hidden(ids), use_reentrant=False)


def changed(change):
    model = Tiny()
    return change(model) or model


def with_lora(model, target):
    config = peft.LoraConfig(r=2, target_modules=[target], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model)


HEADS = {
    "tied": seeded(Tiny, tied=True),
    "frozen": seeded(changed, lambda model: model.head.requires_grad_(False) and None),
    "only the head": seeded(changed, lambda m: m.requires_grad_(False).head.requires_grad_() and 0),
    "linear": seeded(Functional, F.linear),
    "matmul": seeded(Functional, lambda states, weight: states @ weight.T),
    "peft": seeded(changed, lambda model: with_lora(model, "head")),
    "own adapter": seeded(changed, lambda model: setattr(model, "head", Adapted(model.head))),
    "normed": seeded(changed, lambda m: nn.utils.parametrizations.weight_norm(m.head) and None),
    "checkpointed": seeded(Checkpointed),
}


def twice(model, rank, step):
    loss = loop_loss(model, rank, step)
    torch.autograd.grad(loss, model.blocks[0].weight, retain_graph=True)
    return loss + 0 * torch.autograd.grad(loss, model.head.weight, retain_graph=True)[0].sum()


def two_passes(model, rank, step):
    (ids, labels), (other, _) = batch(rank, step), batch(rank, step + 5)
    first, second = model(ids), model(other)
    rows = range(1 + rank)  # ranks need not agree on what they do with the logits
    return cross_entropy(second, labels) + sum(cross_entropy(first[i], labels[i]) for i in rows)


def none_on_one_rank(model, rank, step):
    ids, labels = batch(rank, step)
    kept = (labels >= 0) & (rank == 0)
    return F.cross_entropy(model.head(model.hidden(ids)[kept]), labels[kept], reduction="sum") / 20


def edited_input(model, rank, step):
    """Torch allows it if the layer is frozen."""
    ids, labels = batch(rank, step)
    states = model.hidden(ids)
    logits = model.head(states)
    return states.mul_(0.1).square().mean() + cross_entropy(logits, labels)


def penalised(model, rank, step):
    loss = loop_loss(model, rank, step)
    grads = torch.autograd.grad(loss, [model.embed.weight, model.head.bias], create_graph=True)
    return loss + sum(grad.square().sum() for grad in grads)


@pytest.mark.parametrize("transport", ["shared", "simulated"])
def test_heads_and_loops(transport):
    def job(world):
        stages = (3,) if transport == "simulated" else (1, 2, 3)
        for name, make in HEADS.items():
            with case(name):
                compare(world, make, loop_loss, stages)
        for loss_of in twice, two_passes, none_on_one_rank, penalised:
            with case(loss_of.__name__):
                compare(world, HEADS["tied"], loss_of, stages, built=loss_of is penalised)
        compare(world, seeded(Tiny), two_passes, (1, 3))
        compare(world, HEADS["frozen"], edited_input, (3,))
        compare(world, seeded(Tiny), loop_loss, (2, 3), step_in_backward=True)
        compare(world, lambda: with_lora(build("llama"), "lm_head"), own_loss, (3,))

        plain, (model, _) = seeded(Tiny)(), sharded(seeded(Tiny)(), stage=3, chunked_loss=True)
        sum(loop_loss(plain, rank, 0) for rank in range(2)).backward()
        loss = loop_loss(model, world.rank, 0)
        loss.backward(retain_graph=True)
        loss.backward()
        assert_same_gradients(model, plain)
        with pytest.raises((RuntimeError, sw.ShardwiseError), match="second time"):
            loss.backward()

    run_ranks(2, job, transport=transport)


def test_the_layer_is_gathered_once_and_its_gradient_goes_straight_to_the_bucket():
    def job(world):
        model, _ = sharded(seeded(Tiny)(), stage=3, chunked_loss=True, bucket_mb=1)
        given = []
        with sw.gathered(model):
            node = torch.autograd.graph.get_gradient_edge(model.head.weight).node
        node.register_prehook(lambda grads: given.extend(grads))
        for reduction in "mean", "none":
            ids, labels = batch(world.rank)
            before = len(simulated.log)
            cross_entropy(model(ids), labels, reduction=reduction).sum().backward()
            collectives = len(simulated.log) - before
        plain, _ = sharded(seeded(Tiny)(), stage=3, bucket_mb=1)
        for _ in range(2):
            before = len(simulated.log)
            loop_loss(plain, world.rank, 0).backward()
        assert given == [None, None] and 0 < collectives <= len(simulated.log) - before

    run_ranks(2, job, transport="simulated")


@pytest.mark.parametrize("transport", ["shared", "simulated"])
def test_sixteen_bits_are_as_exact_as_without_chunks(transport):
    def gradients(world, dtype, autocast, chunked):
        model = seeded(Tiny)()
        model.head.bias.data[RARE] = -16  # without the loss scale, their gradients underflow
        options = {} if autocast else {"compute_dtype": dtype}
        sharded(model, stage=3, chunked_loss=chunked, bucket_mb=1, **options)
        ids, labels = batch(world.rank)
        with torch.autocast(world.device.type, dtype, enabled=autocast):
            logits = model(ids)
            assert logits.dtype == (dtype or torch.float32)
            loss = cross_entropy(logits if autocast else logits.float(), labels.clamp(max=39))
            loss = loss + 0.01 * logits.float().logsumexp(-1).mean()
        (loss * 2**15).backward()
        grads = [sw.full_grad(param).float() for param in (model.embed.weight, model.head.weight)]
        return [*grads, grads[1][RARE]]

    def job(world):
        exact = gradients(world, None, False, False)
        for dtype in torch.bfloat16, torch.float16:
            for autocast in False, True:
                plain, ours = (gradients(world, dtype, autocast, each) for each in (False, True))
                for want, theirs, mine in zip(exact, plain, ours, strict=True):
                    assert (mine - want).norm() < 2 * (theirs - want).norm(), (dtype, autocast)

    run_ranks(2, job, transport=transport)


def test_generation_compiled_blocks_and_copies():
    def compile_blocks(model):
        for block in model.blocks:
            block.compile(backend="aot_eager", fullgraph=True)

    def job(world):
        compare(world, seeded(Tiny), loop_loss, (3,), prepare=compile_blocks)
        compare(world, HEADS["linear"], loop_loss, (3,), prepare=compile_blocks)
        whole = {"prepare": lambda model: model.compile(backend="eager"), "built": True}
        compare(world, seeded(Tiny), loop_loss, (2,), **whole)
        model, _ = sharded(seeded(Tiny)(), stage=3, chunked_loss=True)
        ids, labels = batch(world.rank)
        compiled = torch.compile(cross_entropy, backend="aot_eager")
        torch.testing.assert_close(compiled(model(ids), labels), loop_loss(model, world.rank, 0))
        plain, (model, _) = build("llama"), sharded(build("llama"), stage=3, chunked_loss=True)
        ids, _ = batch(world.rank)
        with warnings() as said:
            generated = [each.generate(ids, max_new_tokens=3) for each in (model, plain)]
        assert torch.equal(*generated) and not said

        model, _ = sharded(seeded(Tiny)(), stage=1, chunked_loss=True)
        for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            torch.testing.assert_close(loop_loss(twin, 0, 0), loop_loss(seeded(Tiny)(), 0, 0))
        with warnings() as said:
            sharded(nn.Conv1d(2, 3, 1), chunked_loss=True)
        assert world.rank or "saves nothing" in said[0]

    run_ranks(2, job, transport="lazy")


def test_a_split_and_tied_vocabulary_at_stage_3():
    def job(world):
        compare(world, lambda: build("qwen3"), own_loss, (3,), prepare=sw.tensor_parallel)

    on_grid(job, transport="lazy")


def test_what_it_tells_the_budget():
    def job(_world):
        model, (ids, labels) = seeded(Tiny)(), batch(0)
        loss = ChunkedLoss(model, required=False)
        loss.chunk_bytes = 2 * 4 * WORDS
        with Products() as products:
            cross_entropy(model(ids), labels).backward()
        assert products.most_rows == 2 and not loss.was_built
        assert loss.logits_bytes == 4 * WORDS * ids.numel()
        model(ids).std()
        assert loss.was_built
        loss.remove()
        assert type(model(ids)) is torch.Tensor
        with FakeTensorMode():
            model, ids = Tiny(), torch.zeros(3, 11, dtype=torch.int64)
            loss = ChunkedLoss(model, required=False)
            logits = model(ids)
            (cross_entropy(logits, ids) + logits.tanh().logsumexp(-1).sum()).backward()
            assert model.head.weight.grad.shape == (WORDS, WIDTH) and not loss.was_built

    run_ranks(1, job)
