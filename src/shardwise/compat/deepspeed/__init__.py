"""DeepSpeed's names, as thin adapters: `import shardwise.compat.deepspeed as deepspeed`."""

from shardwise.compat.deepspeed import zero
from shardwise.compat.deepspeed._engine import DeepSpeedEngine
from shardwise.compat.deepspeed._initialize import (
    add_config_arguments,
    init_distributed,
    initialize,
)

__all__ = ["DeepSpeedEngine", "add_config_arguments", "init_distributed", "initialize", "zero"]
