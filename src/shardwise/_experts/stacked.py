"""Stacked experts that are called with all tokens and the router's choices, as in transformers.

The module runs once on each rank, as if it had only that rank's experts and each token that arrives
had chosen one of them.
"""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._errors import ShardwiseError
from shardwise._experts.counts import History, Needs, count
from shardwise._experts.dispatch import Combine, Dispatch, Mark, Route
from shardwise._experts.layer import Forward
from shardwise._experts.local import (
    Numbers,
    expert_params,
    is_expert,
    is_whole,
    own_share,
    swapped,
    unsharded,
)
from shardwise._experts.rounds import in_rounds
from shardwise._tensor.collectives import tracked
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import ContextTensor, local_of, whole_of, wrap
from shardwise._torch.fake import faking
from shardwise._torch.random_state import seeded
from shardwise._torch.tensors import leaves, map_only

_COUNTS_EXPERTS = re.compile(r"(?i)expert(s|_count|_num)?$|^(n|e|num|count|n_?exp|num_exp)$")
_COUNTS_CHOICES = re.compile(r"(?i)top_?k$|^k$|per_tok|active|selected")
_PROBED_TOKENS = 16


class _Call(NamedTuple):
    """The three tensors of a call, and how to make the call with others in their places."""

    tokens: Tensor
    choices: Tensor
    weights: Tensor | None
    arguments: tuple[tuple[Any, ...], dict[str, Any]]

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "_Call | None":
        tensors = [each for each in leaves((args, kwargs)) if isinstance(each, Tensor)]
        integers = [each for each in tensors if each.dtype in (torch.int64, torch.int32)]
        floats = [each for each in tensors if each.is_floating_point()]
        if len(integers) != 1 or len(floats) not in (1, 2) or len(tensors) != len(floats) + 1:
            return None
        choices, weights = integers[0], None
        if len(floats) == 2 and floats[1].shape != choices.shape:
            floats.reverse()
        if len(floats) == 2 and (weights := floats[1]).shape != choices.shape:
            return None
        lead = floats[0].shape[:-1]
        fits = bool(lead) and lead in (choices.shape, choices.shape[:-1])
        return cls(floats[0], choices, weights, (args, kwargs)) if fits else None

    @property
    def top_k(self) -> int:
        return self.choices.shape[-1] if self.choices.dim() == self.tokens.dim() else 1

    def make(
        self, forward: Callable[..., Any], rows: Tensor, choices: Tensor, weights: Tensor | None
    ) -> Tensor:
        """On one row and some choices for each token. The result has one dimension of tokens."""
        lead = (*[1] * (self.tokens.dim() - 2), len(rows))
        shape = (*lead, -1) if self.choices.dim() == self.tokens.dim() else lead
        new = {
            id(self.tokens): rows.view(*lead, -1),
            id(self.choices): choices.to(self.choices.dtype).view(shape),
            id(self.weights): None if weights is None else weights.view(shape),
        }
        args, kwargs = map_only(Tensor, lambda each: new[id(each)], self.arguments)
        result: Tensor = forward(*args, **kwargs)
        return result.reshape(len(rows), *result.shape[len(lead) :])


