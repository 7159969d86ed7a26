"""DeepSpeed's names, as thin adapters: `import shardwise.compat.deepspeed as deepspeed`."""

from shardwise.compat.deepspeed import zero
from shardwise.compat.deepspeed._engine import DeepSpeedEngine
from shardwise.compat.deepspeed._initialize import (
    add_config_arguments,
    init_distributed,
    initialize,
)

__all__ = ["DeepSpeedEngine", "add_config_arguments", "init_distributed", "initialize", "zero"]

_INSTEAD = {
    "ops": "torch.optim.AdamW, which is fused and offloaded as the configuration says",
    "comm": "torch.distributed",
    "checkpointing": "torch.utils.checkpoint",
    "get_accelerator": "engine.device and torch.accelerator",
    "init_inference": "shardwise.shard(model, None) or shardwise.tensor_parallel(model)",
    "utils": "shardwise.full_grad, full_state_dict or gathered to reach sharded tensors",
}


def __getattr__(name: str) -> object:
    remedy = f" Use {_INSTEAD[name]}." if name in _INSTEAD else ""
    raise AttributeError(f"Shardwise's DeepSpeed adapter has no {name!r}.{remedy}")
