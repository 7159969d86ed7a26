"""Which parameters are gathered together."""

import pytest
from torch import nn

from shardwise._params.stage3.discovery import plan_units
from tests.params.checks import refused
from tests.params.families import build
from tests.support.training import small_model


def units_of(model, choice=None):
    names = {module: name for name, module in model.named_modules()}
    plans = plan_units(model, choice)
    assert sum(len(plan.params) for plan in plans) == len(list(model.parameters()))
    return {"+".join(names[module] for module in plan.modules) for plan in plans}


def test_hugging_face_blocks_and_a_tied_table():
    blocks = {"transformer.h.0", "transformer.h.1"}
    model = build("gpt2", vocab_size=5000, n_positions=8)
    assert units_of(model) == {"", "transformer.wte+lm_head", *blocks}


def test_members_of_lists_and_large_layers():
    model = nn.Module()
    model.stem, model.norm = nn.Linear(300, 300), nn.LayerNorm(300)
    model.blocks = nn.ModuleList(nn.TransformerEncoderLayer(4, 2, 5) for _ in range(2))
    assert units_of(model) == {"", "stem", "blocks.0", "blocks.1"}


def test_a_large_stage_is_cut_into_its_blocks():
    stage = nn.Sequential(nn.Linear(900, 900, device="meta"), nn.Linear(900, 900, device="meta"))
    assert units_of(nn.Sequential(stage, nn.Linear(3, 3))) == {"0.0", "0.1", "1"}


@pytest.mark.parametrize(
    "choose",
    [
        lambda model: nn.LayerNorm,
        lambda model: ["LayerNorm"],
        lambda model: "3",
        lambda model: [model[3]],
        lambda model: lambda module: module is model[3],
    ],
)
def test_units_overrides(choose):
    model = small_model()
    assert units_of(model, choose(model)) == {"", "3"}


@pytest.mark.parametrize("choice", [nn.Conv1d, "Missing", 3, lambda module: False])
def test_a_choice_that_matches_nothing_is_refused(choice):
    with refused("matches no module"):
        plan_units(small_model(), choice)
