"""Progress of long work, on standard error."""

import sys
import time

QUIET_SECONDS = 1


class Progress:
    """Silent for short work. A terminal gets one line that changes, and a log a line at times."""

    def __init__(self, what: str) -> None:
        self._what, self._done = what, 0
        self._live = sys.stderr.isatty()
        self._next, self._shown = time.monotonic() + QUIET_SECONDS, False

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown and self._live:
            print(file=sys.stderr)

    def advance(self, nbytes: int, total: int) -> None:
        self._done += nbytes
        has_finished = self._done - nbytes < total <= self._done
        if time.monotonic() >= self._next or (self._shown and has_finished):
            self._next, self._shown = time.monotonic() + (0.2 if self._live else 5), True
            line = f"{self._what}: {min(1, self._done / max(1, total)):.0%} of {in_units(total)}"
            sys.stderr.write(f"\r{line}" if self._live else f"{line}\n")
            sys.stderr.flush()


def in_units(nbytes: int) -> str:
    for unit, size in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if nbytes >= size:
            return f"{nbytes / size:,.1f} {unit}"
    return f"{nbytes} bytes"
