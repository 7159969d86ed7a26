"""Norms of tensors whose elements are spread over the ranks."""

import math

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._torch import tensors


def local_norms(pieces: list[Tensor], order: float) -> Tensor:
    """One norm for each piece, in at least fp32. An empty piece changes no total."""
    wide = any(piece.dtype in (torch.float64, torch.complex128) for piece in pieces)
    dtype = torch.float64 if wide else torch.float32
    neutral = pieces[0].new_full((), math.inf if order < 0 else 0, dtype=dtype)
    norms = [neutral] * len(pieces)
    kinds: dict[torch.dtype, list[int]] = {}
    for index, piece in enumerate(pieces):
        if piece.numel():
            kinds.setdefault(piece.dtype, []).append(index)
    for kind, indices in kinds.items():
        widened = torch.float32 if kind.itemsize < 4 else None
        found = tensors.norms([pieces[index] for index in indices], order, widened)
        for index, norm in zip(indices, found, strict=True):
            norms[index] = norm
    return torch.stack(norms).to(dtype)


def combine_norms(norms: Tensor, order: float) -> Tensor:
    """The norm of parts that are joined, from their norms along the first dimension."""
    return norms.sum(0) if order == 0 else torch.linalg.vector_norm(norms, order, dim=0)


def total_norm(group: Group, pieces: list[Tensor], order: float, splits: list[Group]) -> Tensor:
    """As in torch: the norm of the tensors' norms. The same bits on every rank.

    The first pieces are those of split tensors, over `splits`. The others count once.
    """
    each = combine_norms(group.stack("gradient norm", local_norms(pieces, order)), order)
    if splits:
        by_rank, count = splits[0].stack("gradient norm", each), len(splits)
        each = torch.cat([combine_norms(by_rank[:, :count], order), by_rank[0, count:]])
    total: Tensor = torch.linalg.vector_norm(each, order)
    return total
