"""The trainers of TRL, on Shardwise."""

from shardwise.integrations.transformers import TrainerMixin
from shardwise.integrations.trl._trainers import DPOTrainer, GRPOTrainer, SFTTrainer

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer", "TrainerMixin"]
