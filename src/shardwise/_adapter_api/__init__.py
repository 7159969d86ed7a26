"""All that `compat` and `integrations` may use beyond the public API; import-linter enforces it.

Engines, buckets, stage-3 units and the checkpoint format stay behind the functions here, so they
can change without touching an adapter. Adapters import this package, and none of its modules.
"""

from shardwise._activations.logits.tensor import Logits
from shardwise._adapter_api.checkpoints import (
    WeightFiles,
    can_export,
    exported_names,
    has_checkpoint,
    hiding,
    random_state_restorer,
    read_extra,
    saved_names,
    set_aside_if_damaged,
    weight_files,
    without_frozen_base,
)
from shardwise._adapter_api.optimizers import (
    StateDict,
    connected_to,
    finish_gradient_sync,
    gather_state,
    gives_shards,
    held_by,
    is_replaced,
    link_of,
    load_optimizer_state,
    make_plain,
    no_sync_if_free,
    plain_state_dict,
    redirected_methods,
    settings_of,
    shard_state_only,
    step_with,
    whole_optimizer_state,
    whole_weights,
)
from shardwise._adapter_api.options import (
    INIT_OPTIONS,
    SHARD_OPTIONS,
    call_path,
    check_stage,
    has_world,
    ignore,
    shard_for_evaluation,
    take,
    treat_as_models,
    without_offload,
)
from shardwise._adapter_api.params import (
    as_forward,
    final_local_shard,
    forward_all_gathers,
    has_managed,
    in_gathered_block,
    in_pass_or_construction,
    in_sharded_init,
    is_all_sharded,
    is_managed,
    origin_of,
    unshard_during_forward,
    went_through_shard,
)
from shardwise._adapter_api.splitting import (
    any_split,
    group_size,
    has_example_inputs,
    in_forward_or_backward,
    leads_group,
    materialized,
    share_random_state_in_group,
    split_again,
    split_over_mesh,
)
from shardwise._checkpoint.export_reading import load_converted
from shardwise._checkpoint.location import Location
from shardwise._checkpoint.runs import pass_over
from shardwise._checkpoint.stages import stage as io_step
from shardwise._checkpoint.staging import new_staging_folder, publish, withdraw
from shardwise._checkpoint.storage import LocalPath, PathLike, locate, make_durable
from shardwise._checkpoint.values import fingerprint
from shardwise._comm.agreement import failing_together, require_same
from shardwise._comm.cluster import Task, adopt_task, current_task
from shardwise._comm.group import Group
from shardwise._comm.loader_workers import STOP_SIGNALS, shelter
from shardwise._comm.stopping import listen, request_stop
from shardwise._comm.weight_use import observe_weight_use
from shardwise._comm.world import current_mesh, stop_reason
from shardwise._engine.optimizer import Params, build, sharded_form
from shardwise._errors import ArgumentError
from shardwise._log import warn, warn_at_user_line, warn_once
from shardwise._optim.swap import parameters
from shardwise._params.access import parameters_in, whole_values
from shardwise._params.init.sharded_init import adopt, constructing
from shardwise._params.param import ParamClasses
from shardwise._params.stage3.placeholder import Placeholder
from shardwise._params.stage3.unsharded import UnshardedParameter
from shardwise._tensor.parameter import SplitParameter
from shardwise._tensor.randomness import same_random_state_after
from shardwise._tensor.row_wise import call_row_wise
from shardwise._tensor.tensor import SplitTensor
from shardwise._torch.autograd import never_compiled
from shardwise._torch.checkpoint import without_wrappers
from shardwise._torch.subclasses import CopiedAsPlain, set_class
from shardwise._torch.tensors import (
    as_leaf,
    called_by_parameter_constructor,
    leaves,
    map_only,
    no_torch_function,
    own_parameters,
)
from shardwise.functional._registry import RULES

__all__ = [  # noqa: RUF022
    # Errors and warnings.
    "ArgumentError", "warn", "warn_at_user_line", "warn_once",
    # The ranks, their launcher, and stopping on a signal.
    "Group", "current_mesh", "failing_together", "require_same", "fingerprint",
    "Task", "adopt_task", "current_task",
    "STOP_SIGNALS", "listen", "request_stop", "shelter", "stop_reason",
    # Optimizers.
    "RULES", "Params", "build", "parameters", "sharded_form",
    # Parameters, and the bases of another library's parameter classes.
    "adopt", "constructing", "parameters_in", "whole_values",
    "ParamClasses", "CopiedAsPlain", "Placeholder", "UnshardedParameter",
    "SplitParameter", "SplitTensor", "call_row_wise",
    "observe_weight_use",
    # Checkpoint files.
    "LocalPath", "Location", "PathLike", "locate", "io_step", "load_converted",
    "make_durable", "new_staging_folder", "pass_over", "publish", "withdraw",
    # Helpers for torch.
    "as_leaf", "called_by_parameter_constructor", "leaves", "map_only", "never_compiled",
    "no_torch_function", "own_parameters", "same_random_state_after", "set_class",
    "without_wrappers", "Logits",
    # From options.py.
    "treat_as_models", "has_world", "call_path",
    "ignore", "check_stage", "take", "without_offload", "shard_for_evaluation", "INIT_OPTIONS",
    "SHARD_OPTIONS",
    # From optimizers.py.
    "no_sync_if_free", "link_of", "is_replaced", "gives_shards", "make_plain",
    "whole_weights", "whole_optimizer_state", "load_optimizer_state", "settings_of",
    "finish_gradient_sync", "redirected_methods", "shard_state_only", "step_with",
    "gather_state", "plain_state_dict", "held_by", "connected_to", "StateDict",
    # From params.py.
    "has_managed", "origin_of", "in_gathered_block", "in_pass_or_construction",
    "went_through_shard", "is_all_sharded", "is_managed", "forward_all_gathers", "as_forward",
    "unshard_during_forward", "in_sharded_init", "final_local_shard",
    # From splitting.py.
    "split_over_mesh", "share_random_state_in_group", "group_size", "leads_group", "materialized",
    "any_split", "has_example_inputs", "in_forward_or_backward", "split_again",
    # From checkpoints.py.
    "hiding", "WeightFiles", "weight_files",
    "random_state_restorer", "read_extra", "saved_names", "has_checkpoint", "set_aside_if_damaged",
    "can_export", "exported_names", "without_frozen_base",
]  # fmt: skip
