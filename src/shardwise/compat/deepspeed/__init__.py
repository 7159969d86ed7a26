"""DeepSpeed's names, as thin adapters: `from shardwise.compat import deepspeed`."""

from shardwise.compat.deepspeed import zero

__all__ = ["zero"]
