"""Makes the ranks' losses add up to the loss that one process has on all their batches.

Note [Shares of a batch]
A loss is either a mean over its batch or a sum divided by `num_items_in_batch`, and nothing tells
which: many models accept the count and ignore it. So a rank with the share s of a batch is told s
times the count of all ranks, and its loss is weighted by s. A sum comes out right for any s. A mean
does if s is the share of what it averages over: labels for a model's own loss, else samples.
"""

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.trainer_pt_utils import find_batch_size

from shardwise._adapter_api import current_mesh, group_size, leads_group, warn_once
from shardwise.integrations.transformers._private import replaced

_IGNORED_LABEL = -100
_UNKNOWN_MEAN = (
    "This Trainer has its own compute_loss, and the ranks' samples differ in their number of "
    "labels. A mean over tokens then differs from that of one process: divide their sum by "
    "num_items_in_batch, or pass that to the model. A mean over samples is exact."
)
_UNWEIGHED = (
    "training_step did not call self.accelerator.backward(loss). With loss.backward() all ranks' "
    "batches weigh the same, whatever their size, and the gradient is not that of one process."
)


class _Share(NamedTuple):
    weight: float  # the mean over the ranks is 1
    items: Tensor | None  # to pass as `num_items_in_batch`
    own_samples: int
    all_samples: int

    @property
    def is_filler(self) -> bool:
        return self.own_samples == 0

    def weighted(self, loss: Tensor) -> Tensor:
        # A mean over no labels is NaN.
        return loss * self.weight if self.weight else torch.zeros_like(loss)


class Shares:
    """Wraps a trainer's steps, for one epoch or one evaluation."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._shifts_labels = getattr(trainer, "_loss_shifts_labels", False)
        self._mesh = current_mesh()
        self._across_ranks = trainer.args.average_tokens_across_devices
        self._mean_over = trainer._loss_averages_over()
        per_sequence = hasattr(getattr(trainer.model, "config", None), "ctc_loss_reduction")
        self._counts_labels = self._across_ranks and not per_sequence
        self._waiting: deque[_Share] = deque()
        self._in_training: _Share | None = None
        self.in_evaluation: _Share | None = None

    def _count_items(self, batches: list[Any]) -> Any:
        return self._trainer._get_num_items_in_batch(batches, self._trainer.args.device)

    def _locally(self) -> contextlib.AbstractContextManager[None]:
        """The stock methods then neither add up counts nor scale the loss."""
        return replaced(self._trainer.args, average_tokens_across_devices=False)

    def _labels_in(self, batch: Any) -> int:
        if not self._counts_labels or not isinstance(batch, Mapping):
            return 0
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, Tensor):
            return 0
        if self._shifts_labels and "shift_labels" not in batch and labels.dim() > 1:
            labels = labels[..., 1:]
        return int(labels.ne(_IGNORED_LABEL).sum())

    def _divide(self, batches: list[Any], samples: list[int | None], items: Any) -> list[_Share]:
        """`items` is this rank's count over all the batches, or None."""
        world = self._mesh.world
        sizes = [
            (find_batch_size(batch) or 1) if count is None else count  # type: ignore[no-untyped-call]
            for batch, count in zip(batches, samples, strict=True)
        ]
        labels = [size and self._labels_in(each) for each, size in zip(batches, sizes, strict=True)]
        own_items = items
        if items is not None and not all(sizes):
            real = [batch for batch, size in zip(batches, sizes, strict=True) if size]
            own_items = self._count_items(real)
        note = sizes, labels, 0.0 if own_items is None else float(own_items)
        by_rank = self._mesh.all.all_gather_object(f"divide {len(batches)} batches", note)
        notes = by_rank[:: group_size(world)]
        all_items = sum(theirs for _, _, theirs in notes)

        shares = []
        for index, size in enumerate(sizes):
            all_samples = sum(theirs[index] for theirs, _, _ in notes)
            all_labels = sum(theirs[index] for _, theirs, _ in notes)
            by_samples = size / all_samples
            by_labels = labels[index] / all_labels if all_labels else by_samples
            share = by_labels if self._mean_over == "labels" else by_samples
            if self._mean_over is None and by_labels != by_samples:
                warn_once(_UNKNOWN_MEAN)
            told = items
            if items is not None and self._across_ranks:
                told = torch.tensor(all_items * (share or 1), device=world.device)
            shares.append(_Share(share * world.data_size, told, size, all_samples))
        return shares

    @property
    def is_repeat(self) -> bool:
        """Whether another rank counts the current batch."""
        return not leads_group(self._mesh.world) or bool(
            self._in_training and self._in_training.is_filler
        )

    def training(self) -> contextlib.AbstractContextManager[None]:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        fetch, train = trainer.get_batch_samples, trainer.training_step

        def get_batch_samples(source: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
            samples: list[int | None] = []

            def noting() -> Iterator[Any]:
                for batch in source:
                    samples.append(accelerator.own_samples)
                    yield batch

            with self._locally():
                batches, items = fetch(noting(), *args, **kwargs)
                if len(samples) != len(batches):  # a subclass has regrouped them
                    samples = [None] * len(batches)
                self._waiting = deque(self._divide(batches, samples, items) if batches else ())
            return batches, items

        def training_step(model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
            share = self._in_training = self._waiting.popleft()
            with (
                self._locally(),
                accelerator.training_on(share.own_samples),
                replaced(accelerator, loss_weight=share.weight, weighed=False),
            ):
                loss = train(model, inputs, share.items)
                if not accelerator.weighed and self._mesh.world.data_size > 1:
                    warn_once(_UNWEIGHED)
            if share.is_filler and isinstance(inputs, MutableMapping):
                for name, value in inputs.items():  # the loop goes on to count its tokens
                    if isinstance(value, Tensor) and value.dim():
                        inputs[name] = value[:0]
            return share.weighted(loss)

        return replaced(trainer, get_batch_samples=get_batch_samples, training_step=training_step)

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        predict, gather = trainer.prediction_step, trainer.gather_function
        # Seq2SeqTrainer's choice, with which a short last batch weighs as much as a full one.
        weighs_alike = gather == accelerator.gather
        gather = accelerator.gather_for_metrics if weighs_alike else gather
        losses: list[Tensor] = []

        def prediction_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            with self._locally():
                items = self._count_items([inputs]) if isinstance(inputs, Mapping) else None
                (share,) = self._divide([inputs], [accelerator.own_samples], items)
                with replaced(self, in_evaluation=share):
                    loss, *outputs = predict(model, inputs, *args, **kwargs)
            if loss is not None:
                loss = accelerator.gather(share.weighted(loss.float())).mean()
                state = accelerator.gradient_state
                rows = trainer.args.eval_batch_size * self._mesh.world.data_size
                if state.end_of_dataloader and not weighs_alike:
                    # The stock loop goes by the dataset's length, even if a sampler repeats.
                    known = min(state.remainder or rows, rows)
                    rows = share.all_samples if state.remainder < 0 else known
                losses.append(loss.repeat(rows))
            return loss, *outputs

        def gather_function(values: Any) -> Any:
            """The loop gathers a step's loss first, and that is already all ranks'."""
            return losses.pop() if losses else gather(values)

        return replaced(trainer, prediction_step=prediction_step, gather_function=gather_function)
