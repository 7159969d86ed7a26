"""Finds out, on tiny tensors, whether an optimizer treats each parameter by itself, and resumes."""

import contextlib
import copy
import inspect
import warnings
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from shardwise._errors import CheckpointError, ShardwiseError
from shardwise._log import warn_once
from shardwise._memory.elements import master_dtype
from shardwise._optim.captured_state import capture, forget, restore, watch_counters
from shardwise._optim.plain_data import Packer, Unpacker, packages_of, through_a_file
from shardwise._optim.swap import (
    REDIRECTED,
    is_torchs,
    parameters,
    swap_data,
    swap_params,
    with_wrapped,
)
from shardwise._params.selection import is_ordinary
from shardwise._tensor.parameter import local_param
from shardwise._torch.optim import collectives_in, plain_attributes, unhooked_step
from shardwise._torch.random_state import seeded
from shardwise._torch.tensors import flatten_subclass, ignoring_subclasses, leaves

_STOP = 3  # steps before a trial checkpoint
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

    Warns if it would not resume from a checkpoint. Returns whether it draws random numbers.
    The state of `elsewhere` is on other ranks.
    """
    for kind, reason in _KNOWN_REFUSALS.items():
        if any(isinstance(member, kind) for member in with_wrapped(optimizer)):
            raise _refusal(optimizer, reason)
    failure = None
    for longest_side in 8, 256:  # some optimizers need a minimum size
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                probe = Probe(optimizer, device, longest_side, elsewhere)
                verdict = probe.verdict()
                obstacle = None if isinstance(verdict, str) else probe.obstacle_to_resuming()
        except Exception as error:
            failure = error
            continue
        if isinstance(verdict, str):
            raise _refusal(optimizer, verdict)
        if obstacle:
            warn_once(
                f"{type(optimizer).__name__} trains, but its state cannot be saved and resumed: "
                f"{obstacle} If this run needs checkpoints, give the class a state_dict() and "
                "load_state_dict() that cover its state, or use another."
            )
        return verdict
    reason = f"a trial step without a closure raised {type(failure).__name__}: {failure}"
    raise _refusal(optimizer, reason) from failure


def _refusal(optimizer: Optimizer, reason: str) -> ShardwiseError:
    return ShardwiseError(
        f"{type(optimizer).__name__} cannot be sharded: {reason}. Use an optimizer that updates "
        "each parameter from its own gradient and state, such as AdamW, Adafactor or Muon."
    )


class Probe:
    # Large and small gradients, so that a global clip or a floor comes into play.
    gradient_scales: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0, 1e-3, 1.0, 1e4, 1.0)

    def __init__(
        self, optimizer: Optimizer, device: torch.device, side: int, elsewhere: Container[Tensor]
    ) -> None:
        self._optimizer, self._device, self._longest_side = optimizer, device, side
        self._all = parameters(optimizer)
        usable = [
            param
            for param in self._all
            if is_ordinary(local_param(param)) and (param.is_floating_point() or param.is_complex())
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
        together = self._together = self.run(self._sample, seed=0)
        draws_noise = not _same(together, self.run(self._sample, seed=1))
        # With noise, only the first parameter gets the same random numbers alone as in company.
        by_kind = sorted(self._sample, key=lambda param: param.dim())
        subsets = [self._sample[:1]] if draws_noise else [by_kind[0::2], by_kind[1::2]]
        if not all(_same(self.run(subset, seed=0), together) for subset in subsets if subset):
            return "the update of one parameter depends on the others"
        if self._communicates_per_parameter():
            return "its step itself communicates for each parameter, and ranks own different ones"
        if self._closure_calls() > 1:
            return "its step evaluates the closure several times"
        return draws_noise

    def obstacle_to_resuming(self) -> str | None:
        """Repeats the steps of `verdict`, with another optimizer taking over in the middle."""
        if not self._sample or is_torchs(self._optimizer):
            return None
        try:
            resumed = self.run(self._sample, seed=0, stop=_STOP)
        except CheckpointError as error:
            return f"{str(error).partition(', and loading')[0].removesuffix('.')}."
        except Exception as error:
            return f"a trial raised {type(error).__name__}: {str(error).removesuffix('.')}."
        if not _same(resumed, self._together):
            return "in a trial, the steps after loading were not those of an uninterrupted run."
        return None

    def _hand_over(self, saver: Optimizer, loader: Optimizer, params: list[Tensor]) -> None:
        """As `save` and `load` do on a rank that owns these parameters."""
        own, packages = set(params), packages_of(with_wrapped(saver))
        forget(saver, set(self._all) - own)
        forget(loader, self._all)
        captured, name = capture(saver, own), type(saver).__name__

        def reread(value: Any, where: str) -> Any:
            stored: list[Tensor] = []
            packed = through_a_file(Packer(packages, stored).pack(value, where))
            copies = [each.clone(memory_format=torch.contiguous_format) for each in stored]
            return Unpacker(packages, copies.__getitem__).unpack(packed)

        for entries in captured.states, captured.others:
            entries.update({p: reread(each, "a parameter's state") for p, each in entries.items()})
        captured.groups = reread(captured.groups, f"{name}.param_groups")
        captured.rest = reread(captured.rest, f"{name}.state_dict()")
        captured.counters = reread(captured.counters, name)
        restore(loader, captured, own)

    def _tiny(self, param: Tensor, draw: int) -> Tensor:
        with ignoring_subclasses():
            shape = [min(size, self._longest_side) for size in param.shape]
        return self._random(param, draw, shape)

    def _random(self, param: Tensor, draw: int, shape: Sequence[int]) -> Tensor:
        with ignoring_subclasses():
            dtype = param.dtype
        generator = torch.Generator().manual_seed(draw * len(self._numbers) + self._numbers[param])
        values = torch.randn(shape, generator=generator, device="cpu")
        return values.to(self._device, master_dtype(dtype))

    def _start(self, param: Tensor) -> Tensor:
        values = self._tiny(param, 0)
        values.view(-1)[1::2] = 0  # here even the smallest update keeps all its bits
        return values

    def _clone(self) -> Optimizer:
        """A copy with the same parameter objects and small state."""
        members = with_wrapped(self._optimizer)
        clones = [object.__new__(type(member)) for member in members]
        memo: dict[int, object] = {id(param): param for param in self._all}
        memo.update(zip(map(id, members), clones, strict=True))
        states = [member.state.get(p) for member in members for p in self._all]
        # What cannot be cut down is left for the first step to make again.
        memo.update({id(state): {} for state in states if _is_opaque(state)})
        for value in leaves([state for state in states if id(state) not in memo]):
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
    def _on_tiny_weights(self, params: list[Tensor]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(seeded(self._device, 0))
            # All of them, so that the real weights are out of reach by any path.
            for param in self._numbers:
                stack.enter_context(swap_data(param, self._start(param), None))
            for param in params:
                param.requires_grad_()
            yield

    def _started(self, params: list[Tensor]) -> Optimizer:
        clone = self._clone()
        watch_counters(clone)
        if hasattr(type(clone), "train"):
            with swap_params(clone, params):
                clone.train()  # type: ignore[attr-defined]
        return clone

    def _give_gradients(self, params: list[Tensor], step: int) -> None:
        for param in params:
            # Mostly one direction, so that estimates of a global step size move.
            drift, noise = self._tiny(param, 1), self._tiny(param, 2 + step)
            param.grad = self.gradient_scales[step] * (drift + noise / 4)

    def run(self, params: list[Tensor], seed: int, stop: int | None = None) -> Outcome:
        outcome: Outcome = {param: [] for param in params}
        with self._on_tiny_weights(params):
            clone = self._started(params)
            starts = [param.detach().clone() for param in params]
            for step in range(len(self.gradient_scales)):
                if step == stop:
                    saver, clone = clone, self._started([])
                    self._hand_over(saver, clone, params)
                self._give_gradients(params, step)
                with swap_params(clone, params), seeded(self._device, seed + 2 * step):
                    self._step(clone)
                for param, start in zip(params, starts, strict=True):
                    outcome[param].append(param - start)
            for param in params:
                state = leaves([member.state.get(param) for member in with_wrapped(clone)])
                outcome[param] += [each.clone() for each in state if isinstance(each, Tensor)]
            self._finished(clone, params)
        return outcome

    def _step(self, clone: Optimizer) -> None:
        unhooked_step(clone)

    def _finished(self, clone: Optimizer, params: list[Tensor]) -> None:
        """For a subclass that looks at the optimizer after its steps."""

    def _communicates_per_parameter(self) -> bool:
        if is_torchs(self._optimizer) or not dist.is_initialized() or dist.get_world_size() == 1:
            return False

        def collectives(params: list[Tensor]) -> list[str]:
            with self._on_tiny_weights(params):
                clone = self._started(params)
                self._give_gradients(params, 0)
                with swap_params(clone, params):
                    return collectives_in(lambda: unhooked_step(clone))

        among_all = collectives(self._sample)
        return bool(among_all) and among_all != collectives(self._sample[:1])

    def _closure_calls(self) -> int:
        calls = 0

        def closure() -> Tensor:
            nonlocal calls
            calls += 1
            self._give_gradients(self._sample, 0)
            return torch.ones((), device=self._device)

        # A step that fails with a closure is of no concern, since it never gets one.
        with self._on_tiny_weights(self._sample):
            clone = self._started(self._sample)
            self._give_gradients(self._sample, 0)
            with swap_params(clone, self._sample), contextlib.suppress(Exception):
                inspect.unwrap(type(clone).step)(clone, closure)
        return calls


def _is_opaque(state: object) -> bool:
    """Whether it has quantized tensors, or objects that hold tensors."""
    return any(
        flatten_subclass(each)
        if isinstance(each, Tensor)
        else any(isinstance(held, Tensor) for held in leaves(getattr(each, "__dict__", None)))
        for each in leaves(state)
    )


def _same(some: Outcome, all_of_them: Outcome) -> bool:
    return all(
        len(tensors) == len(all_of_them[param]) and all(map(is_close, tensors, all_of_them[param]))
        for param, tensors in some.items()
    )


def is_close(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or not first.numel():
        return first.shape == second.shape
    if not (first.is_floating_point() or first.is_complex()):
        return torch.equal(first, second)
    first, second = (each.nan_to_num(0, 0, 0) for each in (first, second))
    return bool((first - second).abs().max() <= _TOLERANCE * second.abs().max())
