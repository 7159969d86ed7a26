"""Column- and row-parallel linear layers, matrix products, and vocabulary-parallel embeddings."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._errors import ShardwiseError
from shardwise._tensor import calls
from shardwise._tensor.collectives import reduce_from
from shardwise._tensor.dispatch import rule
from shardwise._tensor.rules.attention.eager import multiply_apart
from shardwise._tensor.rules.operands import (
    broadcast_shapes,
    dummy_result,
    local_operand,
    replicated,
)
from shardwise._tensor.rules.scans import into_channels
from shardwise._tensor.tensor import (
    ContextTensor,
    Function,
    SplitTensor,
    local_of,
    split_along,
    whole_of,
    wrap,
    wrap_inside,
)
from shardwise._torch.autograd import in_backward

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def _needs_exact_rounding(operand: Tensor) -> bool:
    """Muon iterates products in bfloat16, which magnifies any other order of summing."""
    return operand.itemsize < 4 and not calls.running() and not in_backward()


def _layer(
    product: Product, inputs: Tensor, weight: Tensor, bias: Tensor | None, outputs_dim: int
) -> Tensor | None:
    last = inputs.dim() - 1
    if weight.dim() != 2 or last < 0 or inputs.shape[-1] != weight.shape[1 - outputs_dim]:
        return None
    if isinstance(inputs, ContextTensor) and inputs.sharding.dim == last > 1:
        inputs = split_along(inputs, inputs.sharding.group, last - 1)  # back from the channels
    if isinstance(weight, SplitTensor) and weight.sharding.dim == outputs_dim:  # column-parallel
        split = weight.sharding.at(last)
        own_bias = None if bias is None else local_operand(bias, split, inputs.dim())
        return wrap(product(replicated(inputs, split), weight.local, own_bias), split)
    if isinstance(weight, SplitTensor):
        split = weight.sharding
    elif not isinstance(inputs, SplitTensor):
        return None
    elif inputs.sharding.dim != last:
        split = inputs.sharding
        own_bias = None if bias is None else local_operand(bias, split, inputs.dim())
        return wrap(product(inputs.local, replicated(weight, split), own_bias), split)
    elif weight.numel() < inputs.numel():  # whichever is smaller gets gathered
        split = inputs.sharding.at(1 - outputs_dim)
    else:
        return None
    term = product(local_of(inputs, split.at(last)), local_of(weight, split), None)  # row-parallel
    result = reduce_from(term, split.group)
    return result if bias is None else result + whole_of(bias).to(result.dtype)


@rule("linear")
def linear(
    func: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    return _layer(F.linear, input, weight, bias, outputs_dim=0)


@rule("addmm")
def addmm(
    func: Function, input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor | None:
    if _needs_exact_rounding(mat1):
        return None
    if (beta, alpha) != (1, 1):
        return scaled_sum(func, input, mat1, mat2, beta=beta, alpha=alpha)

    def product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return rows @ weight if bias is None else torch.addmm(bias, rows, weight)

    return _layer(product, mat1, mat2, input, outputs_dim=1)


@rule("baddbmm")
def scaled_sum(
    func: Function,
    input: Tensor,
    batch1: Tensor,
    batch2: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
) -> Tensor:
    product = (batch1 @ batch2) * alpha
    return product + input.to(product.dtype) * beta if beta else product


@rule("mm", "bmm")
def multiply_matrices(func: Function, input: Tensor, mat2: Tensor) -> Tensor | None:
    return matmul(func, input, mat2)


@rule("matmul", "__matmul__")
def matmul(func: Function, input: Tensor, other: Tensor) -> Tensor | None:
    left, right = input, other
    if (product := multiply_apart(left, right)) is not None:
        return product
    if not isinstance(right, Tensor) or _needs_exact_rounding(right):
        return None
    if right.dim() == 2:
        return _layer(lambda rows, weight, _: rows @ weight, left, right, None, outputs_dim=1)
    if min(left.dim(), right.dim()) < 2 or left.shape[-1] != right.shape[-2]:
        return None
    lead = next(each for each in (left, right) if isinstance(each, SplitTensor))
    ndim = max(left.dim(), right.dim())
    from_end = lead.sharding.dim - lead.dim()
    split = lead.sharding.at(ndim + from_end)
    if from_end < -2:
        if broadcast_shapes(left.shape[:-2], right.shape[:-2])[split.dim] != split.ownership.size:
            return None
        return wrap(local_operand(left, split, ndim) @ local_operand(right, split, ndim), split)
    if lead is left and from_end == -2:
        return wrap(lead.local @ replicated(right, split), split)
    if lead is right and from_end == -1:
        if (channels := into_channels(left, right)) is not None:
            return channels
        return wrap(replicated(left, split) @ lead.local, split)
    term = local_of(left, split.at(left.dim() - 1)) @ local_of(right, split.at(right.dim() - 2))
    return reduce_from(term, split.group)


@rule("embedding")
def embedding(func: Function, input: Tensor, weight: Tensor, **options: Any) -> Tensor | None:
    if (
        func is not F.embedding
        or options.get("max_norm") is not None
        or options.get("scale_grad_by_freq")
    ):
        return None
    if isinstance(input, ContextTensor) and not isinstance(weight, ContextTensor):
        table = weight if isinstance(weight, SplitTensor) else replicated(weight, input.sharding)
        return wrap_inside(func(input.local, table, **options), input.sharding)
    if not isinstance(weight, SplitTensor) or isinstance(input, SplitTensor):
        return None
    if options.get("sparse"):
        raise ShardwiseError("A split embedding has dense gradients. Build it with sparse=False.")
    split, table, padding = weight.sharding, weight.local, options.get("padding_idx")
    if not table.numel():
        rows = dummy_result(table).to(table.dtype).expand(*input.shape, table.shape[1])
    elif split.dim == 1:
        rows = F.embedding(input, table, padding)
    else:
        places = split.local_indices(input)
        rows = F.embedding(places.clamp(min=0), table).masked_fill((places < 0).unsqueeze(-1), 0)
        if padding is not None:
            is_padding = input == padding % weight.shape[0]
            rows = torch.where(is_padding.unsqueeze(-1), rows.detach(), rows)
    return wrap(rows, split.at(input.dim())) if split.dim == 1 else reduce_from(rows, split.group)
