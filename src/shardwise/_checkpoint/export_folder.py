"""Writes the files of an export, each from front to back; safetensors' writer needs all tensors.

Note [The entry file comes last]
A loader starts at one file: the index, or the only file of weights. That entry file appears last,
and an earlier export's is removed first, so a loader never finds an incomplete or mixed export.
Until every file is written they have other names, and the earlier export is untouched. They are
then renamed, or copied where that is impossible. At a URL that holds no export the files are
uploaded under their own names, since each appears only when it is whole.
"""

import contextlib
import json
import re
import secrets
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import torch
from torch import Tensor

from shardwise._checkpoint.archives import dense_on_host, memory_of
from shardwise._checkpoint.export_plan import DTYPE_CODES, ExportPlan, Spec, Task
from shardwise._checkpoint.location import Location
from shardwise._checkpoint.recipe import (
    ADAPTER_CONFIG,
    CONFIG,
    DIFFUSERS,
    GENERATION_CONFIG,
    HEADER,
    TORCH,
    Recipe,
)
from shardwise._checkpoint.storage import Url
from shardwise._checkpoint.values import encode
from shardwise._errors import CheckpointError

# The defaults of `save_pretrained`.
FILE_BYTES = 50 * 10**9
DIFFUSERS_FILE_BYTES = 10 * 10**9
PLAIN_FILE_BYTES = 5 * 10**9  # `load_file` holds a whole file

_BLOCK_BYTES = 16 << 20  # the driver of a URL copies what one write is given
_EXTRA_STATE = "extra_state.pt"
_UNFINISHED = re.compile(r"(.+\.export-[0-9a-f]{8}|model[-\w]*\.safetensors)\.unfinished")


