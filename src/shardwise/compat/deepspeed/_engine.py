"""The object that a DeepSpeed script trains through. It only calls the sharded optimizer."""

import contextlib
import itertools
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from shardwise._engine.optimizer import ShardedOptimizer
from shardwise._errors import ArgumentError, ShardwiseError
from shardwise._log import warn
from shardwise._optim.swap import parameters
from shardwise._torch.tensors import leaves
from shardwise.compat.deepspeed._checkpoints import Checkpointing


class DeepSpeedEngine(Checkpointing):
    """What `initialize` returns first. Attributes that it lacks are those of `module`."""

    def __init__(self, *_parts: Any) -> None:
        super().__init__(*_parts)
        config = self._config
        self._boundary: bool | None = None  # set by the script, in place of counting
        self._step_applied = False
        self._norm: Tensor | None = None
        self._backward_called = self._outputs_reached = False  # in this micro-step
        self._skips_overflow = self._scaler is None and (
            config["zero_optimization.stage"] == 3
            or (config["bf16.enabled"] and config["bf16.check_grad_overflow"])
        )
        self._show_scale()
        self._with_gradient: list[Tensor] = []  # one parameter that had one at the last `step`
        if self.optimizer is not None and self.zero_optimization_stage() == 2:
            vars(self.optimizer)["zero_grad"] = self.zero_grad

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        outputs = self.module(*inputs, **kwargs)
        if self._scaler or self._batch.accumulation > 1:
            for output in leaves(outputs):
                if isinstance(output, Tensor) and output.grad_fn is not None:
                    output.register_hook(self._note_gradient)
        return outputs

    def _note_gradient(self, _gradient: Tensor) -> None:
        self._outputs_reached = True

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """Add the gradients of `loss` divided by the accumulation steps, and return that loss."""
        optimizer = self._trained("backward")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = (
                f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            )
            raise ArgumentError(f"backward() takes the loss, a tensor of one element, not {found}.")
        if self._keeps_gradients and any(param.grad is None for param in self._with_gradient):
            raise ShardwiseError(
                "The gradients of an unfinished accumulation were cleared. Remove that call of "
                "zero_grad(): engine.step() clears them after each update."
            )
        if scale_wrt_gas:
            loss = loss / self._batch.accumulation
        # Only stage 1 holds whole gradients anyway, and so can put off sending them for free.
        defer = self.zero_optimization_stage() < 2 and not self.is_gradient_accumulation_boundary()
        self._backward_called = True
        with optimizer.no_sync() if defer else contextlib.nullcontext():
            (self._scaler.scale(loss) if self._scaler else loss).backward(retain_graph=retain_graph)
        return loss

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """Call it after every `backward`. At a boundary it clips, updates and schedules."""
        optimizer = self._trained("step")
        bypassed = self._outputs_reached and not self._backward_called
        self._backward_called = self._outputs_reached = self._step_applied = False
        if bypassed:
            raise ShardwiseError(
                "These gradients come from loss.backward(), which neither divides by "
                "gradient_accumulation_steps nor scales an fp16 loss. Call engine.backward(loss)."
            )
        self._accumulated += 1
        if self.is_gradient_accumulation_boundary() or not self._counts_micro_steps:
            self._step_applied = self._update(optimizer)
            self._accumulated = 0
            self.zero_grad()
            self._show_scale(overflow=not self._step_applied)
            if not self._step_applied:
                self.skipped_steps += 1
            elif self.lr_scheduler is not None:
                self.lr_scheduler.step(**(lr_kwargs or {}))
            self.global_steps += 1
            self.global_samples += self._batch.total
        elif self._keeps_gradients:
            reached = (param for param in parameters(optimizer) if param.grad is not None)
            self._with_gradient = list(itertools.islice(reached, 1))
        self.micro_steps += 1

    def _update(self, optimizer: ShardedOptimizer) -> bool:
        """Returns False if the gradients overflowed."""
        limit, scaler = self.gradient_clipping(), self._scaler
        if scaler:
            scaler.unscale_(optimizer)
        if limit or self._skips_overflow or self._config["zero_optimization.compute_grad_norm"]:
            self._norm = optimizer.clip_grad_norm_(limit or math.inf)
            if self._skips_overflow and not self._norm.isfinite():
                warn("The gradients are not finite; skipping this step.")
                return False
        if not scaler:
            optimizer.step()
            return True
        scaler.step(optimizer)
        scaler.update()
        return not scaler.overflow

    def _trained(self, call: str) -> ShardedOptimizer:
        if self.optimizer is None:
            raise ShardwiseError(
                f'{call}() needs an optimizer. Add an "optimizer" section to the configuration, '
                "or pass initialize(optimizer=...)."
            )
        return self.optimizer

    @property
    def _keeps_gradients(self) -> bool:
        """From stage 2 on, DeepSpeed accumulates beyond the reach of a script's `zero_grad`."""
        return self._accumulated > 0 and self.zero_optimization_stage() >= 2

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._keeps_gradients:
            return
        self.module.zero_grad(set_to_none)
        if self.optimizer is not None:
            ShardedOptimizer.zero_grad(self.optimizer, set_to_none)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return self._trained("no_sync").no_sync()

    @property
    def _counts_micro_steps(self) -> bool:
        return bool(self._config["managed_gradient_accumulation"])

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the coming `step` ends an accumulation."""
        if self._boundary is not None:
            return self._boundary
        return self._counts_micro_steps and (self.micro_steps + 1) % self._batch.accumulation == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Holds until the next call. None goes back to counting."""
        self._boundary = None if is_boundary is None else bool(is_boundary)

    def was_step_applied(self) -> bool:
        return self._step_applied

    def get_global_grad_norm(self) -> Tensor | None:
        """The norm before clipping, at the last boundary."""
        return self._norm
