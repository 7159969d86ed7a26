"""An Accelerate script with our Accelerator gives the results of the stock one under DDP."""

import accelerate
import pytest
import torch
from accelerate.utils import DistributedDataParallelKwargs, GradScalerKwargs

import shardwise as sw
from tests.integrations.accelerate_scripts import (
    STOCK,
    Net,
    adam,
    batches,
    fresh_state,
    language_model,
    ours,
    several_models,
    uneven,
    weights,
)
from tests.integrations.trainers import alone, assert_same, mixtral, on_ranks
from tests.params.checks import case


@pytest.fixture(scope="module")
def stock():
    def job():
        found = {
            "plain": language_model(STOCK),
            "stream": language_model(STOCK, stream=True),
            "experts": language_model(STOCK, mixtral),
            "several": several_models(STOCK, False),
        }
        fresh_state()
        return found | {"bf16": language_model(STOCK, mixed_precision="bf16")}

    return on_ranks(2, job)[0]


def test_a_script_gives_the_stock_results(stock):
    def job():
        for stage, apart in (1, False), (2, True), (3, False), (3, True):
            with case((stage, apart)):
                assert_same(language_model(ours(stage=stage), apart=apart), stock["plain"])
                assert_same(several_models(ours(stage=stage), apart), stock["several"])
        assert_same(language_model(ours(), stream=True), stock["stream"])
        fresh_state()
        assert_same(language_model(ours(), mixed_precision="bf16"), stock["bf16"], 3e-2)

    on_ranks(2, job, shared_memory=False)


@pytest.mark.parametrize("axis", ["expert_parallel", "tensor_parallel", "context_parallel"])
def test_ranks_that_share_a_batch_are_one_process(stock, axis):
    def job():
        make = ours(**{axis: 2})
        if axis == "expert_parallel":
            assert_same(language_model(make, mixtral), stock["experts"])
            with pytest.raises(sw.ShardwiseError, match="expert_parallel=2 does not fit"):
                language_model(make)
        else:
            assert_same(language_model(make), stock["plain"])
            assert_same(language_model(make, stream=True), stock["stream"])

    on_ranks(2 if axis == "expert_parallel" else 4, job)


def test_uneven_batches_and_loss_scaling():
    model = Net(0)
    optimizer = adam(model.parameters())
    data = torch.randn(6, 5, generator=torch.Generator().manual_seed(0))
    for loss in (
        (lambda: model(data[:4]).square().mean()),
        (lambda: model(data[4:]).square().mean() / 2),
    ):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    def job():
        for stage in 2, 3:
            assert_same(uneven(ours(stage=stage)), dict(model.state_dict()))

        scaling = GradScalerKwargs(init_scale=2.0**30, backoff_factor=2.0**-20)
        accelerator, half = ours(compute_dtype=torch.float16)(kwargs_handlers=[scaling]), Net(0)
        inner = adam(half.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(inner, 9)
        half, prepared, scheduler = accelerator.prepare(half, inner, scheduler)
        skipped = []
        for x in batches(accelerator, 2):
            accelerator.backward(half(x).float().square().mean())
            norm = accelerator.clip_grad_norm_(half.parameters(), 10)
            prepared.step()
            scheduler.step()
            prepared.zero_grad()
            skipped.append(accelerator.optimizer_step_was_skipped)
        assert skipped == [True, False]
        assert scheduler.scheduler.last_epoch == 2
        assert {each.dtype for each in weights(accelerator, half).values()} == {torch.float32}
        plain = Net(0)
        plain(
            torch.randn(6, 5, generator=torch.Generator().manual_seed(1))
        ).square().mean().backward()
        assert_same(norm.cpu(), torch.nn.utils.clip_grad_norm_(plain.parameters(), 10), 5e-3)

    on_ranks(2, job, shared_memory=False)


def test_the_stock_accelerator_names_the_import(tmp_path):
    def job():
        plain = accelerate.Accelerator.prepare_model
        remedy = "from shardwise.integrations.accelerate import Accelerator"
        with sw.sharded_init():
            built = Net(0)
        model = Net(0)
        optimizer = sw.shard(model, adam(model.parameters()), stage=2)
        accelerator = STOCK()
        for each in built, model:
            with pytest.raises(sw.ShardwiseError, match=remedy):
                accelerator.prepare(each)
        accelerator.prepare(Net(1), optimizer)
        with pytest.raises(sw.ShardwiseError, match=remedy):
            accelerator.save_state(tmp_path)
        torch.distributed.destroy_process_group()
        assert not sw._adapter_api.has_world()
        assert accelerate.Accelerator.prepare_model is plain

    on_ranks(2, job)


def test_conflicting_arguments_are_refused_by_name():
    hook = DistributedDataParallelKwargs(comm_hook=accelerate.DDPCommunicationHookType.FP16)

    def job():
        for name, given in [
            ("fsdp_plugin", {"fsdp_plugin": object()}),
            ("fp8", {"mixed_precision": "fp8"}),
            ("comm_hook", {"kwargs_handlers": [hook]}),
            ("stage", {"stage": 4}),
        ]:
            with pytest.raises(sw.ShardwiseError, match=name):
                ours()(**given)
        first, second = Net(0), Net(1)
        both = adam([*first.parameters(), *second.parameters()])
        with pytest.raises(sw.ShardwiseError, match="2 models share an optimizer"):
            ours(memory="1GB")().prepare(first, second, both)
        with pytest.raises(sw.ShardwiseError, match="sharded already, so stage"):
            ours(stage=2)().prepare(first, sw.shard(first, adam(first.parameters())))

    alone(job)