class ExportFolder:
    """Inside `writing`, call `write` for every task of `plan.passes()` in turn."""

    def __init__(
        self, path: Location, recipe: Recipe, specs: Mapping[str, Spec], dtype: torch.dtype | None
    ) -> None:
        lower = {DIFFUSERS: DIFFUSERS_FILE_BYTES, TORCH: PLAIN_FILE_BYTES}
        limit = min(FILE_BYTES, lower.get(recipe.library, FILE_BYTES))
        self.plan = ExportPlan(recipe, specs, dtype, sys.maxsize if recipe.is_adapter else limit)
        self._path = path
        self._entry_files = f"{self.plan.stem}.safetensors", index_name(self.plan.stem)
        self._ending = f".export-{secrets.token_hex(4)}.unfinished"
        self._written: dict[str, Location] = {}
        self._open, self._open_name = contextlib.ExitStack(), ""
        self._file: IO[bytes]

    @contextlib.contextmanager
    def writing(self, others: Mapping[str, Any]) -> Iterator[None]:
        """`others` are the entries of the state dict that are not tensors, by the model's names."""
        documents, index = self.plan.configurations(), self.plan.index()
        names = self.plan.recipe.names
        if extra := {new: others[old] for new, old in names.items() if old in others}:
            documents[_EXTRA_STATE] = encode(extra, "Extra state")
        self._path.make_folder()
        present = list(self._path.listing())
        self._refuse_other_kind(present)
        for name in filter(_UNFINISHED.fullmatch, present):
            (self._path / name).remove()
        if isinstance(self._path, Url) and not self._earlier(present, documents):
            self._ending = ""
        try:
            yield
            for name, content in documents.items():  # before the last weights appear
                self._begin(name).create(content)
            self._open.close()
            if index:
                documents[self._entry_files[1]] = index
                self._begin(self._entry_files[1]).create(index)
            replaced = self._ready_to_commit(documents) if self._ending else None
        except BaseException:
            with contextlib.suppress(OSError):  # a full disk fails again when the file is closed
                self._open.__exit__(*sys.exc_info())
            for file in reversed(self._written.values()):
                with contextlib.suppress(OSError):
                    file.remove()
            raise
        if replaced is not None:
            self._commit(replaced)

    def write(self, task: Task, inputs: Sequence[Tensor]) -> None:
        if task.file != self._open_name:
            self._open.close()
            self._file = self._open.enter_context(self._begin(task.file).creating())
            self._open_name, tasks = task.file, self.plan.files[task.file]
            specs = {name: spec for each in tasks for name, spec in each.specs.items()}
            _write_header(self._file, specs, self.plan.recipe.configurations.get(HEADER))
        for spec, tensor in zip(task.specs.values(), task.tensors(inputs), strict=True):
            assert spec == (tensor.shape, tensor.dtype)
            _write_tensor(self._file, tensor)

    def _begin(self, name: str) -> Location:
        return self._written.setdefault(name, self._path / f"{name}{self._ending}")

    def _refuse_other_kind(self, present: list[str]) -> None:
        """`from_pretrained` would put an adapter on top of whatever model shares its folder."""
        whole = "model.safetensors", index_name("model")
        for other in whole if self.plan.recipe.is_adapter else (ADAPTER_CONFIG,):
            if other in present:
                raise CheckpointError(
                    f"{self._path} holds {other}, and an adapter and a whole model in one folder "
                    "would be loaded together. Export to another folder."
                )

    def _earlier(self, present: list[str], documents: Mapping[str, bytes]) -> list[str]:
        """The files that this export replaces or outdates, entry files first."""
        shard = re.compile(rf"{self.plan.stem}-\d{{5}}-of-\d{{5}}\.safetensors")
        own = {*self._entry_files, *documents, _EXTRA_STATE}
        own |= {GENERATION_CONFIG} if CONFIG in documents else set()
        earlier = [name for name in present if name in own or shard.fullmatch(name)]
        return sorted(earlier, key=self._entry_files.__contains__, reverse=True)

    def _ready_to_commit(self, documents: Mapping[str, bytes]) -> list[str]:
        """Returns the earlier files that must go before ours take their places."""
        present = list(self._path.listing())
        if not {file.name for file in self._written.values()} <= set(present):
            raise CheckpointError(
                f"Another export to {self._path} has removed this one's unfinished files. Give "
                "each job a folder of its own."
            )
        earlier = self._earlier(present, documents)
        # If the weights alone change and are one file, the folder is never without an export.
        if set(earlier) == self._written.keys() == {self._entry_files[0], *documents} and all(
            (self._path / name).size() == len(content) and (self._path / name).read() == content
            for name, content in documents.items()
        ):
            for name in documents:
                self._written.pop(name).remove()
            return []
        return earlier

    def _commit(self, replaced: list[str]) -> None:
        try:
            for name in replaced:
                (self._path / name).remove()
            for name in sorted(self._written, key=self._entry_files.__contains__):
                self._written[name].move(self._path / name)
            self._path.sync_folder()
        except OSError as error:
            raise CheckpointError(
                f"Cannot finish the export to {self._path}: {error}. Its files are all written. "
                f"Export again, or take the ending {self._ending} off their names."
            ) from error


def index_name(stem: str) -> str:
    return f"{stem}.safetensors.index.json"


def _write_header(
    file: IO[bytes], specs: dict[str, Spec], notes: dict[str, str] | None = None
) -> None:
    """The tensors must follow in this order. With wider elements first, all are aligned."""
    header: dict[str, Any] = {HEADER: {**(notes or {}), "format": "pt"}}
    used = 0
    for name, spec in specs.items():
        header[name] = {
            "dtype": DTYPE_CODES[spec.dtype],
            "shape": spec.shape,
            "data_offsets": [used, used := used + spec.nbytes],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)


def _write_tensor(file: IO[bytes], tensor: Tensor) -> None:
    data = dense_on_host(tensor)
    for start in range(0, data.nbytes, _BLOCK_BYTES):
        file.write(memory_of(data)[start : start + _BLOCK_BYTES])
