"""Train a PyTorch model across processes without changing the model or the loop."""

from shardwise import _platform, functional  # noqa: F401
from shardwise._checkpoint.export import export
from shardwise._checkpoint.load import load
from shardwise._checkpoint.runs import latest_checkpoint
from shardwise._checkpoint.save import save
from shardwise._checkpoint.stream import stream_weights
from shardwise._comm.world import World, init, should_stop
from shardwise._data.sampler import Sampler
from shardwise._data.weighted import weighted
from shardwise._engine.engine import full_grad
from shardwise._engine.fused_adam import DistributedFusedAdam
from shardwise._engine.optimizer import ShardedOptimizer
from shardwise._engine.scaler import GradScaler
from shardwise._engine.shard import shard
from shardwise._errors import CheckpointError, DivergenceError, RankLostError, ShardwiseError
from shardwise._experts.splitting import expert_parallel
from shardwise._params.access import full_state_dict, gathered, is_sharded, local_shard
from shardwise._params.context import context_parallel
from shardwise._params.init.sharded_init import sharded_init
from shardwise._params.splitting import split, tensor_parallel
from shardwise._tools.plan import plan
from shardwise._tools.verify.entry import verify

__all__ = [
    "CheckpointError",
    "DistributedFusedAdam",
    "DivergenceError",
    "GradScaler",
    "RankLostError",
    "Sampler",
    "ShardedOptimizer",
    "ShardwiseError",
    "World",
    "context_parallel",
    "expert_parallel",
    "export",
    "full_grad",
    "full_state_dict",
    "functional",
    "gathered",
    "init",
    "is_sharded",
    "latest_checkpoint",
    "load",
    "local_shard",
    "plan",
    "save",
    "shard",
    "sharded_init",
    "should_stop",
    "split",
    "stream_weights",
    "tensor_parallel",
    "verify",
    "weighted",
]
