"""Tensor parallelism: tensors that are split along one dimension, and the rules that keep them so."""

from shardwise._tensor.rules import attention, elementwise, products, reductions, shapes  # noqa: F401
