"""How a module of stacked experts is called, and whether it can be called on some of them."""

import contextlib
import enum
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._errors import ShardwiseError
from shardwise._experts.local import Numbers, expert_params, swapped
from shardwise._tensor.split import Split
from shardwise._torch.hooks import parameter_and_buffer_tables
from shardwise._torch.random_state import seeded
from shardwise._torch.tensors import leaves, map_only

_COUNTS_EXPERTS = re.compile(r"(?i)expert(s|_count|_num)?$|^(n|e|num|count|n_?exp|num_exp)$")
_COUNTS_CHOICES = re.compile(r"(?i)top_?k$|^k$|per_tok|active|selected")
_PROBED_TOKENS = 16
# Tokens that all choose alike, to exceed a capacity. `weight[choices]` copies an expert for each.
_LEAST_CROWD, _MOST_CROWD, _CROWD_ELEMENTS = 32, 8192, 1 << 24


class _Role(enum.IntEnum):
    TOKENS, CHOICES, WEIGHTS = range(3)


class Signature(NamedTuple):
    """A call without its tensors: tokens, the router's choices and perhaps their weights."""

    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # with a role in place of each
    token_dims: int
    top_k: int
    has_slots: bool  # a dimension for a token's choices
    index_dtype: torch.dtype
    experts: int

    @classmethod
    def of(cls, args: Any, kwargs: Any, experts: int) -> "tuple[Signature, list[Tensor]] | None":
        tensors = [each for each in leaves((args, kwargs)) if isinstance(each, Tensor)]
        integers = [each for each in tensors if each.dtype in (torch.int64, torch.int32)]
        floats = [each for each in tensors if each.is_floating_point()]
        if len(integers) != 1 or len(floats) not in (1, 2) or len(tensors) != len(floats) + 1:
            return None
        choices = integers[0]
        tokens, *weights = floats if floats[-1].shape == choices.shape else floats[::-1]
        lead = tokens.shape[:-1]
        fits = lead and lead in (choices.shape, choices.shape[:-1])
        if not fits or any(each.shape != choices.shape for each in weights):
            return None
        ordered, has_slots = [tokens, choices, *weights], choices.dim() == tokens.dim()
        roles = {id(each): _Role(index) for index, each in enumerate(ordered)}
        arguments = map_only(Tensor, lambda each: roles[id(each)], (args, kwargs))
        top_k = choices.shape[-1] if has_slots else 1
        return cls(arguments, len(lead), top_k, has_slots, choices.dtype, experts), ordered

    def call(self, forward: Callable[..., Any], rows: Tensor, *routing: Tensor) -> Tensor:
        """On one row and some choices for each token. The result has one dimension of tokens."""
        if not (number := len(rows)):  # few kernels take none, and the weights need their zeros
            rows, *rest = (
                torch.cat([each, each.new_full((1, *each.shape[1:]), each.is_floating_point())])
                for each in (rows, *routing)
            )
            routing = tuple(rest)
        lead = (*[1] * (self.token_dims - 1), len(rows))
        choices, *weights = (each.view((*lead, -1) if self.has_slots else lead) for each in routing)
        tensors = rows.view(*lead, -1), choices.to(self.index_dtype), *weights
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


@torch.no_grad()
def works_slot_by_slot(
    module: nn.Module,
    forward: Callable[..., Any],
    split: Split,
    signature: Signature,
    tensors: list[Tensor],
) -> bool:
    """Whether each slot can be computed alone, by experts that are numbered from zero.

    It runs on made-up values, so that all ranks find the same without communicating.
    """
    (tokens, _, *given), params, top_k = tensors, expert_params(module), signature.top_k
    *_, (last, first, _, held) = split.ownership.placed()
    shape, device = (_PROBED_TOKENS, top_k), tokens.device
    crowd = _CROWD_ELEMENTS // (top_k * max(param.shape[1:].numel() for param in params))
    crowd = min(max(crowd, _LEAST_CROWD), _MOST_CROWD)
    with seeded(device, 0), contextlib.ExitStack() as stack:
        stack.enter_context(_tensors_put_back(module))
        for each in dropouts_in(module):
            stack.callback(each.train)
            each.eval()
        rows = torch.randn(shape[0], tokens.shape[-1], dtype=tokens.dtype, device=device)
        choices = torch.rand(shape[0], max(held, top_k), device=device).argsort(1)[:, :top_k] % held
        weights = [torch.rand(shape, dtype=each.dtype, device=device) for each in given]
        one = {
            p: torch.randn(p.shape[1:], dtype=p.dtype, device=device) * p.shape[-1] ** -0.5
            for p in params
        }

        def whole(tensor: Tensor, _is_stacked: bool) -> Tensor:
            return one[tensor].expand(tensor.shape) if tensor in one else tensor.clone()  # type: ignore[index]

        def local(tensor: Tensor, is_stacked: bool) -> Tensor:
            fits = tensor in one or (is_stacked and tensor.shape[:1] == (signature.experts,))
            return split.scatter(whole(tensor, True), last) if fits else whole(tensor, True)

        def alone(slot: int) -> Tensor:
            token, choice = slice(slot // top_k, slot // top_k + 1), slot % top_k
            return signature.call(
                forward, rows[token], *(t[token, choice] for t in (choices, *weights))
            )

        try:
            with swapped(module, whole):
                inputs, before = (rows, choices + first, *weights), _notes_of(module)
                copies = {key: each.clone() for key, each in before.items()}
                together = signature.call(forward, *inputs)
                if (after := _notes_of(module)).keys() != before.keys() or not all(
                    after[key] is each and torch.equal(each, copies[key])
                    for key, each in before.items()
                ):
                    return False  # such as an auxiliary loss, which is of this rank's own tokens
                crowded = signature.call(forward, *(each[:1].repeat(crowd, 1) for each in inputs))
            with swapped(module, local, lambda each: signature.renumbered(held, each)):
                slots = torch.cat([alone(slot) for slot in range(choices.numel())]).view(*shape, -1)
            apart = (slots.sum(1) if together.dim() == 2 else slots).view(together.shape)
        except (ShardwiseError, torch.OutOfMemoryError):
            raise
        except Exception:
            return False
    is_rough = torch.is_autocast_enabled(device.type) or any(p.itemsize < 4 for p in params)
    pairs = (apart, together), (crowded, together[:1].expand_as(crowded))
    errors = ((found - wanted).float().norm() / wanted.float().norm() for found, wanted in pairs)
    return all(error < (3e-2 if is_rough else 2e-3) for error in errors)


def _tables(module: nn.Module) -> list[dict[str, Any]]:
    return [
        t for each in module.modules() for t in (vars(each), parameter_and_buffer_tables(each)[1])
    ]


def _notes_of(module: nn.Module) -> dict[tuple[int, str], Tensor]:
    """Its tensors, other than parameters."""
    items = ((id(table), *item) for table in _tables(module) for item in table.items())
    return {(table, name): value for table, name, value in items if isinstance(value, Tensor)}


@contextlib.contextmanager
def _tensors_put_back(module: nn.Module) -> Iterator[None]:
    before = [(table, dict(table)) for table in _tables(module)]
    try:
        yield
    finally:
        for table, old in before:
            for name in [name for name, value in table.items() if isinstance(value, Tensor)]:
                if name in old:
                    table[name] = old[name]
                else:
                    del table[name]


def dropouts_in(module: nn.Module) -> list[nn.Module]:
    """Those that are active."""
    found = [each for each in module.modules() if "Dropout" in type(each).__name__]
    return [each for each in found if each.training and getattr(each, "p", None) != 0]
