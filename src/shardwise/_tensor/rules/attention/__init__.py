"""Rules for attention: fused, split by heads or along the sequence, and eager."""

from shardwise._tensor.rules.attention import eager, fused  # noqa: F401
