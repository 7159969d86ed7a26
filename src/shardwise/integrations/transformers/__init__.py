"""The `Trainer` of Hugging Face transformers, on Shardwise."""

from shardwise.integrations.transformers._arguments import TrainingArguments
from shardwise.integrations.transformers._trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin", "TrainingArguments"]
