"""Replaces attributes of another library's objects for a while."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """On the object and not its class, so that it also encloses a subclass's override."""
    own = vars(owner)
    earlier = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(earlier)
