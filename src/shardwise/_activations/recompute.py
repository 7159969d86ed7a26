"""`recompute=`: blocks drop what they saved for backward, and run again when backward needs it.

Note [Dropping after the fact]
Unlike torch's checkpoint, a block first saves its tensors as usual. They can be dropped at any
later time, so a memory budget need not know the future. Stage 3's hooks lie above these, and save
the weights themselves. Backward gathers a recorded block's units when it reaches the block, whether
or not its tensors were dropped, so ranks that choose differently still issue the same collectives.
"""

import contextlib
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from shardwise._activations.blocks import is_checkpointed, recomputable_blocks
from shardwise._activations.repeats import Repeats, Sample, may_be_sampled, may_come_in_any_order
from shardwise._activations.snapshot import Snapshot, Weights, Written, tensors_in
from shardwise._activations.tiles import tiling
from shardwise._errors import ShardwiseError
from shardwise._log import warn_once
from shardwise._params.stage3.runtime import runtime
from shardwise._params.stage3.saved import hooks_in_force
from shardwise._tensor.tensor import innermost, whole_of
from shardwise._torch.autograd import (
    backward_number,
    in_backward,
    in_function_transform,
    never_compiled,
)
from shardwise._torch.compiler import break_graph, compiled_only_inline, not_compiled_alone
from shardwise._torch.hooks import Hooks
from shardwise._torch.replay import Ambient, graph_is_retained, running_compiler
from shardwise._torch.tensors import (
    ignoring_subclasses,
    saved_tensor_hooks_allowed,
    storage_id,
    view_base,
)

NOT_IN_ONE_GRAPH = (
    "With recompute= or memory=, each block begins and ends outside of compiled code, so "
    "fullgraph=True cannot cover code that calls a block. Compile each block instead, with "
    "`block.compile(fullgraph=True)`, or leave out fullgraph=True."
)


def saves_for_backward() -> bool:
    """Whether a forward pass that starts now saves tensors, and not for another's checkpoint."""
    allowed = saved_tensor_hooks_allowed() and not in_function_transform()
    return allowed and torch.is_grad_enabled() and not in_backward()


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return None if tensor.is_nested else tuple(tensor.shape), tensor.dtype, tensor.device


def _storage(tensor: Tensor) -> int | None:
    """A split tensor has that of its local tensor."""
    return storage_id(innermost(tensor))


class _Saved:
    __slots__ = ("__weakref__", "call", "kind", "packed", "recomputed", "storage")

    def __init__(self, call: "Call", packed: object, tensor: Tensor) -> None:
        self.call, self.packed = call, packed
        self.recomputed: Tensor | None = None
        with ignoring_subclasses():
            is_weight = isinstance(view_base(tensor), nn.Parameter)
            self.kind, self.storage = _kind(tensor), None if is_weight else _storage(tensor)

    @compiled_only_inline
    def unpack(self) -> Tensor:
        call = self.call
        call.gather()
        if self.packed is not None:
            return call.outer[1](self.packed)
        if self.recomputed is None:
            call.repeat()
        tensor = self.recomputed
        assert tensor is not None
        if graph_is_retained():  # otherwise autograd is about to free it
            self.recomputed = None
        return whole_of(tensor)


class _Done(Exception):
    """Ends a repeat when the last missing tensor has been recomputed."""


