"""How a module of stacked experts is called, so that it can be called on other tokens."""

import enum
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._experts.attributes import is_plain
from shardwise._experts.local import Numbers
from shardwise._torch.tensors import leaves, map_only

_COUNTS_EXPERTS = re.compile(r"(?i)expert(s|_count|_num)?$|^(n|e|num|count|n_?exp|num_exp)$")
_COUNTS_CHOICES = re.compile(r"(?i)top_?k$|^k$|per_tok|active|selected")


class _Role(enum.IntEnum):
    TOKENS, CHOICES, WEIGHTS = range(3)


class Signature(NamedTuple):
    """A call without its tensors: tokens, the router's choices and perhaps their weights."""

    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # with a role in place of each
    token_dims: int
    is_flat: bool  # the choices have one dimension of tokens, and the tokens have more
    top_k: int
    has_slots: bool  # a dimension for a token's choices
    index_dtype: torch.dtype
    experts: int

    @classmethod
    def of(
        cls, args: Any, kwargs: Any, experts: int, expects_slots: bool
    ) -> "tuple[Signature, list[Tensor]] | None":
        """`expects_slots` tells one choice for each token from sequences of one token."""
        given = leaves((args, kwargs))
        tensors: list[Tensor] = [t for t in given if not (is_plain(t) or isinstance(t, enum.Enum))]
        if not all(isinstance(each, Tensor) for each in tensors):  # ranks could not compare it
            return None
        integers = [each for each in tensors if each.dtype in (torch.int64, torch.int32)]
        floats = [each for each in tensors if each.is_floating_point()]
        if len(integers) != 1 or len(floats) not in (1, 2) or len(tensors) != len(floats) + 1:
            return None
        choices = integers[0]
        tokens, *weights = floats if floats[-1].shape == choices.shape else floats[::-1]
        lead = tokens.shape[:-1]
        is_flat = len(lead) > 1 and choices.shape[:-1] == (lead.numel(),)
        is_flat &= expects_slots or choices.shape != lead
        has_slots = is_flat or choices.shape[:-1] == lead
        fits = lead and (has_slots or choices.shape == lead)
        if not fits or any(each.shape != choices.shape for each in weights):
            return None
        ordered, top_k = [tokens, choices, *weights], choices.shape[-1] if has_slots else 1
        roles = {id(each): _Role(index) for index, each in enumerate(ordered)}
        arguments = map_only(Tensor, lambda each: roles[id(each)], (args, kwargs))
        return cls(arguments, len(lead), is_flat, top_k, has_slots, choices.dtype, experts), ordered

    def call(
        self,
        forward: Callable[..., Any],
        rows: Tensor,
        *routing: Tensor,
        lead: tuple[int, ...] = (),
    ) -> Tensor:
        """On one row and some choices for each token. The result has one dimension of tokens.

        The module sees them as one sequence, or else in the shape `lead`.
        """
        if not (number := len(rows)):  # few kernels take none, and the weights need their zeros
            rows, *rest = (
                torch.cat([each, each.new_full((1, *each.shape[1:]), each.is_floating_point())])
                for each in (rows, *routing)
            )
            routing = tuple(rest)
        tokens = rows.view(*lead or (*[1] * (self.token_dims - 1), -1), rows.shape[1])
        lead = tokens.shape[:-1]
        shape = (len(rows), -1) if self.is_flat else (*lead, -1) if self.has_slots else lead
        choices, *weights = (each.view(shape) for each in routing)
        tensors = tokens, choices.to(self.index_dtype), *weights
        args, kwargs = map_only(_Role, tensors.__getitem__, self.arguments)
        result: Tensor = forward(*args, **kwargs)
        result = result.reshape(len(rows), *result.shape[len(lead) :])
        return result if number else result[:0]

    def renumbered(self, held: int, module: nn.Module) -> Numbers:
        """The attributes that count the experts, or a token's choices."""
        numbers = [(name, value) for name, value in vars(module).items() if type(value) is int]
        experts = [n for n, v in numbers if v == self.experts and _COUNTS_EXPERTS.search(n)]
        choices = [n for n, v in numbers if v == self.top_k and _COUNTS_CHOICES.search(n)]
        return dict.fromkeys(experts, held) | dict.fromkeys(choices, 1)
