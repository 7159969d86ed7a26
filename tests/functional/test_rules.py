"""Each rule against its `torch.optim` class."""

import copy
import inspect
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwise import functional
from shardwise._errors import ArgumentError, CheckpointError

FLAG = st.booleans()
FRACTION = st.floats(0.0, 0.99)
EPS = st.sampled_from([1e-8, 1e-3, 0.5])
DECAY = st.sampled_from([0, 0.01, 0.5])
ADAM = {"betas": st.tuples(FRACTION, FRACTION), "eps": EPS, "weight_decay": DECAY}
OPTIONS = {
    "SGD": {"momentum": FRACTION, "dampening": FRACTION, "weight_decay": DECAY, "nesterov": FLAG},
    "Adam": {**ADAM, "amsgrad": FLAG, "decoupled_weight_decay": FLAG},
    "AdamW": {**ADAM, "amsgrad": FLAG},
    "Adagrad": {
        "lr_decay": FRACTION,
        "weight_decay": DECAY,
        "initial_accumulator_value": FRACTION,
        "eps": EPS,
    },
    "Adadelta": {"rho": FRACTION, "eps": EPS, "weight_decay": DECAY},
    "Adamax": ADAM,
    "RMSprop": {
        "alpha": FRACTION,
        "eps": EPS,
        "weight_decay": DECAY,
        "momentum": FRACTION,
        "centered": FLAG,
    },
    "Rprop": {
        "etas": st.tuples(st.floats(0.1, 0.9), st.floats(1.1, 2.0)),
        "step_sizes": st.tuples(st.floats(1e-6, 1e-2), st.floats(0.1, 50.0)),
    },
}
FUSED = ("SGD", "Adam", "AdamW", "Adagrad")
SHAPES = [(), (5,), (3, 7), (0,)]

every_rule = pytest.mark.parametrize("name", OPTIONS)


def tensors(seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in SHAPES]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def step_oracle(oracle, grads):
    for param, grad in zip(oracle.param_groups[0]["params"], grads, strict=True):
        param.grad = None if grad is None else grad.clone()
    oracle.step()


def stateful(name):
    return {"momentum": 0.9} if name == "SGD" else {}


@every_rule
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_equals_torch_after_every_step(name, data):
    options = data.draw(
        st.fixed_dictionaries(
            {"lr": st.floats(1e-3, 1.0), "maximize": FLAG}, optional=OPTIONS[name]
        )
    )
    if options.get("nesterov"):
        options.update(momentum=options.get("momentum") or 0.5, dampening=0)
    paths = [{}, {"foreach": True}, {"foreach": False}] + [{"fused": True}] * (name in FUSED)
    options |= data.draw(st.sampled_from(paths))
    dtypes = [torch.float32, torch.float64] + [torch.complex64] * ("fused" not in options)
    dtype = data.draw(st.sampled_from(dtypes))
    one_at_a_time = data.draw(FLAG)

    ours, theirs = [p.requires_grad_() for p in tensors(0, dtype)], tensors(0, dtype)
    rule = getattr(functional, name)(ours, **options)
    oracles = [getattr(torch.optim, name)([param], **options) for param in theirs]
    stepped = set()
    for step in range(1, 5):
        grads = [
            grad if data.draw(st.integers(0, 3)) < 3 else None for grad in tensors(step, dtype)
        ]
        untouched = copy.deepcopy(grads)
        if one_at_a_time:
            for param, grad in zip(ours, grads, strict=True):
                rule.step_param(param, grad)
        else:
            rule.step(grads)
        assert_same(grads, untouched)
        stepped |= {index for index, grad in enumerate(grads) if grad is not None}
        for index, oracle in enumerate(oracles):
            step_oracle(oracle, [grads[index]])
            assert_same(ours[index], theirs[index])
            expected = oracle.state[theirs[index]] if index in stepped else {}
            assert_same(rule.state.get(ours[index], {}), expected)
            oracle.param_groups[0]["lr"] *= 0.7
        rule.defaults["lr"] *= 0.7


@every_rule
def test_has_the_arguments_and_defaults_of_torch(name):
    ours, theirs = getattr(functional, name), getattr(torch.optim, name)
    *borrowed, own = inspect.signature(ours).parameters.values()
    assert borrowed == list(inspect.signature(theirs).parameters.values())
    assert own.name == "_allow_empty_param_list"
    positional = [0.25, *(p.default for p in borrowed[2:] if p.kind is p.POSITIONAL_OR_KEYWORD)]
    assert ours(tensors(0), *positional).defaults == theirs(tensors(0), *positional).defaults


@every_rule
def test_fills_the_callers_state_for_an_unseen_parameter_and_ignores_its_grad(name):
    rule = getattr(functional, name)([], **stateful(name), _allow_empty_param_list=True)
    ours, theirs = torch.ones(3), torch.ones(3)
    ours.grad = poison = torch.full((3,), torch.nan)
    rule.state[ours] = state = {}
    oracle = getattr(torch.optim, name)([theirs], **stateful(name))
    rule.step_param(ours, None)
    assert not state
    rule.step_param(ours, torch.arange(3.0))
    step_oracle(oracle, [torch.arange(3.0)])
    assert_same((ours, state), (theirs, oracle.state[theirs]))
    assert ours.grad is poison


