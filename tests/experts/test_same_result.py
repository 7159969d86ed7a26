"""Gradients and weights are those of one process. SHARDWISE_ALL_CASES=1 runs every case."""

from functools import partial

import pytest
from torch import nn

from tests.experts.models import FAMILIES, KINDS, ByHand, check, family, on_ranks
from tests.support.sampling import EVERYTHING

IMPLEMENTATIONS = ("grouped_mm", "eager", "batched_mm")
LAYOUTS = [(2, 2), (3, 3), (4, 4), (4, 2)]  # ranks, and how many of them divide the experts
SAMPLE = [(2, 2, "shared"), (4, 4, "simulated")]
SAMPLED_MODELS = {2: (0, 2, 5, 6, 9, 12), 4: (1, 10)}
ALL = [(*layout, transport) for layout in LAYOUTS for transport in ("gloo", "simulated")]
CLIPS = (
    lambda model, optimizer: optimizer.clip_grad_norm_(0.1),
    lambda model, optimizer: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    None,
)


def with_one_choice(name):
    """The router sends every token to the last expert."""
    model = family(name, num_experts_per_tok=1)
    for module in model.modules():
        if type(module).__name__.endswith("Experts"):
            last = module.num_experts - 1
            module.register_forward_pre_hook(lambda _, a, last=last: (a[0], a[1] * 0 + last, a[2]))
    return model


def models(turn):
    for number, name in enumerate(FAMILIES):
        yield partial(family, name, IMPLEMENTATIONS[(number + turn) % 3])
    yield from (partial(ByHand, kind) for kind in KINDS)
    yield from (partial(ByHand, kind, only=3) for kind in ("stacked", "listed", "looped"))
    yield from (partial(with_one_choice, name) for name in FAMILIES)


@pytest.mark.parametrize(("size", "experts", "transport"), ALL if EVERYTHING else SAMPLE)
def test_models_match_one_process(size, experts, transport):
    def job(world):
        turn = LAYOUTS.index((size, experts))
        for number, make in enumerate(models(turn)):
            if EVERYTHING or number in SAMPLED_MODELS[size]:
                check(world, make, stage=1 + (number + turn) % 3, clip=CLIPS[number // 2 % 3])

    on_ranks(job, size, transport, expert_parallel=experts)
