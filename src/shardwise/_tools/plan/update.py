"""What an optimizer keeps, needs and takes, found by stepping it."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._layout.owners import assign_owners
from shardwise._memory.elements import master_dtype
from shardwise._optim.elementwise import ELEMENTWISE, wants_kernel
from shardwise._optim.state_view import has_elements
from shardwise._optim.whole_tensor import TENSORWISE
from shardwise._tools.plan.configuration import describe
from shardwise._tools.plan.costs import update_seconds
from shardwise._tools.plan.hardware import Rates
from shardwise._tools.plan.layout import PlannedBucket
from shardwise._tools.plan.shapes_only import Clock, ShapesOnly
from shardwise._torch.tensors import flatten_subclass, leaves


def _of_bitsandbytes(name: str) -> Callable[..., Optimizer]:
    try:
        return getattr(importlib.import_module("bitsandbytes.optim"), name)  # type: ignore[no-any-return]
    except ImportError as error:
        raise ShardwiseError(
            f"{name} needs bitsandbytes. Run `pip install bitsandbytes`."
        ) from error


_EIGHT_BIT = {name.lower(): name for name in ("Adam8bit", "AdamW8bit")}
_BY_NAME: dict[str, Callable[..., Optimizer]] = {
    kind.__name__.lower(): kind for kind in (*ELEMENTWISE, *TENSORWISE)
} | {"sgd-momentum": functools.partial(torch.optim.SGD, momentum=0.9)}
_SAMPLE = 2, 2
_LARGE_SAMPLE = 256, 256  # 8-bit optimizers keep the state of small weights in 32 bits


class UpdateCost(NamedTuple):
    state_bytes: int
    buffer_bytes: int = 0
    bytes_sent: int = 0
    collectives: int = 0


class Update:
    def __init__(self, optimizer: object) -> None:
        """A name, or a class or function that makes an optimizer from a list of parameters."""
        if isinstance(optimizer, str) and optimizer.lower() in _EIGHT_BIT:
            optimizer = _of_bitsandbytes(_EIGHT_BIT[optimizer.lower()])
        make = _BY_NAME.get(optimizer.lower()) if isinstance(optimizer, str) else optimizer
        if not callable(make):
            given = optimizer if isinstance(optimizer, str) else type(optimizer).__name__
            raise ArgumentError(
                f"optimizer must be one of {', '.join(sorted([*_BY_NAME, *_EIGHT_BIT]))}, a class, "
                f"or a function of the parameters, not {given!r}."
            )
        self._make: Callable[..., Any] = make
        try:
            sample = self._stepped(torch.ones(_SAMPLE, dtype=torch.float32, device="cpu"))
        except Exception as error:
            raise ArgumentError(
                f"The optimizer cannot step a small matrix ({describe(error)}). Pass a function "
                "such as `lambda params: torch.optim.AdamW(params, lr=1e-4)`."
            ) from error
        self.name = type(sample).__name__
        self.leaves_rest_to_adam = False  # found out by `cost`
        self.elementwise = type(sample) in ELEMENTWISE
        self._is_fused = wants_kernel(sample, sample.param_groups[0], prefer_fused=True)
        self._in_place = type(sample) is torch.optim.SGD and not any(
            sample.param_groups[0][name] for name in ("weight_decay", "nesterov", "maximize")
        )
        state = {key: value for each in sample.state.values() for key, value in each.items()}
        self._moments = sum(has_elements(key, value) for key, value in state.items())
        self._counter_bytes = _bytes([v for key, v in state.items() if not has_elements(key, v)])
        self._measured: dict[tuple[torch.Size, torch.dtype], int] = {}
        self._timed: dict[tuple[torch.Size, torch.dtype, Rates], float] = {}

    def as_code(self, params: str) -> str:
        """A call that makes this optimizer."""
        make, options = self._make, ""
        if isinstance(make, functools.partial) and not make.args:
            options = "".join(f", {name}={value!r}" for name, value in make.keywords.items())
            make = make.func
        if not isinstance(make, type):
            return f"make_optimizer({params})  # as given to plan"
        module = "torch.optim" if getattr(torch.optim, self.name, None) is make else make.__module__
        return f"{module}.{make.__name__}({params}{options})"

    def _stepped(self, data: Tensor) -> Optimizer:
        param = nn.Parameter(data)
        param.grad = torch.ones_like(data)
        optimizer: Optimizer = self._make([param])
        _step(optimizer)
        return optimizer

    def cost(self, buckets: list[PlannedBucket], on_cpu: bool) -> UpdateCost:
        """On the first rank, which holds no less than any other."""
        if self.elementwise:
            return self._on_shards(buckets, on_cpu)
        groups = {bucket.ranks for bucket in buckets}
        costs = [self._owned([b for b in buckets if b.ranks == ranks], ranks) for ranks in groups]
        return UpdateCost(*map(sum, zip(*costs, strict=True)))

    def seconds(self, buckets: list[PlannedBucket], rates: Rates) -> float:
        """On the first rank, without the traffic to the owners."""
        if not self.elementwise:
            sizes = {bucket.ranks for bucket in buckets}
            own = [param for ranks in sizes for param in _owned_by_first(buckets, ranks)]
            return sum(self._step_seconds(p.shape, master_dtype(p.dtype), rates) for p in own)
        total, sample = 0.0, torch.Size(_LARGE_SAMPLE)
        for bucket in buckets:
            dtype, gradients = master_dtype(bucket.dtype), bucket.shard(bucket.gradient_dtype)
            copies = bucket.shard(bucket.dtype) * (dtype != bucket.dtype)
            if self._is_fused:
                updated = (1 + self._moments) * bucket.shard(dtype)
                total += update_seconds(rates, updated, gradients + copies)
            else:
                samples = bucket.layout.shard_size / sample.numel()
                total += samples * self._step_seconds(sample, dtype, rates)
                total += rates.streaming(copies and bucket.shard(dtype) + copies)
        return total

    def _step_seconds(self, shape: torch.Size, dtype: torch.dtype, rates: Rates) -> float:
        """Of a later step, which finds its state. One that needs values counts as fused Adam."""
        if (kind := (shape, dtype, rates)) not in self._timed:
            data = torch.empty(shape, dtype=dtype, device="meta")
            try:
                with Clock(rates) as clock:
                    optimizer, clock.seconds = self._stepped(data), 0.0
                    _step(optimizer)
                self._timed[kind] = clock.seconds
            except Exception:  # whatever its kernels raise
                self._timed[kind] = update_seconds(rates, 3 * data.nbytes, data.nbytes)
        return self._timed[kind]

    def _on_shards(self, buckets: list[PlannedBucket], on_cpu: bool) -> UpdateCost:
        shards = [
            length * master_dtype(bucket.dtype).itemsize
            for bucket in buckets
            for index in range(len(bucket.params))
            if (length := bucket.layout.shard_range(index, 0).length)
        ]
        state = self._moments * sum(shards) + self._counter_bytes * len(shards)
        if self._is_fused:
            return UpdateCost(state)
        # Torch's own step takes gradients in the master's dtype.
        widened = sum(
            bucket.shard(master_dtype(bucket.dtype))
            for bucket in buckets
            if bucket.gradient_dtype != master_dtype(bucket.dtype)
        )
        # It makes a temporary for one tensor at a time on a CPU, and for all elsewhere.
        temporary = max(shards, default=0) if on_cpu else sum(shards)
        return UpdateCost(state, widened + (0 if self._in_place else temporary))

    def _owned(self, buckets: list[PlannedBucket], ranks: int) -> UpdateCost:
        """Weights and gradients go to their owners, and the weights come back."""
        own = _owned_by_first(buckets, ranks)
        weights = sum(param.numel() * master_dtype(param.dtype).itemsize for param in own)
        shards = sum(bucket.shard(master_dtype(bucket.dtype)) for bucket in buckets)
        sent = (2 * shards + weights) * (ranks - 1) // ranks
        return UpdateCost(
            sum(map(self._whole_state, own)), 2 * weights, sent, 3 * len(buckets) * (ranks > 1)
        )

    def _whole_state(self, param: Tensor) -> int:
        shape, dtype = kind = param.shape, master_dtype(param.dtype)
        if kind not in self._measured:
            data = torch.empty(shape, dtype=dtype, device="meta")
            try:
                with ShapesOnly():
                    self._measured[kind] = _bytes(list(self._stepped(data).state.values()))
            except Exception as error:
                if self._quantises_state:
                    self._measured[kind] = self._with_values(shape.numel(), dtype)
                    return self._measured[kind]
                if len(shape) == len(_SAMPLE):
                    raise ArgumentError(
                        f"{self.name} cannot step without values ({describe(error)}). Plan with "
                        "an optimizer that keeps as much state."
                    ) from error
                # One that takes only matrices, as Muon does, leaves the rest to Adam.
                self._measured[kind], self.leaves_rest_to_adam = 2 * data.nbytes, True
        return self._measured[kind]

    @functools.cached_property
    def _quantises_state(self) -> bool:
        """Its kernels may need values, but its state grows with the number of elements alone."""
        state = self._stepped(torch.ones(_LARGE_SAMPLE, dtype=torch.float32, device="cpu")).state
        return any(each.itemsize == 1 for each in _plain(list(state.values())))

    def _with_values(self, numel: int, dtype: torch.dtype) -> int:
        """Beyond the large sample's size, from that and one of twice the size."""

        def measure(count: int) -> int:
            stepped = self._stepped(torch.ones(count, dtype=dtype, device="cpu"))
            return _bytes(list(stepped.state.values()))

        if numel <= (step := math.prod(_LARGE_SAMPLE)):
            return measure(numel)
        once = measure(step)
        return once + (measure(2 * step) - once) * (numel - step) // step


def _step(optimizer: Optimizer) -> None:
    # Under the caller's `torch.device("meta")`, torch 2.11 would put its counters there.
    with torch.compiler.set_stance("force_eager"), torch.device("cpu"):
        optimizer.step()


def _owned_by_first(buckets: list[PlannedBucket], ranks: int) -> list[nn.Parameter]:
    params = [param for bucket in buckets if bucket.ranks == ranks for param in bucket.params]
    owners = assign_owners([param.numel() for param in params], [0] * ranks)
    return [param for param, owner in zip(params, owners, strict=True) if owner == 0]


def _plain(values: object) -> list[Tensor]:
    """Also those inside wrapper subclasses."""
    tensors = [value for value in leaves(values) if isinstance(value, Tensor)]
    inner = map(flatten_subclass, tensors)
    pairs = zip(tensors, inner, strict=True)
    return [each for tensor, flat in pairs for each in (_plain(flat[0]) if flat else [tensor])]


def _bytes(values: object) -> int:
    return sum(each.nbytes for each in _plain(values))
