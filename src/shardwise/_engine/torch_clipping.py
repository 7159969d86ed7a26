"""Makes torch's clipping functions see complete, averaged gradients.

Note [Meeting before torch clips]
A gradient that was assigned, or that `no_sync` left, is still each rank's own, and another rank may
have a further backward pass to run. Clipping is not linear, so the ranks meet first. That meeting
takes the place of the step's, once the loop has gone straight from one to the other.
Measuring a norm never communicates, since one rank may do it alone. If that norm is then used to
clip, and the meeting has changed the gradients, it is measured again.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.utils import get_total_norm

from shardwise._engine.engine import Engine, engines_of
from shardwise._log import warn_at_user_line
from shardwise._torch.autograd import in_backward
from shardwise._torch.clipping import around_clipping


class _Measurement(NamedTuple):
    norm: weakref.ref[Tensor]
    ids: set[int]  # of the tensors
    options: dict[str, Any]


_latest: list[_Measurement] = []


def install() -> None:
    around_clipping(_clip, _measure)


def _measure(body: Callable[..., Tensor], tensors: list[Tensor], options: dict[str, Any]) -> Tensor:
    norm = body(tensors, **options)
    _latest[:] = [_Measurement(weakref.ref(norm), set(map(id, tensors)), options)]
    return norm


def _clip(body: Callable[..., Any], params: list[Tensor], options: dict[str, Any]) -> Any:
    engines = [] if in_backward() else [each for each in engines_of(params) if each.adapters]
    if any(engine.settings.step_in_backward for engine in engines):
        warn_at_user_line(
            "clipping in vain",
            "Torch's clip_grad_norm_ and clip_grad_value_ do nothing with "
            "step_in_backward=True, which updates each weight during backward and keeps no "
            "gradients. To clip, shard with step_in_backward=False.",
        )
    limit = options.get("max_norm")
    if not (isinstance(limit, float) and limit == math.inf):  # which only measures
        measured = _measured(options.get("total_norm"), params, engines)
        changed = [engine.meet_before_torch_clips() for engine in engines if engine.reduces]
        if any(changed) and measured is not None:
            grads = [param.grad for param in measured if param.grad is not None]
            options["total_norm"].copy_(get_total_norm(grads, **_latest[0].options))
    return body(params, **options)


def _measured(norm: object, params: list[Tensor], engines: list[Engine]) -> list[Tensor] | None:
    """The parameters whose gradients this is the norm of, with those to clip that have none."""
    if norm is None or not _latest or _latest[0].norm() is not norm:
        return None
    sharded = [param for engine in engines for param in engine.gradients.params.values()]
    ids, given = _latest[0].ids, set(map(id, params))
    found = {
        id(param): param
        for param in (*params, *sharded)
        if (id(param) in given if param.grad is None else id(param.grad) in ids)
    }
    is_all = ids <= {id(param.grad) for param in found.values()}
    return list(found.values()) if is_all else None
