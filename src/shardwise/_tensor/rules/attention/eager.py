"""Products of two operands that are split along different indices, as in eager attention.

Queries times keys, and weights times values, keep the rows of their first operand split. The
other operand is gathered for the product, and again in backward.
"""

import string
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._tensor.casting import as_autocast_would, without_autocast
from shardwise._tensor.collectives import (
    TypedFunction,
    gather_backward,
    gather_from,
    observe,
    reduce_from,
)
from shardwise._tensor.dispatch import rule
from shardwise._tensor.rules.attention.repeats import repeats_of
from shardwise._tensor.rules.attention.traffic import observe_gather, start_gather, start_sum
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import ContextTensor, Function, SplitTensor, local_of, whole_on, wrap
from shardwise._torch.compiler import compiled_only_inline

_NAME = "an operand of a product"


class _Equation(NamedTuple):
    """Of `einsum`, with a letter for every dimension."""

    inputs: list[str]
    output: str

    def __str__(self) -> str:
        return f"{','.join(self.inputs)}->{self.output}"


def _parse(equation: str, operands: tuple[Tensor, ...]) -> _Equation | None:
    given, arrow, output = equation.replace(" ", "").partition("->")
    inputs = given.split(",")
    if len(inputs) != len(operands):
        return None
    if not arrow:
        once = sorted(each for each in given if each.isalpha() and given.count(each) == 1)
        output = "..." + "".join(once)
    spare, longest = "".join(each for each in string.ascii_letters if each not in equation), 0
    for index, operand in enumerate(operands):
        count = operand.dim() - len(inputs[index].replace("...", ""))
        inputs[index] = inputs[index].replace("...", spare[: max(count, 0)][::-1])
        longest = max(longest, count)
        if len(inputs[index]) != operand.dim() or len(set(inputs[index])) != operand.dim():
            return None
    return _Equation(inputs, output.replace("...", spare[:longest][::-1]))


def _repeated(whole: Tensor, repeats: int) -> Tensor:
    return (
        whole if repeats == 1 else whole.unsqueeze(2).expand(-1, -1, repeats, -1, -1).flatten(1, 2)
    )


def _gradient(wanted: str, shape: Any, *terms: tuple[str, Tensor]) -> Tensor:
    equation = _Equation([letters for letters, _ in terms], wanted)
    grad = torch.einsum(str(equation), *(tensor for _, tensor in terms))
    # A dimension of size 1 may have been broadcast, in this operand or in the other.
    return grad.expand(torch.broadcast_shapes(grad.shape, shape)).sum_to_size(shape)


@compiled_only_inline
class _Product(TypedFunction):
    @staticmethod
    def forward(
        ctx: Any, own: Tensor, other: Tensor, equation: _Equation, split: Split, repeats: int
    ) -> Tensor:
        ctx.equation, ctx.split, ctx.repeats = equation, split, repeats
        ctx.shapes = own.shape, split.whole_shape(other.shape)
        needs = ctx.needs_input_grad
        ctx.save_for_backward(own if needs[1] else None, other if needs[0] else None)
        whole = start_gather(other.movedim(split.dim, 0), split, _NAME)().movedim(0, split.dim)
        with without_autocast(own.device):
            result = torch.einsum(str(equation), own, _repeated(whole, repeats))
        return result.detach()  # autograd would forbid editing a view in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (own, other), split, repeats = ctx.saved_tensors, ctx.split, ctx.repeats
        (left, right), output = ctx.equation
        overlaps = not torch.is_grad_enabled()  # otherwise the collectives must be differentiable
        for_own = for_other = leaving = None
        with without_autocast(grad.device):
            if other is not None and overlaps:
                arriving = start_gather(other.movedim(split.dim, 0), split, _NAME)
            if own is not None:
                shape = [n * repeats if dim == 1 else n for dim, n in enumerate(ctx.shapes[1])]
                term = _gradient(right, shape, (left, own), (output, grad))
                term = term if repeats == 1 else term.unflatten(1, (-1, repeats)).sum(2)
                if overlaps:
                    leaving = start_sum(term.movedim(split.dim, 0), split, _NAME)
                else:
                    for_other = gather_backward(term, split)
            if other is not None:
                whole = arriving().movedim(0, split.dim) if overlaps else gather_from(other, split)
                terms = (output, grad), (right, _repeated(whole, repeats))
                for_own = _gradient(left, ctx.shapes[0], *terms)
            if leaving:
                for_other = leaving().movedim(0, split.dim)
        return for_own, for_other, None, None, None


def _with_gathered(equation: _Equation, own: Tensor, other: SplitTensor) -> Tensor:
    repeats = repeats_of(other)
    local = other.local if repeats == 1 else other.local[:, ::repeats].contiguous()
    own, local = (each.to(as_autocast_would(each.dtype, each.device)) for each in (own, local))
    result = _Product.apply(own, local, equation, other.sharding, repeats)
    observe("attention", "is eager, and gathers keys and values")
    observe_gather(result)
    return result


def _contract(equation: _Equation, operands: tuple[Tensor, ...]) -> Tensor | None:
    (inputs, output), pairs = equation, list(zip(equation.inputs, operands, strict=True))
    splits = [(s[t.sharding.dim], t) for s, t in pairs if isinstance(t, SplitTensor)]
    if not all(isinstance(each, ContextTensor) for _, each in splits):
        return None
    # Of the split indices that the result keeps, its first is the queries'.
    letter, lead = min(splits, key=lambda each: (output + each[0]).index(each[0]))
    split = lead.sharding
    if any(
        t.shape[s.index(letter)] not in (1, split.ownership.size) for s, t in pairs if letter in s
    ):
        return None

    def local(letters: str, tensor: Tensor) -> Tensor:
        if letter in letters and tensor.shape[letters.index(letter)] == split.ownership.size:
            return local_of(tensor, split.at(letters.index(letter)))
        return whole_on(tensor, split)

    apart = [(s, t) for s, t in pairs if isinstance(t, SplitTensor) and letter not in s]
    every = "".join(inputs) + output
    if len(pairs) == 2 and apart and all(every.count(each) > 1 for each in every):
        letters = next(s for s in inputs if letter in s)
        ordered = _Equation([letters, apart[0][0]], output)
        result = _with_gathered(ordered, local(letters, lead), apart[0][1])
    else:
        result = torch.einsum(str(equation), *(local(*pair) for pair in pairs))
    if letter in output:
        return wrap(result, split.at(output.index(letter)))
    return reduce_from(result, split.group)


@rule("einsum")
def einsum(func: Function, equation: Any, *operands: Any) -> Tensor | None:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    parsed = _parse(equation, operands) if isinstance(equation, str) else None
    return _contract(parsed, operands) if parsed else None


def multiply_apart(left: Tensor, right: Tensor) -> Tensor | None:
    """`left @ right`, if that has split rows and the right matrices are split too."""
    if (
        isinstance(left, ContextTensor)
        and isinstance(right, ContextTensor)
        and left.sharding.dim == left.dim() - 2
        and right.sharding.dim >= right.dim() - 2 >= 0
        and left.shape[-1] == right.shape[-2]
    ):
        return einsum(torch.einsum, "...ij,...jk->...ik", left, right)
    return None
