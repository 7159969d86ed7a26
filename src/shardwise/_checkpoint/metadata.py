"""The `.metadata` file of `torch.distributed.checkpoint`: what is stored where.

It is a pickle. Reading it builds inert stand-ins for the classes that it names, and refuses
every other name, so it runs no code.
"""

import functools
import io
import math
import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardwise._checkpoint.chunks import Key
from shardwise._checkpoint.location import Location
from shardwise._checkpoint.manifest import damaged, is_file_name
from shardwise._errors import CheckpointError
from shardwise._layout.boxes import Box
from shardwise._torch import checkpoint as names

METADATA = ".metadata"
MARK = "shardwise-"  # begins the `save_id`
MOST_BYTES = 8 << 30


class Extent(NamedTuple):
    file: str
    offset: int
    length: int


@dataclass(slots=True)
class Entry:
    """A tensor in chunks, or with no dtype any other value in one."""

    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    chunks: list[tuple[Box, Extent]] = field(default_factory=list)


_Form = tuple[tuple[int, ...], torch.dtype, list[tuple[Box, int]]]  # with each box's bytes


def name_of(key: Key) -> str:
    return ".".join(map(str, key))


def encode_metadata(entries: dict[Key, Entry], save_id: str) -> bytes:
    from torch.distributed.checkpoint import metadata as dcp  # slow to import

    @functools.cache  # tensors of one form share it, so it is pickled and read once
    def describe(dtype: torch.dtype | None, shape: tuple[int, ...], *boxes: Box) -> Any:
        if dtype is None:
            return dcp.BytesStorageMetadata()
        chunks = [dcp.ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes]
        return dcp.TensorStorageMetadata(dcp.TensorProperties(dtype), torch.Size(shape), chunks)

    kinds, nesting, places, storage_info = {}, {}, {}, names.storage_info_class()
    for key, entry in entries.items():
        nesting[name := name_of(key)] = key
        kinds[name] = kind = describe(entry.dtype, entry.shape, *[box for box, _ in entry.chunks])
        if entry.dtype is None:
            places[dcp.MetadataIndex(name)] = storage_info(*entry.chunks[0][1])
            continue
        for index, (_, extent) in enumerate(entry.chunks):
            place = dcp.MetadataIndex(name, None, index)
            vars(place)["offset"] = kind.chunks[index].offsets  # the constructor would copy it
            places[place] = storage_info(*extent)
    meta = dcp.StorageMeta(save_id=MARK + save_id)
    return pickle.dumps(dcp.Metadata(kinds, nesting, places, meta, version="1.0.0"))


def read_index(path: Location) -> bytes:
    if (size := path.size()) is None or size > MOST_BYTES:
        raise damaged(path, "is missing" if size is None else f"is larger than {MOST_BYTES} bytes")
    return path.read()


def parse_metadata(data: bytes, path: Location) -> tuple[dict[Key, Entry], bool]:
    """The entries, and whether Shardwise wrote them."""
    try:
        metadata = _InertUnpickler(data, path).load()
        save_id = getattr(getattr(metadata, "storage_meta", None), "save_id", None)
        return _entries(metadata, path), isinstance(save_id, str) and save_id.startswith(MARK)
    except CheckpointError:
        raise
    except Exception as error:
        raise damaged(
            path, f"is not checkpoint metadata ({type(error).__name__}: {error})"
        ) from error


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, path: Location) -> None:
        super().__init__(io.BytesIO(data))
        self._path = path

        class StandIn:  # new for each file, since a pickle can set attributes on a class
            def __init__(self, *_: object) -> None: ...

        class WithState(StandIn):
            def __setstate__(self, state: Any) -> None:
                self.state = state

        self._stand_in, self._with_state = StandIn, WithState

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return tuple
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if name in names.METADATA_GLOBALS.get(module, ()):
            return self._with_state if name == "TensorProperties" else self._stand_in
        raise CheckpointError(
            f"{self._path} refers to {module}.{name}, which is no part of checkpoint metadata. "
            "Nothing was run. Load checkpoints only from a source that you trust."
        )


def _entries(metadata: Any, path: Location) -> dict[Key, Entry]:
    extents, is_own_file = {}, functools.cache(is_file_name)
    for index, info in metadata.storage_data.items():
        if not is_own_file(info.relative_path):
            raise damaged(
                path, f"points to {info.relative_path!r}, which is not a file of its folder"
            )
        if getattr(info, "transform_descriptors", None):
            raise CheckpointError(f"{path} describes compressed data. Save it without extensions.")
        offsets = getattr(index, "offset", None)
        extents[index.fqn, offsets] = Extent(
            info.relative_path, *_naturals((info.offset, info.length))
        )
    entries, nesting = {}, metadata.planner_data or {}
    forms: dict[int, _Form] = {}  # by the `id` of a description
    for name, kind in metadata.state_dict_metadata.items():
        key = tuple(nesting.get(name, (name,)))
        if not key or not all(
            type(step) is str or (type(step) is int and 0 <= step < 1 << 20) for step in key
        ):
            raise ValueError(f"{name} has no valid place")
        if not hasattr(kind, "chunks"):
            entries[key] = Entry(chunks=[(Box((), ()), extents[name, None])])
            continue
        shape, dtype, boxes = forms.get(id(kind)) or forms.setdefault(id(kind), _form(name, kind))
        entry = entries[key] = Entry(shape, dtype, [])
        for box, nbytes in boxes:
            if (extent := extents[name, box.offsets]).length < nbytes:
                raise ValueError(f"{name} is larger than its data")
            entry.chunks.append((box, extent))
    return entries


def _form(name: str, kind: Any) -> _Form:
    shape, dtype = _naturals(kind.size), kind.properties.state[0]
    boxes = [Box(_naturals(chunk.offsets), _naturals(chunk.sizes)) for chunk in kind.chunks]
    boxes = [box for box in boxes if math.prod(box.sizes)]
    whole = Box((0,) * len(shape), shape)
    covered = sum(math.prod(box.sizes) for box in boxes if box.overlap(whole) == box)
    if not isinstance(dtype, torch.dtype) or covered != math.prod(shape):
        raise ValueError(f"the chunks of {name} do not make a tensor")
    return shape, dtype, [(box, math.prod(box.sizes) * dtype.itemsize) for box in boxes]


def _naturals(numbers: Any) -> tuple[int, ...]:
    for number in numbers:
        if type(number) is not int or number < 0:
            raise ValueError(f"{numbers} are no sizes")
    return tuple(numbers)
