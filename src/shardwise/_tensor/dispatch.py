"""Sends an operator on split tensors to its rule, or gathers the operands."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from shardwise import _operators as operators
from shardwise._comm.weight_use import announce, is_observed
from shardwise._log import warn_once
from shardwise._tensor import calls
from shardwise._tensor.copies import Gathered, guard_copies, written_by
from shardwise._tensor.parameter import SplitParameter
from shardwise._tensor.tensor import ContextTensor, Function, SplitTensor, refusal, splits_features
from shardwise._torch.autograd import in_backward, in_custom_function, never_compiled
from shardwise._torch.calls import directly_in_custom_function, run_body
from shardwise._torch.tensors import leaves, map_only

Rule = TypeVar("Rule", bound=Function)
_rules: dict[str, Function] = {}
_context_rules: dict[str, Function] = {}
ELEMENTWISE, FOR_EACH = "any element-wise operator", "any `_foreach_` operator"
NOTHING = object()  # what a rule returns for an operator that returns None
# Written in Python, from operators that have rules.
COMPOSITES = ("multi_head_attention_forward",)
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}

# Called with the name of each operator that falls back to a gather, to fill a plan's report.
observers: list[Callable[[str], None]] = []


def rule(*names: str, in_context: bool = False) -> Callable[[Rule], Rule]:
    """Register the rule for these operators. It is called with the operator and its arguments.

    It is not used for a call that does not fit its signature, which includes a first operand that
    is annotated `SplitTensor` and is none. A rule `in_context` is for calls whose split operands
    are all on a context group. It is tried before the operator's other rule.
    """

    def register(function: Rule) -> Rule:
        (_context_rules if in_context else _rules).update(dict.fromkeys(names, function))
        return function

    return register


def is_torch_function(func: Function) -> bool:
    """Any other may share a rule's name and mean something else."""
    home = getattr(func, "__module__", None) or "torch"
    return home.partition(".")[0] == "torch" and not home.startswith("torch._ops")


def try_rule(found: Function, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """The rule's result, or None if the call does not fit its signature."""
    try:
        return found(func, *args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise  # from inside the rule
        return None


@functools.lru_cache(maxsize=4096)
def _look_up(func: Function, types: tuple[type, ...]) -> tuple[str, list[tuple[Function, bool]]]:
    """The operator's name and its rules, each with whether it needs a split first operand."""
    name = operators.name_of(func)
    if not is_torch_function(func):
        return name, []
    kind = FOR_EACH if name.startswith("_foreach_") else name
    found = [
        _rules.get(kind) or (_rules[ELEMENTWISE] if operators.acts_elementwise(name) else None)
    ]
    if {issubclass(t, ContextTensor) for t in types if issubclass(t, SplitTensor)} == {True}:
        found.insert(0, _context_rules.get(name))
    return name, [
        (each, list(each.__annotations__.values())[1:2] == [SplitTensor]) for each in found if each
    ]


def _wants_ordinary_result(name: str) -> bool:
    """A custom function must not save or return split tensors: autograd's C++ code reads them."""
    if name == "detach":  # how checkpointing takes hold of tensors, in any mode
        return directly_in_custom_function()
    if torch.is_grad_enabled():
        return False
    if in_custom_function():
        return directly_in_custom_function()
    return in_backward() and not calls.running()


@never_compiled
def _dispatch(
    func: Function, types: tuple[type, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if is_observed() and any(issubclass(t, SplitParameter) for t in types) and announce(False):
        return func(*args, **kwargs)  # on the whole parameters, or an edit would miss them
    name, rules = _look_up(func, tuple(types))
    first = args[0] if args else kwargs.get("input")
    exported = name in operators.UNGUARDED_EXPORTS and isinstance(first, SplitParameter)
    if exported or name in operators.MEMORY:
        raise refusal(f"`{name}`")
    if name in COMPOSITES:
        return run_body(func, (SplitTensor,), args, kwargs)
    if kwargs.get("out") is not None or (
        rules and _wants_ordinary_result(name) and not _gives_no_new_split_tensor(name, kwargs)
    ):
        rules = []
    named = kwargs and {
        _NUMPY_KEYWORDS.get(key, key): kwargs[key] for key in kwargs if key != "out"
    }
    for found, needs_split in rules:
        if needs_split and not isinstance(first, SplitTensor):
            continue
        if (result := try_rule(found, func, args, named)) is not None:
            return None if result is NOTHING else result
    return on_gathered(func, args, kwargs)


def _gives_no_new_split_tensor(name: str, kwargs: dict[str, Any]) -> bool:
    return name in ("backward", "grad") or operators.writes_first_argument(name, kwargs)


SplitTensor.dispatch = staticmethod(_dispatch)


def on_gathered(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = operators.name_of(func)
    operands = {id(leaf): leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, SplitTensor)}
    # Features first. The operator may then have a rule for the sequence.
    outer = {key: tensor for key, tensor in operands.items() if splits_features(tensor)}
    for observer in observers:
        observer(name)
    if calls.running() and not observers:
        warn_once(f"`{name}` gathers split tensors, which is slower than keeping them split.")
    gathered = {key: Gathered(tensor) for key, tensor in (outer or operands).items()}
    wholes = {key: each.whole for key, each in gathered.items()}
    args, kwargs = map_only(SplitTensor, lambda each: wholes.get(id(each), each), (args, kwargs))
    result = func(*args, **kwargs)
    targets = written_by(name, args, kwargs)
    for each in gathered.values():
        # Not every in-place operator is named so: an embedding writes for max_norm.
        written = any(target is each.whole for target in targets) or each.edits()
        if written:
            each.write_back()
        if result is each.whole and (written or not _wants_ordinary_result(name)):
            result = each.source
    if name in operators.EXPORTS and hasattr(result, "setflags"):
        result.setflags(write=False)  # a write to the array would reach only the copy
    guard_copies(result, list(gathered.values()))
    return result
