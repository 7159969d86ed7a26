"""A parameter's one state, the tensors that it is stored in, and the runtime's threads."""

import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import shardwise as sw
from shardwise._comm.world import current_mesh
from shardwise._layout.buckets import BucketSize
from shardwise._params.build import Placement
from shardwise._params.param import ParamState, sharded_param, sharded_params, stored_tensors
from shardwise._params.stage3.runtime import runtime
from tests.support.ranks import run_ranks
from tests.support.training import (
    assert_same_weights,
    batch,
    one_process,
    sharded,
    small_model,
    train,
)


@pytest.mark.parametrize(
    ("stage", "at_rest", "after_step", "in_forward"),
    [(2, "replicated", "in_flight", "replicated"), (3, "sharded", "sharded", "unsharded")],
)
def test_state_and_class_change_together(stage, at_rest, after_step, in_forward):
    def job(world):
        model, optimizer = sharded(small_model(), stage=stage, compute_dtype=torch.bfloat16)
        weight, seen = model[2].weight, []

        def note(*_):
            sparam = sharded_param(weight)
            assert type(weight) is getattr(sparam.classes, sparam.state)
            seen.append(sparam.state)

        note()
        model[2].register_forward_pre_hook(note)
        for _ in range(2):
            train(model, optimizer, [world.rank], steps=1)
            note()
        with sw.gathered(model):
            note()
        note()
        earlier = sharded_param(weight)
        sharded(model, stage=1)
        return [*seen, earlier.state]

    expected = [at_rest, *[in_forward, after_step] * 2, "gathered", at_rest, "detached"]
    assert run_ranks(2, job, transport="simulated") == [expected] * 2


def test_a_forward_pass_on_another_thread_is_not_this_threads():
    """A step must not reshard the other thread's unit under it."""

    def job(world):
        teacher, plain = small_model(1), small_model(1)
        sw.shard(teacher, None)
        model, optimizer = sharded(small_model())
        inside, go_on, states, results = threading.Event(), threading.Event(), [], []

        def pause(layer, _):
            inside.set()
            go_on.wait()
            states.append(sharded_param(layer.weight).state)

        teacher[2].register_forward_pre_hook(pause)
        inputs = batch(world.rank)[0]
        thread = threading.Thread(target=torch.no_grad()(lambda: results.append(teacher(inputs))))
        thread.start()
        inside.wait()
        was_in_forward = runtime.in_forward()
        train(model, optimizer, [world.rank])
        go_on.set()
        thread.join()
        assert (was_in_forward, states) == (False, [ParamState.UNSHARDED])
        torch.testing.assert_close(results[0], plain(inputs), rtol=0, atol=1e-6)
        assert_same_weights(model, one_process(world.size))

    run_ranks(2, job)


class Quantised(torch.Tensor):
    """Codes of 8 bits with a scale for each, in two parameters."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scales):
        tensor = cls._make_wrapper_subclass(cls, codes.shape, codes.stride(), dtype=scales.dtype)
        tensor.codes, tensor.scales = codes, scales
        return tensor

    def __tensor_flatten__(self):
        return ["codes", "scales"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Quantised(**inner)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.detach.default:
            return Quantised(args[0].codes, args[0].scales)
        if func is torch.ops.aten.t.default:
            return Quantised(args[0].codes.t(), args[0].scales.t())
        return func(*tree_map_only(cls, lambda each: each.codes * each.scales, args), **kwargs)


def quantised_model():
    model = small_model().requires_grad_(False)
    for layer in model[0], model[2], model[4]:
        scales = layer.weight.abs().amax(1, keepdim=True) / 127
        codes = (layer.weight / scales).round().to(torch.int8)
        inner = (nn.Parameter(each, requires_grad=False) for each in (codes, scales))
        layer.weight = nn.Parameter(Quantised(*inner), requires_grad=False)
    return model


def test_a_weight_may_be_stored_in_several_tensors():
    def job(world):
        model, plain, mesh = quantised_model(), quantised_model(), current_mesh()
        layers = model[0], model[2], model[4]
        placement = Placement(
            mesh,
            lambda _: mesh.sharding(),
            world.device,
            BucketSize(1 << 20, grows=False),
            dtype_of=lambda param: param.dtype,
            is_trained=lambda _: False,
        )
        placement.shard([dict.fromkeys(stored_tensors(each.weight), "weight") for each in layers])
        for module in model, *layers:
            runtime.watch(module)
        for layer in layers:
            runtime.add_needs(layer, [layer.weight])
        gathered = []
        model[0].register_forward_pre_hook(
            lambda layer, _: gathered.append(weakref.ref(layer.weight.codes.untyped_storage()))
        )

        inputs = [batch(world.rank)[0].requires_grad_() for _ in range(2)]
        losses = [each(x).square().sum() for each, x in zip((model, plain), inputs, strict=True)]
        assert gathered[0]() is None  # backward gathers it again
        torch.autograd.backward(losses)
        assert torch.equal(inputs[0].grad, inputs[1].grad)
        assert sw.is_sharded(model[2].weight)
        with sw.gathered(model):
            assert torch.equal(model[2].weight.codes, plain[2].weight.codes)
        return [sw.local_shard(each.param).nbytes for each in sharded_params([model[2].weight])]

    codes, scales = zip(*run_ranks(3, job, transport="gloo"), strict=True)
    assert (sum(codes), sum(scales)) == (23 * 37, 23 * 4)
    assert max(codes) < 23 * 37 / 3 + 64
