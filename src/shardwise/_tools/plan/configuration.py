"""A Hugging Face model on the meta device, from its configuration. No code of the model's runs."""

import copy
import difflib
import importlib
import json
import os
import re
import textwrap
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise._errors import ArgumentError, ShardwiseError

_FILE = "config.json"
_LARGEST_FILE = 32 << 20
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_ACCEPTED = f"Give a hub name, a folder with a {_FILE}, that file, or a count such as 7.5B."
# For a configuration that names no class: the first of these heads that its family has.
_HEADS = (
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "CAUSAL_LM",
    "IMAGE_TEXT_TO_TEXT",
    "IMAGE_CLASSIFICATION",
)
_KERNELS = {
    "_attn_implementation": (("eager", "sdpa"), "sdpa"),
    "_experts_implementation": (("eager", "batched_mm", "grouped_mm"), "grouped_mm"),
}


def build(source: object) -> nn.Module:
    """`source` is a hub name, a folder, a file, a configuration or its dict."""
    if isinstance(source, str | os.PathLike):
        source = _read(_locate(os.fspath(source)))
    if not isinstance(source, dict) and not hasattr(source, "model_type"):
        raise ArgumentError(
            "plan() takes an nn.Module, a Hugging Face configuration, name or folder, or a "
            f"number of parameters, not {type(source).__name__}."
        )
    values = source if isinstance(source, dict) else None
    kind = _model_type(values) if values is not None else None
    try:
        # Building changes a configuration, and so does reading a dict.
        source = copy.deepcopy(source)
        config = kind.from_dict(source) if kind else source
        use_torch_kernels(config)
        with torch.device("meta"):
            model: nn.Module = _architecture(config)(config)
    except ShardwiseError:
        raise
    except Exception as error:  # every architecture checks its values in its own way
        raise ArgumentError(
            f"No model can be built from this configuration ({describe(error)}). Correct it."
        ) from error
    return model


def substitution(model: Any) -> list[str]:
    """A note if `build` made another class than the configuration names."""
    named, built = _named(model.config), type(model).__name__
    if not named or built in named:
        return []
    return [
        f"The configuration names {named[0]}, which transformers does not have for this model "
        f"type. The plan is for {built}."
    ]


def use_torch_kernels(config: Any) -> None:
    """Others need a GPU, and a configuration can name one that is fetched from the hub."""
    for option, (known, replacement) in _KERNELS.items():
        if getattr(config, option, None) not in (None, *known):
            setattr(config, option, replacement)
    for name in getattr(config, "sub_configs", ()):
        use_torch_kernels(getattr(config, name, None))


def describe(error: Exception) -> str:
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {textwrap.shorten(text, 240, placeholder=' ...')}"


def _transformers() -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError as error:
        raise ShardwiseError(
            "Reading a model's configuration needs transformers. Run `pip install transformers`, "
            "or give a number of parameters such as 7.5B."
        ) from error


def _locate(name: str) -> Path:
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return path / _FILE
    if name and os.path.exists(path):
        return path
    if not _HUB_NAME.fullmatch(name) or name.endswith(".json"):
        raise ArgumentError(f"There is no file or folder {name!r}. {_ACCEPTED}")
    library = _transformers()
    try:
        return Path(library.utils.cached_file(name, _FILE))
    except Exception as error:  # the hub's client has many kinds
        raise ArgumentError(
            f"{name!r} is no file or folder, and the hub gave no {_FILE} for it "
            f"({describe(error)}). {_ACCEPTED}"
        ) from error


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE)
        values = json.loads(data)  # from bytes it detects UTF-16 and byte order marks
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}. {_ACCEPTED}") from error
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not JSON: {error}. {_ACCEPTED}") from error
    if not isinstance(values, dict):
        raise ArgumentError(f"{path} holds no JSON object. {_ACCEPTED}")
    return values


def _model_type(values: dict[str, Any]) -> Any:
    name = values.get("model_type")
    if not isinstance(name, str):
        raise ArgumentError(f'The configuration has no "model_type". {_ACCEPTED}')
    library = _transformers()
    if name not in library.CONFIG_MAPPING:
        close = difflib.get_close_matches(name.lower(), list(library.CONFIG_MAPPING), 1, 0.8)
        given = f"{name!r} (is it {close[0]!r}?)" if close else repr(name)
        raise ArgumentError(
            f"transformers {library.__version__} has no model of type {given}, and no remote code "
            "is run. Upgrade it, or build the model on the meta device and call shardwise.plan."
        )
    return library.CONFIG_MAPPING[name]


def _named(config: Any) -> list[str]:
    names = config.architectures or []
    return [names] if isinstance(names, str) else list(names)


def _architecture(config: Any) -> Any:
    library = _transformers()
    for name in _named(config):
        kind: Any = getattr(library, name, None)
        is_model = isinstance(kind, type) and issubclass(kind, library.PreTrainedModel)
        if is_model and isinstance(config, kind.config_class or object):
            return kind
    heads = [getattr(library, f"MODEL_FOR_{head}_MAPPING") for head in _HEADS]
    for mapping in (*heads, library.MODEL_MAPPING):
        if type(config) in mapping:
            kind = mapping[type(config)]
            return kind[0] if isinstance(kind, tuple | list) else kind
    raise ArgumentError(
        f"transformers has no model for a {type(config).__name__}. Build the model on the meta "
        "device and pass it to shardwise.plan."
    )
