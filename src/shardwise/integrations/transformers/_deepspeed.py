"""A DeepSpeed configuration, with "auto" filled in from `TrainingArguments`."""

import math
from typing import Any

from shardwise._errors import ArgumentError
from shardwise.compat.deepspeed._config import Config

_Sources = dict[str, tuple[str, Any]]  # for each key, where its value comes from, and that value


def filled_from(args: Any, config: Config, data_size: int) -> Config:
    """All but the step counts, which are known only once training starts."""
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
