"""Adam through torch's fused kernel, with the casts and the scaling done chunk by chunk.

The kernel takes one dtype. Gradients are therefore cast and scaled into a scratch buffer, and
weights cast back, in chunks that stay in the cache, so that main memory sees each byte once.
This is the reference for our own kernels, and serves wherever they do not.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from shardwise._torch.kernels import fused_adam
from shardwise._torch.tensors import copy_all
from shardwise.functional._adam_batch import AdamBatch, AdamOptions

# In elements. Cuts at multiples of 64 give the same bits as an uncut tensor.
CPU_CHUNK_PER_THREAD = 1 << 17
# Large enough to hide kernel launches; it only bounds the scratch buffer.
ACCELERATOR_CHUNK = 1 << 23


def chunked_update(batch: AdamBatch, options: AdamOptions, grad_factor: Tensor | None) -> None:
    """Update `batch` in place, leaving its gradients as they are."""
    first = batch.masters[0]
    kernel = partial(
        fused_adam,
        decoupled=options.decoupled,
        lr=options.lr_beside(first),
        beta1=options.beta1,
        beta2=options.beta2,
        eps=options.eps,
        weight_decay=options.weight_decay,
        maximize=options.maximize,
    )
    staged = grad_factor is not None or batch.grads[0].dtype != first.dtype
    if not staged and batch.copies is None:
        kernel(batch.masters, batch.grads, batch.exp_avgs, batch.exp_avg_sqs, batch.steps)
        return

    limit = CPU_CHUNK_PER_THREAD * torch.get_num_threads() if first.is_cpu else ACCELERATOR_CHUNK
    sizes = batch.sizes()
    scratch = first.new_empty(min(limit, sum(sizes)) if staged else 0)
    for chunk in _chunks(batch, sizes, limit):
        grads = _stage(chunk.grads, scratch, grad_factor) if staged else chunk.grads
        kernel(chunk.masters, grads, chunk.exp_avgs, chunk.exp_avg_sqs, chunk.steps)
        if chunk.copies is not None:
            copy_all(chunk.copies, chunk.masters)


def _stage(grads: Sequence[Tensor], scratch: Tensor, factor: Tensor | None) -> Sequence[Tensor]:
    """The gradients, scaled and in the dtype of `scratch`, as views of it."""
    sizes = [grad.numel() for grad in grads]
    used = scratch[: sum(sizes)]
    if factor is not None and len(grads) == 1 and grads[0].dtype == used.dtype:
        return [torch.mul(grads[0], factor, out=used)]
    views = used.split_with_sizes(sizes)
    copy_all(views, grads)
    if factor is not None:
        used.mul_(factor)
    return views


def _chunks(batch: AdamBatch, sizes: Sequence[int], limit: int) -> Iterator[AdamBatch]:
    """Batches of at most `limit` elements: runs of small tensors, and chunks of large ones."""
    start = filled = 0
    for index, size in enumerate(sizes):
        if filled + size > limit:
            if index > start:
                yield _select(batch, slice(start, index))
            start, filled = index, 0
        if size > limit:
            yield from _chunks_of_one(batch, index, limit)
            start = index + 1
        else:
            filled += size
    if start < len(sizes):
        yield _select(batch, slice(start, None))


def _select(batch: AdamBatch, run: slice) -> AdamBatch:
    return AdamBatch._make(None if column is None else column[run] for column in batch)


def _chunks_of_one(batch: AdamBatch, index: int, limit: int) -> Iterator[AdamBatch]:
    masters, grads, exp_avgs, exp_avg_sqs = (column[index].split(limit) for column in batch[:4])
    copies = None if batch.copies is None else batch.copies[index].split(limit)
    steps = [batch.steps[index]] * len(masters)
    chunks = AdamBatch(masters, grads, exp_avgs, exp_avg_sqs, steps, copies)
    for at in range(len(masters)):
        yield _select(chunks, slice(at, at + 1))
