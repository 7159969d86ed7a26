"""Registering, finding and building update rules."""

import pytest
import torch

from shardwise import functional
from shardwise._errors import ArgumentError
from shardwise.functional._registry import RULES


@pytest.fixture(autouse=True)
def restore_registry():
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)


class SignDescent:
    def __init__(self, params, lr, _allow_empty_param_list=False):
        self.count = len(params)
        self.defaults = {"lr": lr}

    def step_param(self, param, grad):
        param.sub_(grad.sign(), alpha=self.defaults["lr"])


class NotARule:
    def __init__(self, params):
        raise AssertionError("must not be built")


def test_holds_exactly_the_torch_classes():
    names = ["SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "RMSprop", "Rprop"]
    assert {getattr(torch.optim, name): getattr(functional, name) for name in names} == RULES
    assert sorted(functional.__all__) == sorted([*names, "create", "lookup", "register"])


@pytest.mark.parametrize("key", ["sign", ("sign", 2), SignDescent, torch.optim.SGD])
def test_builds_a_users_class_under_any_key(key):
    functional.register(key, SignDescent)
    param = torch.zeros(2)
    rule = functional.create(key, iter([param]), 0.5)
    rule.step_param(param, torch.tensor([3.0, -2.0]))
    assert functional.lookup(key) is SignDescent
    assert (rule.count, param.tolist()) == (1, [-0.5, 0.5])


def test_class_without_step_param_is_stored_and_refused_only_when_needed():
    functional.register("odd", NotARule)
    assert functional.lookup("odd") is NotARule
    with pytest.raises(ArgumentError, match=r"NotARule.*step_param"):
        functional.create("odd", [torch.ones(1)])


def test_unregistered_key_is_named_with_the_remedy():
    with pytest.raises(ArgumentError, match=r"LBFGS.*register"):
        functional.create(torch.optim.LBFGS, [torch.ones(1)])


def test_unhashable_key_raises():
    with pytest.raises(ArgumentError, match="hashable"):
        functional.register(["sign"], SignDescent)


def test_option_that_a_users_class_lacks_is_named():
    functional.register("sign", SignDescent)
    with pytest.raises(ArgumentError, match=r"SignDescent.*momentum"):
        functional.create("sign", [], lr=0.1, momentum=0.9)
