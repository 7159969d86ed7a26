"""Compiled blocks train like plain ones, from one graph, within the memory of their stage."""

import contextlib
import functools
import io
import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise._comm.group import Group
from shardwise._grads import cpu_direct
from tests.compile.models import (
    Block,
    Counting,
    Stack,
    assert_trained_like,
    forward_only,
    in_place,
    no_more_compiling,
    stock_block,
    wrapped,
)
from tests.params.checks import all_sharded, case
from tests.params.test_costs import BLOCK_BYTES, WIDTH, Tower, WholeBuffers, step
from tests.support.ranks import run_ranks
from tests.support.training import batch, one_process, sgd, sharded, train

EXAMPLE = Path(__file__).parents[2] / "examples" / "compiled.py"


def train_without_recompiling(model, optimizer, world):
    train(model, optimizer, [world.rank], steps=1)
    with no_more_compiling():
        train(model, optimizer, [world.rank], steps=2, first_step=1)


@pytest.mark.parametrize(
    ("transport", "compile_", "make_block"),
    [("shared", in_place, Block), ("gloo", wrapped, stock_block), ("lazy", forward_only, Block)],
)
def test_more_blocks_than_the_recompile_limit_share_one_graph(transport, compile_, make_block):
    make = functools.partial(Stack, make_block, torch._dynamo.config.recompile_limit + 1)

    def job(world):
        cpu_direct.SMALLEST_WEIGHT = 1  # so that the layers have those hooks too
        backend, plain = Counting(), one_process(world.size, make_model=make)
        for stage, before_shard in (1, True), (2, False), (3, True), (3, False):
            with case((stage, before_shard)):
                model = make()
                if before_shard:
                    compile_(model.blocks, backend=backend, fullgraph=True)
                _, optimizer = sharded(model, stage=stage)
                if not before_shard:
                    compile_(model.blocks, backend=backend, fullgraph=True)
                train_without_recompiling(model, optimizer, world)
                assert backend.graphs == (2 if stage == 3 else 1)  # its parameters' class differs
                assert_trained_like(model, plain)

    run_ranks(2, job, transport=transport, timeout=300)


class Viewing(Block):
    def forward(self, hidden):
        hidden = hidden @ self.up.weight.T + self.up.bias.view(1, -1)
        return self.down(hidden.tanh()) * self.down.bias.detach()[None]


class Clamping(Block):
    def forward(self, hidden):
        self.up.weight.data.clamp_(-0.1, 0.1)
        return super().forward(hidden)


class Recomputing(Block):
    def forward(self, hidden):
        return checkpoint(super().forward, hidden, use_reentrant=False)


def tied_and_frozen():
    model = Stack(depth=3)
    model.blocks[2].up.weight = model.blocks[0].up.weight
    model.blocks[1].down.requires_grad_(False)
    return model


HABITS = {
    "checkpoint": lambda: Stack(run=functools.partial(checkpoint, use_reentrant=False)),
    "reentrant": lambda: Stack(run=functools.partial(checkpoint, use_reentrant=True)),
    "tied and frozen": tied_and_frozen,
    "checkpoint inside": lambda: Stack(Recomputing),
    "views of weights": lambda: Stack(Viewing),
    "a write in forward": lambda: Stack(Clamping),
}


def test_habits_and_evaluation_between_steps():
    def job(world):
        backend = Counting()
        for name, make in HABITS.items():
            with case(name):
                model, optimizer = sharded(make())
                in_place(model.blocks, backend=backend, fullgraph=True)
                plain = make()
                plain_optimizer = sgd(plain.parameters())
                for number in range(3):
                    with no_more_compiling() if number else contextlib.nullcontext():
                        train(model.train(), optimizer, [world.rank], 1, number)
                        train(plain, plain_optimizer, range(world.size), 1, number)
                        with torch.no_grad():
                            inputs = batch(world.rank)[0]
                            torch.testing.assert_close(model.eval()(inputs), plain(inputs))
                assert all_sharded(model)
                assert_trained_like(model, plain)

    run_ranks(2, job, transport="lazy", timeout=300)


class Assigning(Block):
    def forward(self, hidden):
        self.down.weight.data = self.down.weight.data.clamp(-0.1, 0.1)
        return super().forward(hidden)


