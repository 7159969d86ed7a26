"""Every key of a DeepSpeed configuration: honoured, ignored because it only tunes, or refused."""

import re

import torch

from shardwise.compat.deepspeed import _optim
from shardwise.compat.deepspeed._kinds import (
    FLAG,
    TEXT,
    Alias,
    Built,
    Ignored,
    Refused,
    Schema,
    choice,
    integer,
    number,
)

DEFAULTS = {
    "gradient_clipping": 1.0,
    "managed_gradient_accumulation": True,
    "dataloader_drop_last": False,
    "fp16.enabled": False,
    "fp16.loss_scale": 0.0,
    "fp16.initial_scale_power": 16,
    "fp16.loss_scale_window": 1000,
    "fp16.hysteresis": 2,
    "fp16.consecutive_hysteresis": False,
    "fp16.min_loss_scale": 1.0,
    "bf16.enabled": False,
    "bf16.check_grad_overflow": True,
    "zero_optimization.stage": 0,
    "zero_optimization.compute_grad_norm": True,
}

# Where DeepSpeed reads "2" and "true" as 2 and true.
QUOTING_SECTIONS = ("fp16.", "bf16.", "zero_optimization.")

# DeepSpeed passes over top-level keys that it does not know, so real files have invented ones.
# With one of these words in its name, such a key is about logging, the hosts, speed or memory.
HARMLESS_WORDS = re.compile(
    r"(^|_)(log|logs|logger|logging|verbose|debug|print|monitor\w*|profil\w+|timers?|breakdown"
    r"|tensorboard|wandb|mlflow|swanlab|comms?|nccl|backend|timeout|hostfile|port|addr"
    r"|cuda|gpus|devices?|nodes|threads|workers|memory|bucket|overlap|prefetch|checkpointing"
    r"|compile|description)(_|$)",
    re.IGNORECASE,
)


def _ignored(names: str) -> Schema:
    return dict.fromkeys(names.split(), Ignored())


def _ignored_whole(names: str) -> Schema:
    return dict.fromkeys(names.split(), Ignored(takes_anything=True))


def _refused(names: str, remedy: str = "Remove it.", off_by_default: bool = False) -> Schema:
    return dict.fromkeys(names.split(), Refused(remedy, off_by_default=off_by_default))


_DTYPE = choice(
    dict.fromkeys(["fp32", "float32", "float"], torch.float32)
    | dict.fromkeys(["bf16", "bfloat16"], torch.bfloat16)
    | dict.fromkeys(["fp16", "float16", "half"], torch.float16)
)
_FP32_STATE = "Remove it: master weights and optimizer state are fp32."

_ZERO: Schema = {
    "stage": integer(0, 3),
    "cpu_offload": FLAG,
    "offload_optimizer": {
        "device": choice({name: name for name in ("none", "cpu", "nvme")}),
        "nvme_path": TEXT,
        **_ignored(
            "buffer_count pin_memory pipeline pipeline_read pipeline_write fast_init ratio "
            "super_offload cpuadam_cores_perc"
        ),
    },
    "offload_param": Ignored("device nvme_path buffer_count buffer_size max_in_cpu pin_memory"),
    "compute_grad_norm": FLAG,
    "stage3_gather_16bit_weights_on_model_save": FLAG,
    **dict.fromkeys(
        ["gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save"],
        Alias("stage3_gather_16bit_weights_on_model_save"),
    ),
    **_ignored(
        "contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce "
        "allgather_partitions allgather_bucket_size overlap_comm sub_group_size "
        "retain_gpu_grad_partition_until_step load_from_fp32_weights elastic_checkpoint "
        "cpu_offload_param cpu_offload_params cpu_offload_use_pin_memory ignore_unused_parameters "
        "legacy_stage1 round_robin_gradients parameter_alignment zero_hpz_partition_size "
        "memory_efficient_linear pipeline_loading_checkpoint override_module_apply "
        "log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory "
        "mics_shard_size mics_hierarchical_params_gather"
    ),
    **{
        prefix + name: Ignored()
        for prefix in ("stage3_", "")
        for name in _ignored(
            "prefetch_bucket_size param_persistence_threshold model_persistence_threshold "
            "max_live_parameters max_reuse_distance module_granularity_threshold "
            "use_all_reduce_for_fetch_params allgather_sequential"
        )
    },
    "leaf_module": Ignored("classes names name_suffixes"),
    **_refused(
        "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients "
        "zeropp_loco_param",
        "Remove it: Shardwise sends weights and gradients unquantised.",
    ),
    **_refused("zenflow reflow"),
}

