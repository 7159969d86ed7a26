"""Collectives on host memory, over shared memory or Gloo alike."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.host.channel import Channel
from shardwise._comm.host.link import move
from shardwise._comm.transport import Fingerprint, Work
from shardwise._memory.elements import as_bytes

_SMALL_BYTES = 1 << 16
_Job = tuple[int, Callable[[int], None]]  # a size in bytes; a call that takes all ranks' largest


class HostTransport:
    """Data moves only once all ranks have the same fingerprint, so no wrong sum is ever formed."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._rank, self._size = channel.link.rank, channel.link.size
        self._scratch = torch.empty(0, dtype=torch.uint8, device="cpu")

    def issue(self, name: str, fingerprint: Fingerprint, *arguments: Any) -> Work:
        nbytes, job = getattr(self, name)(*arguments)

        def agreed_job() -> None:
            sizes = self._channel.agree(fingerprint, nbytes)
            assert sizes is not None  # nobody yields to a collective
            job(max(sizes.distinct))

        return self._channel.submit(fingerprint.label, agreed_job)

    def reduce_scatter(self, shard: Tensor, full: Tensor, accumulate: bool) -> _Job:
        def job(_: int) -> None:
            rows = full.view(self._size, len(shard)).unbind()
            wide = shard.dtype == torch.float16  # the sum could overflow where the mean does not
            for target, total in self._sums(shard, rows, not (accumulate or wide), wide):
                if accumulate:
                    target.add_(total, alpha=1 / self._size)
                else:
                    torch.mul(total, 1 / self._size, out=target)

        return full.nbytes, job

    def all_reduce(self, total: Tensor, tensor: Tensor) -> _Job:
        # All to all takes one round. Above two ranks, summing one chunk each takes fewer bytes.
        in_two_rounds = self._size > 2 and tensor.nbytes > _SMALL_BYTES
        chunk = len(tensor) // self._size if in_two_rounds else 0
        cut = chunk * self._size

        def add_up(output: Tensor, rows: Sequence[Tensor]) -> None:
            for target, result in self._sums(output, rows, in_place=True):
                target.copy_(result)  # does nothing unless there is one rank

        def job(_: int) -> None:
            if chunk:
                sums = total[:cut].split(chunk)
                add_up(sums[self._rank], tensor[:cut].split(chunk))
                outputs = [as_bytes(each) for each in sums]
                sends = [outputs[self._rank]] * self._size
                move(self._channel.link, sends, outputs, len(outputs[0]))
            add_up(total[cut:], [tensor[cut:]] * self._size)

        return tensor.nbytes, job

    def _sums(
        self, output: Tensor, rows: Sequence[Tensor], in_place: bool, wide: bool = False
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Sends each rank its row. Yields each chunk of `output` with the sum that came for it."""
        link = self._channel.link
        step = max(1, min(link.chunk_bytes // output.itemsize, len(output)))
        nbytes = (self._size + 1) * step * output.itemsize
        if len(self._scratch) < nbytes:
            self._scratch = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        scratch = self._scratch[:nbytes].view(output.dtype).view(self._size + 1, step)
        for start in range(0, len(output), step):
            target = output[start : start + step]
            partial, *buffers = scratch[:, : len(target)]
            cuts = {id(row): as_bytes(row[start : start + step]) for row in rows}
            sends = [cuts[id(row)] for row in rows]
            received = link.swap(sends, [as_bytes(each) for each in buffers])
            # Summing in rank order gives the same bits on every run and transport.
            total, *others = (each.view(output.dtype) for each in received)
            if wide:
                total = partial = total.float()
            for other in others:  # the target may be one of the terms, so it is written last
                last = in_place and other is others[-1]
                total = torch.add(total, other, out=target if last else partial)
            yield target, total

    def all_gather(self, full: Tensor, shard: Tensor) -> _Job:
        sends = [as_bytes(shard)] * self._size
        return self._move(sends, as_bytes(full).view(self._size, shard.nbytes).unbind())

    def broadcast(self, tensor: Tensor, source: int) -> _Job:
        data = as_bytes(tensor)
        sends = [data if self._rank == source else data[:0]] * self._size
        outputs = [data if rank == source else data[:0] for rank in range(self._size)]
        return self._move(sends, outputs)

    def all_to_all(self, received: Tensor, sent: Tensor, *sizes: list[int]) -> _Job:
        outputs = [as_bytes(each) for each in received.split(sizes[0])]
        return self._move([as_bytes(each) for each in sent.split(sizes[1])], outputs)

    def _move(self, sends: Sequence[Tensor], outputs: Sequence[Tensor]) -> _Job:
        longest = max(len(each) for each in sends)
        return longest, lambda most: move(self._channel.link, sends, outputs, most)
