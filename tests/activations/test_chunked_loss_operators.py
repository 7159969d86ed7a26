"""Whatever is done to the logits gives the values and gradients that it gives in plain torch."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from tests.activations.logits import WORDS, Products, Tiny, batch, cross_entropy
from tests.engine.test_tensor_parallel import on_grid
from tests.params.checks import case, refused
from tests.support import devices
from tests.support.checks import warnings
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_gradients, sharded


def class_weights():
    return torch.linspace(0.5, 2, WORDS)


def picks(labels):
    return labels.clamp(min=0).unsqueeze(-1)


def selected_by_logsumexp(logits, labels):
    """As TRL does it in fp32."""
    totals = torch.stack([torch.logsumexp(row, dim=-1) for row in logits])
    return torch.gather(logits, dim=-1, index=picks(labels)).squeeze(-1) - totals


def selected_by_rows(logits, labels):
    """And in 16 bits."""
    pairs = zip(logits, picks(labels), strict=True)
    return torch.stack([F.log_softmax(row, dim=-1).gather(-1, index) for row, index in pairs])


def preference(logits, labels):
    scores = (selected_by_logsumexp(logits[:, :-1], labels[:, 1:]) * (labels[:, 1:] >= 0)).sum(-1)
    return -F.logsigmoid(0.1 * (scores[0] - scores[1])) + cross_entropy(logits[:1], labels[:1])


def policy(logits, labels):
    kept = logits[:, :-1, :][:, -5:, :]
    kept.div_(0.7)
    with torch.no_grad():
        scores = [F.log_softmax(rows, dim=-1) for rows in kept.reshape(-1, WORDS).split(4)]
        entropy = torch.cat([-(torch.exp(each) * each).sum(-1) for each in scores])
    return selected_by_rows(kept, labels[:, -5:]).flatten() * entropy + cross_entropy(
        logits, labels
    )


def distilled(logits, _labels):
    student, teacher = logits[0].log_softmax(-1), (2 * logits[1].detach()).log_softmax(-1)
    return (teacher.exp() * (teacher - student)).sum(-1)


def scaled_in_place(logits, labels):
    view = logits.view(-1, WORDS)
    earlier = logits * 2
    logits /= 3
    return F.cross_entropy(view, labels.flatten()) + cross_entropy(earlier, labels)


def indexed_by_labels(logits, labels):
    scores = logits.flatten(0, 1).log_softmax(1)
    return scores[torch.arange(len(scores)), picks(labels).flatten()]


CHUNKED = {
    "mean": cross_entropy,
    "sum": lambda x, y: cross_entropy(x, y, reduction="sum"),
    "none": lambda x, y: cross_entropy(x, y, reduction="none"),
    "weights": lambda x, y: cross_entropy(x, y, weight=class_weights()),
    "smoothing": lambda x, y: cross_entropy(x, y, label_smoothing=0.1),
    "all options": lambda x, y: cross_entropy(
        x, y.abs() % 7, weight=class_weights(), label_smoothing=0.2, ignore_index=2
    ),
    "nothing counts": lambda x, y: cross_entropy(x, y * 0 - 100, reduction="sum") / (y * 0).sum(),
    "classes second": lambda x, y: torch.nn.CrossEntropyLoss(reduction="none")(
        x.transpose(1, 2), y
    ),
    "one row": lambda x, y: F.cross_entropy(x[1, 2], y[1, 2].abs() % WORDS),
    "no rows": lambda x, y: cross_entropy(x[:, :0], y[:, :0], reduction="sum"),
    "shift": lambda x, y: cross_entropy(x.double()[..., :-1, :].contiguous(), y[..., 1:]).float(),
    "time first": lambda x, y: cross_entropy(x.permute(1, 0, 2), y.t()),
    "soft cap": lambda x, y: cross_entropy(torch.tanh(x / 3) * 3, y),
    "operands": lambda x, y: cross_entropy(x * (y[..., None] % 3 + 1) + class_weights(), y),
    "learned scale": lambda x, y: cross_entropy(x * x[0, 0].logsumexp(0) / x.amax(-1, True), y),
    "unpadded": lambda x, y: cross_entropy(x[..., :50], y.clamp(max=49)),
    "nll_loss": lambda x, y: F.nll_loss(x.log_softmax(-1).view(-1, WORDS), y.view(-1)),
    "nll_loss of scores": lambda x, y: F.nll_loss(x[0], y[0], class_weights()),
    "two picks": lambda x, y: x.log_softmax(2).gather(2, picks(y).repeat(1, 1, 2) // 2),
    "z loss": lambda x, y: cross_entropy(x, y) + x.logsumexp(-1).square().mean(),
    "accuracy": lambda x, y: cross_entropy(x, y) * (x.argmax(-1) + x.detach().max(-1).indices),
    "chosen rows": lambda x, y: x.index_select(1, picks(y)[0, :4, 0] % 5).logsumexp(-1),
    "totals": lambda x, y: x.mean() + x.detach().sum() / 9 + torch.sum(x[:, 1:].tanh()) / 9,
    "total of each": lambda x, y: x.transpose(1, 2).mean((1, -1), keepdim=True),
    "wide sum": lambda x, y: x.log_softmax(-1).sum(dim=-1, dtype=torch.float64).float() / 99,
    "preference": preference,
    "policy": policy,
    "distilled": distilled,
    "in place": scaled_in_place,
    "indexed by labels": indexed_by_labels,
}


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.square().mean()

    @staticmethod
    def backward(ctx, grad):
        (logits,) = ctx.saved_tensors
        return 2 * grad * logits / logits.numel()


def masked_in_place(logits, labels):
    first, earlier = logits[0], logits * 2
    logits[1][:, 4].zero_()
    logits[..., 3] = -5
    return cross_entropy(first, labels[0]) + Squares.apply(logits) + cross_entropy(earlier, labels)


def reshaped_in_place(logits, labels):
    logits.transpose_(1, 2)
    logits.unsqueeze_(0)
    return F.cross_entropy(logits[0], labels) * logits.shape[2] / WORDS + Squares.apply(logits)


def leaf_with_new_data(logits, labels):
    leaf = logits.detach().requires_grad_()
    leaf.data = leaf.data * 2
    cross_entropy(leaf, labels).backward()
    return (logits * leaf.grad).sum()


def hooked(logits, labels):
    logits.retain_grad()
    logits.register_hook(lambda grad: 3 * grad)
    loss = cross_entropy(logits, labels)
    loss.backward(retain_graph=True)
    return loss * logits.grad.abs().sum()


def cut_and_joined(logits, labels):
    leaf = logits.detach().requires_grad_()
    cross_entropy(leaf, labels).backward()
    return (logits * leaf.grad).sum()


BUILT = {
    "softmax": lambda x, y: x.softmax(-1)[..., 0] + cross_entropy(x, y),
    "after the loss": lambda x, y: cross_entropy(x, y) + x.std(),
    "a slice": lambda x, y: cross_entropy(x, y) + x[:, 2:4].topk(2).values,
    "a column": lambda x, y: x[..., 3].sin() + x.view(-1)[5],
    "probabilities": lambda x, y: F.cross_entropy(x[0], x[1].detach().softmax(-1)),
    "joined": lambda x, y: torch.cat([x, x]).logsumexp(1),
    "custom function": lambda x, y: Squares.apply(x[:, 1:] * 2) + Squares.apply(x[:, 1:]),
    "checkpoint": lambda x, y: checkpoint(cross_entropy, x, y, use_reentrant=True),
    "out of a checkpoint": lambda x, y: cross_entropy(
        checkpoint(lambda each: each * 2, x, use_reentrant=True), y
    ),
    "native": lambda x, y: cross_entropy(x, y) * torch.asarray(x.detach(), copy=True).sum(),
    "masked": masked_in_place,
    "reshaped": reshaped_in_place,
    "new data": leaf_with_new_data,
}
ON_HOST = {
    "mask": lambda x, y: F.cross_entropy(x[y >= 0], y[y >= 0]),
    "masked mean": lambda x, y: x[y >= 0].mean() + x[y > WORDS].sum(),
    "lists": lambda x, y: x[[2, 0], -3:, :].logsumexp(-1),
    "checkpoint": lambda x, y: checkpoint(cross_entropy, x.tanh(), y, use_reentrant=False),
}


def pair(split=False, **options):
    torch.manual_seed(0)
    plain = Tiny()
    model = copy.deepcopy(plain)
    if split:
        sw.tensor_parallel(model, {"head.weight": 0, "head.bias": 0})
    return plain, *sharded(model, chunked_loss=True, bucket_mb=1, **options)


def compare(plain, model, uses, rank, size, builds):
    for name, use in uses.items():
        with case(name), warnings() as said:
            results = []
            for each, own in [*((plain, r) for r in range(size)), (model, rank)]:
                ids, labels = batch(own)
                results.append(use(each(ids), labels))
                scale = torch.linspace(1, 2, results[-1].numel()).view(results[-1].shape)
                ((results[-1] * scale).mean() / (size if each is plain else 1)).backward()
            torch.testing.assert_close(results[-1], results[rank], equal_nan=True)
            assert_same_gradients(model, plain, 2e-5)
            if rank == 0 and builds is not None:
                assert sum("built them" in line for line in said) == builds, said
            plain.zero_grad(), model.zero_grad()


@pytest.mark.parametrize("transport", ["shared", "simulated"])
def test_every_use_matches_and_only_other_uses_build(transport):
    def job(world):
        plain, model, _ = pair(stage=3)
        compare(plain, model, CHUNKED | ON_HOST, world.rank, world.size, builds=0)
        compare(plain, model, BUILT, world.rank, world.size, builds=1)

    run_ranks(2, job, transport=transport)


def test_a_split_vocabulary():
    def job(world):
        plain, model, _ = pair(split=True, stage=2)
        quiet = None if world.tensor_rank else 0
        compare(plain, model, CHUNKED, world.data_rank, world.data_size, builds=quiet)
        uses = {name: BUILT[name] for name in ("softmax", "a slice", "custom function")}
        compare(plain, model, uses, world.data_rank, world.data_size, builds=None)
        _, model, _ = pair(split=True, stage=1)
        ids, labels = batch(world.data_rank)
        with warnings() as said:
            cross_entropy(model(ids), (labels + world.tensor_rank) % WORDS)
        assert any("different losses" in line for line in said)

    on_grid(job, size=2)


@pytest.mark.parametrize("transport", ["shared", "simulated"])
def test_three_products_and_none_for_ignored_rows(transport):
    def job(_world):
        ids, labels = batch(0)
        counted = int((labels >= 0).sum())
        counted += -counted % 6 if transport == "simulated" else 0  # there, whole chunks
        plain, model, _ = pair(stage=2)
        compare(plain, model, {"hooked": hooked, "cut": cut_and_joined}, 0, 1, builds=1)
        for use, rows in [
            (cross_entropy, 3 * counted),
            (CHUNKED["soft cap"], 3 * counted),
            (CHUNKED["none"], 4 * counted),
            (selected_by_logsumexp, 4 * labels.numel()),
        ]:
            with Products() as products:
                use(model(ids), labels).sum().backward()
            assert (products.rows, products.most_rows) == (rows, 6)
        with Products() as products, torch.no_grad():
            cross_entropy(model(ids), labels)
        assert products.rows == counted

    run_ranks(1, job, transport=transport)


def test_the_host_does_not_wait():
    def job(world):
        for stage in 1, 3:
            _, model, optimizer = pair(stage=stage)
            ids, labels = batch(world.rank)
            cross_entropy(model(ids), labels).backward()
            names = "mean", "all options", "soft cap", "accuracy", "preference", "policy"
            for name in names:
                with case(name), devices.refusing_waits():
                    CHUNKED[name](model(ids), labels).mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()

    run_ranks(2, job, transport="simulated")


@pytest.mark.parametrize("transport", ["shared", "lazy"])
def test_logits_behave_as_a_tensor_and_never_come_from_new_weights(transport):
    def job(world, stage):
        plain, model, optimizer = pair(stage=stage)
        ids, labels = batch(world.rank)
        want, unread, read, printed = plain(ids), model(ids), model(ids), model(ids)
        with warnings() as said:
            assert isinstance(unread, torch.Tensor) and unread.requires_grad
            for ask in "shape", "dtype", "device", "ndim", "is_leaf":
                assert getattr(unread, ask) == getattr(want, ask)
            assert unread[:, 1:].stride() == want[:, 1:].stride() and len(unread) == len(want)
            assert torch.zeros_like(unread).shape == want.shape
            detached = unread.detach()
            assert not detached.requires_grad and not said
        kept = [read.detach().clone(), copy.deepcopy(read), pickle.loads(pickle.dumps(read))]
        if world.rank == 1:  # alone
            assert str(printed.detach()) == str(want.detach())
        with torch.inference_mode():
            inferred = model(ids)
            torch.testing.assert_close(cross_entropy(inferred, labels), cross_entropy(want, labels))
        loss = cross_entropy(unread, labels)
        with refused("before computing the loss"):
            unread.retain_grad()
        loss.backward()
        optimizer.step()
        for each in *kept, read:
            torch.testing.assert_close(each.detach().clone(), want.detach())
        for late in unread, detached, inferred, unread * 2:
            assert "not built" in repr(late)
            with refused("weights have changed"):
                late.std()
            with refused("weights have changed"):
                late.argmax(-1)
        unread = model(ids)
        unread[..., 3] = 0
        unread[0][:, 4].zero_()
        with refused("edited in place"):
            Squares.apply(unread).backward()
        for scope in contextlib.nullcontext(), sw.gathered(model, modifier_rank=0):
            with scope:
                unread = model(ids)
                model.head.weight.data.mul_(2)
                if unread.is_cpu:  # an accelerator asserts, which ends its process
                    with refused("weights have changed"):
                        unread.logsumexp(-1)

        gc.disable()
        weight = weakref.ref(model.head.weight)
        del model, optimizer, unread, read, printed, detached, inferred, late, loss, each, scope
        return weight

    def both_stages(world):
        for stage in 1, 3:
            assert job(world, stage)() is None

    run_ranks(2, both_stages, transport=transport)
