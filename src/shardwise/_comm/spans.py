"""A span: a block of any number of forward passes, which a rank leaves only when all ranks can."""

import contextlib
import threading
from collections.abc import Callable, Iterator

Endings = dict[Callable[[], None], None]


class _Spans(threading.local):
    """Another thread may generate with a model that needs no other rank."""

    def __init__(self) -> None:
        self.open: list[Endings] = []


spans = _Spans()


@contextlib.contextmanager
def span() -> Iterator[None]:
    """Each pass inside adds what ends it, and that is called once more after the block."""
    endings: Endings = {}
    spans.open.append(endings)
    try:
        yield
    finally:
        spans.open.pop()
    for end in endings:
        end()
