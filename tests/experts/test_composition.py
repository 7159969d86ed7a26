"""Expert parallelism together with the other features."""

import copy
from functools import partial

import peft
import pytest
import torch

import shardwise as sw
from tests.experts.models import ByHand, check, divide, family, loss_of, on_ranks, pair, step_both
from tests.support.sampling import EVERYTHING
from tests.support.training import assert_same_weights

mixtral = partial(family, "Mixtral", output_router_logits=False)


def checkpointed(reentrant, make=mixtral):
    model = make()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def two_passes(model, rank, step):
    return loss_of(model, rank, step) + loss_of(model, rank + 2, step) * 0.5


def recomputation(world):
    for stage, reentrant in (3, False), (2, True):
        check(world, partial(checkpointed, reentrant), loss=two_passes, stage=stage)
    check(world, mixtral, loss=two_passes, recompute=True)
    check(world, partial(ByHand, "listed", only=1), recompute=True)


def memory_limit(world):
    check(world, mixtral, memory="1GB")


def with_lora(name):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    options = {"target_modules": ["q_proj"], "target_parameters": targets}
    return peft.get_peft_model(
        family(name), peft.LoraConfig(r=2, init_lora_weights=False, **options)
    )


def lora(world):
    check(world, partial(with_lora, "GptOss"), stage=3, recompute=True)
    check(world, partial(with_lora, "Qwen3Moe"), stage=2)  # a rank may hold a single expert


def muon_and_adam(params):
    params = list(params)
    return [
        torch.optim.Muon([param for param in params if param.dim() == 2], lr=1e-3, ns_steps=1),
        torch.optim.AdamW([param for param in params if param.dim() != 2], eps=1e-3),
    ]


class Several(list):
    def step(self):
        for each in self:
            each.step()

    def zero_grad(self):
        for each in self:
            each.zero_grad()


def other_optimizers(world):
    for make in mixtral, partial(ByHand, "listed"):
        both = pair(make, lambda params: Several(muon_and_adam(params)))
        step_both(world, both)
        assert_same_weights(both[0], both[2], 2e-5)  # Muon computes in bf16
    check(world, mixtral, make_optimizer=torch.optim.Adafactor, stage=2)
    check(world, mixtral, step_in_backward=True, stage=2)
    check(world, partial(ByHand, "listed", only=4), step_in_backward=True)
    check(world, mixtral, offload="cpu")


def penalty(world):
    def loss(model, rank, step):
        squares = sum(param.square().sum() for param in model.parameters())
        return loss_of(model, rank, step) + 0.01 * squares

    check(world, ByHand, loss=loss, stage=2)


def sixteen_bits(world):
    model, optimizer, plain, _ = pair(mixtral, compute_dtype=torch.bfloat16)
    loss_of(model, world.data_rank).backward()
    plain.bfloat16()
    sum(loss_of(plain, rank) / world.data_size for rank in range(world.data_size)).backward()
    for param, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert (sw.full_grad(param) - expected.grad).norm() < 0.05 * expected.grad.norm()
    optimizer.step()


def overflow_in_one_expert(world):
    for kind in sw.GradScaler, partial(torch.amp.GradScaler, world.device.type):
        model, optimizer, plain, _ = pair(ByHand, stage=2)
        if world.expert_rank == 1:
            model.layers[0].experts.up.local_tensor.register_hook(lambda grad: grad * torch.inf)
        scaler = kind()
        scaler.scale(loss_of(model, world.rank)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert_same_weights(model, plain, 0)


def generation(world):
    for stage in 1, 3:
        model, _, plain, _ = pair(partial(mixtral, use_cache=True), stage=stage)
        prompt = torch.arange(3, 6 + world.rank)[None]
        options = {"max_new_tokens": 1 + 2 * (world.rank % 2), "do_sample": False}
        assert torch.equal(model.generate(prompt, **options), plain.generate(prompt, **options))


def built_in_shards(world):
    def make():
        with sw.sharded_init():
            return ByHand()

    model = divide(make())
    weight = model.layers[0].experts.up
    assert sw.local_shard(weight).numel() <= weight[0].numel() * 3 * 2 / world.size + 64
    plain = ByHand()
    plain.load_state_dict(sw.full_state_dict(model))
    optimizers = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, plain))
    step_both(world, (model, sw.shard(model, next(optimizers)), plain, next(optimizers)))
    assert_same_weights(model, plain, 1e-5)
    twin = copy.deepcopy(model)
    with torch.no_grad():
        torch.testing.assert_close(loss_of(twin, world.rank), loss_of(plain, world.rank))


