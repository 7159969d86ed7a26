"""From a file or a dict to nested dicts of a sane size."""

import importlib
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from shardwise import ShardwiseError
from shardwise._adapter_api import ArgumentError

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]

# Real configurations have a few thousand bytes, a few hundred values and six levels at most.
_MOST_BYTES = 2**20
_MOST_VALUES = 10_000
_MOST_LEVELS = 16


def load(source: ConfigSource) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        _require_sane_size(source, "The configuration")
        return source
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(
            f"The configuration must be a dict or a file's path, not {type(source).__name__}."
        )
    name = f"The configuration {os.fspath(source)}"
    try:
        tree = _parse(_text_of(source, name), name)
    except RecursionError:
        raise _too_deep(name) from None
    if not isinstance(tree, dict):
        raise ArgumentError(f"{name} must hold one JSON object, from {{ to }}.")
    _require_sane_size(tree, name)
    return tree


def _text_of(path: str | os.PathLike[str], name: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ArgumentError(
            f"Cannot read the configuration ({error}). Pass a dict or the path of a JSON file."
        ) from None
    if len(data) > _MOST_BYTES:
        raise ArgumentError(f"{name} is too large: over 1 MiB. Check that it is the right file.")
    encoding = json.detect_encoding(data)  # UTF-8, -16 or -32, with or without a BOM
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{name} is not Unicode text ({error}). Save it as UTF-8.") from None
    if not text.strip():
        raise ArgumentError(f"{name} is empty. Check that it is the right file.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(text: str, name: str) -> object:
    def without_duplicates(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
        found: dict[str, object] = {}
        for key, value in pairs:
            if key in found and not is_comment(key):
                raise ArgumentError(f'{name} has the duplicate key "{key}". Keep one of the two.')
            found[key] = value
        return found

    try:
        return json.loads(text, object_pairs_hook=without_duplicates)
    except ShardwiseError:
        raise
    except ValueError as error:
        as_json = str(error)
    try:
        # DeepSpeed's own parser, so that whatever it reads means the same here.
        hjson = importlib.import_module("hjson")
    except ImportError:
        raise ArgumentError(
            f"{name} is not plain JSON ({as_json}). Correct it, or for comments and trailing "
            "commas run: pip install 'shardwise[deepspeed]'"
        ) from None
    try:
        return hjson.loads(text + "\n", object_pairs_hook=without_duplicates)
    except ShardwiseError:
        raise
    except IndexError:
        problem = "it ends inside a comment or a value"
    except (ValueError, OverflowError) as error:
        problem = str(error)
    raise ArgumentError(f"{name} is not valid JSON: {problem}. Correct the file.")


def is_comment(key: object) -> bool:
    """The keys under which people write comments in plain JSON."""
    return isinstance(key, str) and key.lstrip("_").lower().startswith(("comment", "//", "#"))


def _require_sane_size(tree: object, name: str) -> None:
    level, values = [tree], 0
    for _ in range(_MOST_LEVELS):
        containers = [each for each in level if isinstance(each, Mapping | list | tuple)]
        values += sum(map(len, containers))
        if values > _MOST_VALUES:
            raise ArgumentError(
                f"{name} is too large: over {_MOST_VALUES} values. Check that it is the right one."
            )
        level = [
            child
            for each in containers
            for child in (each.values() if isinstance(each, Mapping) else each)
        ]
    if level:
        raise _too_deep(name)


def _too_deep(name: str) -> ArgumentError:
    return ArgumentError(
        f"{name} is nested too deeply: over {_MOST_LEVELS} levels. Check that it is the right one."
    )
