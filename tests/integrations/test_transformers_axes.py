"""The Trainer with context and expert parallelism gives the results of one process."""

import pytest
import torch

import shardwise as sw
from tests.integrations.trainers import (
    alone,
    assert_same,
    build,
    llama,
    mixtral,
    on_ranks,
    outcome,
    texts,
)
from tests.params.checks import case

ARGS = {"gradient_accumulation_steps": 2, "num_train_epochs": 2, "eval_strategy": "epoch"}
ARGS |= {"include_num_input_tokens_seen": "non_padding", "save_strategy": "steps", "save_steps": 3}


def run(folder, options, model, resume=None):
    """Step 3 is within the second epoch. Some ranks have no sample in an epoch's last batch."""
    trainer = build(folder, options, model=model, args=ARGS)
    trainer.train(resume)
    predicted = trainer.predict(texts(7, seed=2))
    logits = torch.from_numpy(predicted.predictions[predicted.label_ids != -100])
    counts = trainer.state.num_input_tokens_seen, trainer.get_total_train_batch_size(trainer.args)
    if options:
        sizes = [sw.local_shard(each).numel() for each in trainer.model.parameters()]
        assert sum(sizes) < trainer.model.num_parameters()
    return outcome(trainer) | {"predicted": logits, "counts": counts}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return alone(lambda: [run(folder, None, model) for model in (llama, mixtral)])


def test_context_parallel_ranks_share_a_batch(stock, tmp_path):
    def job(world, *options, resume=None):
        for each in options:
            with case((world, each)):
                assert_same(run(tmp_path, world | each, llama, resume), stock[0])

    world = {"context_parallel": 2}
    on_ranks(4, lambda: job(world, {"stage": 3}), **world)
    other, checkpoint = {"context_parallel": 3}, tmp_path / "checkpoint-3"
    on_ranks(3, lambda: job(other, {"chunked_loss": True}, resume=checkpoint), **other)


def test_experts_are_divided(stock, tmp_path):
    def job(world, resume=None):
        assert_same(run(tmp_path, world | {"stage": 2}, mixtral, resume), stock[1])
        with pytest.raises(sw.ShardwiseError, match="expert_parallel=2 does not fit"):
            build(tmp_path, world).train()

    world = {"expert_parallel": 2}
    on_ranks(2, lambda: job(world), **world, shared_memory=False)
    both = world | {"context_parallel": 2}
    on_ranks(4, lambda: job(both, tmp_path / "checkpoint-3"), **both)
