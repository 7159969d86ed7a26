"""The options of an engine, and checks of single arguments."""

import math
import numbers
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

import torch
from torch import Tensor

from shardwise._errors import ArgumentError
from shardwise._layout.buckets import BucketSize


class _Default(float):
    """Marks a default, to tell it from the same number passed by the user."""


DEFAULT_BUCKET_MB: float = _Default(32)
_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_QUANTITY = re.compile(
    r"(?P<number>(\d{1,3}(,\d{3})+|\d+(_\d+)*|(?=\.\d))(\.\d*)?(e\+?\d{1,2})?)\s*(?P<unit>[a-z]*)"
)
_BYTES = {"": 1, "b": 1, "bytes": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for ending, base in [("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024)]
}
_LEAST_MEMORY, _LEAST_WITHOUT_UNIT = 4096, 10**6


@dataclass(frozen=True)
class Settings:
    stage: int
    average_gradients: bool = True
    compute_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    cast_inputs: bool = True
    step_in_backward: bool = False
    bucket_mb: float = DEFAULT_BUCKET_MB
    overlap: bool = True
    prefer_fused: bool = False  # where the user left Adam's implementation open
    chunked_loss: bool = False
    recompute: bool | float = False
    memory: int | str | None = None
    offload: str | None = None
    offload_dir: str | os.PathLike[str] | None = None

    def check(self) -> None:
        if type(self.stage) is not int or self.stage not in (1, 2, 3):
            raise ArgumentError(f"stage must be 1, 2 or 3, not {self.stage!r}.")
        for name in "compute_dtype", "reduce_dtype":
            dtype = getattr(self, name)
            if not isinstance(dtype, torch.dtype | None) or dtype not in (None, *_FLOATS):
                raise ArgumentError(f"{name} must be None or one of {_FLOATS}, not {dtype!r}.")
        flag("average_gradients", self.average_gradients)
        is_number = isinstance(self.bucket_mb, int | float) and not isinstance(self.bucket_mb, bool)
        if not is_number or not 0 < self.bucket_mb < math.inf:
            raise ArgumentError(
                f"The bucket size must be a positive number of MiB, not {self.bucket_mb!r}."
            )
        if not 0 <= as_number(self.recompute) <= 1:
            raise ArgumentError(
                "recompute must be True, False or the share of the blocks from 0 to 1, such as "
                f"0.5, not {self.recompute!r}."
            )
        if self.memory is not None:
            parse_bytes(self.memory)
        self._check_offload()

    def _check_offload(self) -> None:
        folder = self.offload_dir
        if not isinstance(self.offload, str | None) or self.offload not in (None, "cpu", "disk"):
            raise ArgumentError(f'offload must be None, "cpu" or "disk", not {self.offload!r}.')
        if self.offload != "disk" and folder is not None:
            raise ArgumentError(
                f'offload_dir is only for offload="disk", and offload is {self.offload!r}. Pass '
                'offload="disk", or leave offload_dir out.'
            )
        if self.offload == "disk" and not (folder and isinstance(folder, str | os.PathLike)):
            raise ArgumentError(
                f'offload="disk" needs offload_dir, a folder on a local disk, not {folder!r}.'
            )

    def bucket_size(self, on_accelerator: bool) -> BucketSize:
        chosen = not isinstance(self.bucket_mb, _Default)
        return BucketSize(int(self.bucket_mb * 2**20), grows=on_accelerator and not chosen)

    def shared(self) -> dict[str, object]:
        """Those that all ranks must agree on. Each may have its own disk and memory limit."""
        options = {name: value for name, value in vars(self).items() if name != "offload_dir"}
        options["memory"] = self.memory is not None
        return options | ({"bucket_mb": None} if isinstance(self.bucket_mb, _Default) else {})


def flag(name: str, value: object) -> bool:
    """None, 0 and 1 pass too. A string such as "false" would count as true."""
    if value is None or (as_number(value) in (0, 1)):
        return bool(value)
    raise ArgumentError(f"{name} must be True or False, not {value!r}.")


def as_number(value: object) -> float:
    """NaN for what is no number. Those of NumPy and torch count."""
    if getattr(value, "shape", None) == () or (isinstance(value, Tensor) and value.numel() == 1):
        value = value.item()  # type: ignore[attr-defined]
    return float(value) if isinstance(value, numbers.Real) else math.nan


def require_number(name: str, value: object, holds: Callable[[float], bool], what: str) -> None:
    if isinstance(value, bool) or not holds(as_number(value)):
        raise ArgumentError(f"{name} must be {what}, not {value!r}.")


def parse_quantity(value: object, units: dict[str, int]) -> int | None:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return int(value) if math.isfinite(value) else None
    match = _QUANTITY.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if match is None or match["unit"] not in units:
        return None
    return int(Decimal(match["number"].replace(",", "")) * units[match["unit"]])


def parse_bytes(value: object) -> int:
    nbytes = parse_quantity(value, _BYTES)
    bare = isinstance(value, str) and not value.strip()[-1:].isalpha()
    if nbytes is None or nbytes < (_LEAST_WITHOUT_UNIT if bare else _LEAST_MEMORY):
        raise ArgumentError(
            f"memory must be a size with a unit, such as 80GB or 22.5GiB, not {value!r}."
        )
    return nbytes
