"""`tensor_parallel`: the plans that it finds or is given, their traffic, and its report."""

import copy
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise._comm.world import current_mesh
from shardwise._tensor.parameter import local_param, split_of
from shardwise._torch.calls import look_inside
from tests.tensor.checks import assert_close, assert_same_model, in_one_group
from tests.tensor.models import FAMILIES, SmallNet, assert_trains_alike, batch_for, build

TWO_EACH_WAY = Counter({"forward all-reduce": 2, "backward all-reduce": 2})


def automatic(world, family):
    plain = build(family)
    plan = sw.tensor_parallel(model := copy.deepcopy(plain))
    assert not plan.gathers
    matrices = [name for name, p in plain.named_parameters() if p.dim() == 2 and ".1." in name]
    whole = {name.split(".")[-2] for name in matrices if name not in plan.splits}
    assert whole == ({"k_proj", "v_proj"} if family == "one key head" else set())
    assert_trains_alike(model, plain)
    if model.can_generate():
        prompt = batch_for(model, 0)["input_ids"].clamp(min=3)
        for options in ({}, {"num_beams": 2}, {"do_sample": True}):
            texts = []
            for each in (model, plain):
                torch.manual_seed(0)
                texts.append(each.generate(prompt, max_new_tokens=3, use_cache=True, **options))
            assert torch.equal(*texts)


@pytest.mark.parametrize(("size", "families"), [(2, FAMILIES), (4, ["gpt2", "llama"])])
def test_automatic_plans(size, families):
    in_one_group(size, *(partial(automatic, family=family) for family in families))


def counted(world, family):
    """What one more block costs, by the group's own count, is what the report says."""
    group, totals = current_mesh().tensor(), []
    kind, options = FAMILIES[family]
    for blocks in (1, 2):
        model = kind(kind.config_class(**options | {"num_hidden_layers": blocks}))
        plan = sw.tensor_parallel(model)
        start = group.collectives
        loss = model(**batch_for(model, 0)).loss
        middle = group.collectives
        loss.backward()
        totals.append((middle - start, group.collectives - middle))
    assert [two - one for one, two in zip(*totals, strict=True)] == [2, 2]
    assert [n for name, n in plan.collectives.items() if name[-1].isdigit()] == [TWO_EACH_WAY] * 2
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    assert split_of(model.get_input_embeddings().weight).dim == 0


def checkpointing_with_dropout(world):
    plain, models = build("gpt2").train(), []
    for reentrant in (None, True, False):
        models.append(model := copy.deepcopy(plain))
        sw.tensor_parallel(model)
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(world.rank)
        model(**batch_for(model, 0), use_cache=False).loss.backward()
        assert_same_model(model, models[0], tolerance=1e-6)
    grad = model.transformer.wpe.weight.grad
    assert torch.equal(*current_mesh().tensor().stack("gradients", grad))


def torchs_own_transformer(world):
    plain = nn.TransformerEncoderLayer(12, 3, 17, dropout=0, batch_first=True).double()
    model, x = copy.deepcopy(plain), torch.randn(2, 5, 12).double()
    plan = sw.tensor_parallel(model, example_inputs=x + world.rank)
    assert "linear2.weight" in plan.splits
    assert ("self_attn.in_proj_weight" in plan.splits) == (look_inside is not None)
    assert not plan.gathers
    for each in (model, plain):
        each(x).sin().sum().backward()
    assert_same_model(model, plain)
    with torch.no_grad():
        assert_close([model.eval()(x)], [plain.eval()(x)])


class HandWritten(nn.Module):
    """Products and biases written out, with a low-rank adapter beside the first layer."""

    def __init__(self):
        super().__init__()
        shapes = {"up": (9, 5), "bias": (9,), "a": (2, 5), "b": (9, 2), "down": (9, 5)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape).double()))

    def forward(self, x):
        return (x @ self.up.T + self.bias + x @ self.a.t() @ self.b.t()).tanh() @ self.down


def layers_without_modules(world):
    plain, x = HandWritten(), torch.randn(3, 5).double()
    plan = sw.tensor_parallel(model := copy.deepcopy(plain), example_inputs=x)
    assert plan.splits == {"up": 0, "bias": 0, "b": 0, "down": 0}
    for each in (model, plain):
        each(x).sin().sum().backward()
    assert_same_model(model, plain)


def test_traffic_and_training_modes():
    checks = [partial(counted, family=family) for family in ("gpt2", "bert", "llama")]
    in_one_group(
        2, *checks, checkpointing_with_dropout, torchs_own_transformer, layers_without_modules
    )


def manual(world):
    plain = SmallNet()
    model = copy.deepcopy(plain)
    patterns = {"up.*": 0, "down.weight": -1, "head.weight": 1}
    plan = sw.tensor_parallel(model, patterns, example_inputs=batch_for(model, 0))
    assert plan.splits == {"embed.weight": 1, "up.weight": 0, "up.bias": 0, "down.weight": 1}
    assert plan.bytes_per_rank[world.rank] == sum(local_param(p).nbytes for p in model.parameters())
    assert plan.gathers == [("layer_norm", "norm")]
    for line in ("embed.weight: (53, 5) along 1 as 3 + 2", "layer_norm in norm", "all-reduce"):
        assert line in str(plan)
    assert_trains_alike(model, plain)
    assert "not counted" in str(sw.tensor_parallel(SmallNet(), patterns))


def errors_leave_the_model_whole(world):
    model = SmallNet()
    refused = {
        "matches no parameter": {"plan": {"up.weight": 0, "upp.*": 0}},
        "cannot be split along 1": {"plan": {"up.*": 1}},
        "two dimensions": {"plan": {"embed.weight": 0, "head.weight": 1}},
        "must map patterns": {"plan": ["up.weight"]},
        "same model and plan": {"plan": {"up.weight": world.rank}},
        "Pass example_inputs=, or a plan": {},
        "raised TypeError": {"plan": {"up.*": 0}, "example_inputs": torch.ones(1)},
    }
    for message, arguments in refused.items():
        with pytest.raises(sw.ShardwiseError, match=message):
            sw.tensor_parallel(model, **arguments)
        assert not any(map(split_of, model.parameters()))


def test_manual_plans_and_errors():
    in_one_group(2, manual, errors_leave_the_model_whole)
