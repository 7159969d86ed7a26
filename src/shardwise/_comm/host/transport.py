"""Collectives on host memory, over shared memory or Gloo alike."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from shardwise._comm.host.channel import Channel
from shardwise._comm.host.link import move
from shardwise._comm.transport import Stamp, Work
from shardwise._memory.elements import as_bytes

_SMALL_BYTES = 1 << 16


class HostTransport:
    """Data moves only once all ranks have shown the same stamp, so no wrong sum is ever formed."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._rank, self._size = channel.link.rank, channel.link.size
        self._scratch = torch.empty(0, dtype=torch.uint8, device="cpu")

    def reduce_scatter(self, stamp: Stamp, part: Tensor, whole: Tensor, accumulate: bool) -> Work:
        def job(_: int) -> None:
            rows = whole.view(self._size, len(part)).unbind()
            wide = part.dtype == torch.float16  # the sum could overflow where the mean does not
            for target, total in self._sums(part, rows, not (accumulate or wide), wide):
                if accumulate:
                    target.add_(total, alpha=1 / self._size)
                else:
                    torch.mul(total, 1 / self._size, out=target)

        return self._submit(stamp, whole.nbytes, job)

    def all_reduce(self, stamp: Stamp, total: Tensor, tensor: Tensor) -> Work:
        # All to all takes one round. Above two ranks, summing a share each takes fewer bytes.
        shared = self._size > 2 and tensor.nbytes > _SMALL_BYTES
        share = len(tensor) // self._size if shared else 0
        cut = share * self._size

        def add_up(output: Tensor, rows: Sequence[Tensor]) -> None:
            for target, result in self._sums(output, rows, in_place=True):
                target.copy_(result)  # does nothing unless there is one rank

        def job(_: int) -> None:
            if share:
                sums = total[:cut].split(share)
                add_up(sums[self._rank], tensor[:cut].split(share))
                landings = [as_bytes(each) for each in sums]
                move(
                    self._channel.link,
                    [landings[self._rank]] * self._size,
                    landings,
                    len(landings[0]),
                )
            add_up(total[cut:], [tensor[cut:]] * self._size)

        return self._submit(stamp, tensor.nbytes, job)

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
            spare, *landings = scratch[:, : len(target)]
            cuts = {id(row): as_bytes(row[start : start + step]) for row in rows}
            sends = [cuts[id(row)] for row in rows]
            received = link.swap(sends, [as_bytes(each) for each in landings])
            # Summing in rank order gives the same bits on every run and transport.
            total, *others = (each.view(output.dtype) for each in received)
            if wide:
                total = spare = total.float()
            for other in others:  # the target may be one of the terms, so it is written last
                last = in_place and other is others[-1]
                total = torch.add(total, other, out=target if last else spare)
            yield target, total

    def all_gather(self, stamp: Stamp, whole: Tensor, part: Tensor) -> Work:
        sends = [as_bytes(part)] * self._size
        return self._move(stamp, sends, as_bytes(whole).view(self._size, part.nbytes).unbind())

    def broadcast(self, stamp: Stamp, tensor: Tensor, source: int) -> Work:
        data = as_bytes(tensor)
        sends = [data if self._rank == source else data[:0]] * self._size
        landings = [data if rank == source else data[:0] for rank in range(self._size)]
        return self._move(stamp, sends, landings)

    def all_to_all(
        self,
        stamp: Stamp,
        received: Tensor,
        sent: Tensor,
        received_sizes: Sequence[int],
        sent_sizes: Sequence[int],
    ) -> Work:
        sends = [as_bytes(each) for each in sent.split(list(sent_sizes))]
        landings = [as_bytes(each) for each in received.split(list(received_sizes))]
        return self._move(stamp, sends, landings)

    def _move(self, stamp: Stamp, sends: Sequence[Tensor], landings: Sequence[Tensor]) -> Work:
        longest = max(len(each) for each in sends)
        return self._submit(
            stamp, longest, lambda most: move(self._channel.link, sends, landings, most)
        )

    def _submit(self, stamp: Stamp, nbytes: int, job: Callable[[int], None]) -> Work:
        def agreed_job() -> None:
            sizes = self._channel.agree(stamp, nbytes)
            assert sizes is not None  # nobody yields to a collective
            job(max(sizes.distinct))

        return self._channel.submit(stamp.label, agreed_job)
