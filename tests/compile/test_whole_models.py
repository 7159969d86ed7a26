"""Compiled code that reaches beyond one unit trains correctly, or says what to do instead."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import shardwise as sw
from tests.compile.models import (
    Block,
    Counting,
    Stack,
    assert_trained_like,
    in_place,
    no_more_compiling,
)
from tests.params import families
from tests.params.checks import all_sharded, case, refused
from tests.support.ranks import run_ranks
from tests.support.training import INPUTS, one_process, sgd, sharded, train

pytestmark = pytest.mark.filterwarnings("ignore:Using `torch.compile.module.` when there are")


class Borrowing(Stack):
    """Reads a block's weights away from the block."""

    def forward(self, inputs):
        up = self.blocks[1].up
        extra = F.linear(inputs, up.weight) @ up.weight.data + (inputs @ up.weight.T)[:, :INPUTS]
        return super().forward(inputs + extra)


class Lending(Block):
    """Is not compiled itself, and passes a view of a weight to a function that is."""

    product = staticmethod(torch.compile(lambda left, right: left @ right, backend="aot_eager"))

    def forward(self, hidden):
        return self.down(self.product(hidden, self.up.weight.T) + self.up.bias)


def test_the_whole_model():
    def job(world):
        for stage, make, options in [
            (2, Stack, {"fullgraph": True}),
            (3, Stack, {}),
            (3, Borrowing, {}),
            (3, lambda: Stack(Lending), {"disable": True}),
        ]:
            with case((stage, make)):
                model, optimizer = sharded(make(), stage=stage)
                compiled = torch.compile(model, backend=Counting(), **options)
                train(compiled, optimizer, [world.rank], steps=1)
                with no_more_compiling():
                    train(compiled, optimizer, [world.rank], steps=2, first_step=1)
                assert_trained_like(model, one_process(world.size, make_model=make))

    run_ranks(2, job, transport="lazy", timeout=300)


def test_one_graph_over_several_units_is_refused_and_the_remedies_work():
    def job(world):
        plain = one_process(world.size, make_model=Stack)
        model, optimizer = sharded(Stack())
        with refused("Compile each block"):
            train(torch.compile(model, backend=Counting(), fullgraph=True), optimizer, [world.rank])
        assert all_sharded(model)
        in_place(model.blocks, backend=Counting(), fullgraph=True)
        assert_trained_like(train(model, optimizer, [world.rank]), plain)

        model, optimizer = sharded(Stack(), units=Stack)
        train(torch.compile(model, backend=Counting(), fullgraph=True), optimizer, [world.rank])
        assert_trained_like(model, plain)

    run_ranks(2, job, timeout=300)


def test_a_compiled_training_step():
    def job(world):
        model, optimizer = sharded(Stack())
        backend = Counting()
        torch.compile(train, backend=backend)(model, optimizer, [world.rank], steps=2)
        assert backend.graphs
        assert_trained_like(model, one_process(world.size, steps=2, make_model=Stack))

    run_ranks(2, job, timeout=300)


def test_tensor_parallelism():
    def job(_rank):
        sw.init(tensor_parallel=2, device="cpu")
        for stage, whole in (3, False), (2, True):
            with case((stage, whole)):
                model = Stack()
                sw.tensor_parallel(model, example_inputs=torch.ones(7, INPUTS))
                _, optimizer = sharded(model, stage=stage)
                with refused("split for tensor or context parallelism"):
                    strict = torch.compile(model.blocks[0], backend=Counting(), fullgraph=True)
                    strict(torch.ones(7, INPUTS))
                if whole:
                    model = torch.compile(model, backend=Counting())
                else:
                    in_place(model.blocks, backend=Counting())
                train(model, optimizer, [0], steps=1)
                with no_more_compiling():
                    train(model, optimizer, [0], steps=2, first_step=1)
                assert_trained_like(model, one_process(1, make_model=Stack))

    run_ranks(2, job, transport=None, timeout=300)


def test_hugging_face_blocks():
    def build(family):
        quiet = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        return families.build(family, use_cache=False, **quiet if family == "gpt2" else {})

    def check(world, family, blocks):
        model, plain, backend = build(family), build(family), Counting()
        optimizer = sw.shard(model, sgd(model.parameters()))
        in_place(model.get_submodule(blocks), backend=backend, fullgraph=True)
        plain_optimizer = sgd(plain.parameters())
        for stance in contextlib.nullcontext, no_more_compiling:
            with stance():
                families.train(family, model, optimizer, [world.data_rank], steps=1)
            families.train(family, plain, plain_optimizer, range(world.data_size), steps=1)
        assert backend.graphs == 1
        assert_trained_like(model, plain)

    def job(world):
        for family, blocks in ("gpt2", "transformer.h"), ("llama", "model.layers"):
            with case(family):
                check(world, family, blocks)

    run_ranks(2, job, transport="gloo", timeout=300)
