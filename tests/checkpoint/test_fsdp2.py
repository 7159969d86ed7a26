"""FSDP2 resumes from our checkpoints, and we from its."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import shardwise as sw
from tests.checkpoint.jobs import adamw, refused, trained
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_weights, one_process, small_model, train

NESTINGS = {
    "usual": lambda model, optimizer: {"model": model, "optimizer": optimizer},
    "tutorial": lambda model, optimizer: {"app": {"model": model, "optim": optimizer}},
    "own names": lambda model, optimizer: {"net": model, "opt": optimizer, "step": 2},
    "flat": lambda model, optimizer: model | {"optimizer": optimizer},
}


def under_fsdp2(seed):
    model = small_model(seed)
    fully_shard(model[0])
    fully_shard(model)
    return model, adamw(model.parameters())


def test_fsdp2_resumes_from_ours(tmp_path):
    def job(world):
        model, optimizer = under_fsdp2(seed=1)
        state = NESTINGS["usual"](*get_state_dict(model, optimizer))
        dcp.load(state, checkpoint_id=tmp_path)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        train(model, optimizer, [world.rank], 1, first_step=2)
        return {name: value.full_tensor() for name, value in model.state_dict().items()}

    run_ranks(3, lambda world: sw.save(tmp_path, *trained(world, 2)))
    plain = small_model()
    optimizer = adamw(plain.parameters())
    train(train(plain, optimizer, range(3), 2), optimizer, range(2), 1, first_step=2)
    torch.testing.assert_close(run_ranks(2, job)[0], dict(plain.state_dict()), rtol=1e-6, atol=1e-6)


def test_we_resume_from_fsdp2(tmp_path):
    def save(world):
        model, optimizer = under_fsdp2(seed=0)
        train(model, optimizer, [world.rank], 2)
        weights, state = get_state_dict(model, optimizer)
        for name, nest in NESTINGS.items():
            dcp.save(nest(weights, state), checkpoint_id=tmp_path / name)
        dcp.save({"net": weights, "average": weights}, checkpoint_id=tmp_path / "two")
        dcp.save(
            NESTINGS["usual"](weights, optimizer.state_dict()), checkpoint_id=tmp_path / "numbered"
        )

    def load(world):
        for name in NESTINGS:
            model, optimizer = trained(world, seed=1)
            sw.load(tmp_path / name, model, optimizer)
            train(model, optimizer, [0, 1], 1, first_step=2)
            assert_same_weights(model, one_process(2, adamw))
        with refused(model, "both under 'net' and under 'average'"):
            sw.load(tmp_path / "two", model)
        with refused(model, "numbers for names"):
            sw.load(tmp_path / "numbered", model, optimizer)
        plain = small_model()
        with refused(plain, "not of SGD"):
            sw.load(tmp_path / "usual", plain, torch.optim.SGD(plain.parameters()))
        with pytest.raises(sw.CheckpointError, match="not replaced"):
            sw.save(tmp_path / "usual", model)

    run_ranks(2, save)
    run_ranks(3, load)
