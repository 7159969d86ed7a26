"""Writes a safetensors file one tensor at a time. The library's own writer needs all at once."""

import ctypes
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

DTYPE_CODES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8",
    torch.bool: "BOOL",
}  # fmt: skip


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class SafetensorsFile:
    """The header is written first, so that the tensors can come in any order."""

    def __init__(self, path: Path, specs: dict[str, Spec]) -> None:
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        used = 0
        # Wider elements first keeps every tensor aligned, with no gaps.
        for name, spec in sorted(specs.items(), key=lambda pair: -pair[1].dtype.itemsize):
            header[name] = {
                "dtype": DTYPE_CODES[spec.dtype],
                "shape": spec.shape,
                "data_offsets": [used, used := used + spec.nbytes],
            }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        start = path.write_bytes(len(text).to_bytes(8, "little") + text)
        self._path, self._specs = path, specs
        self._offsets = {name: start + header[name]["data_offsets"][0] for name in specs}

    def write(self, name: str, tensor: Tensor) -> None:
        assert self._specs[name] == (tensor.shape, tensor.dtype)
        data = tensor.cpu().resolve_conj().resolve_neg().contiguous()
        if data.numel():
            with self._path.open("r+b") as file:
                file.seek(self._offsets[name])
                file.write((ctypes.c_char * data.nbytes).from_address(data.data_ptr()))