SCHEMA: Schema = {
    "train_batch_size": integer(1),
    "train_micro_batch_size_per_gpu": integer(1),
    "gradient_accumulation_steps": integer(1),
    "managed_gradient_accumulation": FLAG,
    "gradient_clipping": number(0),
    "dataloader_drop_last": FLAG,
    "optimizer": Built(_optim.optimizer_schema),
    "scheduler": Built(_optim.scheduler_schema),
    "fp16": {
        "enabled": FLAG,
        "loss_scale": number(0),
        "initial_scale_power": integer(0, 127),
        "loss_scale_window": integer(1),
        "hysteresis": integer(0),
        "consecutive_hysteresis": FLAG,
        "min_loss_scale": number(0),
        "auto_cast": FLAG,  # inputs are always cast; without it DeepSpeed fails on fp32 ones
        **_refused("fp16_master_weights_and_grads", _FP32_STATE),
    },
    "bf16": {
        "enabled": FLAG,
        "check_grad_overflow": FLAG,
        "immediate_grad_update": Ignored(),
        **_refused("bf16_master_weights_and_grads bf16_optimizer_states", _FP32_STATE),
    },
    "bfloat16": Alias("bf16"),
    "communication_data_type": _DTYPE,
    "data_types": {
        "grad_accum_dtype": _DTYPE,
        **_refused("param_dtype", "Remove it, and enable fp16 or bf16."),
        **_refused("buffer_dtype", "Remove it, and cast the buffers yourself."),
        "keep_in_fp32_modules": Refused(
            "Name them in the model's attribute _keep_in_fp32_modules.", off=("auto",)
        ),
    },
    "zero_optimization": _ZERO,
    "checkpoint": {
        **_ignored("load_universal checkpoint_serialization"),
        "tag_validation": Ignored(takes_text=True),
        "parallel_write": Ignored("pipeline_stage"),
        "writer": Ignored(
            "type io_buffer_size io_buffer_double io_multiplier show_statistics data_parallel "
            "decoupled"
        ),
        **_refused("use_node_local_storage", "Save to a file system that all hosts share."),
    },
    # Speed and memory.
    **_ignored(
        "prescale_gradients gradient_predivide_factor sparse_gradients disable_allgather "
        "allgather_size fp32_allreduce disable_python_gc vocabulary_size graph_harvesting "
        "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer "
        "use_data_before_expert_parallelism data_parallel_size"
    ),
    "seq_parallel_communication_data_type": Ignored(takes_text=True),
    **_ignored_whole(
        "activation_checkpointing partition_activations number_checkpoints aio compile deepcompile "
        "cuda_visible_devices"
    ),
    # Logging.
    **_ignored("steps_per_print wall_clock_breakdown memory_breakdown dump_state"),
    "log_level": Ignored(takes_text=True),
    **_ignored_whole(
        "timers tensorboard csv_monitor wandb comet monitor_config comms_logger comms_config "
        "flops_profiler"
    ),
    # Features that Shardwise lacks, or has under another name.
    "gradient_allreduce_op": Refused("Multiply the loss by the number of ranks.", off=("mean",)),
    "tensor_parallel": Refused(
        "Call shardwise.init(tensor_parallel=N) and shardwise.tensor_parallel(model) first.",
        off=(0, 1),
        switch="autotp_size",
    ),
    # DeepSpeed reads it only for a PipelineModule, which there is none of here.
    "pipeline": Refused(off=(0, 1, "auto"), switch="stages", off_by_default=True),
    "sequence_parallel_size": Refused(off=(0, 1)),
    "amp": Refused("Enable fp16 or bf16 instead.", off=(False, "auto"), off_by_default=True),
    **_refused("torch_autocast", "Enable bf16, or call the engine inside torch.autocast.", True),
    **_refused("deterministic_mode", "Call torch.use_deterministic_algorithms(True) instead."),
    **_refused(
        "autotuning curriculum_learning data_efficiency eigenvalue elasticity hybrid_engine nebula "
        "progressive_layer_drop",
        off_by_default=True,
    ),
    **_refused(
        "compression_training datastates_ckpt expert_parallel quantization quantize_training "
        "sparse_attention weight_quantization"
    ),
}
