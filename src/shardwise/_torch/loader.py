"""A place for our code in a DataLoader's worker, after torch has set its signal handlers."""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.data._utils import signal_handling, worker

_SET_HANDLERS = "_set_worker_signal_handlers"
_set_handlers = getattr(signal_handling, _SET_HANDLERS)
_worker_loop = worker._worker_loop


def after_worker_sets_signals(hook: Callable[[], None]) -> Callable[[], None]:
    """Affects workers that start later, and is pickled for spawned ones. Returns its undo."""
    before = getattr(signal_handling, _SET_HANDLERS), worker._worker_loop

    def set_handlers() -> None:
        _set_handlers()
        hook()

    _patch(set_handlers, functools.partial(_loop_with, hook))
    return functools.partial(_patch, *before)


def _patch(set_handlers: Callable[[], None], loop: Callable[..., None]) -> None:
    setattr(signal_handling, _SET_HANDLERS, set_handlers)  # other libraries' loaders call it
    worker._worker_loop = loop


def _loop_with(hook: Callable[[], None], *args: Any, **kwargs: Any) -> None:
    after_worker_sets_signals(hook)
    _worker_loop(*args, **kwargs)
