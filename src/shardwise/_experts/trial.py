"""Finds out whether a user's stacked experts compute each slot by itself.

Note [Trying a layer]
Only then can a rank's experts run on the slots of all ranks at once. One trial compares a few slots
together and apart. That misses a capacity, which shows only under load, so another sends one expert
as many slots as the real call has, and is repeated when a call has twice as many. Both run on
made-up values, so all ranks find the same without communicating.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._activations import snapshot
from shardwise._errors import ShardwiseError
from shardwise._experts.attributes import Attributes
from shardwise._experts.local import expert_params, part_of, swapped
from shardwise._experts.signature import Signature
from shardwise._layout.buckets import ALIGNMENT
from shardwise._log import warn_once
from shardwise._tensor.split import Split
from shardwise._torch.random_state import seeded
from shardwise._torch.tensors import map_only

_TOKENS, _LEAST_SLOTS, _MOST_SETTINGS = 16, 64, 16


def dropouts_in(module: nn.Module) -> list[nn.Module]:
    """Those that are active."""
    found = [each for each in module.modules() if "Dropout" in type(each).__name__]
    return [each for each in found if each.training and getattr(each, "p", None) != 0]


class Verdicts:
    """Of one layer. They hold for the attributes and arguments that were tried."""

    def __init__(self) -> None:
        self._failed_modes: set[bool] = set()  # by `training`
        self._loads: dict[str, dict[int, bool]] = {}

    def may_allow(self, trial: "Trial") -> bool:
        """As far as can be told without the values of the module's buffers."""
        return trial.attributes.is_complete and trial.module.training not in self._failed_modes

    def allow(self, trial: "Trial", slots: int) -> bool:
        module = trial.module
        if trial.key not in self._loads:
            if not trial.passes(trial.slots_are_independent):
                self._failed_modes.add(module.training)
                return False
            if len(self._loads) == _MOST_SETTINGS:
                del self._loads[next(iter(self._loads))]
                warn_once(
                    f"The attributes or arguments of {type(module).__name__} keep changing, and "
                    "each change costs a trial of the layer. Apply such a factor outside of it."
                )
            self._loads[trial.key] = {}
        known, load = self._loads[trial.key], max(_LEAST_SLOTS, 1 << (slots - 1).bit_length())
        for tried, passed in known.items():
            if tried >= load if passed else tried <= load:
                return passed
        known[load] = trial.passes(functools.partial(trial.has_room_for, load))
        return known[load]


