"""A DeepSpeed configuration, checked, and what it means for `shard`."""

import contextlib
import copy
import difflib
import json
import os
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shardwise import _adapter_api as api
from shardwise._adapter_api import ArgumentError, warn_once
from shardwise.compat.deepspeed import _optim
from shardwise.compat.deepspeed._keys import DEFAULTS, HARMLESS_WORDS, QUOTING_SECTIONS, SCHEMA
from shardwise.compat.deepspeed._kinds import (
    TEXT,
    Alias,
    Built,
    Ignored,
    Refused,
    Schema,
    Value,
    is_auto,
    nearest,
)
from shardwise.compat.deepspeed._source import ConfigSource, is_comment, load

_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_OFFLOAD = "zero_optimization.offload_optimizer"


class BatchSizes(NamedTuple):
    total: int
    micro: int
    accumulation: int


class Config:
    """Entries go by dotted keys, such as `config["optimizer.params.lr"]`.

    An "auto" is an error only when it is read, so that it can be filled in late.
    """

    def __init__(self, source: ConfigSource) -> None:
        self.tree = load(source)
        entries = _Entries(self.tree)
        self._values, self._kinds, self.ignored = entries.values, entries.kinds, entries.ignored

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __getitem__(self, key: str) -> Any:
        """The value, else DeepSpeed's default, else None."""
        if self.is_auto(key):
            raise ArgumentError(
                f'{key} is "auto", and nothing here can fill it in. Set it to '
                f"{self._kinds[key].expected}. Only shardwise.integrations.transformers.Trainer "
                'fills in "auto", from its TrainingArguments.'
            )
        return self._values.get(key, DEFAULTS.get(key))

    def is_auto(self, key: str) -> bool:
        return is_auto(self._values.get(key))

    def filled(self, values: Mapping[str, Any]) -> Self:
        """A copy with `values` wherever this one says "auto"."""
        filled = copy.copy(self)
        filled._values = self._values | {
            key: self._kinds[key].checked(key, value)
            for key, value in values.items()
            if self.is_auto(key) and value is not None
        }
        return filled

    def require_filled(self) -> None:
        """Raise now for an "auto" that might otherwise be read only at the end of a run."""
        for key in self._values:
            if not key.startswith(("optimizer.", "scheduler.")):  # a script may override these
                self[key]

    def report_ignored(self) -> None:
        if self.ignored:
            warn_once(
                "These keys of the DeepSpeed configuration are ignored, since they change only "
                f"speed, memory or logging: {', '.join(self.ignored)}."
            )

    def batch_sizes(self, ranks: int) -> BatchSizes:
        """All three, from any that are given. `ranks` is the data-parallel size."""
        total, micro, accumulation = given = [self[key] for key in _BATCH_KEYS]
        if total is None and micro is None:
            raise ArgumentError(
                "The configuration has no batch size. Set train_batch_size or "
                "train_micro_batch_size_per_gpu."
            )
        if accumulation is None:
            accumulation = total // (micro * ranks) if total and micro else 1
        if micro is None:
            micro = total // (accumulation * ranks)
        if total not in (None, micro * accumulation * ranks):
            listed = zip(_BATCH_KEYS, given, strict=True)
            raise ArgumentError(
                f"The batch sizes do not fit {ranks} rank{'s' * (ranks > 1)}: "
                f"{', '.join(f'{key} is {value}' for key, value in listed if value)}. Make "
                f"{_BATCH_KEYS[0]} = {_BATCH_KEYS[1]} * {_BATCH_KEYS[2]} * ranks."
            )
        return BatchSizes(micro * accumulation * ranks, micro, accumulation)

    @property
    def compute_dtype(self) -> torch.dtype | None:
        half, brain = self["fp16.enabled"], self["bf16.enabled"]
        if half and brain:
            raise ArgumentError("The configuration enables both fp16 and bf16. Enable one of them.")
        return torch.float16 if half else torch.bfloat16 if brain else None

    def shard_options(self) -> dict[str, Any]:
        """Arguments of `shard`. Those that the configuration leaves open are absent."""
        stage = max(self["zero_optimization.stage"], 1)  # 1 keeps weights and gradients whole too
        options = {
            "stage": stage,
            "compute_dtype": self.compute_dtype,
            "reduce_dtype": self._reduce_dtype(stage),
            **self._offload(),
        }
        return {name: value for name, value in options.items() if value is not None}

    def _reduce_dtype(self, stage: int) -> torch.dtype | None:
        """One dtype serves for sending and for accumulating; by default it is fp32."""
        asked = {self["communication_data_type"], self["data_types.grad_accum_dtype"]} - {None}
        if len(asked) > 1 or (stage == 1 and asked == {torch.float16} and self["fp16.enabled"]):
            warn_once("Gradients are sent and summed in fp32, not in the configuration's 16 bits.")
            return None
        return asked.pop() if asked else None

    def _offload(self) -> dict[str, Any]:
        device, old_switch = self[f"{_OFFLOAD}.device"], self["zero_optimization.cpu_offload"]
        if old_switch and device not in (None, "cpu"):
            raise ArgumentError(
                f'zero_optimization.cpu_offload contradicts {_OFFLOAD}.device, "{device}". '
                "Remove cpu_offload."
            )
        if device != "nvme":
            return {"offload": "cpu"} if old_switch or device == "cpu" else {}
        if (folder := self[f"{_OFFLOAD}.nvme_path"]) is None:
            raise ArgumentError(f'{_OFFLOAD}.device is "nvme". Add "nvme_path", a folder for it.')
        return {"offload": "disk", "offload_dir": os.fspath(folder)}

    def optimizer(self, params: api.Params) -> Optimizer | None:
        """The configured optimizer, not yet sharded."""
        optimizer: Optimizer | None = self._build("optimizer", _optim.make_optimizer, params)
        return optimizer

    def scheduler(self, optimizer: Optimizer) -> LRScheduler | None:
        scheduler: LRScheduler | None = self._build("scheduler", _optim.make_scheduler, optimizer)
        return scheduler

    def _build(self, section: str, make: Callable[..., object], first: object) -> Any:
        if (name := self[f"{section}.type"]) is None:
            return None
        prefix = f"{section}.params."
        options = {key[len(prefix) :]: self[key] for key in self._values if key.startswith(prefix)}
        try:
            return make(name, first, options)
        except (TypeError, ValueError) as error:
            raise ArgumentError(
                f"The {section} {name} cannot be built: {error}. Correct {prefix[:-1]}."
            ) from error


