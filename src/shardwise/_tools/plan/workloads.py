"""Traces the user's batch on a copy of the model without values, prepared as on a rank."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from shardwise._activations import chunked_loss
from shardwise._activations.blocks import recomputable_blocks
from shardwise._activations.chunked_loss import ChunkedLoss
from shardwise._activations.logits.output_layer import OutputLayer, find_output_layers
from shardwise._activations.logits.usage import Usage
from shardwise._activations.recompute import Recompute
from shardwise._engine import precision
from shardwise._errors import ArgumentError
from shardwise._experts.finding import ExpertChoice, find_experts, holds_experts
from shardwise._params.packed import dense_shape
from shardwise._params.stage3.discovery import find_blocks
from shardwise._tensor import entries
from shardwise._tensor.example import Call, example_call, run_example
from shardwise._tensor.randomness import same_random_state_after
from shardwise._tools.plan import quantised
from shardwise._tools.plan.configuration import describe, use_torch_kernels
from shardwise._tools.plan.job import Job
from shardwise._tools.plan.shapes_only import ShapesOnly
from shardwise._tools.plan.splitting import Splitting
from shardwise._tools.plan.strategies import Workload
from shardwise._tools.plan.trace import Recorder, forget_backward_reads
from shardwise._torch.tensors import map_only
from shardwise._torch.tracing import kernels_of, without_global_hooks

_USUAL_LENGTH = 2048


@dataclass(frozen=True)
class Batch:
    size: int | None
    length: int | None
    inputs: object


class Variant(NamedTuple):
    """The options that change what a forward and backward pass holds."""

    tensor_parallel: int = 1
    chunked_loss: bool = False
    recompute: bool | float = False
    context_parallel: int = 1
    expert_parallel: int = 1

    @property
    def group_size(self) -> int:
        """The fewest ranks that can run it."""
        return self.tensor_parallel * self.context_parallel * self.expert_parallel


_IN_WORDS = {
    "context_parallel": "Context parallelism",
    "tensor_parallel": "Tensor parallelism",
    "expert_parallel": "Expert parallelism",
    "recompute": "Recomputation",
    "chunked_loss": "The chunked loss",
}


class Workloads:
    def __init__(
        self,
        model: nn.Module,
        batch: Batch,
        dtype: torch.dtype | None,
        job: Job,
        is_count: bool,
        experts: ExpertChoice | None,
    ) -> None:
        self.model, self._batch, self.dtype, self._job = model, batch, dtype, job
        already = (getattr(each, "gradient_checkpointing", False) for each in model.modules())
        self.checkpoints_itself = any(each is True for each in already)
        # Single layers gain nothing from recomputation, but asking for it is no error.
        self._has_layers = bool(find_blocks(model) - {model})
        self.blocks = 0 if self.checkpoints_itself else len(recomputable_blocks(model))
        has_experts = experts is not None or any(map(holds_experts, model.modules()))
        layers = find_experts(model, experts) if has_experts else []
        self.expert_choice = experts
        self.experts = min((layer.size for layer in layers), default=0)  # in a layer
        self.assumptions: dict[str, Any] = {}
        self.notes: list[str] = []
        self._remedy = "Give the model's configuration" if is_count else "Pass example_inputs"
        self.has_own_inputs = batch.inputs is not None
        self._guessed = batch.inputs is None and getattr(model, "example_input_array", None) is None
        self._example = _given_call(model, batch.inputs)
        self._call = None if self._guessed else self._example  # of the batch's full size
        self._given = Variant()
        self._known: dict[Variant, Workload | None] = {}
        if quantised.settings_to_apply(model):
            self.notes.append("Quantisation that the configuration asks for is not simulated.")

    def as_given(self, variant: Variant, is_timed: bool) -> Workload:
        batch, self._given = self._batch, variant
        asked = bool(batch.size or batch.length or variant != Variant() or is_timed)
        if self._example is None:
            if asked:
                raise ArgumentError(
                    "A batch, rates, the chunked loss, recomputation and a split model concern a "
                    f"forward pass, and there is none to trace. {self._remedy}, or leave them out."
                )
            return self._untraced(f"{self._remedy} to have them.")
        if not self._guessed and (batch.size or batch.length):
            raise ArgumentError("The model's example_input_array gives the batch. Leave it out.")
        if variant.recompute and not (self.blocks or self.checkpoints_itself or self._has_layers):
            raise ArgumentError("This model has no blocks to recompute. Leave that option off.")
        try:
            work = self._known[variant] = self._traced(variant, self._example)
        except ArgumentError as error:
            if asked or not self._guessed:
                raise
            return self._untraced(str(error))
        self.assumptions["checkpointing"] = self.checkpoints_itself or variant.recompute == 1
        if variant.chunked_loss:
            self.assumptions["chunked_loss"] = True
        if 0 < variant.recompute < 1:
            self.assumptions["recompute"] = variant.recompute
        return work

    def if_possible(self, variant: Variant) -> Workload | None:
        assert self._example is not None
        if variant not in self._known:
            try:
                self._known[variant] = self._traced(variant, self._example)
            except ArgumentError as error:
                self._known[variant] = None
                new = (n for n in _IN_WORDS if getattr(variant, n) != getattr(self._given, n))
                what = _IN_WORDS[next(new)]
                self.notes.append(f"{what} is left out. {error}")
        return self._known[variant]

    def _untraced(self, reason: str) -> Workload:
        missing = "Activations, buffers and the time are NOT counted; the first two need room too."
        self.notes += [missing, reason]
        return Workload(without_values(self.model, self.dtype), None)

    def _traced(self, variant: Variant, example: Call) -> Workload:
        tensor, chunked, recompute, context, expert = variant
        model, recorder = without_values(self.model, self.dtype), Recorder(self._job.rates)
        peers = Splitting(tensor, context, expert, recorder)
        with self._tracing(recorder):
            if self.dtype:
                precision.cast_inputs(model, self.dtype, is_sharded=lambda _: True)
            call = self._call = self._call or self._full_call(model, example)
            peers.apply(model, example, self.expert_choice)
            layers = find_output_layers(model)
            loss = self._chunked_loss(model, layers) if chunked else None
            if recompute:
                Recompute(model, recompute)
            with peers.running():
                trace = recorder.trace_step(model, call, layers)
            if loss:
                forget_backward_reads(trace, layers)
            if loss and loss.was_built:
                self.notes.append("This model builds its logits even with the chunked loss.")
        added = ["chunked loss"] * (chunked != self._given.chunked_loss)
        if recompute != self._given.recompute:
            added.append("recompute" if recompute == 1 else f"recompute {recompute}")
        return Workload(model, trace, *variant, tuple(added))

    def _chunked_loss(self, model: nn.Module, layers: list[OutputLayer]) -> ChunkedLoss:
        if not layers:
            raise ArgumentError("This model has no output layer. Leave the chunked loss off.")
        loss = ChunkedLoss(model, required=False)
        if self._job.on_cpu:  # meta tensors get an accelerator's chunks
            shape = layers[0].classes, layers[0].weight.shape[1]
            loss.chunk_bytes = Usage(required=False, layer=(*shape, True)).chunk_bytes
        return loss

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
        return _resized(_with_labels(model, example), size, length)

    @contextlib.contextmanager
    def _tracing(self, recorder: Recorder) -> Iterator[None]:
        try:
            with (
                same_random_state_after(),
                torch.inference_mode(False),
                torch.enable_grad(),
                without_global_hooks(),  # those of a running job would talk to its ranks
                kernels_of(not self._job.on_cpu, recorder.attend),
            ):
                yield
        except ArgumentError:
            raise
        except Exception as error:  # whatever the model's code raises
            raise ArgumentError(
                f"The model cannot be traced without its weights ({describe(error)}). Pass "
                "example_inputs that it accepts, or plan with its number of parameters."
            ) from error


def without_values(model: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    """With its parameters in the dtypes that `shard(compute_dtype=dtype)` would give them."""
    kept = precision.kept_as_they_are(model)
    twins: dict[int, Any] = dict.fromkeys(map(id, quantised.library_state(model)))
    ordinary = (p for p in model.parameters() if p.is_floating_point() and not quantised.parts(p))
    usual = next((param.dtype for param in ordinary), torch.float32)
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ArgumentError(f"{name} has no shape yet. Run the lazy module once first.")
        if stored := quantised.parts(param):
            twins[id(param)] = quantised.stand_in(dense_shape(param), dtype or usual, stored)
            continue
        casts = dtype and param.is_floating_point() and param not in kept
        data = torch.empty(param.shape, dtype=dtype if casts else param.dtype, device="meta")
        twins[id(param)] = nn.Parameter(data, param.requires_grad)
    attributes = [value for module in model.modules() for value in vars(module).values()]
    for value in (*model.buffers(), *attributes):
        if isinstance(value, Tensor):
            twins.setdefault(id(value), _blank(value))
    try:
        twin = copy.deepcopy(model, twins)
    except Exception as error:  # whatever an attribute raises when it is pickled
        raise ArgumentError(
            f"The model cannot be copied for tracing ({describe(error)}). Pass one without that "
            "attribute."
        ) from error
    quantised.use_dense_layers(model, twin)
    chunked_loss.remove_from(twin)  # `shard` may have been called with it
    entries.unmark(twin)
    for module in twin.modules():
        use_torch_kernels(vars(module).get("config"))
    return twin.train()


def _blank(tensor: Tensor) -> Tensor:
    if type(tensor) is Tensor and not (tensor.is_meta or tensor.is_floating_point()):
        return tensor.detach().to("cpu", copy=True)  # see `ShapesOnly`
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _given_call(model: nn.Module, inputs: object) -> Call | None:
    """The user's inputs, or those that the model describes, without floating-point values."""
    return cast(Call | None, map_only(Tensor, _blank, example_call(model, inputs)))


def _resized(call: Call, batch_size: int, sequence_length: int) -> Call:
    """Of a call that `example_call` has read from a configuration."""

    def resize(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return tensor.new_empty(batch_size, *tensor.shape[1:])
        return tensor.new_ones([batch_size, sequence_length][: tensor.dim()], device="cpu")

    return cast(Call, map_only(Tensor, resize, call))


def _with_labels(model: nn.Module, call: Call) -> Call:
    """The loss takes much memory, so try a label for each token and then one for each row."""
    _, inputs = call
    base = getattr(model, "get_base_model", lambda: model)()  # PEFT passes keywords on to it
    if "labels" in inspect.signature(base.forward).parameters:
        first = next(iter(inputs.values()))
        for shape in first.shape[:2], first.shape[:1]:
            labels = torch.zeros(shape, dtype=torch.int64, device="cpu")
            try:
                with ShapesOnly(), torch.no_grad():
                    run_example(model, ((), inputs | {"labels": labels}))
            except ArgumentError:
                continue
            return (), inputs | {"labels": labels}
    return call
