"""`memory=`: keeps a rank's tensors within a limit, by recomputing and offloading activations.

Note [Deciding while forward runs]
There is no trial step. Every block saves its tensors, and a ledger counts them. Whenever the count
and the next operators' temporaries would pass the limit, an earlier block is dropped; see
Note [Dropping after the fact]. When forward ends, the same is done for each point of the backward
pass to come. Only temporaries are estimated, from the largest tensor that each block has saved.

Each rank decides for its own batch, except that ranks must repeat a block together if it issues
collectives. A rank whose batch cannot fit tells the others when forward ends, if they run forward
in step. Otherwise they may be anywhere, and it tells them in the exchange before the update.

An accelerator's allocator shows what the estimate missed. That counts as a need of later batches,
which are refused if they have no room for it. So only a peak between a forward pass and that
exchange counts: evaluation, generation or saving between the steps must not end a job.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._activations import ledger, projection
from shardwise._activations.chunked_loss import ChunkedLoss
from shardwise._activations.head import Head
from shardwise._activations.ledger import Segment
from shardwise._activations.peers import Peers
from shardwise._activations.projection import Holdings, Need, UnitCost, size
from shardwise._activations.recompute import Call, Recompute
from shardwise._activations.snapshot import tensors_in
from shardwise._activations.watcher import Watcher
from shardwise._log import warn, warn_at_user_line
from shardwise._params.packed import dense_shape
from shardwise._torch.autograd import SavedTensorHooks, in_backward
from shardwise._torch.tensors import leaves

# Temporaries in a block unlike the one before. It may also make masks and biases for later ones.
_UNFORESEEN = 5
_MISSED = "temporaries that an earlier batch showed"
_ALIKE = 0.8  # of the largest block; the earliest such block goes first, since it is needed last


class Choice(NamedTuple):
    """For the latest batch."""

    recomputed: int = 0
    offloaded_bytes: int = 0
    peak_bytes: int = 0


def _weakly(method: Callable[..., object]) -> Callable[..., object]:
    """The model may outlive its engine."""
    reference = weakref.WeakMethod(method)
    return lambda *args: (alive := reference()) and alive(*args)


class Budget:
    def __init__(
        self,
        model: nn.Module,
        limit: int,
        share: float,
        device: torch.device,
        measure: Callable[[], Holdings],
        advice: str,
        peers: Peers,
        chunked_loss: ChunkedLoss,
    ) -> None:
        """`share` of the blocks are always recomputed. `advice` is for when nothing fits."""
        self.limit, self.choice = limit, Choice()
        self._device, self._measure, self._advice = device, measure, advice
        self.peers, self._head = peers, Head(model, chunked_loss)
        self._ledger, self._offloads = ledger.Ledger(device), device.type != "cpu"
        self._passes: list[list[Segment]] = []  # that await their backward
        self._open: Segment | None = None
        self._base = self._gathered = 0  # bytes beside the activations, in this forward pass
        self._unused: set[UnitCost] = set()
        self._latest_units: set[UnitCost] = set()
        self._is_short = False  # nothing is left to free before the open segment
        self._missed = self._high_water = self._forward_peak = 0
        self._expected = 0  # the peak of the forward or backward pass that the allocator shows next
        self._has_logged = self._was_training = self._in_forward = self._in_step = False
        self._built = 0  # bytes of logits, since the latest forward pass
        self._head_segment: Segment | None = None
        self._bare_work = 0  # of an output layer that may run anywhere after the last block
        self.recompute = Recompute(model, share, _weakly(self._record))
        self._watcher = Watcher(model, weakref.proxy(self))
        chunked_loss.call_before_build(_weakly(self._expect_logits))
        peers.before_exchange = _weakly(self._end_step)

    def remove(self) -> None:
        self.recompute.remove()
        self._watcher.remove()

    def describe(self) -> str:
        recomputed, offloaded, peak = self.choice
        if not peak:
            return f"memory {size(self.limit)}: nothing is chosen until the first batch"
        loss = self._head.loss
        parts = ["the chunked loss"] if loss.logits_bytes and not loss.was_built else []
        parts.append(f"{recomputed} of {self.recompute.total} blocks recomputed")
        parts += [f"{size(offloaded)} of activations on the host"] if offloaded else []
        how = ", ".join(parts)
        return f"memory {size(self.limit)}: the latest batch needs {size(peak)} with {how}"

    # What the watcher reports.

    def approach(self) -> None:
        """Before any forward pass. Evaluation may build logits that training does not."""
        self._in_forward = False
        if self._was_training:
            self._head.is_built, self._was_training = self._head.loss.was_built, False

    def begin(self, inputs: Any) -> None:
        self._was_training, self._head_segment, self._bare_work = True, None, 0
        self._passes, self._in_forward, self._built = [*self._awaiting_backward(), []], True, 0
        holdings = self._measure()
        allocated, self._holdings = self._ask_allocator() if self._offloads else 0, holdings
        self._ledger.excluded, self._open = holdings.storages, None
        for _, entry in self._ledger.note(tensors_in(inputs)):
            entry.stays = True
        if self._offloads:
            others = allocated - holdings.allocated - self._ledger.total
            holdings.steady["other tensors"] = max(0, others) + self.limit // 200
            holdings.steady[_MISSED], self._in_step = self._missed, True
        self._base = sum(holdings.steady.values()) + holdings.gradients
        self._unused = {cost.bucket.unit for cost in holdings.params.values()}
        self._latest_units, self._forward_peak = set(), 0
        self.peers.begin()

    def _awaiting_backward(self) -> list[list[Segment]]:
        alive = {entry.first for entry in list(self._ledger.entries.values())}
        return [
            each
            for each in self._passes
            if alive.intersection(each) and not any(segment.is_spent for segment in each)
        ]

    def _end_step(self) -> None:
        if self._in_step:
            self._ask_allocator()
            self._in_step = False

    def _ask_allocator(self) -> int:
        """Returns the bytes of all tensors, and learns from a new peak above the limit."""
        stats = torch.accelerator.memory_stats(self._device)
        allocated, peak = (stats.get(f"allocated_bytes.all.{n}", 0) for n in ("current", "peak"))
        if peak > max(self.limit, self._high_water) and 0 < self._expected <= self.limit:
            where = "in the update or between the steps, where recomputing cannot help."
            if self._in_step:
                missed = self._holdings.steady[_MISSED] + peak - self._expected
                self._missed = max(self._missed, missed)
                where = (
                    "in temporaries that Shardwise cannot foresee. Later batches leave room for "
                    "them, or raise if they cannot."
                )
            warn_at_user_line(
                ("over the memory limit", self._in_step),
                f"This rank's tensors took {size(peak)}, above memory={size(self.limit)}, {where}",
                any_rank=True,
            )
        self._high_water = peak
        return int(allocated)

    def enter(
        self, module: nn.Module, params: list[nn.Parameter], inputs: Any, is_block: bool
    ) -> None:
        segment = self._start(Segment(type(module).__name__, params, is_block))
        segment.gathers = not isinstance(module, nn.Embedding)
        if units := self._holdings.units(segment):
            self._unused -= units
            ahead = max((unit.gathered for unit in self._unused), default=0)
            self._gathered = projection.gathered(units | self._latest_units) + ahead
            self._latest_units = units
        found = self._ledger.note(each for each in leaves(inputs) if isinstance(each, Tensor))
        hidden = next(
            (each for each, _ in found if each.is_floating_point() and each.numel()), None
        )
        if hidden is None:
            self._make_room(0)
        elif is_block:
            self._enter_block(segment, hidden)
        elif module in self._head.modules:
            self._head_segment = segment
            self._make_room(self._head.prepare(hidden))
        else:
            column = hidden.nbytes // hidden.size(-1) if isinstance(module, nn.Linear) else 0
            self._make_room(3 * max(hidden.nbytes, column * getattr(module, "out_features", 0)))

    def _enter_block(self, segment: Segment, hidden: Tensor) -> None:
        """Until it has saved something, its matrices and the block before it say what to expect."""
        shapes = [dense_shape(param) for param in segment.params if param.dim() == 2]
        if hidden.dim() and any(hidden.size(-1) in shape for shape in shapes):
            column = hidden.nbytes // hidden.size(-1)
            segment.unseen = column * sum(map(sum, shapes)) * 5 // 4  # if it checkpoints itself
            segment.reserved = 3 * column * max(map(max, shapes))
        self._bare_work, segment.shapes = 0, (hidden.shape, [p.shape for p in segment.params])
        earlier = next((each for each in reversed(self._passes[-1][:-1]) if each.is_block), None)
        if earlier and earlier.shapes == segment.shapes:
            segment.reserved = 0
            self._make_room(earlier.saved + earlier.work)
        else:
            largest = max(hidden.nbytes, earlier.largest if earlier else 0)
            segment.reserved = max(
                segment.reserved, earlier.work if earlier else 0, _UNFORESEEN * largest
            )
            self._make_room(segment.reserved)

    def leave(self, inputs: Any, output: Any, is_last: bool) -> None:
        """Of a block. What it has put in a cache among its inputs counts too."""
        results = self._ledger.note(tensors_in(output))
        self._ledger.note(tensors_in(inputs))
        if (segment := self._open) is not None:
            if segment.droppable or segment.saved > segment.unseen // 4:
                segment.unseen = 0
            segment.reserved = segment.unseen // 3
            # The gradients of its output and input live beside those of its operators.
            passing = sum(tensor.nbytes for tensor, _ in results if tensor.requires_grad)
            segment.reserved = segment.work + passing
        self._open = None
        if is_last and self._head.is_bare and results:
            self._head_segment = self._start(Segment("the output layer"))
            self._bare_work = self._head.prepare(results[0][0])
            self._make_room(0)

    def pack(self, tensor: Tensor, outer: SavedTensorHooks) -> object:
        segment = self._open or self._start(Segment("the code between the layers"))
        saved = self._ledger.pack(tensor, segment, outer)
        if segment.is_block and segment.reserved:  # the first of its kind may do anything again
            segment.reserved = max(segment.reserved, _UNFORESEEN * segment.largest)
        self._make_room(segment.work)
        return saved

    def _record(self, call: Call) -> None:
        if (segment := self._open) is not None:
            entries = filter(None, map(self._ledger.entries.get, call.storages))
            segment.droppable = sum(entry.nbytes for entry in entries if entry.first is segment)
            segment.call = weakref.ref(call)

    def end(self, output: Any) -> None:
        last = self._open or self._start(Segment("the loss"))
        tensors, head = tensors_in(output), self._head
        if self._head_segment and head.loss.logits_bytes:
            built = head.count_output(tensors, self._holdings)
            last.reserved = max(last.reserved, built, head.backward_work(self._holdings))
        for tensor, entry in self._ledger.note(tensors):
            # A loss in the user's loop saves a tensor of this size, and backward makes two more.
            if entry.first is None and tensor.requires_grad and last.saved < tensor.nbytes:
                last.reserved = max(last.reserved, 3 * tensor.numel() * max(tensor.itemsize, 4))
            entry.stays = True
        self._open, self._in_forward, segments = None, False, self._segments()
        self._ledger.finish_moving()
        where, need = self._fit_backward(segments)
        failure = None if sum(need.values()) <= self.limit else self._explain(where, need)
        if self._in_step:  # now, or a high estimate of forward would hide a low one of backward
            self._expected = 0 if failure else min(self._forward_peak, self.limit)
            self._ask_allocator()
        # Ranks may differ in the code between blocks, and in the earlier graphs that they keep.
        calls = [segment.call() for segment in reversed(segments) if segment.is_block]
        dropped = [index for index, call in enumerate(calls) if call and call.dropped]
        for index in self.peers.agree(dropped, failure):
            if index < len(calls) and (call := calls[index]):
                call.drop()
        self._note_choice(need)
        if not self._has_logged and not failure:
            self._has_logged = True
            warn(f"With {self.describe()}. Each batch gets its own choice; see optimizer.stats().")

    def _expect_logits(self, nbytes: int) -> None:
        """They are about to be built. A loss makes three more tensors of their size."""
        if self._in_forward:
            self._make_room(3 * nbytes)
        elif not in_backward() and (passes := self._awaiting_backward()):
            segments, steady = [each for one in passes for each in one], self._holdings.steady
            self._built += nbytes
            steady["logits"] = max(steady.get("logits", 0), self._built)
            segments[-1].reserved = max(segments[-1].reserved, 3 * self._built)
            where, need = self._fit_backward(segments, frees=not self.peers.repeat_together)
            self._note_choice(need)
            if sum(need.values()) > self.limit:  # the other ranks may be anywhere, so do not raise
                warn_at_user_line(
                    "logits over the memory limit",
                    f"This step passes memory={size(self.limit)}, because the loop builds "
                    f"{size(self._built)} of logits: {where} needs {projection.itemised(need)}. "
                    "Later steps leave room for them, or raise if they cannot.",
                    any_rank=True,
                )

    # Choosing.

    def _note_choice(self, need: Need) -> None:
        latest, self._expected = self._passes[-1], sum(need.values())
        self.choice = Choice(
            sum(bool((call := each.call()) and call.dropped) for each in latest),
            sum(moved.nbytes for each in latest for ref in each.on_host if (moved := ref())),
            max(self._expected, min(self._forward_peak, self.limit)),
        )

    def _start(self, segment: Segment) -> Segment:
        segment.before = next(reversed(self._passes[-1]), None)
        self._passes[-1].append(segment)
        self._open, self._is_short = segment, False
        return segment

    def _segments(self) -> list[Segment]:
        return [segment for each in self._passes for segment in each]

    def _make_room(self, work: int) -> None:
        beside = self._base + self._gathered + max(work, self._bare_work)
        room = self.limit - beside
        if self._ledger.total > room and not self._is_short:
            self._is_short = not self._free(self._segments()[:-1], room, moves_ahead=True)
        self._forward_peak = max(self._forward_peak, self._ledger.total + beside)

    def _free(self, earlier: list[Segment], room: int, moves_ahead: bool = False) -> bool:
        """Bring the ledger down to `room`, at the cost of these segments."""
        book = self._ledger
        kept = {s: call for s in earlier if s.droppable and (call := s.call()) and not call.dropped}
        while book.total > room and kept:
            enough = min(_ALIKE * max(each.droppable for each in kept), book.total - room)
            kept.pop(next(each for each in kept if each.droppable >= enough)).drop()
        if book.total > room and self._offloads:
            movable = earlier[:-1]  # backward fetches one segment ahead
            while book.total > room and (book.finish_moving() or book.start_moving(movable)):
                pass
            if moves_ahead:  # so that the copy runs beside the next block
                book.start_moving(movable)
        return book.total <= room

    def _fit_backward(self, segments: list[Segment], frees: bool = True) -> tuple[str, Need]:
        """Returns the peak. What is freed for one segment also helps all later ones."""
        book = self._ledger
        before = book.total
        needs, update = projection.backward_needs(
            segments, list(book.entries.values()), self._holdings
        )
        update.pop(_MISSED, None)
        for index, need in enumerate(needs):
            room = before + self.limit - sum(need.values())
            if book.total > room and frees:
                self._free(segments[:index], room)
            need[projection.ACTIVATIONS] -= before - book.total
        places = [f"the backward pass of {segment.name}" for segment in segments]
        peaks = zip([*places, "the update"], [*needs, update], strict=True)
        return max(peaks, key=lambda peak: sum(peak[1].values()))

    def _explain(self, where: str, need: Need) -> str:
        chunked, remedies = self._head.loss, ["a shorter or smaller batch"]
        if chunked.was_built or self._head.is_built:
            remedies.append(
                f"a loss that does not build the {size(chunked.logits_bytes)} of logits"
            )
        if not self.recompute.total:
            remedies.append("blocks in an nn.ModuleList, which can be recomputed")
        return (
            f"This batch does not fit memory={size(self.limit)}. With all that can be recomputed"
            f"{' or offloaded' * self._offloads}, {where} still needs {projection.itemised(need)}. "
            f"What would help: {', '.join(remedies)}, {self._advice}."
        )
