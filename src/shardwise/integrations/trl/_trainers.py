"""TRL's three main trainers. The mixin does the work, as it does for the others."""

import trl

from shardwise.integrations.transformers import TrainerMixin


class SFTTrainer(TrainerMixin, trl.SFTTrainer):
    """`trl.SFTTrainer` with the options of `shard` and `init`; see `TrainerMixin`."""


class DPOTrainer(TrainerMixin, trl.DPOTrainer):
    """`trl.DPOTrainer` with the options of `shard` and `init`; see `TrainerMixin`."""


class GRPOTrainer(TrainerMixin, trl.GRPOTrainer):
    """`trl.GRPOTrainer` with the options of `shard` and `init`; see `TrainerMixin`."""