class Stacked(Forward):
    def __init__(self, module: nn.Module, name: str, split: Split, is_trusted: bool) -> None:
        """A module that is not trusted is probed, and may turn out to need rounds."""
        super().__init__(module, name, split.group)
        self.split, self._history = split, History()
        self._is_per_slot: bool | None = True if is_trusted else None

    def __deepcopy__(self, memo: dict[int, Any]) -> Forward:
        twin = super().__deepcopy__(memo)
        vars(twin)["_history"] = History()
        return twin

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        params = expert_params(self.module)
        if not params or (is_whole(params) and not torch.is_grad_enabled()):
            return self.__wrapped__(*args, **kwargs)
        if (call := _Call.of(args, kwargs)) and self._is_per_slot is None:
            with in_rounds(None):
                self._is_per_slot = faking() or self._probe(call, params)
        if call is None or not self._is_per_slot:
            return self.__wrapped__(*args, **kwargs)  # its operators run in rounds
        with unsharded(params), in_rounds(None):
            return self._on_own_tokens(call)

    def _on_own_tokens(self, call: _Call) -> Tensor:
        """Tensor parallelism may have split the features, and context parallelism the tokens."""
        tokens, split = call.tokens, None
        tokens = tokens if isinstance(tokens, ContextTensor) else whole_of(tokens)
        if isinstance(tokens, ContextTensor) and tokens.sharding.dim < tokens.dim() - 1:
            split = tokens.sharding
        given = [each for each in (tokens, call.choices, call.weights) if each is not None]
        tokens, choices, *weights = (local_of(t, split) if split else whole_of(t) for t in given)
        lead, rows = tokens.shape[:-1], tokens.flatten(0, -2)
        result = self._route(call, rows, choices.flatten(), [each.flatten() for each in weights])
        if result.dim() > 2:  # the module gives a result for each choice
            result = result.view(*lead, call.top_k, *result.shape[2:])
        elif len(lead) > 1:
            result = result.view(*lead, result.shape[1])
        return wrap(result, split) if split else result

    def _route(self, call: _Call, rows: Tensor, choices: Tensor, weights: list[Tensor]) -> Tensor:
        split, size, ranks = self.split, self.split.ownership.size, self.group.size
        experts = choices.long().masked_fill((choices < 0) | (choices > size), size)
        held = split.ownership.count(self.group.rank)
        own: list[Tensor] = []

        def change(tensor: Tensor, is_stacked: bool) -> Tensor:
            share = own_share(tensor, ranks, split if is_stacked else None)
            if is_expert(tensor) or tracked(share):
                own.append(share)
            if not held and share.shape[:1] == (0,):  # a rank without experts runs one of zeros
                return torch.cat([share, share.new_zeros(1, *share.shape[1:])])
            return share

        with swapped(self.module, change, self._numbers(max(held, 1), call.top_k)):
            wanted = tracked(rows), any(map(tracked, weights))
            needs = Needs(*wanted, any(wanted) or any(map(tracked, own)))
            counts = None if experts.is_cpu else self._history.recall(self.name, len(experts))
            if counts is None:
                self._history.add(counts := count(split, self.name, experts, needs))
            elif needs.any and not counts.needs.any:  # a reentrant checkpoint's had no gradients
                counts.needs = Needs(True, bool(weights), True)
            route = Route(split, self.name, counts, experts, call.top_k)
            anchor = rows.new_empty(0).requires_grad_(counts.needs.any)
            arrived = Dispatch.apply(route, anchor, rows, *weights)  # type: ignore[no-untyped-call]
            rows, *weights, experts = *arrived, route.local_experts()
            self.received(number := len(rows))
            if not number:  # few kernels take no rows, and the weights need their zero gradient
                rows, *weights, experts = (
                    torch.cat([each, each.new_ones(1, *each.shape[1:]) * each.is_floating_point()])
                    for each in (rows, *weights, experts)
                )
            result = call.make(self.__wrapped__, rows, experts, weights[0] if weights else None)
            result = Mark.apply(result if number else result[:0], anchor, *own)
        return Combine.apply(result, route, result.dim() == 2)

    def _numbers(self, held: int, top_k: int) -> Callable[[nn.Module], Numbers]:
        return functools.partial(_renumbered, self.split.ownership.size, held, top_k)

    @torch.no_grad()
    def _probe(self, call: _Call, params: list[nn.Parameter]) -> bool:
        """Whether each slot can be computed alone, by experts that are numbered from zero.

        It runs on made-up values, so that all ranks find the same without communicating.
        """
        module, tokens, top_k = self.module, call.tokens, call.top_k
        *_, (last, first, _, held) = self.split.ownership.placed()
        shape, device = (_PROBED_TOKENS, top_k), tokens.device
        with seeded(device, 0), contextlib.ExitStack() as stack:
            for each in module.modules():
                if "Dropout" in type(each).__name__:
                    stack.callback(each.train, each.training)
                    each.eval()
            rows = torch.randn(shape[0], tokens.shape[-1], dtype=tokens.dtype, device=device)
            choices = torch.rand(shape[0], max(held, top_k), device=device).argsort(1)
            choices, weights = choices[:, :top_k] % held, None
            if call.weights is not None:
                weights = torch.rand(shape, dtype=call.weights.dtype, device=device)
            one = {
                p: torch.randn(p.shape[1:], dtype=p.dtype, device=device) * p.shape[-1] ** -0.5
                for p in params
            }

            def whole(tensor: Tensor, _is_stacked: bool) -> Tensor:
                return one[tensor].expand(tensor.shape) if tensor in one else tensor.clone()

            def local(tensor: Tensor, is_stacked: bool) -> Tensor:
                fits = is_stacked and tensor.shape[:1] == (self.split.ownership.size,)
                values = whole(tensor, is_stacked)
                return self.split.scatter(values, last) if fits or tensor in one else values

            def alone(slot: int) -> Tensor:
                token, choice = slice(slot // top_k, slot // top_k + 1), slot % top_k
                weight = None if weights is None else weights[token, choice]
                return call.make(self.__wrapped__, rows[token], choices[token, choice], weight)

            try:
                with swapped(module, whole):
                    together = call.make(self.__wrapped__, rows, choices + first, weights)
                with swapped(module, local, self._numbers(held, top_k)):
                    slots = torch.cat([alone(slot) for slot in range(choices.numel())])
                slots = slots.view(*shape, -1)
                apart = (slots.sum(1) if together.dim() == 2 else slots).view(together.shape)
            except (ShardwiseError, torch.OutOfMemoryError):
                raise
            except Exception:
                return False
        is_rough = torch.is_autocast_enabled(device.type) or any(p.itemsize < 4 for p in params)
        error = (apart - together).float().norm() / together.float().norm()
        return bool(error < (3e-2 if is_rough else 2e-3))


def _renumbered(experts: int, held: int, top_k: int, module: nn.Module) -> Numbers:
    numbers = {name: value for name, value in vars(module).items() if type(value) is int}
    return {
        **{n: held for n, v in numbers.items() if v == experts and _COUNTS_EXPERTS.search(n)},
        **{n: 1 for n, v in numbers.items() if v == top_k and _COUNTS_CHOICES.search(n)},
    }