class Trial:
    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        split: Split,
        signature: Signature,
        tensors: list[Tensor],
    ) -> None:
        """`tensors` are those of a real call. Their values are not read."""
        self.module, self._split, self._signature, self._like = module, split, signature, tensors
        self._call = functools.partial(signature.call, forward)
        *_, (self._rank, self._first, _, self._held) = split.ownership.placed()
        self.attributes = plain, held = Attributes.of(module, skipped="parametrizations")
        self._outline = repr((signature, plain, map_only(Tensor, Tensor.size, held)))
        self.checksum = 0  # of the tensors among the attributes

    @property
    def key(self) -> str:
        return f"{self._outline} {self.checksum}"

    def passes(self, test: Callable[[], bool]) -> bool:
        module, device = self.module, self._like[0].device
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            # Not the hooks of a checkpoint that the real call may be in.
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)
            )
            stack.enter_context(seeded(device, 0))
            stack.enter_context(snapshot.Trial(module))
            for each in dropouts_in(module):
                each.eval()
            self._experts = {param: _made_up(param) for param in expert_params(module)}
            stack.callback(self._experts.clear)
            is_rough = any(param.itemsize < 4 for param in self._experts)
            self._tolerance = 3e-2 if is_rough or torch.is_autocast_enabled(device.type) else 2e-3
            try:
                return test()
            except (ShardwiseError, torch.OutOfMemoryError):
                raise
            except Exception:
                return False

    def slots_are_independent(self) -> bool:
        """In their results and in their gradients."""
        (rows, choices, *weights), dims = self._inputs(), self._signature.token_dims
        inputs, top_k = [each.requires_grad_() for each in (rows, *weights)], choices.shape[1]
        with self._all_experts(), snapshot.Trial(self.module) as state, torch.enable_grad():
            held = [each for each in state.tensors if not isinstance(each, nn.Parameter)]
            copies = list(map(torch.clone, held))
            routing = choices + self._first, *map(torch.clone, weights)
            together = self._call(rows.clone(), *routing, lead=(*[2] * (dims - 1), -1))
            if state.may_have_effects() or not all(map(torch.equal, held, copies)):
                return False  # it keeps a value of this rank's tokens, such as an auxiliary loss
            direction = torch.randn_like(together)
            wanted = _with_gradients(together, direction, inputs)
        with self._own_experts(), torch.enable_grad():
            slots = [
                self._call(rows[[token]], *(each[[token], slot] for each in (choices, *weights)))
                for token in range(_TOKENS)
                for slot in range(top_k)
            ]
            apart = torch.cat(slots).view(_TOKENS, top_k, -1)
            apart = (apart.sum(1) if together.dim() == 2 else apart).view(together.shape)
            found = _with_gradients(apart, direction, inputs)
        pairs = zip(found, wanted, strict=True)
        return all((one - other).norm() <= self._tolerance * other.norm() for one, other in pairs)

    def has_room_for(self, slots: int) -> bool:
        """As one process would call the module, and as the rank that holds an expert would."""
        (rows, choices, *weights), dims = self._inputs(), range(self._signature.token_dims)
        choices, tokens = choices[:1].expand_as(choices), -(-slots // choices.shape[1])
        with self._all_experts():
            for dim in dims:  # a capacity may count along any of them
                lead = tuple(-1 if each == dim else 1 for each in dims)
                if not self._bears(tokens, [rows, choices + self._first, *weights], lead):
                    return False
        with self._own_experts():
            return self._bears(slots, [rows, *(each[:, 0] for each in (choices, *weights))], ())

    def _bears(self, count: int, inputs: list[Tensor], lead: tuple[int, ...]) -> bool:
        """Whether a crowd of these tokens gets the same results, also behind a huge one."""
        wanted = self._call(*(each.contiguous().clone() for each in inputs)).flatten(1).float()
        norms = wanted.norm(dim=1)
        index = torch.arange(count + 1, device=wanted.device) % _TOKENS
        rows, *routing = (each[index] for each in inputs)
        rows[0] *= min(torch.finfo(rows.dtype).max ** 0.5, 1e6)
        errors = wanted[index].sub_(self._call(rows, *routing, lead=lead).flatten(1)).norm(dim=1)
        limits = 3 * self._tolerance * (norms + norms.mean() / 10)
        return bool((errors <= limits[index])[1:].all())

    def _inputs(self) -> list[Tensor]:
        """Tokens, their choices among the last rank's experts, and perhaps weights."""
        (tokens, _, *weights), top_k = self._like, self._signature.top_k
        device, scores = tokens.device, (_TOKENS, max(self._held, top_k))
        return [
            torch.randn(_TOKENS, tokens.shape[-1], dtype=tokens.dtype, device=device),
            torch.rand(scores, device=device).argsort(1)[:, :top_k] % self._held,
            *(torch.rand(_TOKENS, top_k, dtype=each.dtype, device=device) for each in weights),
        ]

    def _whole(self, tensor: Tensor, _is_stacked: bool = True) -> Tensor:
        return self._experts[tensor] if tensor in self._experts else tensor.clone()  # type: ignore[index]

    def _all_experts(self) -> contextlib.AbstractContextManager[None]:
        return swapped(self.module, self._whole)

    def _own_experts(self) -> contextlib.AbstractContextManager[None]:
        def local(tensor: Tensor, is_stacked: bool) -> Tensor:
            whole, is_stacked = self._whole(tensor), is_stacked or tensor in self._experts
            return part_of(self._split, whole, self._rank) if is_stacked else whole

        numbers = functools.partial(self._signature.renumbered, self._held)
        return swapped(self.module, local, numbers)


def _made_up(param: Tensor) -> Tensor:
    """Experts that all differ, in the memory of one: each is the last, shifted."""
    shape, one = param.shape, torch.empty(param.shape[1:], device="meta")
    values = torch.randn(one.numel() + shape[0] * ALIGNMENT, dtype=param.dtype, device=param.device)
    return values.mul_(shape[-1] ** -0.5).as_strided(shape, (ALIGNMENT, *one.stride()))


def _with_gradients(result: Tensor, direction: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    for each in inputs:
        each.grad = torch.zeros_like(each)
    if result.requires_grad:
        result.backward(direction.to(result.dtype))
    return [each.detach().float() for each in (result, *(t.grad for t in inputs))]  # type: ignore[union-attr]
