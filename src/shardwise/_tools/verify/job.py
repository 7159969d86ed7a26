"""What is to be verified, and what one run of it leaves behind."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Job:
    make_model: Callable[[], nn.Module]
    make_optimizer: Callable[[Any], Any]
    step: Callable[..., object]
    parts: list[list[Any]]  # for each step, each data rank's batch
    wholes: list[Any] | None  # for each step, all of them as one batch, if they can be joined
    ranks: int
    tensor_parallel: int
    replicas: int
    timeout: float
    split_options: dict[str, Any]
    shard_options: dict[str, Any]
    default_dtype: torch.dtype
    without: frozenset[str] = frozenset()  # see `layers.py`
    first_seed: int = 2  # that of the first step

    @property
    def data_size(self) -> int:
        return self.ranks // self.tensor_parallel

    @property
    def optimizer_takes_params(self) -> bool:
        """As an optimizer's class does, or a function that stands for one."""
        names = inspect.signature(self.make_optimizer).parameters
        return next(iter(names), None) in ("params", "parameters")


@dataclass
class Step:
    norms: list[float] = field(default_factory=list)  # of the gradient, before each clipping
    gradients: dict[str, Tensor] = field(default_factory=dict)  # as the optimizer got them
    weights: dict[str, Tensor] = field(default_factory=dict)  # afterwards


@dataclass
class Trace:
    start: dict[str, Tensor] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    coarsest: float = 0.0  # the largest relative spacing among the weights' dtypes
    used: set[str] = field(default_factory=set)  # see `layers.py`
    edits_gradients: bool = False  # the optimizer works in the gradients' memory
    optimizer_draws: bool = False  # random numbers
    shared_memory: bool = False


class RunFailed(Exception):
    """A process raised, died or hung. The message says which, where and why."""

    def __init__(self, message: str, step: int | None = None) -> None:
        super().__init__(message)
        self.step = step
