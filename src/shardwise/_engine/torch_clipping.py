"""Makes torch's clipping functions see complete, averaged gradients.

Note [Syncing before torch clips]
A gradient that was assigned, or left by `no_sync`, is not averaged yet, and another rank may have
one more backward pass to run. Clipping is not linear, so the ranks first finish gradient sync,
which takes a host exchange. If the loop went straight from clipping to the step last time, the step
skips its own exchange. Computing a norm never communicates, since one rank may do it alone. If that
norm is then used to clip, and the sync has changed the gradients, it is computed again.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.utils import get_total_norm

from shardwise._comm.mesh import Mesh
from shardwise._engine.engine import Engine, engines_of
from shardwise._log import warn_at_user_line
from shardwise._torch.autograd import in_backward
from shardwise._torch.clipping import around_clipping


def install(mesh: Mesh) -> None:
    mesh.install_once(_Clipping, lambda: _Clipping().install())


class _Clipping:
    def __init__(self) -> None:
        # Of the latest `get_total_norm`: its result, the `id` of each tensor, and its options.
        self._norm: Callable[[], Tensor | None] = lambda: None
        self._ids: set[int] = set()
        self._options: dict[str, Any] = {}

    def install(self) -> Callable[[], object]:
        return around_clipping(self._clip, self._measure)

    def _measure(self, body: Callable[..., Tensor], tensors: list[Tensor], options: Any) -> Tensor:
        norm = body(tensors, **options)
        self._norm, self._ids, self._options = weakref.ref(norm), set(map(id, tensors)), options
        return norm

    def _clip(self, body: Callable[..., Any], params: list[Tensor], options: Any) -> Any:
        engines = [] if in_backward() else [each for each in engines_of(params) if each.adapters]
        if any(engine.settings.step_in_backward for engine in engines):
            warn_at_user_line(
                "clipping in vain",
                "Torch's clip_grad_norm_ and clip_grad_value_ do nothing with "
                "step_in_backward=True, which updates each weight during backward and keeps no "
                "gradients. To clip, shard with step_in_backward=False.",
            )
        limit, norm = options.get("max_norm"), options.get("total_norm")
        if not (isinstance(limit, float) and limit == math.inf):  # which only measures
            is_latest = norm is not None and norm is self._norm()
            measured = self._measured(params, engines) if is_latest else None
            changed = [engine.sync_before_torch_clips() for engine in engines if engine.reduces]
            if any(changed) and measured is not None:
                grads = [param.grad for param in measured if param.grad is not None]
                norm.copy_(get_total_norm(grads, **self._options))
        return body(params, **options)

    def _measured(self, params: list[Tensor], engines: list[Engine]) -> list[Tensor] | None:
        """The parameters behind the latest norm, plus those to clip that have no gradient yet."""
        sharded = [param for engine in engines for param in engine.gradients.params.values()]
        given = set(map(id, params))
        found = {
            id(param): param
            for param in (*params, *sharded)
            if (id(param) in given if param.grad is None else id(param.grad) in self._ids)
        }
        is_all = self._ids <= {id(param.grad) for param in found.values()}
        return list(found.values()) if is_all else None