FEATURES = [
    *(recomputation, memory_limit, lora, other_optimizers, penalty, sixteen_bits),
    *(overflow_in_one_expert, generation, built_in_shards),
]


SAMPLE = [(2, "gloo", [lora, penalty, overflow_in_one_expert, generation, built_in_shards])]
ALL = [(2, "gloo", FEATURES), (4, "simulated", FEATURES)]


@pytest.mark.parametrize(("size", "transport", "features"), ALL if EVERYTHING else SAMPLE)
def test_features(size, transport, features):
    on_ranks(lambda world: [each(world) for each in features], size, transport, expert_parallel=2)


def with_tensor_parallelism(world):
    def experts_first(model):
        sw.tensor_parallel(divide(model))
        return model

    def experts_last(model):
        sw.tensor_parallel(model)
        return divide(model)

    clip = lambda model, optimizer: optimizer.clip_grad_norm_(0.1)  # noqa: E731
    check(world, mixtral, prepare=experts_first, clip=clip, stage=3)
    check(world, partial(mixtral, "eager"), prepare=experts_last, clip=clip, stage=2)


def with_context_parallelism(world):
    def prepare(model):
        sw.context_parallel(model)
        return divide(model)

    check(world, mixtral, prepare=prepare, stage=3)


def with_replicas(world):
    check(world, mixtral, stage=3)
    check(world, ByHand, stage=1)


@pytest.mark.parametrize(
    ("axis", "job"),
    [
        ("tensor_parallel", with_tensor_parallelism),
        ("context_parallel", with_context_parallelism),
        ("replicas", with_replicas),
    ][: None if EVERYTHING else 1],
)
def test_other_axes(axis, job):
    on_ranks(job, 4, expert_parallel=2, **{axis: 2})


def test_checkpoints_open_on_other_layouts_and_export(tmp_path):
    adam = partial(torch.optim.AdamW, lr=0.01, eps=1e-3)
    makers = {"stacked": mixtral, "listed": partial(ByHand, "listed")}

    def run(world, load, save):
        for name, make in makers.items():
            both = model, optimizer, plain, plain_optimizer = pair(
                make, adam, stage=1 + world.size % 3
            )
            if load:
                sw.load(tmp_path / f"{load}-{name}", model, optimizer)
                saved = torch.load(tmp_path / f"{load}-{name}.pt")
                plain.load_state_dict(saved[0])
                plain_optimizer.load_state_dict(saved[1])
            step_both(world, both, step=len(save))
            assert_same_weights(model, plain, 1e-5)
            if world.is_main:
                states = plain.state_dict(), plain_optimizer.state_dict()
                torch.save(states, tmp_path / f"{save}-{name}.pt")
            sw.save(tmp_path / f"{save}-{name}", model, optimizer)

    on_ranks(partial(run, load=None, save="a"), 4 if EVERYTHING else 2, expert_parallel=2)
    on_ranks(partial(run, load="a", save="bb"), 3)
    if EVERYTHING:
        on_ranks(partial(run, load="bb", save="ccc"), 2, expert_parallel=1)

    def export(world):
        model, _, plain, _ = pair(mixtral)
        sw.export(tmp_path / "exported", model)
        loaded = type(plain).from_pretrained(tmp_path / "exported")
        torch.testing.assert_close(loaded.state_dict(), plain.state_dict())

    on_ranks(export)
