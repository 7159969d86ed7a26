"""Finds out, on tiny tensors, whether an optimizer treats each parameter by itself."""

import contextlib
import copy
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._engine.lending import lent
from shardwise._engine.sites import standing_in
from shardwise._errors import ShardwiseError
from shardwise._params.bucket import master_dtype
from shardwise._params.selection import is_ordinary
from shardwise._torch.optim import plain_attributes, unhooked_step
from shardwise._torch.tensors import leaves

# Large and small gradients, so that a global clip or a floor comes into play.
_GRADIENT_SCALES = (1.0, 1.0, 1e3, 1.0, 1e-3, 1.0, 1.0, 1.0)
_SAMPLES_PER_GROUP = 4

_KNOWN_REFUSALS = {
    torch.optim.LBFGS: "its search direction and line search couple all parameters",
    torch.optim.SparseAdam: "it needs sparse gradients, and gradients are reduced as dense ones",
}


def require_independent(optimizer: Optimizer, device: torch.device) -> None:
    """Refuse the optimizer unless a rank that sees some parameters updates them as one process would."""
    for kind, reason in _KNOWN_REFUSALS.items():
        if isinstance(optimizer, kind):
            raise _refusal(optimizer, reason)
    failure = None
    for longest_side in 8, 256:  # some optimizers need a minimum size
        try:
            with warnings.catch_warnings(action="ignore"):
                independent = _Probe(optimizer, device, longest_side).finds_independence()
        except Exception as error:
            failure = error
            continue
        if not independent:
            raise _refusal(optimizer, "the update of one parameter depends on the others")
        return
    reason = f"a trial step without a closure raised {type(failure).__name__}: {failure}"
    raise _refusal(optimizer, reason) from failure


def _refusal(optimizer: Optimizer, reason: str) -> ShardwiseError:
    return ShardwiseError(
        f"{type(optimizer).__name__} cannot be sharded: {reason}. Use an optimizer that updates "
        "each parameter from its own gradient and state, such as AdamW, Adafactor or Muon."
    )


class _Probe:
    def __init__(self, optimizer: Optimizer, device: torch.device, longest_side: int) -> None:
        self._optimizer, self._device, self._longest_side = optimizer, device, longest_side
        self._all = [param for group in optimizer.param_groups for param in group["params"]]
        self._sample: list[Any] = []
        for group in optimizer.param_groups:
            usable = [
                p for p in group["params"] if is_ordinary(p) and p.requires_grad and p.numel()
            ]
            self._sample += usable[: _SAMPLES_PER_GROUP - 1] + usable[_SAMPLES_PER_GROUP - 1 :][-1:]

    def finds_independence(self) -> bool:
        if len(self._sample) < 2:
            return True
        together = self._run(self._sample, seed=0)
        if _same(together, self._run(self._sample, seed=1)):
            subsets = [self._sample[0::2], self._sample[1::2]]
        else:  # it draws random numbers, and only the first parameter gets the same ones
            subsets = [self._sample[:1]]
        return all(_same(self._run(subset, seed=0), together) for subset in subsets)

    def _tiny(self, like: Tensor, seed: int) -> Tensor:
        shape = [min(size, self._longest_side) for size in like.shape]
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(shape, generator=generator, device="cpu").to(
            self._device, master_dtype(like.dtype)
        )

    def _clone(self) -> Optimizer:
        """A copy with the same parameter objects and small state."""
        memo: dict[int, object] = {id(param): param for param in self._all}
        for param, state in self._optimizer.state.items():
            for value in leaves(state):
                if isinstance(value, Tensor) and isinstance(param, Tensor) and value.dim():
                    corner = value[tuple(slice(self._longest_side) for _ in value.shape)]
                    memo[id(value)] = corner.detach().to(
                        self._device, master_dtype(value.dtype), copy=True
                    )
        clone = object.__new__(type(self._optimizer))
        memo[id(self._optimizer)] = clone
        for name, value in plain_attributes(self._optimizer).items():
            try:
                vars(clone)[name] = copy.deepcopy(value, memo)
            except (TypeError, RuntimeError):  # a lock, a process group, a model
                vars(clone)[name] = value
        for group in clone.param_groups:
            if isinstance(group.get("lr"), int | float) and not group["lr"]:  # as a warm-up begins
                group["lr"] = group.get("initial_lr") or 1e-2
        return clone

    @torch.no_grad()
    def _run(self, params: list[Any], seed: int) -> dict[int, list[Tensor]]:
        clone = self._clone()
        numbers = {param: number for number, param in enumerate(self._sample)}
        accelerators = [] if self._device.type == "cpu" else [self._device]
        with contextlib.ExitStack() as stack:
            kind = self._device.type if accelerators else "cuda"
            stack.enter_context(torch.random.fork_rng(accelerators, device_type=kind))
            torch.default_generator.manual_seed(seed)
            if accelerators:
                torch.get_device_module(self._device).manual_seed(seed)
            for param in params:
                stack.enter_context(standing_in(param, self._tiny(param, numbers[param]), None))
            stack.enter_context(lent(clone, {param: param for param in params}))
            getattr(clone, "train", lambda: None)()
            for step, scale in enumerate(_GRADIENT_SCALES):
                for param in params:
                    # Mostly one direction, so that estimates of a global step size move.
                    drift, noise = (
                        self._tiny(param, 100 * each + numbers[param]) for each in (1, step + 2)
                    )
                    param.grad = scale * (drift + noise / 4)
                unhooked_step(clone)
            return {
                numbers[param]: [
                    each.detach().clone()
                    for each in leaves((param, clone.state[param]))
                    if isinstance(each, Tensor)
                ]
                for param in params
            }


def _same(some: dict[int, list[Tensor]], all_of_them: dict[int, list[Tensor]]) -> bool:
    return all(
        len(tensors) == len(all_of_them[number])
        and all(
            torch.allclose(mine.double(), theirs.double(), rtol=1e-6, atol=1e-9, equal_nan=True)
            for mine, theirs in zip(tensors, all_of_them[number], strict=True)
        )
        for number, tensors in some.items()
    )
