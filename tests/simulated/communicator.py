"""Collectives that are as late as NCCL's may be, and that fail where NCCL would be silently wrong.

An output holds NaN from the call until `wait`. `wait` raises if a tensor was written meanwhile, or
if another rank issued something else at this position. With no queue of kernels to put it in,
`wait` blocks until the other ranks have issued theirs; that does not count as a host wait.
"""

import collections
import contextlib
import ctypes
import os
import threading
from typing import NamedTuple

import torch
import torch.distributed as dist

from tests.simulated.wires import Wires


class Issued(NamedTuple):
    name: str
    group: str  # the `group_name` of the process group
    dtype: torch.dtype
    input_bytes: int
    output_bytes: int


log: list[Issued] = []  # every collective of this process, in order


class Memory:
    """A tensor's bytes, which a collective reaches by address, out of sight of torch's modes."""

    def __init__(self, tensor):
        if not tensor.is_contiguous():
            raise ValueError("Tensors must be contiguous")
        self.tensor, self.storage = tensor, tensor.untyped_storage()  # NCCL holds them too
        self.base, self.start, self.size = self.storage.data_ptr(), tensor.data_ptr(), tensor.nbytes
        if self.size and self.start + self.size > self.base + self.storage.nbytes():
            raise dist.DistBackendError("A collective was given a tensor whose storage is freed.")

    def read(self):
        """None if the storage has been resized."""
        if self.size and self.storage.data_ptr() != self.base:
            return None
        return ctypes.string_at(self.start, self.size)

    def write(self, data):
        assert len(data) == self.size
        ctypes.memmove(self.start, data, self.size)

    def overlaps(self, other):
        return max(self.start, other.start) < min(self.start + self.size, other.start + other.size)

    def lies_in(self, other):
        return self.overlaps(other) and self.size < other.size


def as_tensor(data, dtype):
    if not data:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=dtype)


@contextlib.contextmanager
def unobserved():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class Collective(dist.Work):
    def __init__(self, communicator, position, label, inputs, outputs, combine):
        super().__init__()
        self._communicator, self.position, self.label = communicator, position, label
        self.inputs, self.outputs, self._combine = inputs, outputs, combine
        self.failure = None
        # In place, an all-gather leaves this rank's part alone.
        parts = [(each, each.read()) for each in inputs if any(map(each.lies_in, outputs))]
        for output in outputs:
            ctypes.memset(output.start, 0xFF, output.size)
        for part, data in parts:
            part.write(data)
        self._contents = [each.read() for each in inputs + outputs]

    def wait(self, timeout=None):
        self._communicator.finish_through(self.position)
        if self.failure:
            raise dist.DistBackendError(f"Collective {self.position}, {self.label}: {self.failure}")
        return True

    def get_future(self):
        """For DDP, which is only ever the oracle. So it need not be late."""
        tensors = [output.tensor for output in self.outputs]
        self.wait()
        future = torch.futures.Future()
        future.set_result(tensors)
        return future

    def is_completed(self):
        return self._communicator.wires.have_arrived(self.position) or self._combine is None

    def finish(self, messages):
        if messages is not None:  # an aborted collective returns, and leaves the NaN
            self.failure = self._fault([label for label, _ in messages])
            if not self.failure:
                with unobserved():
                    results = self._combine([data for _, data in messages])
                for output, result in zip(self.outputs, results, strict=True):
                    output.write(result)
        self.inputs = self.outputs = self._contents = self._combine = None

    def _fault(self, labels):
        for rank, label in enumerate(labels):
            if label != self.label:
                return f"rank {rank} issued {label} there. The ranks' orders differ."
        for memory, before in zip(self.inputs + self.outputs, self._contents, strict=True):
            if memory.read() != before:
                role = "input" if memory in self.inputs else "output"
                return f"its {role} was written or freed in flight."
        return None


class Communicator:
    """Like a stream, it finishes collectives in the order of their issue."""

    supports_splitting = False  # torch asks when it is given a `device_id`, as by Lightning

    def __init__(self, store, rank, size, timeout):
        self.wires = Wires(store, rank, size, timeout)
        self.group_name = ""
        self._pending = collections.deque()
        self._issued = 0
        self._finishing = threading.RLock()
        self._checks_nan = os.environ.get("TORCH_NCCL_NAN_CHECK", "0") != "0"

    def issue(self, name, detail, inputs, outputs, scatter, combine):
        """`scatter` turns the inputs' bytes into a message for each rank, and `combine` turns
        those received into the bytes of each output. All ranks must give the same `detail`."""
        if self.wires.aborted:
            raise dist.DistBackendError("The communicator was aborted.")
        with unobserved():
            dtype = self._common_dtype(inputs + outputs)
            sources, targets = ([Memory(each) for each in side] for side in (inputs, outputs))
            self._follow_earlier(sources, targets)
            data = b"".join(source.read() for source in sources)
            if self._checks_nan and as_tensor(data, dtype).isnan().any():
                raise dist.DistBackendError(f"The input of {name} holds NaN.")
        label = f"{name}({dtype}, {detail})"
        self.wires.send(self._issued, [(label, message) for message in scatter(data)])
        log.append(Issued(name, self.group_name, dtype, len(data), sum(t.size for t in targets)))
        collective = Collective(self, self._issued, label, sources, targets, combine)
        self._pending.append(collective)
        self._issued += 1
        return collective

    def finish_through(self, position):
        with self._finishing:
            while self._pending and self._pending[0].position <= position:
                self._pending[0].finish(self.wires.receive(self._pending[0].position))
                self._pending.popleft()

    def abort(self):
        self.wires.abort()

    def shutdown(self):
        """As in NCCL, it blocks while a collective lacks a rank."""
        self.finish_through(self._issued)
        self.wires.close()

    def _get_sequence_number_for_group(self):
        return self._issued

    def _follow_earlier(self, sources, targets):
        """Collectives of one communicator may use each other's tensors without a wait between."""
        for earlier in list(self._pending):
            pairs = [(a, b) for a in sources + targets for b in earlier.outputs or ()]
            pairs += [(a, b) for a in targets for b in earlier.inputs or ()]
            if any(a.overlaps(b) for a, b in pairs):
                earlier.wait()

    @staticmethod
    def _common_dtype(tensors):
        if len(devices := {each.device for each in tensors}) > 1:
            raise ValueError(f"The tensors of a collective are on different devices: {devices}")
        if len(dtypes := {each.dtype for each in tensors}) > 1:
            raise TypeError(f"The tensors of a collective have different dtypes: {dtypes}")
        return dtypes.pop() if dtypes else torch.uint8
