"""The adapters in a world with `context_parallel` or `expert_parallel`: right, or refused."""

import pytest
import torch

import shardwise as sw
from shardwise.compat import apex, colossalai, deepspeed
from shardwise.compat.pytorch import ZeroRedundancyOptimizer
from tests.integrations.trainers import assert_same, llama, mixtral, on_ranks
from tests.params.checks import case

MODELS = {"context_parallel": llama, "expert_parallel": mixtral}
ADAM = {"lr": 0.01, "eps": 0.01}  # with which a step depends on the size of the gradient
TOKENS = torch.randint(2, 37, (4, 2, 7), generator=torch.Generator().manual_seed(0))


def loss_of(model, step):
    world = sw.init()
    ids = TOKENS[step].chunk(world.data_size)[world.data_rank]
    return model(input_ids=ids, labels=ids).loss


def reference(model):
    optimizer = torch.optim.Adam(model.parameters(), **ADAM)
    for ids in TOKENS.view(2, 4, 7):
        model(input_ids=ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.state_dict())


def with_deepspeed(model, stage, folder):
    config = {
        "train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.5,
        "zero_optimization": {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True},
        "optimizer": {"type": "Adam", "params": ADAM},
    }
    engine, *_ = deepspeed.initialize(model=model, config=config)
    rows = TOKENS.flatten(0, 1)
    for ids in engine.deepspeed_io(rows, route="eval", num_local_io_workers=0):
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()
    engine.save_checkpoint(folder)
    engine.load_checkpoint(folder)
    engine.save_16bit_model(folder)
    return dict(torch.load(folder / "pytorch_model.bin"))


def with_apex(model):
    optimizer = apex.DistributedFusedAdam(model.parameters(), **ADAM)
    for step in 0, 2:
        with optimizer.no_sync():
            (loss_of(model, step) / 2).backward()
        (loss_of(model, step + 1) / 2).backward()
        optimizer.clip_grad_norm(0.5, list(model.parameters()) if step else None)
        optimizer.step()
        optimizer.zero_grad()
    return dict(sw.full_state_dict(model))


def with_colossalai(model):
    optimizer = colossalai.ColossalaiOptimizer(torch.optim.Adam(model.parameters(), **ADAM))
    for step in 0, 2:
        optimizer.backward(loss_of(model, step) / 2)
        optimizer.backward(loss_of(model, step + 1) / 2)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return dict(sw.full_state_dict(model))


@pytest.mark.parametrize("axis", MODELS)
def test_the_weights_are_those_of_one_process(axis, tmp_path):
    def split(model):
        getattr(sw, axis)(model)
        return model

    def job():
        for stage in 1, 3:
            with case(stage):
                got = with_deepspeed(split(MODELS[axis]()), stage, tmp_path / str(stage))
                assert_same(got, want)
        assert_same(with_apex(split(MODELS[axis]())), want)
        with colossalai.ColoInitContext():
            model = MODELS[axis]()
        if axis == "context_parallel":
            assert_same(with_colossalai(split(model)), want)
        else:
            with pytest.raises(sw.ShardwiseError, match="is a ColoParameter"):
                split(model)
            with pytest.raises(sw.ShardwiseError, match="must average the gradients itself"):
                ZeroRedundancyOptimizer(split(mixtral()).parameters(), torch.optim.Adam)

    want = reference(MODELS[axis]())
    on_ranks(2, job, **{axis: 2})
