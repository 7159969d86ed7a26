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


class LazyTransport:
    def __init__(self, channel):
        self._eager = HostTransport(channel)
        self._rank, self._size = channel.link.rank, channel.link.size

    def issue(self, name, fingerprint, *arguments):
        return getattr(self, name)(fingerprint, *arguments)

    @torch.inference_mode(False)
    def reduce_scatter(self, fingerprint, shard, full, accumulate):
        snapshot, result = full.clone(), torch.empty_like(shard)
        work = self._eager.issue("reduce_scatter", fingerprint, result, snapshot, False)
        if not accumulate:
            spoil(shard)
        # `shard` may lie in `full`, so what must stay unchanged is noted only now.
        return LateWork(work, full, full.clone(), result, shard.add_ if accumulate else shard.copy_)

    @torch.inference_mode(False)
    def all_gather(self, fingerprint, full, shard):
        snapshot, result = shard.clone(), torch.empty_like(full)
        work = self._eager.issue("all_gather", fingerprint, result, snapshot)
        for each in full.view(self._size, -1):
            if each.data_ptr() != shard.data_ptr():
                spoil(each)
        return LateWork(work, shard, snapshot, result, full.copy_)

    @torch.inference_mode(False)
    def all_reduce(self, fingerprint, total, tensor):
        snapshot, result = tensor.clone(), torch.empty_like(total)
        work = self._eager.issue("all_reduce", fingerprint, result, snapshot)
        spoil(total)  # which may be `tensor`
        return LateWork(work, tensor, tensor.clone(), result, total.copy_)

    @torch.inference_mode(False)
    def broadcast(self, fingerprint, tensor, source):
        result = tensor.clone()
        work = self._eager.issue("broadcast", fingerprint, result, source)
        if self._rank != source:
            spoil(tensor)
        return LateWork(work, tensor, tensor.clone(), result, tensor.copy_)

    @torch.inference_mode(False)
    def all_to_all(self, fingerprint, received, sent, received_sizes, sent_sizes):
        snapshot, result = sent.clone(), torch.empty_like(received)
        work = self._eager.issue(
            "all_to_all", fingerprint, result, snapshot, received_sizes, sent_sizes
        )
        spoil(received)
        return LateWork(work, sent, snapshot, result, received.copy_)


def install():
    """Call in a forked rank, before `init`."""
    group.HostTransport = LazyTransport
