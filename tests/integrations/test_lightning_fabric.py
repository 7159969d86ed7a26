"""Fabric with our strategy gives the results of Fabric on one device."""

import pytest
import torch
from torch import nn

import shardwise as sw
from tests.integrations.lightning_jobs import Launch, assert_close, assert_like_one_device, on_ranks
from tests.support.training import INPUTS, sgd, small_model


def train(fabric, launch, model, optimizers, epochs=2, **clipping):
    """Returns the losses and the gradients' norms. Each step accumulates an epoch's batches."""
    figures = []
    for _ in range(epochs):
        for index, (inputs, targets) in enumerate(fabric.setup_dataloaders(launch.loader())):
            with fabric.no_backward_sync(model, enabled=index < 2):
                loss = (model(inputs) - targets).square().mean()
                fabric.backward(loss)
            figures.append(fabric.all_reduce(loss.detach().clone()))
        for optimizer in optimizers:
            if clipping and (norm := fabric.clip_gradients(model, optimizer, **clipping)):
                figures.append(norm)
            optimizer.step()
            optimizer.zero_grad()
    return figures


def set_up_together(launch):
    fabric = launch.fabric()
    with fabric.init_module():
        model = small_model()
    assert sw.is_sharded(model[0].weight) == (launch.options.get("stage") == 3)
    model, optimizer = fabric.setup(model, sgd(model.parameters()))
    return train(fabric, launch, model, [optimizer], max_norm=0.3), launch.weights(model)


def set_up_one_by_one(launch):
    fabric = launch.fabric(precision="64-true")
    model = fabric.setup_module(small_model())
    layers = model.module
    adagrad = torch.optim.Adagrad(layers[:2].parameters(), initial_accumulator_value=0.5)
    optimizers = fabric.setup_optimizers(adagrad, sgd(layers[2:].parameters()))
    figures = train(fabric, launch, model, optimizers, max_norm=0.3)
    successor = fabric.setup_optimizers(sgd(model.parameters()))
    return figures + train(fabric, launch, model, [successor], clip_val=0.01), launch.weights(model)


def one_optimizer_for_two_modules_and_a_teacher(launch):
    fabric, layers = launch.fabric(), small_model()
    first, optimizer = layers[:2], sgd(layers.parameters())
    first, second = fabric.setup_module(first), fabric.setup_module(layers[2:])
    optimizer, teacher = fabric.setup_optimizers(optimizer), fabric.setup(small_model(1))
    for inputs, _ in fabric.setup_dataloaders(launch.loader()):
        with torch.no_grad():
            targets = teacher(inputs)
        fabric.backward((second(first(inputs)) - targets).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return launch.weights(layers)


CASES = (set_up_together, set_up_one_by_one, one_optimizer_for_two_modules_and_a_teacher)
LAYOUTS = {
    "shared memory": (Launch(2, stage=1), Launch(2, stage=2)),
    "gloo": (Launch(2, stage=3, shared_memory=False),),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_matches_one_device(layout, case):
    assert_like_one_device(case, CASES, LAYOUTS[layout])


def prepared(launch, seed=0):
    fabric, model = launch.fabric(), small_model(seed)
    model.example_input_array = torch.ones(2, INPUTS)
    matrices = [param for param in model.parameters() if param.dim() == 2]
    others = [param for param in model.parameters() if param.dim() != 2]
    model, first, second = fabric.setup(model, torch.optim.Adafactor(matrices), sgd(others))
    average = nn.Linear(2, 2)  # never set up
    return fabric, {"model": model, "first": first, "second": second, "average": average}


def continued(fabric, launch, state):
    figures = train(fabric, launch, state["model"], [state["first"], state["second"]])
    return figures, launch.weights(state["model"])


@pytest.mark.parametrize(
    ("saving", "resuming"),
    [
        (Launch(2, stage=3), Launch()),
        (Launch(2, stage=1, tensor_parallel=2), Launch(3, stage=3)),
        (Launch(2, stage=2, state_dict_type="sharded"), Launch(1, stage=3)),
    ],
    ids=["to plain", "file", "folder"],
)
def test_a_run_resumes_on_another_layout(saving, resuming, tmp_path):
    def save():
        fabric, state = prepared(saving)
        continued(fabric, saving, state)
        fabric.save(tmp_path / "saved", state | {"step": 2, "note": "left over"})
        return continued(fabric, saving, state)

    def resume():
        fabric, state = prepared(resuming, seed=5)
        with pytest.raises(KeyError, match="absent"):
            fabric.load(tmp_path / "saved", state | {"absent": 0})
        state["step"] = 0
        assert fabric.load(tmp_path / "saved", state) == {"note": "left over"}
        assert state["step"] == 2
        return continued(fabric, resuming, state)

    expected = on_ranks(saving.ranks, save)[0]
    assert_close(on_ranks(resuming.ranks, resume)[-1], expected)


def test_raw_weights_filters_and_refusals(tmp_path):
    raw, part = tmp_path / "raw.pt", tmp_path / "part.pt"
    torch.save(small_model(4).state_dict(), raw)
    biases = {"model": lambda name, _: "bias" in name}

    def job():
        launch = Launch(2, stage=3, compute_dtype=torch.bfloat16)
        fabric = launch.fabric()
        model = fabric.setup_module(small_model())
        optimizer = fabric.setup_optimizers(sgd(model.parameters()))
        assert_close(launch.weights(model), dict(small_model().state_dict()), rtol=0, atol=0)
        fabric.load_raw(raw, model)
        fabric.save(part, {"model": model}, filter=biases)
        with pytest.raises(sw.CheckpointError, match="optimizer itself"):
            fabric.save(tmp_path / "lost", {"optimizer": optimizer.state_dict()})
        with pytest.raises(sw.CheckpointError, match="Cannot save"):
            fabric.save(raw / "below a file", {"model": model})
        folders = Launch(2, stage=3, state_dict_type="sharded").fabric()
        with pytest.raises(sw.ShardwiseError, match="To filter"):
            folders.save(tmp_path / "lost", {"model": model}, filter=biases)

    on_ranks(2, job)
    expected = {name: each for name, each in torch.load(raw).items() if "bias" in name}
    assert_close(torch.load(part)["model"], expected, rtol=0, atol=0)
