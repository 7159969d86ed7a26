"""A transport that is as late as an accelerator's may be.

Outputs hold NaN until `wait()`, and an input that was written before `wait()` spoils the result.
On a CPU transport both mistakes would usually go unnoticed.
"""

import torch

from shardwise._comm import group
from shardwise._comm.host.transport import HostTransport
from shardwise._memory.elements import as_bytes


def spoil(tensor):
    as_bytes(tensor).fill_(0xFF)  # NaN in every floating-point dtype


class LateWork:
    def __init__(self, work, inputs, snapshot, result, deliver):
        self.work, self.inputs, self.snapshot = work, inputs, snapshot
        self.result, self.deliver = result, deliver

    def wait(self):
        if self.work is not None:
            self.work.wait()
            if not torch.equal(as_bytes(self.inputs), as_bytes(self.snapshot)):
                spoil(self.result)
            self.deliver(self.result)
            self.__init__(None, None, None, None, None)


class LazyTransport(HostTransport):
    @torch.inference_mode(False)
    def reduce_scatter(self, stamp, part, whole, accumulate):
        snapshot, result = whole.clone(), torch.empty_like(part)
        work = super().reduce_scatter(stamp, result, snapshot, accumulate=False)
        if not accumulate:
            spoil(part)
        # `part` may lie in `whole`, so what must stay unchanged is noted only now.
        return LateWork(work, whole, whole.clone(), result, part.add_ if accumulate else part.copy_)

    @torch.inference_mode(False)
    def all_gather(self, stamp, whole, part):
        snapshot, result = part.clone(), torch.empty_like(whole)
        work = super().all_gather(stamp, result, snapshot)
        for each in whole.view(self._size, -1):
            if each.data_ptr() != part.data_ptr():
                spoil(each)
        return LateWork(work, part, snapshot, result, whole.copy_)

    @torch.inference_mode(False)
    def all_reduce(self, stamp, total, tensor):
        snapshot, result = tensor.clone(), torch.empty_like(total)
        work = super().all_reduce(stamp, result, snapshot)
        spoil(total)  # which may be `tensor`
        return LateWork(work, tensor, tensor.clone(), result, total.copy_)

    @torch.inference_mode(False)
    def broadcast(self, stamp, tensor, source):
        result = tensor.clone()
        work = super().broadcast(stamp, result, source)
        if self._rank != source:
            spoil(tensor)
        return LateWork(work, tensor, tensor.clone(), result, tensor.copy_)

    @torch.inference_mode(False)
    def all_to_all(self, stamp, received, sent, received_sizes, sent_sizes):
        snapshot, result = sent.clone(), torch.empty_like(received)
        work = super().all_to_all(stamp, result, snapshot, received_sizes, sent_sizes)
        spoil(received)
        return LateWork(work, sent, snapshot, result, received.copy_)


def install():
    """Call in a forked rank, before `init`."""
    group.HostTransport = LazyTransport
