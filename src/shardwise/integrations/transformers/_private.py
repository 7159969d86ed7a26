"""The stock Trainer's private names that we rely on."""

import inspect
from typing import Any, Literal

import transformers
from transformers import trainer as stock

from shardwise import ShardwiseError
from shardwise.integrations.accelerate._replacing import replaced as replaced

TESTED_VERSION = "5.27"
# Methods of the stock Trainer, each with the parameters that we go by.
_NEEDED = {
    "_finalize_training": "",
    "_get_num_items_in_batch": "batch_samples device",
    "_get_output_dir": "trial",
    "_init_training_state": "",
    "_load_best_model": "",
    "_load_from_checkpoint": "resume_from_checkpoint",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_rng_state": "checkpoint",
    "_move_model_to_device": "model device",
    "_push_from_checkpoint": "",
    "_run_epoch": "epoch train_dataloader steps_in_epoch num_update_steps_per_epoch "
    "epochs_trained steps_trained_in_current_epoch",
    "_save": "output_dir",
    "_save_checkpoint": "model trial",
    "_save_optimizer_and_scheduler": "",
    "_save_rng_state": "",
    "get_batch_samples": "",
    "get_total_train_batch_size": "args",
    "set_initial_training_values": "args dataloader",
}
_NEEDED_FUNCTIONS = (
    "Accelerator",
    "compare_trainer_and_checkpoint_args",
    "hf_api",
    "rotate_checkpoints",
    "skip_first_batches",
)


def require_known_version() -> None:
    def fits(name: str, wanted: str) -> bool:
        method = getattr(transformers.Trainer, name, None)
        return callable(method) and {*wanted.split()} <= {*inspect.signature(method).parameters}

    missing = [f"Trainer.{name}" for name, wanted in _NEEDED.items() if not fits(name, wanted)]
    missing += [name for name in _NEEDED_FUNCTIONS if not hasattr(stock, name)]
    if missing:
        raise ShardwiseError(
            f"transformers {transformers.__version__} lacks or has changed {', '.join(missing)}, "
            f"which Shardwise's Trainer relies on. Install 'transformers=={TESTED_VERSION}.*'."
        )


def set_up_devices_again(args: Any) -> None:
    vars(args).pop("_setup_devices", None)
    with replaced(args, deepspeed=None):
        args.device  # noqa: B018


class StockTrainer(transformers.Trainer):
    """Loosens the types of the attributes that we fill with objects of our own."""

    accelerator: Any
    optimizer: Any
    model: Any

    def _loss_averages_over(self) -> Literal["labels", "samples"] | None:
        """See Note [Shares of a batch]. None for a `compute_loss` that we know nothing of."""
        if getattr(self.compute_loss, "__func__", None) is not transformers.Trainer.compute_loss:
            return None
        return "labels" if self.compute_loss_func is None else "samples"
