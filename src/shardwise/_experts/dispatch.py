"""The two all-to-alls of a layer: tokens to their experts, and results back.

Note [One path through backward]
Every rank must issue the same collectives, however few tokens it has. So a layer's graph is always
connected, and before the results return, a node saves the inputs and the weights. Backward reads
those before it sends anything: any recomputation, and any gather at stage 3, then comes first on
all ranks. A recomputation that stops at its last saved tensor need not return the results.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwise._comm.transport import Then, Work
from shardwise._experts.counts import Counts
from shardwise._tensor.collectives import TypedFunction
from shardwise._tensor.split import Split

# In backward, given the saved inputs and the result's gradient: None if the whole group has come,
# and otherwise the inputs' gradients.
Meeting = Callable[["Route", Sequence[Tensor], Tensor], Sequence[Tensor | None] | None]


class Route:
    """Where each of this rank's slots goes. A slot is one token's choice of one expert."""

    def __init__(self, split: Split, name: str, counts: Counts, experts: Tensor, top_k: int):
        self.group, self.counts, self.experts, self.top_k = split.group, counts, experts, top_k
        self.name = f"{name} [{counts.serial}]"
        spans = {rank: slice(at, at + n) for rank, at, _, n in split.ownership.placed()}
        ranks, nothing = range(self.group.size), slice(0)
        self.sent = [sum(counts.own[spans.get(rank, nothing)]) for rank in ranks]
        self._arriving = [
            each[spans.get(self.group.rank, nothing)] for each in counts.by_rank or ()
        ]
        self.received = list(map(sum, self._arriving))
        self.order = experts.argsort(stable=True)[: sum(self.sent)]
        self.is_idle = False  # nothing is sent, and zeros arrive

    def local_experts(self) -> Tensor:
        """For each slot that arrives, its expert among this rank's."""
        device, held = self.order.device, len(self._arriving[0])
        if not (total := sum(self.received)):
            return self.order.new_zeros(0)
        lengths = torch.tensor(self._arriving, device="cpu").view(-1).to(device, non_blocking=True)
        experts = torch.arange(held, device=device).repeat(self.group.size)
        return experts.repeat_interleave(lengths, output_size=total)

    def there(self, what: str, rows: Tensor) -> tuple[Tensor, Work]:
        return self._exchange(f"{what} to {self.name}", rows, self.received, self.sent)

    def back(self, what: str, rows: Tensor) -> tuple[Tensor, Work]:
        return self._exchange(f"{what} from {self.name}", rows, self.sent, self.received)

    def _exchange(
        self, label: str, rows: Tensor, received: list[int], sent: list[int]
    ) -> tuple[Tensor, Work]:
        width, result = rows.shape[1:].numel(), rows.new_empty(sum(received), *rows.shape[1:])
        if self.is_idle:
            return result.zero_(), Then(None)
        label = f"send {label} {tuple(rows.shape[1:])} {rows.dtype}"
        sizes = [n * width for n in received], [n * width for n in sent]
        return result, self.group.all_to_all(label, result.view(-1), rows.reshape(-1), *sizes)

    def spread(self, tensor: Tensor, per_token: bool) -> Tensor:
        """The rows to send, from one for each token or each slot."""
        return tensor.index_select(0, self.order // self.top_k if per_token else self.order)

    def collect(self, rows: Tensor, per_token: bool) -> Tensor:
        """The adjoint of `spread`. It sums without atomics, so its bits can be reproduced."""
        slots, shape = self.counts.slots, rows.shape[1:]
        new = rows.new_empty if len(rows) == slots else rows.new_zeros
        placed = new(slots, *shape).index_copy_(0, self.order, rows)
        if not per_token or self.top_k == 1:
            return placed
        return placed.view(slots // self.top_k, self.top_k, *shape).sum(1, dtype=rows.dtype)


class Dispatch(torch.autograd.Function):
    """Takes the tokens and, if there are any, the router's weight for each slot."""

    @staticmethod
    def forward(ctx: Any, route: Route, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.route = route
        moves = [
            route.there(what, route.spread(tensor, what == "tokens"))
            for what, tensor in zip(("tokens", "weights"), tensors, strict=False)
        ]
        for _, work in moves:
            work.wait()
        arrived = [rows for rows, _ in moves]
        needs = zip(arrived, route.counts.needs, strict=False)
        ctx.mark_non_differentiable(*(rows for rows, needed in needs if not needed))
        return tuple(arrived)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        route: Route = ctx.route
        moves = {
            index: route.back("gradients", grad.contiguous())
            for index, grad in enumerate(grads)
            if route.counts.needs[index] and not route.is_idle
        }
        results: list[Tensor | None] = [None] * len(grads)
        for index, (rows, work) in moves.items():
            work.wait()
            # See Note [The missing factor].
            results[index] = route.collect(rows, per_token=not index).mul_(route.group.size)
        return None, None, *results


class Mark(TypedFunction):
    """See Note [One path through backward]."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, anchor: Tensor, *saved: Tensor) -> Tensor:
        ctx.save_for_backward(rows.new_empty(1), *saved)  # inputs alone would not be recomputed
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


class Combine(TypedFunction):
    """Takes what `Mark` returns, and the layer's inputs, which that has saved first."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, route: Route, meet: Meeting, known: Any, *inputs: Tensor
    ) -> Tensor:
        """`known` is the result, if the route is idle."""
        ctx.route, ctx.meet, ctx.mark, ctx.per_token = route, meet, rows.grad_fn, rows.dim() == 2
        if route.is_idle:
            return known.clone()  # type: ignore[no-any-return]
        returned, work = route.back("results", rows.detach().contiguous())
        work.wait()
        return route.collect(returned, ctx.per_token)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        route: Route = ctx.route
        count = len(ctx.needs_input_grad) - 4
        grads = ctx.meet(route, ctx.mark.saved_tensors[1 : 1 + count], grad)
        route.is_idle = grads is not None
        rows = route.spread(grad, ctx.per_token).div_(route.group.size)
        arrived, work = route.there("gradients", rows)
        work.wait()
        return arrived, None, None, None, *(grads or [None] * count)
