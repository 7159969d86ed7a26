"""ColossalAI's tensor interface of 2022, over Shardwise's split parameters."""

from shardwise.compat.colossalai._launch import get_current_device, launch
from shardwise.compat.colossalai._optimizer import ColossalaiOptimizer
from shardwise.compat.colossalai._parameters import (
    ColoInitContext,
    ColoParameter,
    ColoTensor,
    ComputePattern,
    ComputeSpec,
    ProcessGroup,
    ShardSpec,
)

__all__ = [
    "ColoInitContext",
    "ColoParameter",
    "ColoTensor",
    "ColossalaiOptimizer",
    "ComputePattern",
    "ComputeSpec",
    "ProcessGroup",
    "ShardSpec",
    "get_current_device",
    "launch",
]
