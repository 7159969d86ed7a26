"""Hooks around the outermost module of a tensor-parallel forward pass.

Before it, they check that the group's ranks have the same batch and weights, and align their random
state. After it, they gather the outputs. `split` is given no module, so these are torch's global
hooks, installed at a world's first split.
"""

import contextlib
import dataclasses
import threading
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from shardwise._comm.agreement import digest, explain_difference, require_same
from shardwise._comm.group import Group
from shardwise._comm.mesh import Mesh
from shardwise._errors import DivergenceError
from shardwise._memory.elements import HostCopy, checksum, chunk_sums
from shardwise._tensor import collectives, first_pass
from shardwise._tensor.copies import GatheredCopy
from shardwise._tensor.randomness import random_states, set_random_states
from shardwise._tensor.tensor import NOT_IN_ONE_GRAPH, SplitTensor
from shardwise._torch.autograd import in_backward
from shardwise._torch.calls import keywords_of_running_call, running_call_is_outermost
from shardwise._torch.compiler import break_graph, compiled_only_inline
from shardwise._torch.fake import faking
from shardwise._torch.tensors import leaves, map_only, no_torch_function
from shardwise._torch.wrappers import accept_in_foreach

_thread = threading.local()
_SAME_BATCH = (
    "The ranks of a tensor-parallel group must be fed the same batch: divide the data by "
    "world.data_rank and world.data_size, not by world.rank."
)


def running() -> list[nn.Module]:
    """This thread's modules whose forward has begun and not ended, outermost first."""
    stack: list[nn.Module] = vars(_thread).setdefault("stack", [])
    return stack


def install(mesh: Mesh) -> None:
    mesh.install_once(SplitTensor, lambda: accept_in_foreach(SplitTensor))
    mesh.install_once(_ForwardHooks, lambda: _ForwardHooks().install())


class _ForwardHooks:
    def __init__(self) -> None:
        # Backward may recompute any module on its own, and must treat it as forward did.
        self._ran_outermost: WeakSet[nn.Module] = WeakSet()
        self._has_equal_weights: WeakSet[nn.Module] = WeakSet()
        self._batches: defaultdict[Group, _BatchCheck] = defaultdict(_BatchCheck)

    def install(self) -> Callable[[], None]:
        undo = contextlib.ExitStack()
        undo.enter_context(module_hooks.register_module_forward_pre_hook(self._before))
        undo.enter_context(module_hooks.register_module_forward_hook(self._after, always_call=True))  # type: ignore[arg-type]
        undo.callback(collectives.forget_copies)
        return undo.close

    @compiled_only_inline
    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            # After a break the whole call runs uncompiled, with both hooks. Others need neither.
            if any(isinstance(param, SplitTensor) for param in module.parameters()):
                break_graph(NOT_IN_ONE_GRAPH)
            return
        stack = running()
        if stack and running_call_is_outermost():
            stack.clear()  # torch calls no hook after a KeyboardInterrupt
        if not in_backward():
            (self._ran_outermost.discard if stack else self._ran_outermost.add)(module)
        stack.append(module)
        if len(stack) > 1 or module not in self._ran_outermost:
            return
        splits = (param.sharding for param in module.parameters() if isinstance(param, SplitTensor))
        split = next((each for each in splits if not each.of_experts), None)
        if split and split.group.size > 1:
            inputs = args, sorted(keywords_of_running_call().items())
            is_first = module not in self._has_equal_weights
            self._batches[split.group].run(split.group, inputs, may_wait=is_first)
            if is_first:
                _require_equal_weights(split.group, module)
                self._has_equal_weights.add(module)
            if not (in_backward() or faking() or collectives.observers):
                first_pass.begin(module, split.group)

    @compiled_only_inline
    def _after(self, module: nn.Module, _args: object, output: object) -> object:
        if torch.compiler.is_compiling():
            return None
        stack = running()
        if not stack or stack[-1] is not module:
            return None  # an earlier hook raised
        try:
            if len(stack) > 1 or module not in self._ran_outermost:
                return None
            output = _gather_outputs(output, {})
            first_pass.end(module, output)
            return output
        finally:
            stack.pop()
            if not stack:
                collectives.forget_copies()


def _members(value: object) -> dict[str, Any]:
    if isinstance(value, Tensor | nn.Module | type):
        return {}
    if isinstance(value, dict):  # of a subclass that torch does not look into
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", {}))


