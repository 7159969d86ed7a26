"""Strategies for Lightning's `Trainer` and for Fabric."""

from importlib.util import find_spec as _find_spec

if _find_spec("lightning") is None:
    raise ImportError(
        "Shardwise's strategies need the package `lightning`: pip install 'shardwise[lightning]'. "
        "In place of `pytorch_lightning`, import `lightning.pytorch`, which has the same names."
    )

from shardwise.integrations.lightning._fabric import ShardwiseFabricStrategy
from shardwise.integrations.lightning._trainer import ShardwiseStrategy

__all__ = ["ShardwiseFabricStrategy", "ShardwiseStrategy"]
