"""Runs a function on operands that are split along the sequence, and on whole ones."""

import contextlib

import torch
from torch.autograd.graph import saved_tensors_hooks

import shardwise as sw
from shardwise._comm.world import current_mesh
from shardwise._layout.ownership import Ownership
from shardwise._tensor import collectives, dispatch
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import whole_of, wrap


def join(size):
    sw.init(context_parallel=size, shared_memory=False)
    return current_mesh().context()


def cut(tensor, dim=-2):
    group = current_mesh().context()
    split = Split(group, dim % tensor.dim(), Ownership.zigzag(tensor.shape[dim], group.size))
    return wrap(collectives.scatter_to(tensor, split), split)


def mean_over_ranks(grad):
    """See Note [Gradients on a context group]."""
    return current_mesh().context().stack("gradients", grad).mean(0)


@contextlib.contextmanager
def watching():
    """Yields the strategies that attention takes, and the operators that gather."""
    seen = set()

    def on_collective(direction, kind):
        if direction == "attention":
            seen.add(kind)

    collectives.observers.append(on_collective)
    dispatch.observers.append(on_gather := lambda name: seen.add(f"fallback {name}"))
    try:
        yield seen
    finally:
        collectives.observers.remove(on_collective)
        dispatch.observers.remove(on_gather)


def compare(name, function, operands, split="qkv", tolerance=1e-5, twice=False):
    """The result and all gradients. `split` has a letter for each operand to cut, in "qkvm"."""

    def run(cuts):
        leaves = [each.detach().requires_grad_(each.requires_grad) for each in operands]
        given = [cut(t) if c in cuts else t for t, c in zip(leaves, "qkvm", strict=False)]
        out = whole_of(function(*given))
        wanted = [each for each in leaves if each.requires_grad]
        weights = torch.arange(out.numel(), dtype=torch.float32).view(out.shape).sin()
        loss = (out.square() * weights).sum()
        if twice:
            first = torch.autograd.grad(loss, given[0], create_graph=True)[0]
            loss = whole_of(first).square().sum()
        torch.autograd.grad(loss, wanted, retain_graph=True)
        return out, torch.autograd.grad(loss, wanted)

    expected, expected_grads = run("")
    with watching() as seen:
        out, grads = run(split)
    torch.testing.assert_close(
        [out, *map(mean_over_ranks, grads)],
        [expected, *expected_grads],
        atol=tolerance,
        rtol=tolerance,
        msg=lambda message: f"{name}: {message}",
    )
    return " and ".join(sorted(seen))


@contextlib.contextmanager
def counting_saved(model=None):
    """Yields the bytes of each storage that is saved for backward, other than the weights'."""
    weights = {each.untyped_storage()._cdata for each in model.parameters()} if model else ()
    sizes, alive = {}, []

    def pack(tensor):
        alive.append(storage := getattr(tensor, "local_tensor", tensor).untyped_storage())
        if storage._cdata not in weights:
            sizes[storage._cdata] = storage.nbytes()
        return tensor.detach() if type(tensor) is torch.Tensor else tensor

    with saved_tensors_hooks(pack, whole_of):
        yield sizes
