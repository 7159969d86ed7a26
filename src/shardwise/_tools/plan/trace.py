"""A forward and backward pass without values: what is allocated, used and sent, and when."""

import contextlib
import dataclasses
import enum
import functools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from shardwise._activations.logits.output_layer import OutputLayer
from shardwise._params.param import stored_tensors
from shardwise._tensor import recent
from shardwise._tensor.collectives import forget_copies
from shardwise._tensor.example import Call
from shardwise._tensor.tensor import SplitTensor, in_context
from shardwise._tensor.terms import engines
from shardwise._tools.plan.costs import attention_seconds
from shardwise._tools.plan.hardware import Rates
from shardwise._tools.plan.shapes_only import Clock
from shardwise._torch.autograd import in_backward, observe_gradient
from shardwise._torch.tensors import leaves, map_only
from shardwise._torch.tracing import Attention

aten = torch.ops.aten


@dataclass(eq=False)
class Span:
    """Memory that is held from one moment of the pass until another, or to its end."""

    nbytes: int
    start: int
    stop: int | None = None


def peak(spans: Iterable[Span]) -> int:
    changes = []
    for span in spans:
        changes.append((span.start, span.nbytes))
        if span.stop is not None:
            changes.append((span.stop, -span.nbytes))
    return max(accumulate(change for _, change in sorted(changes)), default=0)


class Kind(enum.Enum):
    ENTER = enum.auto()  # a module
    LEAVE = enum.auto()
    READ = enum.auto()  # a weight
    BACKWARD = enum.auto()
    ARRIVE = enum.auto()  # a weight's complete gradient
    SEND = enum.auto()  # a `Transfer` of a split model
    WAIT = enum.auto()
    END = enum.auto()


class Event(NamedTuple):
    moment: int
    kind: Kind
    subject: Any
    seconds: float  # of all operators so far


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)
    # What autograd allocates for each weight's gradient, before the engine takes it over.
    gradients: dict[Tensor, list[Span]] = field(default_factory=dict)
    activations: set[Span] = field(default_factory=set)  # everything else
    activation_bytes: int = 0  # their peak
    logit_bytes: int = 0  # by which that would be lower without the logits and what comes of them

    @property
    def arrivals(self) -> dict[Tensor, int]:
        return {event.subject: event.moment for event in self.events if event.kind is Kind.ARRIVE}

    @property
    def backward_begins(self) -> int:
        return next(event.moment for event in self.events if event.kind is Kind.BACKWARD)


def forget_backward_reads(trace: Trace, layers: list[OutputLayer]) -> None:
    """The chunked loss keeps these weights from forward, so backward does not gather them."""
    held = {each for layer in layers for each in stored_tensors(cast(nn.Parameter, layer.weight))}
    start = trace.backward_begins
    trace.events = [
        event
        for event in trace.events
        if not (event.kind is Kind.READ and event.moment > start and event.subject in held)
    ]


def _loss(output: Any) -> Tensor:
    """The model's own, or a stand-in that reaches all its outputs."""
    if dataclasses.is_dataclass(output) and not isinstance(output, dict):
        output = {each.name: getattr(output, each.name) for each in dataclasses.fields(output)}
    # As the caller would get it.
    output = map_only(SplitTensor, lambda each: each if in_context(each) else each.whole(), output)
    loss = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", None)
    found = leaves(list(output.values()) if isinstance(output, dict) else output)
    results = [loss] if isinstance(loss, Tensor) else found
    terms = [each.sum() for each in results if isinstance(each, Tensor) and each.requires_grad]
    if not terms:
        raise ValueError("no tensor that it returns depends on a trainable parameter")
    return functools.reduce(torch.add, terms)


