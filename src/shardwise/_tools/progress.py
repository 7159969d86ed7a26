"""Progress of long work, on standard error."""

import sys
import time


class Progress:
    """Silent for short work. A terminal gets one line that changes, and a log a line at times."""

    def __init__(self, what: str, total_bytes: int) -> None:
        self._what, self._total, self._done = what, max(1, total_bytes), 0
        self._live = sys.stderr.isatty()
        self._next, self._shown = time.monotonic() + 1, False

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown and self._live:
            print(file=sys.stderr)

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        if time.monotonic() >= self._next or (self._shown and self._done >= self._total):
            self._next, self._shown = time.monotonic() + (0.2 if self._live else 5), True
            line = (
                f"{self._what}: {min(1, self._done / self._total):.0%} of {in_units(self._total)}"
            )
            print(
                f"\r{line}" if self._live else line,
                end="" if self._live else "\n",
                file=sys.stderr,
                flush=True,
            )


def in_units(nbytes: float) -> str:
    for unit in "bytes", "KiB", "MiB", "GiB":
        if nbytes < 1024 or unit == "GiB":
            break
        nbytes /= 1024
    return f"{nbytes:,.0f} {unit}" if unit == "bytes" else f"{nbytes:,.1f} {unit}"
