"""`backward` and `autograd.grad`; see Note [Two ways for a gradient]."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from shardwise._errors import ShardwiseError
from shardwise._tensor.dispatch import NOTHING, rule
from shardwise._tensor.tensor import ContextTensor, Function, SplitTensor, local_of, whole_of, wrap
from shardwise._torch.autograd import accumulator
from shardwise._torch.tensors import map_only


def _whole(tree: Any) -> Any:
    with torch.enable_grad():  # checkpointing differentiates from inside backward
        return map_only(SplitTensor, whole_of, tree)


def _grad_targets(tensor: Any) -> list[Any]:
    """What to ask autograd for, to get all of a tensor's gradient."""
    if not isinstance(tensor, SplitTensor):
        return [tensor]
    local = [tensor.local_tensor] if tensor.gradient_reaches_local() else []
    if not tensor.requires_grad:
        return [tensor.local_tensor]  # for torch's own complaint
    if tensor.grad_fn is None:
        return [*local, GradientEdge(accumulator(tensor), 0)]
    return local or [GradientEdge(tensor.grad_fn, tensor.output_nr)]


@rule("backward")
def backward(func: Function, *args: Any, inputs: Any = None, **kwargs: Any) -> object:
    if inputs is not None:
        inputs = [inputs] if isinstance(inputs, Tensor | GradientEdge) else inputs
        wanted = list(inputs.values() if isinstance(inputs, dict) else inputs)
        for each in wanted:
            if isinstance(each, SplitTensor):
                each.retain_grad()
        inputs = [target for each in wanted for target in _grad_targets(each)]
    args, kwargs = _whole((args, kwargs))
    func(*args, inputs=inputs, **kwargs)
    return NOTHING


@rule("grad")
def grad(
    func: Function,
    outputs: Any,
    inputs: Sequence[Any],
    *,
    allow_unused: bool,
    materialize_grads: bool,
    **kwargs: Any,
) -> tuple[Tensor | None, ...]:
    """Gradients with respect to split tensors are split like them."""
    targets = [_grad_targets(each) for each in inputs]
    outputs, kwargs = _whole((outputs, kwargs))
    flat = [target for own in targets for target in own]
    arrived = iter(func(outputs, flat, allow_unused=True, **kwargs))
    grads = []
    for each, own in zip(inputs, targets, strict=True):
        terms = [
            _local_gradient(each, target, term)
            for target, term in zip(own, arrived, strict=False)
            if term is not None
        ]
        if not terms and not allow_unused:
            raise ShardwiseError(
                "One of the differentiated Tensors appears to not have been used in the graph. "
                "Set allow_unused=True if that is intended."
            )
        if not terms:
            grads.append(torch.zeros_like(each) if materialize_grads else None)
        elif isinstance(each, SplitTensor):
            grads.append(wrap(sum(terms[1:], terms[0]), each.sharding))
        else:
            grads.append(terms[0])
    return tuple(grads)


def _local_gradient(tensor: object, target: object, grad: Tensor) -> Tensor:
    if isinstance(tensor, SplitTensor) and isinstance(target, GradientEdge):
        return local_of(grad, tensor.sharding)
    return grad / tensor.sharding.group.size if isinstance(tensor, ContextTensor) else grad
