"""Writes safetensors files one tensor at a time. The library's own writer needs them all at once."""

import contextlib
import ctypes
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._checkpoint.folder import make_durable
from shardwise._checkpoint.recipe import Recipe
from shardwise._errors import ArgumentError, CheckpointError
from shardwise._layout.buckets import pack

FILE_BYTES = 5 * 10**9
_CODES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint8: "U8", torch.bool: "BOOL",
}  # fmt: skip
_EARLIER_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors")
_UNFINISHED = ".unfinished"


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Export:
    """Takes tensors in any order. The files get their names only when all are written."""

    def __init__(
        self, folder: Path, recipe: Recipe, specs: dict[str, Spec], dtype: torch.dtype | None
    ) -> None:
        """`specs` and `add` use the names in the model."""
        if dtype is not None and not (dtype in _CODES and dtype.is_floating_point):
            raise ArgumentError(
                f"dtype must be None or a floating-point torch.dtype, not {dtype!r}."
            )
        if not recipe.names:
            raise CheckpointError(
                "There are no weights to export. For an adapter that is computed when it is saved, "
                "call save_pretrained() inside `with shardwise.gathered(model):`."
            )
        self._folder, self._recipe = folder, recipe
        self._specs: dict[str, Spec] = {}
        for exported, name in recipe.names.items():
            shape, own = specs[name]
            if own not in _CODES:
                raise CheckpointError(
                    f"{name} is of {own}, which safetensors cannot hold. Cast it first."
                )
            self._specs[exported] = Spec(shape, dtype if dtype and own.is_floating_point else own)
        self._places: dict[str, list[tuple[Path, int, torch.dtype]]] = {}
        self._files: dict[str, list[str]] = {}

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            self._start()
            yield
            self._finish()
        finally:
            for name in self._files:
                with contextlib.suppress(OSError):
                    self._unfinished(name).unlink()

    def wants(self, name: str) -> bool:
        return name in self._places

    def _unfinished(self, name: str) -> Path:
        return self._folder / (name + _UNFINISHED)

    def _start(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        names = list(self._specs)
        if self._recipe.is_adapter:
            self._files = {"adapter_model.safetensors": names}
        else:
            runs = pack([spec.nbytes for spec in self._specs.values()], FILE_BYTES)
            for number, run in enumerate(runs, start=1):
                self._files[f"model-{number:05}-of-{len(runs):05}.safetensors"] = names[
                    run.start : run.stop
                ]
        for file, members in self._files.items():
            header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
            used = 0
            # Wider elements first keeps every tensor aligned, with no gaps.
            for name in sorted(members, key=lambda name: -self._specs[name].dtype.itemsize):
                spec = self._specs[name]
                offsets = [used, used := used + spec.nbytes]
                header[name] = {
                    "dtype": _CODES[spec.dtype],
                    "shape": spec.shape,
                    "data_offsets": offsets,
                }
            text = json.dumps(header).encode()
            text += b" " * (-len(text) % 8)
            self._unfinished(file).write_bytes(len(text).to_bytes(8, "little") + text)
            for name in members:
                place = (
                    self._unfinished(file),
                    8 + len(text) + header[name]["data_offsets"][0],
                    self._specs[name].dtype,
                )
                self._places.setdefault(self._recipe.names[name], []).append(place)

    def add(self, name: str, tensor: Tensor) -> None:
        for path, offset, dtype in self._places.pop(name):
            data = tensor.detach().to("cpu", dtype).contiguous()
            if data.numel():
                with path.open("r+b") as file:
                    file.seek(offset)
                    file.write((ctypes.c_char * data.nbytes).from_address(data.data_ptr()))

    def _finish(self) -> None:
        assert not self._places
        weights = list(self._files)
        for name, content in self._documents().items():
            self._files[name] = []
            self._unfinished(name).write_text(json.dumps(content, indent=2) + "\n")
        for name in self._files:
            make_durable(self._unfinished(name))
        for name in self._files:
            self._unfinished(name).replace(self._folder / name)
        if not self._recipe.is_adapter:  # `from_pretrained` would prefer an earlier single file
            for path in self._folder.iterdir():
                if _EARLIER_WEIGHTS.fullmatch(path.name) and path.name not in weights:
                    path.unlink()

    def _documents(self) -> dict[str, Any]:
        documents = dict(self._recipe.configurations)
        floats = [spec for spec in self._specs.values() if spec.dtype.is_floating_point]
        if "config.json" in documents and floats:
            widest = max(
                (spec.dtype for spec in floats if len(spec.shape) > 1),
                key=lambda d: d.itemsize,
                default=floats[0].dtype,
            )
            documents["config.json"] = documents["config.json"] | {
                "dtype": str(widest).removeprefix("torch.")
            }
        if not self._recipe.is_adapter:
            documents["model.safetensors.index.json"] = {
                "metadata": {"total_size": sum(spec.nbytes for spec in self._specs.values())},
                "weight_map": {
                    name: file for file, members in self._files.items() for name in members
                },
            }
        return documents