def test_an_assignment_to_data_is_kept():
    def job(world):
        make = functools.partial(Stack, Assigning)
        for backend in "eager", "aot_eager":  # only the second counts it as a write
            with case(backend):
                model, optimizer = sharded(make(), bucket_mb=1)
                in_place(model.blocks, backend=backend, fullgraph=True)
                train(model, optimizer, [world.rank])
                assert_trained_like(model, one_process(world.size, make_model=make))

    run_ranks(2, job, timeout=300)


class ClampingRounded(Block):
    """Clamps the 16-bit values, as compiled code does. Eager `clamp_` also runs on the master."""

    def forward(self, hidden):
        self.up.weight.data.copy_(self.up.weight.data.clamp(-0.1, 0.1))
        return super().forward(hidden)


def test_compute_dtype_gives_the_bits_of_uncompiled_blocks():
    def job(world):
        cases = (2, Clamping, ClampingRounded), (3, stock_block, stock_block)
        for stage, make_block, make_eager_block in cases:
            with case(stage):
                options, backend = {"stage": stage, "compute_dtype": torch.bfloat16}, Counting()
                eager = train(*sharded(Stack(make_eager_block), **options), [world.rank])
                model, optimizer = sharded(Stack(make_block), **options)
                wrapped(model.blocks, backend=backend, fullgraph=True)
                train_without_recompiling(model, optimizer, world)
                assert backend.graphs == 1
                assert_trained_like(model, sw.full_state_dict(eager), tolerance=0)

    run_ranks(2, job, timeout=300)


def test_weights_are_freed_after_forward_and_move_in_the_same_order():
    def job(_world):
        buffers, labels, orders = WholeBuffers(), [], []

        def recording(collective):
            def record(group, label, *args, **kwargs):
                labels.append(label.partition(" [")[0])  # without its serial number
                return collective(group, label, *args, **kwargs)

            return record

        Group.all_gather = recording(Group.all_gather)
        Group.reduce_scatter = recording(Group.reduce_scatter)
        for compiled in False, True:
            model = Tower(12)
            optimizer = sw.shard(model, sgd(model.parameters()))
            if compiled:
                wrapped(model.blocks, backend=Counting(), fullgraph=True)
            step(model, optimizer)
            labels.clear()
            buffers.peak = 0
            output = model(torch.randn(3, WIDTH, requires_grad=True))
            assert BLOCK_BYTES < buffers.alive < 4 * BLOCK_BYTES
            output.sum().backward()
            assert buffers.peak < 8 * BLOCK_BYTES
            orders.append([label for label in labels if label.startswith("gather")])
            orders.append([label for label in labels if not label.startswith("gather")])
            optimizer.step()
        assert all(orders)
        assert orders[:2] == [[n.replace("_orig_mod.", "") for n in order] for order in orders[2:]]

    run_ranks(2, job, transport="lazy", timeout=300)


def test_checkpoints_and_exports_do_not_show_the_compiler(tmp_path):
    def job(world):
        model = Stack()
        wrapped(model.blocks, backend=Counting())
        model, optimizer = sharded(model)
        train(model, optimizer, [world.rank], steps=1)
        sw.save(tmp_path / "compiled", model, optimizer)
        sw.export(tmp_path / "export", model)
        plain, plain_optimizer = sharded(Stack(), stage=2)
        sw.load(tmp_path / "compiled", plain, plain_optimizer)
        train(plain, plain_optimizer, [world.rank], steps=1, first_step=1)
        sw.save(tmp_path / "plain", plain, plain_optimizer)
        sw.load(tmp_path / "plain", model, optimizer)
        with no_more_compiling():
            train(model, optimizer, [world.rank], steps=1, first_step=2)
        assert_trained_like(model, one_process(world.size, make_model=Stack))

    run_ranks(2, job, timeout=300)
    assert set(load_file(tmp_path / "export" / "model.safetensors")) == set(Stack().state_dict())
    files = [path for path in (tmp_path / "compiled").rglob("*") if path.is_file()]
    assert [path.name for path in files if b"_orig_mod" in path.read_bytes()] == []


def test_the_example_learns():
    def job(_world):
        sys.argv[1:] = ["--backend", "aot_eager", "--steps", "8"]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(str(EXAMPLE), run_name="__main__")
        return [float(line.split()[-1]) for line in printed.getvalue().splitlines()]

    losses, silent = run_ranks(2, job, timeout=300)
    assert len(losses) == 8 and losses[-1] < losses[0] / 2 and not silent
