"""Finds out, on tiny tensors, whether an optimizer treats each parameter by itself."""

import contextlib
import copy
import inspect
import warnings
from collections.abc import Container, Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._engine.lending import REDIRECTED, family, lent, parameters, standing_in
from shardwise._engine.noise import seeded
from shardwise._errors import ShardwiseError
from shardwise._params.bucket import master_dtype
from shardwise._params.selection import is_ordinary
from shardwise._tensor.parameter import inner
from shardwise._torch.optim import plain_attributes, unhooked_step
from shardwise._torch.tensors import ignoring_subclasses, leaves

# Large and small gradients, so that a global clip or a floor comes into play.
_GRADIENT_SCALES = (1.0, 1.0, 1.0, 1.0, 1e-3, 1.0, 1e4, 1.0)
_TOLERANCE = 1e-5  # of a tensor's largest element

_KNOWN_REFUSALS = {
    torch.optim.LBFGS: "its search direction and line search couple all parameters",
    torch.optim.SparseAdam: "it needs sparse gradients, and gradients are reduced as dense ones",
}

Outcome = dict[Tensor, list[Tensor]]  # each parameter's change and state


def require_independent(
    optimizer: Optimizer, device: torch.device, elsewhere: Container[Tensor]
) -> bool:
    """Refuse the optimizer unless it updates some parameters as it would among all of them.

    Returns whether it draws random numbers. The state of `elsewhere` is on other ranks.
    """
    for kind, reason in _KNOWN_REFUSALS.items():
        if any(isinstance(member, kind) for member in family(optimizer)):
            raise _refusal(optimizer, reason)
    failure = None
    for longest_side in 8, 256:  # some optimizers need a minimum size
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                verdict = _Probe(optimizer, device, longest_side, elsewhere).verdict()
        except Exception as error:
            failure = error
            continue
        if isinstance(verdict, str):
            raise _refusal(optimizer, verdict)
        return verdict
    reason = f"a trial step without a closure raised {type(failure).__name__}: {failure}"
    raise _refusal(optimizer, reason) from failure


def _refusal(optimizer: Optimizer, reason: str) -> ShardwiseError:
    return ShardwiseError(
        f"{type(optimizer).__name__} cannot be sharded: {reason}. Use an optimizer that updates "
        "each parameter from its own gradient and state, such as AdamW, Adafactor or Muon."
    )