def _gather_outputs(value: Any, done: dict[int, tuple[Any, Any]], outer: bool = True) -> Any:
    """Gathers outputs, also in a result object or a dataclass. A KV cache, deeper, stays split."""

    def whole(tensor: Tensor) -> Any:
        if id(tensor) not in done:
            result = tensor.whole() if isinstance(tensor, SplitTensor) else tensor.clone()
            done[id(tensor)] = tensor, result
        return done[id(tensor)][1]

    found = leaves(value)
    for leaf in found:
        if isinstance(leaf, Tensor) or id(leaf) in done:
            continue
        if outer or dataclasses.is_dataclass(leaf):
            done[id(leaf)] = leaf, leaf
            assign: Any = type(leaf).__setitem__ if isinstance(leaf, dict) else object.__setattr__
            for name, before in _members(leaf).items():
                if (after := _gather_outputs(before, done, outer=False)) is not before:
                    assign(leaf, name, after)
    ours = (SplitTensor, GatheredCopy)
    return map_only(ours, whole, value) if any(isinstance(each, ours) for each in found) else value


def _batch(inputs: object, outer: bool = True) -> Iterator[object]:
    """The tensors and plain values among the inputs, and the tensors of a batch object."""
    for leaf in leaves(inputs):
        if isinstance(leaf, SplitTensor):
            continue
        if isinstance(leaf, Tensor):
            yield from leaf.unbind() if leaf.is_nested else [leaf.to_dense()]
        elif isinstance(leaf, Mapping):
            yield from _batch(list(leaf.values()), outer)
        elif outer and isinstance(leaf, int | float | str):
            yield leaf
        elif outer and getattr(getattr(leaf, "dtype", None), "hasobject", None) is False:
            yield zlib.crc32(leaf.__array__().tobytes())  # NumPy
        elif outer or dataclasses.is_dataclass(leaf):
            yield from _batch(list(_members(leaf).values()), outer=False)


def _summary(value: object) -> str:
    if isinstance(value, Tensor):
        return f"shape {tuple(value.shape)}, checksum {checksum(value)}"
    return repr(value)


def _require_equal_weights(group: Group, module: nn.Module) -> None:
    """Compares the unsplit parameters: `split` is given one, and cannot broadcast the others."""
    facts = [
        (f"the unsplit parameter {name}", _summary(param))
        for name, param in module.named_parameters()
        if type(param).__torch_function__ is no_torch_function
        and param.layout == torch.strided
        and not param.is_meta
    ]
    remedy = "Build the model from the same seed or checkpoint on every rank."
    require_same(group, "compare unsplit weights", facts, remedy)


class _BatchCheck:
    """Checks that a group's ranks have one batch, and gives them one stream of random numbers."""

    def __init__(self) -> None:
        self._pending: deque[list[HostCopy]] = deque()  # checksums of earlier batches

    def run(self, group: Group, inputs: object, may_wait: bool) -> None:
        """Unless the host may wait, a later call compares the values that are on an accelerator."""
        facts, late = [], []
        for each in _batch(inputs):
            if isinstance(each, Tensor) and not (may_wait or each.is_cpu or faking()):
                late.append(each)
                each = each.shape
            facts.append(("the model's inputs", _summary(each)))
        done = takewhile(lambda copies: all(each.has_arrived() for each in copies), self._pending)
        arrived = [[each.values.tolist() for each in copies] for copies in done]
        states = random_states()
        mine = digest(facts), list(map(checksum, states)), arrived
        replies = group.all_gather_object("forward pass of a split model", mine)
        batches, generators, sums = zip(*replies, strict=True)
        earlier = list(zip(*sums, strict=False))  # those that have arrived on every rank
        for _ in earlier:
            self._pending.popleft()
        if any(each != row[0] for row in earlier for each in row):
            raise DivergenceError(
                "Ranks differed in the model's inputs in an earlier forward pass, and any step "
                f"since then is wrong. {_SAME_BATCH}"
            )
        if len(set(batches)) > 1:
            explain_difference(group, "compare batches", facts, _SAME_BATCH)
        if late:
            self._pending.append([HostCopy(chunk_sums(each)) for each in late])
        if any(theirs != generators[0] for theirs in generators):
            for state in states:
                group.broadcast("share the random state", state, 0).wait()
            set_random_states(states)