class Call:
    """One forward pass of a block. It lives while autograd holds a tensor that it saved."""

    def __init__(
        self, block: nn.Module, call: Any, written: Written, compiler: object, repeats: Repeats
    ) -> None:
        self.block, self.outer, self.dropped = block, hooks_in_force(), False
        self.storages: set[int | None] = set()  # that dropping lets go of
        self._saved: list[weakref.ref[_Saved]] = []
        self._regather: Callable[[], None] | None = None
        self._gathered_in: int | None = None
        device = next(block.parameters(), torch.empty(0)).device
        self._ambient = Ambient(device, compiler)
        self._snapshot: Snapshot | None = Snapshot(block, call, self.outer, written)
        # See Note [Comparing a repeat]. The flag says whether the tensor gets a gradient.
        self._candidates: dict[int, tuple[Tensor, bool]] = {}
        self._sample: Sample | None = None
        self._indices: list[int] = []  # their places
        self._repeats = repeats

    @compiled_only_inline
    def pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(self, self.outer[0](tensor), tensor)
        if may_be_sampled(tensor):
            self._candidates[len(self._saved)] = tensor.detach(), tensor.requires_grad
        elif may_come_in_any_order(tensor):
            self._indices.append(len(self._saved))
        self._saved.append(weakref.ref(saved))
        return saved

    def _live_saved(self) -> dict[int, _Saved]:
        return {index: saved for index, ref in enumerate(self._saved) if (saved := ref())}

    def finish(self, output: object, wrote_weights: bool) -> None:
        assert self._snapshot is not None
        candidates, self._candidates = self._candidates, {}
        if wrote_weights:
            warn_once(
                f"{type(self.block).__name__} writes to its weights in forward, so it is not "
                "recomputed. Write them between the steps, or keep such state in a buffer."
            )
        elif (inputs := self._snapshot.finish()) is None:
            warn_once(
                f"{type(self.block).__name__} writes to an input or a large buffer in place, so "
                "this call cannot be recomputed. Later calls keep a copy, and can."
            )
        else:
            with ignoring_subclasses():
                stay = {None, *map(_storage, [*inputs, *tensors_in(output)])}
            self.storages = {saved.storage for saved in self._live_saved().values()} - stay
        if self.storages:
            self._regather = runtime.regathering(self.block, self._snapshot.params)
            self._take_sample(candidates)
        else:  # as when it checkpoints itself
            self._snapshot = None

    def _take_sample(self, candidates: dict[int, tuple[Tensor, bool]]) -> None:
        live = self._live_saved()
        own = (at for at in self._indices if at in live and live[at].storage in self.storages)
        end = next(own, len(self._saved))
        places = {live[at].storage: at for at in candidates if at in live and at < end}
        chosen = [at for storage, at in places.items() if storage in self.storages]
        # Nothing in a compiled graph gets a gradient.
        if chosen := [at for at in chosen if candidates[at][1]] or chosen:
            dtypes = {tensor.dtype for tensor, _ in candidates.values()}
            self._sample = Sample({at: candidates[at][0] for at in chosen}, dtypes)

    def drop(self) -> None:
        self.dropped = bool(self.storages)
        for saved in self._live_saved().values():
            if saved.storage in self.storages:
                saved.packed = None

    def gather(self) -> None:
        if self._regather and self._gathered_in != (number := backward_number()):
            self._gathered_in = number
            self._regather()

    @never_compiled
    def repeat(self) -> None:
        assert self._snapshot is not None
        empty = {
            index: saved for index, saved in self._live_saved().items() if saved.packed is None
        }
        count, wanted = 0, dict(empty)

        @compiled_only_inline
        def fill(tensor: Tensor) -> None:
            nonlocal count
            saved, count = empty.get(count), count + 1
            if saved is not None:
                with ignoring_subclasses():
                    if (kind := _kind(tensor)) != saved.kind:
                        raise self._differs(f"it saved {kind} in place of {saved.kind}")
                saved.recomputed = tensor.detach()
                del empty[count - 1]
            if not empty:
                raise _Done

        try:
            with self._ambient.restored(), self._snapshot.restored() as (args, kwargs):
                _running.repeat = self.block, saved_tensors_hooks(fill, self._refuse), args, kwargs
                self._ambient.call(self.block, args, kwargs)
        except _Done:
            pass
        except (ShardwiseError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if empty:  # otherwise the block has caught `_Done`
                raise self._differs(f"it raised {type(error).__name__}: {error}") from error
        finally:
            _running.repeat = None
        if empty:
            raise self._differs("it saved fewer tensors")
        if self._sample:
            found = {at: s.recomputed for at, s in wanted.items() if s.recomputed is not None}
            self._repeats.add(type(self.block).__name__, self._sample, found)

    def _refuse(self, _packed: object) -> Tensor:
        raise self._differs("it runs a backward pass of its own")

    def _differs(self, how: str) -> ShardwiseError:
        return ShardwiseError(
            f"{type(self.block).__name__} could not be recomputed in backward: {how}. A block must "
            "depend only on its arguments and its own state, and their tensors must not be written "
            "before backward. Change that, or leave out recompute= and memory=."
        )


_Begun = tuple[Call, Weights]


class _Running(threading.local):
    def __init__(self) -> None:
        self.calls: dict[nn.Module, tuple[contextlib.ExitStack, _Begun | None]] = {}
        self.repeat: tuple[nn.Module, saved_tensors_hooks, Any, Any] | None = None


_running = _Running()
# Not on the modules, so the hooks of a copy find nothing, and do nothing.
_owners: weakref.WeakKeyDictionary[nn.Module, "Recompute"] = weakref.WeakKeyDictionary()


class Recompute:
    """Recomputes the first `share` of a model's blocks. The model need not be sharded."""

    def __init__(
        self, model: nn.Module, share: float, listener: Callable[[Call], object] | None = None
    ) -> None:
        """With a `listener` every block is recorded, and it may drop the calls that it is given."""
        remove_from(model)
        blocks = recomputable_blocks(model)
        self.total, self.count = len(blocks), math.ceil(round(share * len(blocks), 6))
        self._chosen, self._listener = weakref.WeakSet(blocks[: self.count]), listener
        self._written: dict[type, Written] = defaultdict(dict)
        self._writes_weights = weakref.WeakKeyDictionary[nn.Module, bool]()
        self.repeats = Repeats()
        for block in blocks if listener else blocks[: self.count]:
            _owners[block] = self
            _HOOKS.add_to(block)
        if share and not blocks:
            warn_once(
                f"recompute= found no blocks in {type(model).__name__}, so nothing is recomputed. "
                "Group its layers into modules, and keep those in an nn.ModuleList or Sequential."
            )

    def remove(self) -> None:
        for block in [block for block, owner in _owners.items() if owner is self]:
            remove_from(block)

    def _begin(self, block: nn.Module, args: Any, kwargs: Any, compiler: object) -> _Begun:
        call = Call(block, (args, kwargs), self._written[type(block)], compiler, self.repeats)
        return call, Weights(block, compares=block not in self._writes_weights)

    def _end(self, call: Call, weights: Weights, output: object) -> None:
        writes = self._writes_weights
        writes[call.block] = writes.get(call.block, False) or weights.were_written()
        call.finish(output, writes[call.block])
        if self._listener:
            self._listener(call)
        if call.block in self._chosen:
            call.drop()


def remove_from(model: nn.Module) -> None:
    for module in filter(_HOOKS.are_on, model.modules()):
        _HOOKS.remove_from(module)
        _owners.pop(module, None)


@not_compiled_alone
def _before(block: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    if torch.compiler.is_compiling():
        if torch.is_grad_enabled():
            break_graph(NOT_IN_ONE_GRAPH)
        return None
    return _enter(block, args, kwargs, running_compiler())


@compiled_only_inline
def _enter(block: nn.Module, args: Any, kwargs: Any, compiler: object) -> tuple[Any, Any] | None:
    _after(block, args, None)  # torch calls no hook after a KeyboardInterrupt
    if _running.repeat and _running.repeat[0] is block:
        (_, hooks, args, kwargs), _running.repeat, begun = _running.repeat, None, None
    elif block in _owners and saves_for_backward() and not is_checkpointed():
        begun = _owners[block]._begin(block, args, kwargs, compiler)
        hooks = saved_tensors_hooks(begun[0].pack, _Saved.unpack)
    else:
        return None
    scope = contextlib.ExitStack()
    scope.enter_context(hooks)
    if compiler is None:
        scope.enter_context(tiling(block, (args, kwargs)))
    _running.calls[block] = scope, begun
    return args, kwargs  # in a repeat, this undoes what earlier hooks have done a second time


@compiled_only_inline
def _after(block: nn.Module, _args: object, output: object) -> None:
    if not torch.compiler.is_compiling() and block in _running.calls:
        scope, begun = _running.calls.pop(block)
        scope.close()
        if begun and output is not None and block in _owners:
            _owners[block]._end(*begun, output)


_HOOKS = Hooks("shardwise.recompute", _before, _after, outermost=True, with_kwargs=True)
