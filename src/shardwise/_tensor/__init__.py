"""Tensor and context parallelism: tensors split along one dimension, and the rules for them."""

from shardwise._tensor.rules import (  # noqa: F401
    attention,
    elementwise,
    gradients,
    indexing,
    losses,
    products,
    reductions,
    scans,
    shapes,
    tokens,
)
