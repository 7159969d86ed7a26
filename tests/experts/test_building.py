"""How much of the experts a rank holds while a model is built, loaded and divided."""

import contextlib
import weakref
from functools import partial

import bitsandbytes  # noqa: F401 (imported once, before the ranks fork)
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import BitsAndBytesConfig

import shardwise as sw
from shardwise._torch.tensors import leaves
from tests.experts.models import CLASSES, ByHand, divide, family, on_ranks
from tests.support.ranks import run_ranks
from tests.support.sampling import EVERYTHING
from tests.support.training import assert_same_weights, sgd


class Allocated(TorchDispatchMode):
    """The most bytes that operators have allocated, and that were alive at once."""

    alive = peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        schema = func._schema.returns
        if type(result) is torch.Tensor and not result.is_meta and not schema[0].alias_info:
            storage = result.untyped_storage()
            given = (each for each in leaves(args) if type(each) is torch.Tensor)
            if not any(each.untyped_storage() is storage for each in given):
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes):
        self.alive += nbytes
        self.peak = max(self.peak, self.alive)


def mixtral():
    """Its one layer has all the experts."""
    return family("Mixtral", num_hidden_layers=1, num_local_experts=16, intermediate_size=256)


def by_hand():
    """Its initialisers use several stacked weights at once."""
    model = ByHand()
    up, down = model.layers[0].experts.up, model.layers[0].experts.down
    with torch.no_grad():
        for expert in range(len(up)):
            nn.init.normal_(up[expert])
        down.copy_(up.mul_(2))
        model.layers[1].experts.down.data = up.add_(1).data.clone()
    return model


def save(folder):
    mixtral().save_pretrained(folder / "whole")
    mixtral().config.save_pretrained(folder / "damaged")
    weights = load_file(folder / "whole" / "model.safetensors")
    name = next(each for each in weights if "experts.15.w2" in each)
    weights[name] = weights[name].T.contiguous()
    save_file(weights, folder / "damaged" / "model.safetensors")


LAYOUTS = [(2, {}), (3, {}), (2, {"transport": "simulated"})]
LAYOUTS += [(4, {"expert_parallel": 2, "replicas": 2}), (4, {"expert_parallel": 2})]


@pytest.mark.parametrize(("size", "options"), LAYOUTS[: None if EVERYTHING else 1])
def test_no_rank_holds_all_experts(tmp_path, size, options):
    run_ranks(1, lambda _: save(tmp_path))

    def job(world):
        def load(name="whole"):
            return CLASSES["Mixtral"].from_pretrained(tmp_path / name)

        experts = list(mixtral().model.layers[0].mlp.experts.parameters())
        total, largest = sum(each.nbytes for each in experts), experts[0].nbytes
        copies = options.get("replicas", 1)
        # An initialiser needs one whole weight. Loading needs none, but a shard moves.
        limits = {mixtral: largest, load: (size > world.expert_size) * copies + 1.2}
        limits[load] *= copies * largest / size
        for make in mixtral, load, by_hand, partial(ByHand, "listed"):
            most = limits.get(make)
            plain = mixtral() if make is load else make()
            with Allocated() if most else contextlib.nullcontext() as allocated:
                with sw.sharded_init():
                    model = make()
                divide(model)
            if most:
                assert allocated.peak < allocated.alive + most + total / 16
            sw.shard(model, sgd(model.parameters()))
            assert_same_weights(model, plain, 0)
        with pytest.raises(sw.ShardwiseError, match="Expert 15 of"), sw.sharded_init():
            load("damaged")

    on_ranks(job, size, **options)


def test_experts_beside_a_quantised_base_are_not_stacked_whole_either(tmp_path):
    def load():
        config = BitsAndBytesConfig(load_in_4bit=True)
        return CLASSES["Mixtral"].from_pretrained(
            tmp_path, quantization_config=config, device_map={"": "cpu"}
        )

    def job(_):
        plain = load().model.layers[0].mlp.experts
        with Allocated() as allocated, sw.sharded_init():
            model = load()
        assert allocated.peak < allocated.alive + plain.down_proj.nbytes / 2
        experts = sw.full_state_dict(model.model.layers[0].mlp.experts)
        torch.testing.assert_close(experts, plain.state_dict(), atol=0, rtol=0)

    run_ranks(1, lambda _: mixtral().save_pretrained(tmp_path))
    on_ranks(job, expert_parallel=1)