class _Probe:
    def __init__(
        self,
        optimizer: Optimizer,
        device: torch.device,
        longest_side: int,
        elsewhere: Container[Tensor],
    ) -> None:
        self._optimizer, self._device, self._longest_side = optimizer, device, longest_side
        self._all = parameters(optimizer)
        usable = [
            param
            for param in self._all
            if is_ordinary(inner(param)) and (param.is_floating_point() or param.is_complex())
        ]
        self._numbers = {param: number for number, param in enumerate(usable)}
        chosen: set[Tensor] = set()
        for group in optimizer.param_groups:
            # Optimizers often treat matrices and vectors differently, and frozen ones may thaw.
            kinds: dict[tuple[int, bool], list[Tensor]] = {}
            for param in group["params"]:
                if param in self._numbers and param.numel() and param not in elsewhere:
                    kinds.setdefault((param.dim(), param.requires_grad), []).append(param)
            chosen.update(param for kind in kinds.values() for param in (*kind[:2], kind[-1]))
        self._sample = [param for param in usable if param in chosen]

    def verdict(self) -> bool | str:
        """Whether the optimizer draws random numbers, or why it is refused."""
        if not self._sample:
            return False
        together = self._run(self._sample, seed=0)
        draws_noise = not _same(together, self._run(self._sample, seed=1))
        # With noise, only the first parameter gets the same random numbers alone as in company.
        by_kind = sorted(self._sample, key=lambda param: param.dim())
        subsets = [self._sample[:1]] if draws_noise else [by_kind[0::2], by_kind[1::2]]
        if not all(_same(self._run(subset, seed=0), together) for subset in subsets if subset):
            return "the update of one parameter depends on the others"
        if self._closure_calls() > 1:
            return "its step evaluates the closure several times"
        return draws_noise

    def _tiny(self, param: Tensor, draw: int) -> Tensor:
        with ignoring_subclasses():
            shape, dtype = [min(size, self._longest_side) for size in param.shape], param.dtype
        generator = torch.Generator().manual_seed(draw * len(self._numbers) + self._numbers[param])
        values = torch.randn(shape, generator=generator, device="cpu")
        return values.to(self._device, master_dtype(dtype))

    def _start(self, param: Tensor) -> Tensor:
        values = self._tiny(param, 0)
        values.view(-1)[1::2] = 0  # here even the smallest update keeps all its bits
        return values

    def _clone(self) -> Optimizer:
        """A copy with the same parameter objects and small state."""
        members = family(self._optimizer)
        clones = [object.__new__(type(member)) for member in members]
        memo: dict[int, object] = {id(param): param for param in self._all}
        memo.update(zip(map(id, members), clones, strict=True))
        for value in leaves([member.state.get(p) for member in members for p in self._all]):
            if isinstance(value, Tensor) and value.dim() and id(value) not in memo:
                corner = value.detach()[tuple(slice(self._longest_side) for _ in value.shape)]
                memo[id(value)] = corner.to(self._device, master_dtype(value.dtype), copy=True)
        for member, clone in zip(members, clones, strict=True):
            for name, value in plain_attributes(member).items():
                if name == "_sharded" or (name in REDIRECTED and callable(value)):
                    continue
                try:
                    vars(clone)[name] = copy.deepcopy(value, memo)
                except (TypeError, RuntimeError):  # a lock, a process group, a model
                    vars(clone)[name] = value
        for group in (group for clone in clones for group in clone.param_groups):
            if isinstance(lr := group.get("lr"), int | float | Tensor) and not lr:
                group["lr"] = group.get("initial_lr") or 1e-2  # as when a warm-up begins
        return clones[0]

    @contextlib.contextmanager
    def _trial(self, params: list[Tensor]) -> Iterator[Optimizer]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(seeded(self._device, 0))
            # All of them, so that the real weights are out of reach by any path.
            for param in self._numbers:
                stack.enter_context(standing_in(param, self._start(param), None))
            clone = self._clone()
            for param in params:
                param.requires_grad_()
            stack.enter_context(lent(clone, {param: param for param in params}))
            if hasattr(type(clone), "train"):
                clone.train()  # type: ignore[attr-defined]
            yield clone

    def _give_gradients(self, params: list[Tensor], step: int) -> None:
        for param in params:
            # Mostly one direction, so that estimates of a global step size move.
            drift, noise = self._tiny(param, 1), self._tiny(param, 2 + step)
            param.grad = _GRADIENT_SCALES[step] * (drift + noise / 4)

    def _run(self, params: list[Tensor], seed: int) -> Outcome:
        outcome: Outcome = {param: [] for param in params}
        with self._trial(params) as clone:
            starts = [param.detach().clone() for param in params]
            for step in range(len(_GRADIENT_SCALES)):
                self._give_gradients(params, step)
                with seeded(self._device, seed + 2 * step):
                    unhooked_step(clone)
                for param, start in zip(params, starts, strict=True):
                    outcome[param].append(param - start)
            for param in params:
                state = leaves([member.state.get(param) for member in family(clone)])
                outcome[param] += [each.clone() for each in state if isinstance(each, Tensor)]
        return outcome

    def _closure_calls(self) -> int:
        calls = 0

        def closure() -> Tensor:
            nonlocal calls
            calls += 1
            self._give_gradients(self._sample, 0)
            return torch.ones((), device=self._device)

        # A step that fails with a closure is of no concern, since it never gets one.
        with self._trial(self._sample) as clone, contextlib.suppress(Exception):
            self._give_gradients(self._sample, 0)
            inspect.unwrap(type(clone).step)(clone, closure)
        return calls


def _same(some: Outcome, all_of_them: Outcome) -> bool:
    return all(
        len(tensors) == len(all_of_them[param]) and all(map(_close, tensors, all_of_them[param]))
        for param, tensors in some.items()
    )


def _close(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or not first.numel():
        return first.shape == second.shape
    if not (first.is_floating_point() or first.is_complex()):
        return torch.equal(first, second)
    first, second = (each.nan_to_num(0, 0, 0) for each in (first, second))
    return bool((first - second).abs().max() <= _TOLERANCE * second.abs().max())
