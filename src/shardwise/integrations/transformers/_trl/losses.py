"""What TRL's losses average over, which decides how the ranks' losses add up."""

from collections.abc import Iterator
from typing import Any, Literal

from shardwise import init
from shardwise._adapter_api import warn_once


def averaged_over(trainer: Any) -> Literal["labels", "samples"] | None:
    """None for a user's own `compute_loss`, and for those of TRL's experimental trainers."""
    module = getattr(trainer.compute_loss, "__module__", "")
    if module == "trl.trainer.sft_trainer" and trainer.compute_loss_func is None:
        return "labels"
    return "samples" if module.startswith("trl.trainer.") else None


def dpo_weights(trainer: Any, inputs: Any, sizes: list[int]) -> list[float]:
    """Its "sft" loss alone is a mean over tokens, and the rank's loss is weighted by samples."""
    chosen, _ = inputs["completion_mask"][:, 1:].chunk(2)
    own = chosen.sum()
    total = trainer.accelerator.gather(own).sum()
    samples = sum(sizes) if sizes else len(chosen) * init().data_size
    factor = own / total.clamp(min=1) * (samples / len(chosen))
    weights = zip(trainer.loss_types, trainer.loss_weights, strict=True)
    return [weight * factor if name == "sft" else weight for name, weight in weights]


def warn_if_per_rank(trainer: Any) -> None:
    if init().data_size > 1:
        for name in _per_rank_terms(trainer):
            warn_once(
                f"{name} is computed over each rank's own batch, as TRL does under DDP. So the "
                "result differs from that of one process with the global batch."
            )


def _per_rank_terms(trainer: Any) -> Iterator[str]:
    if getattr(trainer, "aux_loss_enabled", False):
        yield "The router's load-balancing loss"
    names = getattr(trainer, "loss_types", None) or [getattr(trainer, "loss_type", "")]
    for name in names:
        is_weighted = name == "sft" and getattr(trainer, "use_weighting", False)
        if name in ("aot", "aot_unpaired", "bnpo") or is_weighted:
            yield f"loss_type={name!r}"
    if getattr(trainer, "_entropy_bonus_enabled", False):
        yield "The entropy bonus"
