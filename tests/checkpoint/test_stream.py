"""`stream_weights` gives a plain model the weights of the sharded one, in bounded memory."""

import contextlib
import copy
import itertools

import peft
import pytest
import torch
from safetensors.torch import load_file

import shardwise as sw
from tests.checkpoint import published
from tests.params import families
from tests.params import quantised as q
from tests.params.quantised import eager  # noqa: F401 (fixture)
from tests.params.test_costs import Tower, WholeBuffers, step
from tests.support import devices
from tests.support.ranks import run_ranks
from tests.support.sampling import EVERYTHING


def lora(**options):
    return peft.LoraConfig(**{"r": 3, "init_lora_weights": False} | options)


ADAPTERS = {
    "none": None,
    "lora": lora(target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"]),
    "dora": lora(target_modules="all-linear", use_dora=True, trainable_token_indices=[3, 7]),
    "ia3": peft.IA3Config(init_ia3_weights=False),
}


def build(family, adapter):
    model = families.build(family)
    return (
        peft.get_peft_model(model, copy.deepcopy(ADAPTERS[adapter])) if ADAPTERS[adapter] else model
    )


def assert_streams(model, plain, **options):
    """The stream, loaded as a checkpoint of the hub is, gives the merged plain model."""
    twin = copy.deepcopy(plain)
    twin = twin.merge_and_unload() if isinstance(twin, peft.PeftModel) else twin
    pairs = [(name, tensor.cpu()) for name, tensor in sw.stream_weights(model, **options)]
    assert len(dict(pairs)) == len(pairs)
    with torch.device("cpu"):
        loaded, info = type(twin).from_pretrained(
            None, config=twin.config, state_dict=dict(pairs), output_loading_info=True
        )
    assert not any(info.values()), info
    wanted = {name: value.cpu() for name, value in twin.state_dict().items()}
    torch.testing.assert_close(loaded.state_dict(), wanted, atol=2e-6, rtol=1e-5)


def train_and_stream(world, model, plain, stage):
    stock, optimizer = q.sgd(plain), sw.shard(model, q.sgd(model), stage=stage)
    for number in range(2):
        q.train(plain, stock, range(world.data_size), [number])
        q.train(model, optimizer, [world.data_rank], [number])
        assert_streams(model, plain)  # the next step would differ if it had touched the weights


def test_a_plain_model_follows_each_step():
    sample = [
        ("llama", "lora", 3),
        ("llama", "dora", 2),
        ("mixtral", "none", 1),
    ]
    everything = [("llama", *case) for case in itertools.product(ADAPTERS, (1, 2, 3))]

    def job(world):
        for family, adapter, stage in sample + everything * EVERYTHING:
            train_and_stream(world, build(family, adapter), build(family, adapter), stage)

    run_ranks(2, job, transport="gloo")


@pytest.mark.parametrize("axis", ["tensor", "expert"])
def test_split_weights_come_whole(axis):
    def job(_):
        world = sw.init(**{f"{axis}_parallel": 2}, shared_memory=axis == "expert")
        for stage in (2, 3) if EVERYTHING else (3,):
            case = ("llama", "lora") if axis == "tensor" else ("mixtral", "none")
            model = build(*case)
            getattr(sw, f"{axis}_parallel")(model)
            train_and_stream(world, model, build(*case), stage)

    run_ranks(4 if EVERYTHING else 2, job, transport=None)


def test_names_and_values_are_those_of_an_export(tmp_path):
    def job(world):
        names = (
            [*published.TRANSFORMERS, *published.DIFFUSERS] if EVERYTHING else ["qwen3_moe", "t5"]
        )
        models = {name: published.build(name) for name in names} | {"lora": build("llama", "lora")}
        for (name, model), stage in zip(models.items(), itertools.cycle((3, 2))):
            optimizer = sw.shard(model, q.sgd(model), stage=stage, compute_dtype=torch.bfloat16)
            for dtype in None, torch.bfloat16:
                sw.export(folder := tmp_path / f"{name} {dtype}", model, dtype=dtype)
                (file,) = folder.glob("*.safetensors")
                stream = sw.stream_weights(model, dtype=dtype, merge_adapters=False)
                got, wanted = {name: value.cpu() for name, value in stream}, load_file(file)
                if name == "lora":  # the base comes too, as it was
                    for key, value in families.build("llama").state_dict().items():
                        assert torch.equal(got.pop(key).bfloat16(), value.bfloat16().cpu()), key
                torch.testing.assert_close(got, wanted, atol=0, rtol=0)
            del optimizer

    run_ranks(2, job, transport="gloo")


def test_adapters_are_merged_into_the_dequantised_base(tmp_path):
    base = q.save_base(tmp_path / "base", layers=1)

    saved = q.save_quantised(tmp_path / "quantised", base, "double")

    def job(world):
        sources = [(saved,), (base, "torchao")]
        sources += [(base, "int8")] * (world.device.type == "cpu")  # elsewhere it rounds the inputs
        for source, stage in itertools.product(sources, (2, 3) if EVERYTHING else (3,)):
            model, plain = q.adapted(q.load_sharded(*source)), q.load(base)
            q.train(model, sw.shard(model, q.sgd(model), stage=stage), [world.rank], [0])
            plain.to(world.device).load_state_dict(dict(sw.stream_weights(model)))
            torch.testing.assert_close(q.loss_of(plain, 0), q.loss_of(model, 0), atol=1e-5, rtol=0)

    run_ranks(2, job, transport="gloo")


def test_two_units_are_whole_and_the_next_is_on_its_way():
    def job(world):
        model = Tower(5)
        optimizer = sw.shard(model, q.sgd(model), stage=3)
        step(model, optimizer)
        unit = sum(param.nbytes for param in model.blocks[0].parameters())
        buffers = WholeBuffers()
        stream = sw.stream_weights(model)
        with devices.refusing_waits() if world.device.type != "cpu" else torch.no_grad():
            kept = [(name, tensor, buffers.made) for name, tensor in stream]
        assert [made for _, _, made in kept] == [n for n in (2, 3, 4, 5, 5) for _ in range(4)]
        assert 2 * unit <= buffers.peak < 2.1 * unit and buffers.alive == 0
        assert all(t.untyped_storage().nbytes() == t.nbytes for _, t, _ in kept)

    run_ranks(3, job, transport="gloo")


def test_a_consumer_may_stop_or_raise_on_one_rank():
    def consume(stream, how):
        for number, _ in enumerate(stream):
            if how == "raise" and number == 5:
                raise KeyError
            if how == "break":
                break

    def job(world):
        model = Tower(4)
        optimizer = sw.shard(model, q.sgd(model), stage=3)
        for how in "raise", "break", "ignore":
            if world.rank == 1:
                assert len(list(sw.stream_weights(model))) == 16
            elif how == "ignore":
                sw.stream_weights(model)
            else:
                with contextlib.suppress(KeyError):
                    consume(sw.stream_weights(model), how)
            step(model, optimizer)
        buffers = WholeBuffers()
        consume(sw.stream_weights(model), "break")
        assert buffers.made == 2  # nobody wants more

        next(stale := sw.stream_weights(model))
        step(model, optimizer)
        with pytest.raises(sw.ShardwiseError, match="would mix old and new weights"):
            list(stale)
        for options in {"dtype": torch.int8}, {"merge_adapters": bool(world.rank)}:
            with pytest.raises(sw.ShardwiseError, match=r"dtype must be|differ in merge_adapters"):
                sw.stream_weights(model, **options)

    run_ranks(2, job, transport="gloo")


@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_a_kept_iterator_is_named_as_the_cause(tensor_parallel):
    def job(_):
        world, model = sw.init(tensor_parallel=tensor_parallel, timeout=10), build("llama", "none")
        if tensor_parallel > 1:
            sw.tensor_parallel(model)
        sw.shard(model, None, stage=3)
        stream = sw.stream_weights(model)
        next(name for name, _ in stream if "q_proj" in name)
        with pytest.raises(sw.DivergenceError, match="keeping an unfinished iterator"):
            list(stream) if world.rank else sw.full_state_dict(model)

    run_ranks(2, job, transport=None)
