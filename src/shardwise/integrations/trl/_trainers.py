"""TRL's three main trainers. The mixin does the work, as it does for the others."""

from trl.trainer import dpo_trainer, grpo_trainer, sft_trainer

from shardwise.integrations.transformers import TrainerMixin


class SFTTrainer(TrainerMixin, sft_trainer.SFTTrainer):
    """`trl.SFTTrainer` with the options of `shard` and `init`; see `TrainerMixin`."""


class DPOTrainer(TrainerMixin, dpo_trainer.DPOTrainer):
    """`trl.DPOTrainer` with the options of `shard` and `init`; see `TrainerMixin`."""


class GRPOTrainer(TrainerMixin, grpo_trainer.GRPOTrainer):
    """`trl.GRPOTrainer` with the options of `shard` and `init`; see `TrainerMixin`."""
