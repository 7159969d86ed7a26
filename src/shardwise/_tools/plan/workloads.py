"""Traces the user's model on the user's batch, whole or split."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardwise._errors import ArgumentError
from shardwise._tensor.example import Call
from shardwise._tensor.randomness import same_random_state_after
from shardwise._tools.plan import stand_in
from shardwise._tools.plan.configuration import describe
from shardwise._tools.plan.costs import Workload
from shardwise._tools.plan.quantities import positive
from shardwise._tools.plan.trace import trace_step
from shardwise._torch.tracing import kernels_of

_USUAL_LENGTH = 2048


@dataclass(frozen=True)
class Batch:
    size: int | None
    length: int | None
    inputs: object
    checkpointing: bool

    def __post_init__(self) -> None:
        for option, value in ("batch_size", self.size), ("sequence_length", self.length):
            if value is not None and positive(option, value) and self.inputs is not None:
                raise ArgumentError(f"example_inputs already say what {option} is. Leave it out.")


class Workloads:
    def __init__(
        self,
        model: nn.Module,
        batch: Batch,
        dtype: torch.dtype | None,
        on_cpu: bool,
        is_count: bool,
    ) -> None:
        self._model, self._batch, self._dtype, self._on_cpu = model, batch, dtype, on_cpu
        already = (getattr(each, "gradient_checkpointing", False) for each in model.modules())
        self.checkpointing = batch.checkpointing or any(each is True for each in already)
        self.assumptions: dict[str, Any] = {}
        self.notes: list[str] = []
        self._remedy = "Give the model's configuration" if is_count else "Pass example_inputs"
        self._guessed = batch.inputs is None and getattr(model, "example_input_array", None) is None
        self._example = stand_in.given_call(model, batch.inputs)
        if getattr(getattr(model, "config", None), "quantization_config", None):
            self.notes.append("Quantisation that the configuration asks for is not simulated.")

    def split_among(self, ranks: int) -> Workload:
        batch = self._batch
        asked = bool(batch.size or batch.length or batch.checkpointing or ranks > 1)
        if self._example is None:
            if asked:
                raise ArgumentError(
                    "A batch, checkpointing and tensor parallelism concern a forward pass, and "
                    f"there is none to trace. {self._remedy}, or leave them out."
                )
            return self._untraced(f"{self._remedy} to have them.")
        if not self._guessed and (batch.size or batch.length):
            raise ArgumentError("The model's example_input_array gives the batch. Leave it out.")
        try:
            return self._traced(ranks, self._example)
        except ArgumentError as error:
            if asked or not self._guessed:
                raise
            return self._untraced(str(error))

    def split_if_possible(self, ranks: int) -> Workload | None:
        assert self._example is not None
        try:
            return self._traced(ranks, self._example)
        except ArgumentError as error:
            self.notes.append(f"Tensor parallelism is left out. {error}")
            return None

    def _untraced(self, reason: str) -> Workload:
        self.notes.append(f"Activations and buffers are NOT counted, and need room too. {reason}")
        return Workload(stand_in.without_values(self._model, self._dtype), None)

    def _traced(self, ranks: int, example: Call) -> Workload:
        model, peers = stand_in.without_values(self._model, self._dtype), stand_in.Peers(ranks)
        with self._tracing():
            if self._dtype:
                stand_in.cast_inputs(model, self._dtype)
            call = self._full_call(model, example) if self._guessed else example
            if ranks > 1:
                stand_in.split_among(peers, model, example)
            if self._batch.checkpointing:
                stand_in.checkpoint_blocks(model)
            trace = trace_step(model, call)
        self.assumptions["checkpointing"] = self.checkpointing
        return Workload(model, trace, ranks, peers.bytes_sent, peers.collectives)

    def _full_call(self, model: nn.Module, example: Call) -> Call:
        positions = getattr(model.config, "max_position_embeddings", None)
        longest = positions if isinstance(positions, int) and positions > 0 else _USUAL_LENGTH
        size, length = self._batch.size or 1, self._batch.length or min(longest, _USUAL_LENGTH)
        self.assumptions["batch_size"] = size
        if "input_ids" in example[1]:
            self.assumptions["sequence_length"] = length
            if positions == longest < length:
                self.notes.append(f"The configuration allows only {longest:,} positions.")
        elif self._batch.length:
            raise ArgumentError("This model takes no tokens. Leave the sequence length out.")
        return stand_in.resized(stand_in.with_labels(model, example), size, length)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        try:
            with (
                same_random_state_after(),
                torch.inference_mode(False),
                torch.enable_grad(),
                kernels_of(accelerator=not self._on_cpu),
            ):
                yield
        except ArgumentError:
            raise
        except Exception as error:  # whatever the model's code raises
            raise ArgumentError(
                f"The model cannot be traced without its weights ({describe(error)}). Pass "
                "example_inputs that it accepts, or plan with its number of parameters."
            ) from error
