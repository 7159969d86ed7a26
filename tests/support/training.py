"""A small model, each rank's data, and the one process that sharded training must match."""

import torch
from torch import nn

import shardwise as sw

INPUTS, OUTPUTS = 13, 5
SMALL_BUCKET_MB = 2 / 1024  # cuts the model into several buckets


def small_model(seed=0, dtype=torch.float32):
    """No size is a multiple of 2, 3 or the layout's alignment."""
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(INPUTS, 37),
        nn.Tanh(),
        nn.Linear(37, 23),
        nn.LayerNorm(23),
        nn.Linear(23, OUTPUTS),
    ).to(dtype)


class Product(torch.autograd.Function):
    """A linear layer as a custom function, which saves its weight."""

    @staticmethod
    def forward(ctx, inputs, weight):
        ctx.save_for_backward(inputs, weight)
        return inputs @ weight.T

    @staticmethod
    def backward(ctx, grad):
        inputs, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ inputs


def batch(rank, step=0, dtype=torch.float32):
    """Inputs and targets that differ between ranks and between steps."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return [torch.randn(7, width, generator=generator).to(dtype) for width in (INPUTS, OUTPUTS)]


def loss_of(model, ranks, step=0):
    """The mean loss of these ranks: `[world.rank]` on a rank, `range(size)` in one process."""
    dtype = next(model.parameters()).dtype
    batches = [batch(rank, step, dtype) for rank in ranks]
    return sum((model(inputs) - targets).square().mean() for inputs, targets in batches) / len(
        ranks
    )


def train(model, optimizer, ranks, steps=3, first_step=0):
    for step in range(first_step, first_step + steps):
        loss_of(model, ranks, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def sgd(params):
    """Unlike Adam, it shows a gradient that is wrong by a factor."""
    return torch.optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=0.01)


def sharded(model, make_optimizer=sgd, **options):
    """The model and its sharded optimizer, over several buckets."""
    options.setdefault("bucket_mb", SMALL_BUCKET_MB)
    return model, sw.shard(model, make_optimizer(model.parameters()), **options)


def one_process(size, make_optimizer=sgd, steps=3, make_model=small_model):
    """The model that plain PyTorch trains on the data of `size` ranks."""
    model = make_model()
    return train(model, make_optimizer(model.parameters()), range(size), steps)


def assert_same_weights(model, plain, tolerance=1e-6):
    """Every rank calls it."""
    torch.testing.assert_close(
        dict(sw.full_state_dict(model)), dict(plain.state_dict()), rtol=tolerance, atol=tolerance
    )


def assert_same_gradients(model, plain, tolerance=1e-6):
    """Every rank calls it."""
    torch.testing.assert_close(
        {name: sw.full_grad(param) for name, param in model.named_parameters()},
        {name: param.grad for name, param in plain.named_parameters()},
        rtol=tolerance,
        atol=tolerance,
    )
