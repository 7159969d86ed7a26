"""Tensor parallelism: tensors split along one dimension, and the rules that keep them so."""

from shardwise._tensor.rules import (  # noqa: F401
    attention,
    elementwise,
    gradients,
    lists,
    products,
    reductions,
    shapes,
)
