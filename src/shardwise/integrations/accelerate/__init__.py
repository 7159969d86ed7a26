"""The `Accelerator` of Hugging Face Accelerate, on Shardwise."""

from shardwise.integrations.accelerate._accelerator import Accelerator

__all__ = ["Accelerator"]
