"""Sizes, counts and dtypes as people write them."""

import math
import re
from decimal import Decimal

import torch

from shardwise._errors import ArgumentError

_QUANTITY = re.compile(
    r"(?P<number>(\d{1,3}(,\d{3})+|\d+(_\d+)*|(?=\.\d))(\.\d*)?(e\+?\d{1,2})?)\s*(?P<unit>[a-z]*)"
)
_BYTES = {"": 1, "b": 1, "bytes": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for ending, base in [("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024)]
}
_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_COUNTS |= {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_DTYPES = {
    name: dtype
    for dtype, short in [
        (torch.bfloat16, "bf16"),
        (torch.float16, "fp16"),
        (torch.float32, "fp32"),
        (torch.float64, "fp64"),
    ]
    for name in (short, str(dtype), str(dtype).removeprefix("torch."))
}
# A smaller number of bytes has surely lost its unit. `nvidia-smi` counts in MiB.
_LEAST_MEMORY, _LEAST_WITHOUT_UNIT = 4096, 10**6


def _quantity(value: object, units: dict[str, int]) -> int | None:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return int(value) if math.isfinite(value) else None
    match = _QUANTITY.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if match is None or match["unit"] not in units:
        return None
    return int(Decimal(match["number"].replace(",", "")) * units[match["unit"]])


def parameter_count(value: object) -> int | None:
    """None if it is no count."""
    return _quantity(value, _COUNTS)


def memory_bytes(value: object) -> int:
    nbytes = _quantity(value, _BYTES)
    bare = isinstance(value, str) and not value.strip()[-1:].isalpha()
    if nbytes is None or nbytes < (_LEAST_WITHOUT_UNIT if bare else _LEAST_MEMORY):
        raise ArgumentError(
            f"memory must be a size with a unit, such as 80GB or 22.5GiB, not {value!r}."
        )
    return nbytes


def floating_dtype(option: str, value: object) -> torch.dtype | None:
    dtype = _DTYPES.get(str(value).strip().lower())
    if dtype is None and value is not None:
        raise ArgumentError(f"{option} must be bfloat16, float16 or float32, not {value!r}.")
    return dtype


def positive(option: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise ArgumentError(f"{option} must be a whole number of at least 1, not {value!r}.")
    return value


def in_words(count: int, ending: str = "", prefixes: str = "kMGT") -> str:
    """Three digits and a decimal prefix."""
    power = min(len(prefixes), (len(str(count)) - 1) // 3)
    digits = Decimal(f"{count / 1000**power:.3g}")
    return f"{digits:f}{' ' * bool(ending)}{prefixes[power - 1] if power else ''}{ending}"
