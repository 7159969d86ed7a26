"""`TrainingArguments`: the world that they describe, their conflicts, and DeepSpeed's "auto"."""

import dataclasses
import math
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn

from shardwise import World, init
from shardwise import _adapter_api as api
from shardwise._adapter_api import ArgumentError
from shardwise.compat.deepspeed._config import Config
from shardwise.integrations.transformers._private import replaced, set_up_devices_again

_Sources = dict[str, tuple[str, Any]]  # for each key, where its value comes from, and that value


@dataclasses.dataclass
class TrainingArguments(transformers.TrainingArguments):
    """The stock arguments, except that `deepspeed=` is left to our Trainer to read."""

    def __post_init__(self) -> None:
        if not dist.is_initialized():
            api.adopt_task()
        with replaced(self, deepspeed=None):
            super().__post_init__()  # type: ignore[no-untyped-call]


def find_other_tasks(args: Any) -> None:
    """The stock arguments take a task of srun or mpirun for a lone process with all the GPUs."""
    if not dist.is_initialized():
        api.adopt_task()
    if args.device.type != "cpu" and args.world_size == 1 < int(os.environ.get("WORLD_SIZE", 1)):
        set_up_devices_again(args)


def init_world(args: Any, options: dict[str, Any]) -> World:
    """`options` are those of `init`."""
    if args.ddp_timeout != transformers.TrainingArguments.ddp_timeout:
        options = {"timeout": args.ddp_timeout} | options
    return init(**{"device": args.device} | options)


def refuse_conflicts(args: Any, model: nn.Module | None, options: dict[str, Any]) -> None:
    for name, remedy in _conflicts(args, model, options):
        raise ArgumentError(f"{name} cannot be used with Shardwise's Trainer. {remedy}")


def _conflicts(
    args: Any, model: nn.Module | None, options: dict[str, Any]
) -> Iterator[tuple[str, str]]:
    remedies = {
        "fsdp": "Remove it; stage=3 shards the same things.",
        "parallelism_config": "Remove it, and pass tensor_parallel=, context_parallel= or "
        "replicas=.",
        "auto_find_batch_size": "Ranks run out of memory one by one; choose a batch size.",
        "save_on_each_node": "Give output_dir on a file system that all hosts share.",
        "bf16_full_eval": "Pass compute_dtype=torch.bfloat16 to the Trainer.",
        "fp16_full_eval": "Pass compute_dtype=torch.float16 to the Trainer.",
    }
    yield from ((name, remedy) for name, remedy in remedies.items() if getattr(args, name, None))
    for variable in "ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED":
        if os.environ.get(variable, "").lower() in ("1", "true"):
            yield variable, "Launch with torchrun, or with an accelerate configuration without it."
    if "://" in str(args.output_dir):
        yield "A URL as output_dir", "The stock Trainer writes to folders only; mount the bucket."
    if args.n_gpu > 1:
        yield f"One process on {args.n_gpu} GPUs", "Launch with torchrun, one rank for each."
    if args.accelerator_config.split_batches:
        yield "split_batches", "Divide the per-device batch sizes by the number of ranks instead."
    if not getattr(args, "dataloader_in_order", True):
        yield "dataloader_in_order=False", "The ranks must keep to one order; leave it at True."
    if "layerwise" in args.optim.value or "lomo" in args.optim.value:
        yield f"optim={args.optim.value!r}", "Pass step_in_backward=True with another optimizer."
    if getattr(model, "is_distributed_loading_by_transformers", False):
        yield "A model loaded with distributed_config", "Load it inside shardwise.sharded_init()."
    if len(set((getattr(model, "hf_device_map", None) or {}).values())) > 1:
        yield "A device_map over several devices", "Load it inside shardwise.sharded_init()."
    if options.get("step_in_backward"):
        without = "step_in_backward=True keeps no gradients; "
        if args.max_grad_norm > 0:
            yield "max_grad_norm", f"{without}set max_grad_norm=0."
        if args.gradient_accumulation_steps > 1:
            yield "gradient_accumulation_steps", f"{without}leave it at 1."
        if args.fp16 or options.get("compute_dtype") == torch.float16:
            yield "fp16", f"{without}use bf16, which needs no loss scaling."


def refuse_given_twice(trainer: Any, options: dict[str, Any], config: Config | None) -> None:
    if api.sharded_form(trainer.optimizer) and options:
        raise ArgumentError(
            f"The optimizer is sharded already, so {', '.join(options)} cannot "
            "apply. Leave out the call of shard(), or the Trainer's options."
        )
    given = {
        "optimizer": trainer.optimizer or trainer.optimizer_cls_and_kwargs,
        "scheduler": trainer.lr_scheduler,
    }
    for section, own in given.items():
        if own and config and f"{section}.type" in config:
            raise ArgumentError(
                f"The Trainer got its own {section}, and the DeepSpeed configuration has one "
                "too. Remove one of them."
            )


def filled_from(args: Any, config: Config, data_size: int) -> Config:
    """Fill in each "auto" but the step counts, which are known only once training starts."""
    total = args.per_device_train_batch_size * args.gradient_accumulation_steps * data_size
    sources: _Sources = {
        key: (name, getattr(args, name))
        for key, name in {
            "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
            "gradient_accumulation_steps": "gradient_accumulation_steps",
            "gradient_clipping": "max_grad_norm",
            "optimizer.params.lr": "learning_rate",
            "optimizer.params.eps": "adam_epsilon",
            "optimizer.params.weight_decay": "weight_decay",
            "scheduler.params.warmup_max_lr": "learning_rate",
            "fp16.enabled": "fp16",
            "bf16.enabled": "bf16",
        }.items()
    }
    sources["train_batch_size"] = "the global batch", total
    sources["optimizer.params.betas"] = (
        "adam_beta1 and adam_beta2",
        [args.adam_beta1, args.adam_beta2],
    )
    return _filled(config.filled({"scheduler.params.warmup_min_lr": 0}), sources)


def with_step_counts(args: Any, config: Config, steps: int) -> Config:
    warm_up = max(1, args.get_warmup_steps(steps))
    sources: _Sources = {
        "scheduler.params.total_num_steps": ("the number of training steps", steps),
        "scheduler.params.warmup_num_steps": ("warmup_steps", warm_up),
    }
    return _filled(config, sources)


def merged_options(config: Config, given: dict[str, Any]) -> dict[str, Any]:
    """The options of `shard`, from the configuration and from the Trainer's keywords."""
    configured = config.shard_options()
    is_default = {"stage"} if "zero_optimization.stage" not in config else set()
    for name in sorted(configured.keys() & given.keys() - is_default):
        if configured[name] != given[name]:
            raise ArgumentError(
                f"The Trainer got {name}={given[name]!r}, and the DeepSpeed configuration means "
                f"{name}={configured[name]!r}. Set it in one place."
            )
    return configured | given


def _filled(config: Config, sources: _Sources) -> Config:
    config = config.filled({key: value for key, (_, value) in sources.items()})
    differences = [
        f"{key} is {config[key]}, but {name} is {value}"
        for key, (name, value) in sources.items()
        if key in config and not _is_same(config[key], value)
    ]
    if differences:
        raise ArgumentError(
            "The DeepSpeed configuration and the TrainingArguments disagree: "
            f'{"; ".join(differences)}. Set these keys to "auto".'
        )
    return config


def _is_same(configured: Any, value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_same, configured, value))
    return math.isclose(configured, value)
