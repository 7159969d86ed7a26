"""The JSON file that gives a checkpoint its format version and its checksums."""

import json
import re
import zlib
from dataclasses import asdict, dataclass
from typing import Any, get_origin, get_type_hints

from shardwise._checkpoint.location import Location
from shardwise._errors import CheckpointError

FORMAT_VERSION = 2
MOST_BYTES = 64 << 20  # a job of 100,000 ranks writes under 10 MiB
_MOST_VALUES = 3_000_000  # parsed, one takes up to a hundred bytes
_TOO_LARGE = f"is larger than the {MOST_BYTES >> 20} MiB that a manifest may be"
_FILE_NAME = re.compile(r"[\w.-]{1,200}", re.ASCII)


class NewerFormatError(CheckpointError):
    """Not damaged, so no reason to fall back on an older checkpoint."""


@dataclass(frozen=True)
class Manifest:
    created_ns: int
    ranks: int
    tensor_parallel: int  # the ranks that share a batch, so times those of a context group
    optimizers: list[str]
    files: dict[str, dict[str, int]]  # name: its "bytes" and "crc32"
    export: dict[str, Any]  # see `Recipe`
    run: str  # see `History`
    ancestors: dict[str, int]
    format_version: int = FORMAT_VERSION

    def first_rank(self, data_rank: int) -> int:
        """Of the ranks that had this data rank's batch in the job that saved."""
        return data_rank * self.tensor_parallel

    def encode(self) -> bytes:
        fields = {"format_version": FORMAT_VERSION} | asdict(self)
        return json.dumps(fields | {"crc32": _checksum(fields)}, indent=1).encode()


def read_manifest(path: Location, size: int) -> Manifest:
    if size > MOST_BYTES:
        raise damaged(path, _TOO_LARGE)
    try:
        return parse_manifest(path.read(), path)
    except FileNotFoundError as error:
        raise damaged(path, "is missing") from error


def excess(text: bytes) -> str:
    """Why it is too large to parse, if it is."""
    if len(text) > MOST_BYTES:
        return _TOO_LARGE
    if sum(map(text.count, b",[{")) > _MOST_VALUES:
        return f"holds more than the {_MOST_VALUES:,} values that a manifest may"
    return ""


def parse_manifest(text: bytes, path: object) -> Manifest:
    if problem := excess(text):
        raise damaged(path, problem)
    try:
        fields = json.loads(text)
        version = fields["format_version"]
        stated = fields.pop("crc32", None)
        actual = _checksum(fields)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise damaged(path, "is not a manifest") from error
    if type(version) is int and version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, and this Shardwise reads up to version "
            f"{FORMAT_VERSION}. Upgrade Shardwise."
        )
    if stated != actual:
        raise damaged(path, "has been altered")
    if version == 1:  # it records no history, so each checkpoint is a run of its own
        fields |= {"run": f"{fields.get('created_ns')}-{actual}", "ancestors": {}}
    if not _is_well_formed(fields):
        raise damaged(path, "has fields that are missing or of the wrong kind")
    return Manifest(**fields)


def _checksum(fields: object) -> int:
    """Of the content, so that another indentation or line ending does no harm."""
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _is_well_formed(fields: dict[str, Any]) -> bool:
    kinds = {name: get_origin(kind) or kind for name, kind in get_type_hints(Manifest).items()}
    return (
        {name: type(value) for name, value in fields.items()} == kinds
        and 0 <= fields["created_ns"] < 1 << 63
        and min(fields["format_version"], fields["ranks"], fields["tensor_parallel"]) > 0
        and all(type(time_ns) is int for time_ns in fields["ancestors"].values())
        and all(isinstance(name, str) for name in fields["optimizers"])
        and all(
            is_file_name(name)
            and isinstance(facts, dict)
            and {key: type(value) for key, value in facts.items()} == {"bytes": int, "crc32": int}
            for name, facts in fields["files"].items()
        )
    )


def is_file_name(name: object) -> bool:
    """A name that cannot lead out of its folder."""
    return isinstance(name, str) and bool(_FILE_NAME.fullmatch(name)) and name not in (".", "..")


def damaged(path: object, problem: str) -> CheckpointError:
    return CheckpointError(
        f"{path} {problem}. Restore it from a copy, or use an earlier checkpoint."
    )