@every_rule
@pytest.mark.parametrize("source", [functional, torch.optim])
def test_resumes_from_its_own_state_and_from_torchs(name, source):
    def step(optimizer, seed):
        grads = [None, *tensors(seed)[1:]] if seed == 1 else tensors(seed)
        optimizer.step(grads) if source is functional else step_oracle(optimizer, grads)

    params = tensors(0)
    first = getattr(source, name)(params, lr=0.3, **stateful(name))
    step(first, 1)
    resumed = getattr(functional, name)(copy.deepcopy(params))
    resumed.load_state_dict(first.state_dict())
    step(first, 2)
    resumed.step(tensors(2))
    assert_same(resumed.params, params)


@every_rule
def test_torch_resumes_from_a_saved_rule(name):
    rule = getattr(functional, name)(tensors(0), lr=0.3, **stateful(name))
    rule.step(tensors(1))
    params, file = copy.deepcopy(rule.params), io.BytesIO()
    torch.save(rule.state_dict(), file)
    file.seek(0)
    oracle = getattr(torch.optim, name)(params)
    oracle.load_state_dict(torch.load(file, weights_only=True))
    rule.step(tensors(2))
    step_oracle(oracle, tensors(2))
    assert_same(rule.params, params)


def test_state_of_unseen_parameters_loads_once_they_are_named():
    saved, loaded = (functional.Adam([], _allow_empty_param_list=True) for _ in range(2))
    old, new = torch.ones(3), torch.ones(3)
    saved.step_param(old, torch.ones(3))
    with pytest.raises(CheckpointError, match="params="):
        loaded.load_state_dict(saved.state_dict())
    with pytest.raises(CheckpointError, match="shape"):
        loaded.load_state_dict(saved.state_dict(), [torch.ones(4)])
    with pytest.raises(CheckpointError, match="same kind"):
        functional.SGD([new]).load_state_dict(saved.state_dict())
    loaded.load_state_dict(saved.state_dict(), [new])
    assert_same(loaded.state[new], saved.state[old])


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("transposed", ["param", "grad"])
def test_fused_step_is_right_when_strides_differ(name, transposed):
    param, grad = tensors(0)[2], tensors(1)[2]
    expected = param.clone()
    step_oracle(getattr(torch.optim, name)([expected], lr=0.1), [grad])
    if transposed == "param":
        param = param.t().contiguous().t()
    else:
        grad = grad.t().contiguous().t()
    getattr(functional, name)([param], lr=0.1, fused=True).step([grad])
    torch.testing.assert_close(param, expected, rtol=0, atol=1e-6)


def test_fused_step_refuses_a_parameter_with_gaps():
    with pytest.raises(ArgumentError, match="contiguous"):
        functional.Adam([torch.ones(8)[::2]], fused=True).step([torch.ones(4)])


@every_rule
def test_sparse_gradient_works_as_in_torch_or_raises(name):
    grad = torch.tensor([0.0, 2.0, 0.0]).to_sparse()
    ours, theirs = torch.ones(3), torch.ones(3)
    rule = getattr(functional, name)([ours])
    if name in ("SGD", "Adagrad"):
        with torch.sparse.check_sparse_tensor_invariants():
            rule.step([grad])
            step_oracle(getattr(torch.optim, name)([theirs]), [grad])
        assert_same(ours, theirs)
    else:
        with pytest.raises(ArgumentError, match="to_dense"):
            rule.step([grad])


def test_global_optimizer_hooks_do_not_fire():
    calls = []
    with register_optimizer_step_pre_hook(lambda *_: calls.append(1)):
        functional.Adam(tensors(0)).step(tensors(1))
        assert not calls
        torch.optim.Adam(tensors(0)).step()
    assert calls


@every_rule
@pytest.mark.parametrize(
    "options", [{"lr": -1.0}, {"lr": torch.nan}, {"lr": "1"}, {"typo": 1}, {"differentiable": True}]
)
def test_bad_hyperparameters_raise(name, options):
    with pytest.raises(ArgumentError, match=name):
        getattr(functional, name)(tensors(0), **options)


@pytest.mark.parametrize(
    "params", [[], None, torch.ones(2), {torch.ones(2)}, [{"params": []}], [torch.ones(2)] * 2]
)
def test_bad_parameters_raise(params):
    with pytest.raises(ArgumentError, match="param"):
        functional.SGD(params)


@pytest.mark.parametrize("rest", [[], [torch.ones(1)], [torch.ones(3).double()], [1.0]])
def test_bad_gradients_raise_before_anything_changes(rest):
    rule = functional.Adam([torch.ones(3), torch.ones(3)])
    with pytest.raises(ArgumentError, match="gradient"):
        rule.step([torch.ones(3), *rest])
    assert not rule.state
    assert_same(rule.params[0], torch.ones(3))
