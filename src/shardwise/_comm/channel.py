"""Runs exchanges over a link, in order, on a thread of their own, and checks that ranks agree."""

import pickle
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from shardwise._comm.link import Link
from shardwise._comm.transport import Stamp
from shardwise._errors import DivergenceError, RankLostError, ShardwiseError

Result = TypeVar("Result")

_FRAME_BYTES = 512
_LENGTH_BYTES = 8


class Pending(Generic[Result]):
    def __init__(self, channel: "Channel", label: str, job: Callable[[], Result]) -> None:
        self._channel, self._label = channel, label
        self._job: Callable[[], Result] | None = job
        self._done = threading.Event()
        self._succeeded = False

    def run(self) -> None:
        try:
            if self._job and self._channel.failure is None:
                self._result = self._job()
                self._succeeded = True
        except Exception as error:
            self._channel.failure = self._channel.failure or error
        self._job = None  # frees the tensors
        self._done.set()

    def wait(self) -> Result:
        channel = self._channel
        if channel.failure is None and not self._done.wait(channel.timeout):
            channel.failure = RankLostError(
                f"Rank {channel.link.rank} waited {channel.timeout:g} s for rank "
                f"{channel.link.awaited} in '{self._label}'. Every rank must make the same "
                "Shardwise calls; if that rank is only slow, raise init(timeout=...)."
            )
        if not self._succeeded:
            assert channel.failure is not None
            raise channel.failure
        return self._result


class Channel:
    """The thread keeps peers supplied while this rank computes or waits for something else."""

    def __init__(self, link: Link, timeout: float) -> None:
        self.link, self.timeout = link, timeout
        # After one failure the ranks' queues no longer line up, so everything later fails too.
        self.failure: Exception | None = None
        self._queue: queue.SimpleQueue[Pending[Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="shardwise", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with torch.inference_mode():  # the only mode that may write to every tensor
            while pending := self._queue.get():
                pending.run()

    def submit(self, label: str, job: Callable[[], Result]) -> Pending[Result]:
        if self.failure is not None:
            raise self.failure
        pending = Pending(self, label, job)
        self._queue.put(pending)
        return pending

    def close(self, reason: str, patience: float) -> None:
        self._queue.put(None)
        self._thread.join(patience)
        self.failure = ShardwiseError(reason)
        if not self._thread.is_alive():
            self.link.close()

    # What follows runs inside jobs.

    def agree(self, stamp: Stamp, payload: object = None) -> list[Any] | None:
        """Every rank's payload, or None if some ranks have yet to join the others' operation."""
        stamps, payloads = zip(*self.share((tuple(stamp), payload)), strict=True)
        stamps = tuple(Stamp(*each) for each in stamps)
        if len({each.history for each in stamps}) == 1:
            if len({each.label for each in stamps}) == 1:
                return list(payloads)
            if len({each.yields_to or each.label for each in stamps}) == 1 and not all(
                each.yields_to for each in stamps
            ):
                return None
        raise _divergence(stamps)

    def share(self, value: object) -> list[Any]:
        message = pickle.dumps(value)
        frame = len(message).to_bytes(_LENGTH_BYTES) + message
        frames = self.link.signal(frame[:_FRAME_BYTES].ljust(_FRAME_BYTES))
        lengths = [int.from_bytes(each[:_LENGTH_BYTES]) for each in frames]
        if max(lengths) <= _FRAME_BYTES - _LENGTH_BYTES:
            return [pickle.loads(each[_LENGTH_BYTES:]) for each in frames]
        messages = [bytearray(length) for length in lengths]
        messages[self.link.rank][:] = message
        tensors = [torch.frombuffer(each, dtype=torch.uint8) for each in messages]
        self.move([tensors[self.link.rank]] * self.link.size, tensors, max(lengths))
        return [pickle.loads(each) for each in messages]

    def move(self, sends: Sequence[Tensor], landings: Sequence[Tensor], longest: int) -> None:
        """Send bytes to each rank and fill the landings. `longest` is the same on all ranks."""
        for start in range(0, longest, self.link.chunk_bytes):
            chunk = slice(start, start + self.link.chunk_bytes)
            # Equal sends stay one object, which a link may then stage once.
            cuts = {id(send): send[chunk] for send in sends}
            targets = [landing[chunk] for landing in landings]
            received = self.link.swap([cuts[id(send)] for send in sends], targets)
            for target, data in zip(targets, received, strict=True):
                if len(target) and target.data_ptr() != data.data_ptr():
                    target.copy_(data)


def _divergence(stamps: Sequence[Stamp]) -> DivergenceError:
    rows = "".join(f"\n  rank {rank}: {stamp.label}" for rank, stamp in enumerate(stamps))
    same_now = len({stamp.label for stamp in stamps}) == 1
    cause = (
        "ran different collectives on their way to" if same_now else "are in different operations"
    )
    return DivergenceError(
        f"The ranks {cause}:{rows}\nEvery rank must make the same calls in the same order. At "
        "stage 3 without shared memory that includes the modules it calls: put a choice between "
        "modules inside one unit (shard(units=...)), evaluate on all ranks, or use stage 2."
    )