class Recorder(Clock):
    def __init__(self, rates: Rates) -> None:
        super().__init__(rates)
        self._trace, self._moment = Trace(), 0
        self._spans: dict[Span, torch.Size] = {}
        self._live: dict[int, Span] = {}  # by storage
        self._terms: dict[Span, list[Span]] = {}  # of sums in backward
        self._accumulators: list[Node] = []  # a parameter holds its own only weakly
        self._before_arrival = 0.0

    def trace_step(self, model: nn.Module, call: Call, output_layers: list[OutputLayer]) -> Trace:
        """The model keeps the hooks, so it is traced once."""
        self._trace, self.seconds = Trace(), 0.0  # splitting the model has run it already
        self._watch(model)
        with self, contextlib.ExitStack() as cleanup:
            cleanup.callback(self._accumulators.clear)
            cleanup.callback(forget_copies)
            engines.append(manages := lambda param: True)  # as the planned job's engine will
            cleanup.callback(engines.remove, manages)
            args, kwargs = map_only(Tensor, Tensor.clone, call)
            loss = _loss(model(*args, **kwargs))
            forget_copies()
            recent.forget()
            self.note(Kind.BACKWARD, None)
            loss.backward()
            self.note(Kind.END, None)
        return self._finish(output_layers)

    def attend(self, call: Attention) -> None:
        self.seconds += attention_seconds(self.rates, call)

    def _watch(self, model: nn.Module) -> None:
        params = [each for param in model.parameters() for each in stored_tensors(param)]
        self._weights = {id(param.untyped_storage()): param for param in params}
        for module in model.modules():
            module.register_forward_pre_hook(self._enter, prepend=True)
            module.register_forward_hook(self._leave, always_call=True)
        for param in params:
            if param.requires_grad:
                observe_gradient(param, functools.partial(self._arriving, param))
                self._accumulators.append(node := get_gradient_edge(param).node)
                node.register_hook(functools.partial(self._arrived, param))

    def note(self, kind: Kind, subject: object) -> None:
        self._moment += 1
        self._trace.events.append(Event(self._moment, kind, subject, self.seconds))

    def observe(self, func: Any, operands: list[Tensor], results: list[Tensor]) -> None:
        read = [id(operand.untyped_storage()) for operand in operands]
        for key in read:
            if key in self._weights:
                self.note(Kind.READ, self._weights[key])
        for result in results:
            storage = result.untyped_storage()
            if (key := id(storage)) not in read and key not in self._live:
                self._moment += 1
                span = self._live[key] = Span(storage.nbytes(), self._moment)
                self._spans[span] = result.shape
                weakref.finalize(storage, _end, self._live, key, weakref.ref(self)).atexit = False
                if func is aten.add.Tensor and in_backward():
                    self._terms[span] = [self._live[each] for each in read if each in self._live]

    def _enter(self, module: nn.Module, _args: object) -> None:
        self.note(Kind.ENTER, module)

    def _leave(self, module: nn.Module, _args: object, _output: object) -> None:
        self.note(Kind.LEAVE, module)

    def _arriving(self, param: Tensor, grad: Tensor | None) -> None:
        spans = self._trace.gradients.setdefault(param, [])
        found = [] if grad is None else self._span_of(grad)
        for span in found:  # grows: a tied weight's gradient is a sum, one term for each use
            found += self._terms.pop(span, [])
        spans += found
        self._before_arrival = self.seconds

    def _arrived(self, param: Tensor, *_: object) -> None:
        for span in [] if param.grad is None else self._span_of(param.grad):
            if span not in self._trace.gradients[param]:
                span.nbytes = 0  # a copy that autograd makes only because it is being watched
        self.seconds = self._before_arrival
        self.note(Kind.ARRIVE, param)
        param.grad = None

    def _span_of(self, tensor: Tensor) -> list[Span]:
        key = id(tensor.untyped_storage()) if tensor.layout == torch.strided else None
        return [self._live[key]] if key in self._live else []

    def _finish(self, output_layers: list[OutputLayer]) -> Trace:
        trace = self._trace
        gradients = {span for spans in trace.gradients.values() for span in spans}
        trace.activations = self._spans.keys() - gradients
        logits = {span for layer in output_layers for span in self._logits(layer)}
        trace.activation_bytes = peak(trace.activations)
        trace.logit_bytes = trace.activation_bytes - peak(trace.activations - logits)
        return trace

    def _logits(self, layer: OutputLayer) -> Iterator[Span]:
        """What is as wide as the layer's output, from its call until backward has passed it."""
        stored, events = set(stored_tensors(cast(nn.Parameter, layer.weight))), self._trace.events
        reads = [e.moment for e in events if e.kind is Kind.READ and e.subject in stored]
        calls = [e.moment for e in events if e.kind is Kind.ENTER and e.subject in layer.modules]
        if not reads or not calls:
            return
        start, stop = min(calls), max(reads[-1] + 1, self._trace.backward_begins)
        widths = {layer.classes, *map(len, stored)}  # a rank may have only some of the classes
        for span, shape in self._spans.items():
            is_flat = len(shape) == 1 and any(shape[0] % width == 0 for width in widths)
            if start < span.start <= stop and (is_flat or widths.intersection(shape)):
                yield span


def _end(live: dict[int, Span], key: int, recorder: "weakref.ref[Recorder]") -> None:
    span = live.pop(key)
    if running := recorder():
        span.stop = running._moment + 1