class _Entries:
    """A configuration checked against the schema and flattened: its `values` and `ignored` keys."""

    def __init__(self, tree: Mapping[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        self.kinds: dict[str, Value] = {}
        self.ignored: list[str] = []
        if isinstance(old_switch := tree.get("zero_optimization"), bool):
            tree = {**tree, "zero_optimization": {"stage": int(old_switch)}}
        strays = [name for name in tree if name not in SCHEMA and _is_harmless(str(name))]
        self._read_section(
            "", tree, dict.fromkeys(strays, Ignored(takes_anything=True)) | {**SCHEMA}
        )

    def _read_section(self, prefix: str, section: object, schema: Schema) -> None:
        spelt: dict[str, str] = {}
        for name, value in _members(prefix, section, schema):
            kind = schema[name]
            usual = kind.name if isinstance(kind, Alias) else name
            if spelt.setdefault(usual, name) != name:
                raise ArgumentError(
                    f'"{prefix}{name}" is a duplicate of "{prefix}{spelt[usual]}". '
                    f'Keep only "{usual}".'
                )
            self._read(prefix + usual, value, schema[usual])

    def _read(self, key: str, value: object, kind: object) -> None:
        if isinstance(value, str) and kind is not TEXT and key.startswith(QUOTING_SECTIONS):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(value.lower())
        match kind:
            case Value():
                self.values[key], self.kinds[key] = kind.checked(key, value), kind
            case Ignored():
                _check_ignored(key, value, kind)
                self.ignored.append(key)
            case Refused() if not kind.is_off(value):
                raise ArgumentError(
                    f"{key} is not supported, and training without it would give other results. "
                    + kind.remedy
                )
            case Built() if value != {}:
                self._read_built(key, value, kind)
            case Mapping():
                self._read_section(f"{key}.", value, kind)

    def _read_built(self, key: str, section: object, kind: Built) -> None:
        outline: dict[str, Any] = {"type": TEXT, "params": {}, "legacy_fusion": Ignored()}
        members = dict(_members(f"{key}.", section, outline))
        if "type" not in members:
            raise ArgumentError(f'{key} has no "type". Add one, or remove the section.')
        outline["params"] = kind.schema_of(TEXT.checked(f"{key}.type", members["type"]))
        self._read_section(f"{key}.", members, outline)


def _members(prefix: str, section: object, schema: Schema) -> Iterator[tuple[str, object]]:
    """A null counts as not set, unless that would bring in a default such as clipping."""
    if not isinstance(section, Mapping):
        raise ArgumentError(
            f"{prefix[:-1]} is {reprlib.repr(section)}. Set it to an object, with keys such as "
            f'"{next(iter(schema))}".'
        )
    for name, value in section.items():
        if name not in schema and not is_comment(name):
            raise _unknown(prefix, name, schema)
        if name in schema and (value is not None or f"{prefix}{name}" in DEFAULTS):
            yield name, value


def _unknown(prefix: str, name: object, schema: Schema) -> ArgumentError:
    homes = [key for key, _ in _all_keys("", SCHEMA) if name in (key, key.rpartition(".")[2])]
    advice = f'The nearest right name is "{prefix}{nearest(name, schema)}".'
    if len(homes) == 1:
        section, _, last = homes[0].rpartition(".")
        place = f'inside "{section}"' if section else "at the top level"
        advice = f'"{last}" belongs {place}. {advice}'
    return ArgumentError(f'The configuration has the unknown key "{prefix}{name!s:.100}". {advice}')


def _is_harmless(name: str) -> bool:
    """Whether an unknown top-level key only tunes, and is no key that counts, misspelt."""
    kinds = {key.rpartition(".")[2]: kind for key, kind in _all_keys("", SCHEMA)}
    if is_comment(name) or name in kinds:
        return isinstance(kinds.get(name), Ignored)
    counting = [key for key, kind in kinds.items() if not isinstance(kind, Ignored)]
    name = name[:100]
    return bool(HARMLESS_WORDS.search(name)) and not difflib.get_close_matches(
        name, counting, 1, 0.8
    )


def _all_keys(prefix: str, schema: Schema) -> Iterator[tuple[str, object]]:
    for name, kind in schema.items():
        yield prefix + name, kind
        if isinstance(kind, Mapping):
            yield from _all_keys(f"{prefix}{name}.", kind)


def _check_ignored(key: str, value: object, kind: Ignored) -> None:
    # Hjson reads a mistyped `True` as text, with the keys that follow it on the line.
    if kind.takes_anything:
        if isinstance(value, str) and '":' in value:
            raise ArgumentError(f"{key} is {reprlib.repr(value)}. Put its value in quotes.")
    elif kind.keys:
        list(_members(f"{key}.", value, dict.fromkeys(kind.keys.split(), kind)))
    elif not (kind.takes_text or is_auto(value) or isinstance(value, int | float)):
        raise ArgumentError(f"{key} is {reprlib.repr(value)}. Set it to a number, true or false.")
