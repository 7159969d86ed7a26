"""Tensor parallelism: tensors split along one dimension, and the operator rules for them."""

from shardwise._tensor.rules import (  # noqa: F401
    attention,
    elementwise,
    gradients,
    products,
    reductions,
    shapes,
)
