"""The files of an export, laid out as Hugging Face libraries expect them."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise._checkpoint.folder import make_durable
from shardwise._checkpoint.recipe import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, Recipe
from shardwise._checkpoint.safetensors_files import DTYPE_CODES, SafetensorsFile, Spec
from shardwise._checkpoint.values import encode
from shardwise._errors import ArgumentError, CheckpointError
from shardwise._layout.buckets import pack

DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}
FILE_BYTES = 5 * 10**9

_ONE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ADAPTER_FILE, _EXTRA_STATE = "adapter_model.safetensors", "extra_state.pt"
_OF_A_MODEL = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?(\.unfinished)?")


class ExportFolder:
    """Takes a state dict's entries in any order. Files get their names when all are written."""

    def __init__(
        self, path: Path, recipe: Recipe, specs: dict[str, Spec], dtype: torch.dtype | None
    ) -> None:
        """`specs` describes the entries that are tensors. It and `add` use the model's names."""
        if dtype is not None and dtype not in DTYPES.values():
            choices = ", ".join(map(str, DTYPES.values()))
            raise ArgumentError(f"dtype must be None or one of {choices}, not {dtype!r}.")
        if recipe.obstacle:
            raise CheckpointError(
                f"The model cannot be exported: {recipe.obstacle}. Change that, or call its "
                "save_pretrained() inside `with shardwise.gathered(model):`."
            )
        self._path, self._recipe = path, recipe
        self._awaited: dict[str, list[str]] = {}
        self._specs: dict[str, Spec] = {}  # as exported
        for exported, name in recipe.names.items():
            self._awaited.setdefault(name, []).append(exported)
            if name in specs:
                shape, own = specs[name]
                if own not in DTYPE_CODES:
                    raise CheckpointError(f"safetensors cannot hold {name}, of {own}. Cast it.")
                # An 8-bit float means something only with its scale, so it stays as it is.
                is_cast = own in DTYPES.values() and exported not in recipe.never_cast
                self._specs[exported] = Spec(shape, dtype if dtype and is_cast else own)
        if not self._specs:
            raise CheckpointError(
                "There are no weights to export. Pass a module that has parameters, or a "
                'checkpoint that holds its state dict under the key "model".'
            )
        self._file_of = self._assign_files()
        self._files: dict[str, SafetensorsFile] = {}
        self._extra_state: dict[str, Any] = {}
        self._unfinished: dict[str, Path] = {}

    def _assign_files(self) -> dict[str, str]:
        if self._recipe.is_adapter:
            return dict.fromkeys(self._specs, _ADAPTER_FILE)
        names = list(self._specs)
        runs = pack([spec.nbytes for spec in self._specs.values()], FILE_BYTES)
        if len(runs) == 1:
            return dict.fromkeys(names, _ONE_FILE)
        return {
            names[index]: f"model-{number:05}-of-{len(runs):05}.safetensors"
            for number, run in enumerate(runs, start=1)
            for index in run
        }

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        self._path.mkdir(parents=True, exist_ok=True)
        self._refuse_other_kind()
        try:
            for file in dict.fromkeys(self._file_of.values()):
                specs = {n: spec for n, spec in self._specs.items() if self._file_of[n] == file}
                self._files[file] = SafetensorsFile(self._begin(file), specs)
            yield
            assert not self._awaited
            for file, content in self._documents().items():
                self._begin(file).write_bytes(content)
            self._commit()
        finally:
            for path in self._unfinished.values():
                with contextlib.suppress(OSError):
                    path.unlink()

    def _refuse_other_kind(self) -> None:
        """`from_pretrained` would put an adapter on top of whatever model shares its folder."""
        others = (_ONE_FILE, _INDEX) if self._recipe.is_adapter else (ADAPTER_CONFIG,)
        for other in others:
            if (self._path / other).exists():
                raise CheckpointError(
                    f"{self._path} holds {other}, and an adapter and a whole model in one folder "
                    "would be loaded together. Export to another folder."
                )

    def _begin(self, file: str) -> Path:
        return self._unfinished.setdefault(file, self._path / f"{file}.unfinished")

    def add(self, name: str, value: Any) -> None:
        for exported in self._awaited.pop(name):
            if spec := self._specs.get(exported):
                tensor = _cast(name, value.detach(), spec.dtype)
                self._files[self._file_of[exported]].write(exported, tensor)
            else:
                self._extra_state[exported] = value

    def _documents(self) -> dict[str, bytes]:
        documents = dict(self._recipe.configurations)
        if CONFIG in documents and (dtype := self._loading_dtype()):
            documents[CONFIG] = _with_dtype(documents[CONFIG], dtype) | {"dtype": dtype}
        if not self._recipe.is_adapter:
            total = sum(spec.nbytes for spec in self._specs.values())
            documents[_INDEX] = {"metadata": {"total_size": total}, "weight_map": self._file_of}
        files = (
            {_EXTRA_STATE: encode(self._extra_state, "Extra state")} if self._extra_state else {}
        )
        return files | {
            file: f"{json.dumps(content, indent=2)}\n".encode()
            for file, content in documents.items()
        }

    def _loading_dtype(self) -> str | None:
        """`from_pretrained` casts to it, so it is the widest. Statistics and norms do not count."""
        specs = [spec for name, spec in self._specs.items() if name not in self._recipe.never_cast]
        floats = [spec for spec in specs if spec.dtype in DTYPES.values()]
        matrices = [spec for spec in floats if len(spec.shape) > 1]
        dtypes = {spec.dtype for spec in matrices or floats}
        if len(dtypes) > 1:
            return "float64" if torch.float64 in dtypes else "float32"
        return str(dtypes.pop()).removeprefix("torch.") if dtypes else None

    def _commit(self) -> None:
        """The files that a loader looks for go first and come last, so it never finds a mixture."""
        for path in self._unfinished.values():
            make_durable(path)
        entrances = [_ADAPTER_FILE] if self._recipe.is_adapter else [_ONE_FILE, _INDEX]
        earlier = [path.name for path in self._path.iterdir() if _OF_A_MODEL.fullmatch(path.name)]
        earlier += [_EXTRA_STATE, *[GENERATION_CONFIG] * (CONFIG in self._unfinished)]
        for file in *entrances, *earlier:
            if self._path / file not in self._unfinished.values():
                (self._path / file).unlink(missing_ok=True)
        for file in sorted(self._unfinished, key=entrances.__contains__):
            self._unfinished[file].replace(self._path / file)
        make_durable(self._path)


def _cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    cast = tensor.to(dtype)
    if (
        cast is not tensor
        and (overflows := cast.isinf()).any()
        and tensor[overflows].isfinite().any()
    ):
        raise CheckpointError(f"{name} has values too large for {dtype}. Choose a wider dtype.")
    return cast


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The parts of a composite model have configurations of their own."""
    parts = {
        key: _with_dtype(part, dtype)
        for key, part in config.items()
        if isinstance(part, dict) and "model_type" in part
    }
    return config | parts | ({"dtype": dtype} if config.get("dtype") else {})
