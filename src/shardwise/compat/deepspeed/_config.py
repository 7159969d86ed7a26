"""Reads a DeepSpeed configuration."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shardwise._errors import ArgumentError

Config = Mapping[str, Any]
ConfigSource = Config | str | os.PathLike[str]


def read(source: ConfigSource) -> Config:
    try:
        config = source if isinstance(source, Mapping) else json.loads(Path(source).read_text())
    except (OSError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"Cannot read the configuration {source!r} ({error}). Pass a dict or a JSON file."
        ) from None
    if not isinstance(config, Mapping):
        raise ArgumentError(f"The configuration in {source} must be a JSON object.")
    return config


def dtype_of(config: Config) -> torch.dtype:
    half = _enabled(config, "fp16")
    brain = _enabled(config, "bf16") or _enabled(config, "bfloat16")
    if half and brain:
        raise ArgumentError("The configuration enables both fp16 and bf16. Enable one of them.")
    return torch.float16 if half else torch.bfloat16 if brain else torch.float32


def _enabled(config: Config, section: str) -> bool:
    enabled = config.get(section, {}).get("enabled", False)
    if enabled not in (True, False):
        raise ArgumentError(f"{section}.enabled is {enabled!r}. Set it to true or false.")
    return bool(enabled)
