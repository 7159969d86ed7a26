"""What each file of an export holds, and in which order, worked out from shapes alone."""

import functools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._checkpoint.conversion import Step, decode_steps
from shardwise._checkpoint.recipe import (
    CONFIG,
    DIFFUSERS,
    HEADER,
    PEFT,
    TORCH,
    TRANSFORMERS,
    Recipe,
)
from shardwise._errors import ArgumentError, CheckpointError

DTYPE_CODES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8",
    torch.bool: "BOOL",
}  # fmt: skip
DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}
STEMS = {
    TRANSFORMERS: "model",
    DIFFUSERS: "diffusion_pytorch_model",
    PEFT: "adapter_model",
    TORCH: "model",
}


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Task(NamedTuple):
    """The outputs of one conversion step that go into one file."""

    file: str
    step: Step  # whose inputs have the model's names
    specs: dict[str, Spec]
    dtype: torch.dtype

    def tensors(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        named = zip(self.step.inputs, inputs, strict=True)
        made = [_cast(name, value.detach(), self.dtype).cpu() for name, value in named]
        if self.step.layout:
            made = self.step.layout.apply(made)
        outputs = dict(zip(self.step.outputs, made, strict=True))
        return [outputs[name] for name in self.specs]


class _Block(NamedTuple):
    """Outputs that are views of one buffer. The libraries keep them in one file."""

    step: Step
    specs: dict[str, Spec]
    dtype: torch.dtype
    nbytes: int


class UnfitConversion(CheckpointError):
    pass


class ExportPlan:
    def __init__(
        self, recipe: Recipe, specs: Mapping[str, Spec], dtype: torch.dtype | None, file_bytes: int
    ) -> None:
        """`specs` describes the entries that are tensors, by the model's names."""
        require_dtype(dtype)
        if recipe.obstacle:
            raise CheckpointError(
                f"The model cannot be exported: {recipe.obstacle}. Change that, or call its "
                "save_pretrained() inside `with shardwise.gathered(model):`."
            )
        self.recipe, self.stem = recipe, STEMS[recipe.library]
        self._specs = _cast_specs(recipe, specs, dtype)
        shards = _shards(list(self._blocks()), file_bytes)
        self._total_bytes = sum(block.nbytes for shard in shards for block in shard)
        self._is_sharded = len(shards) > 1
        places = {name: place for place, name in enumerate(recipe.names.values())}
        self.files: dict[str, list[Task]] = {}
        for number, shard in enumerate(shards, start=1):
            suffix = f"-{number:05}-of-{len(shards):05}" if self._is_sharded else ""
            file = f"{self.stem}{suffix}.safetensors"
            tasks: dict[str, Task] = {}
            for step, made, kind, _ in shard:
                tasks.setdefault(step.outputs[0], Task(file, step, {}, kind)).specs.update(made)
            self.files[file] = sorted(
                tasks.values(), key=lambda task: (-task.dtype.itemsize, places[task.step.inputs[0]])
            )

    def passes(self) -> list[list[Task]]:
        """All tasks in the order of writing. Each list goes through the model once, forwards."""
        return [
            list(run)
            for tasks in self.files.values()
            for _, run in groupby(tasks, lambda task: task.dtype.itemsize)
        ]

    def _blocks(self) -> Iterator[_Block]:
        for step in steps_of(self.recipe, {name: s.shape for name, s in self._specs.items()}):
            inputs = [self._specs[name] for name in step.inputs]
            dtype = functools.reduce(torch.promote_types, {spec.dtype for spec in inputs})
            step = step._replace(inputs=tuple(self.recipe.names[name] for name in step.inputs))
            if step.layout is None:
                yield _Block(step, {step.outputs[0]: inputs[0]}, dtype, inputs[0].nbytes)
                continue
            shapes = step.layout.buffer_shapes([spec.shape for spec in inputs])
            blocks: dict[int, _Block] = {}
            for name, view in zip(step.outputs, step.layout.outputs, strict=True):
                block = _Block(step, {}, dtype, math.prod(shapes[view.buffer]) * dtype.itemsize)
                blocks.setdefault(view.buffer, block).specs[name] = Spec(view.shape, dtype)
            yield from blocks.values()

    def configurations(self) -> dict[str, bytes]:
        documents = {n: each for n, each in self.recipe.configurations.items() if n != HEADER}
        is_stated = self.recipe.library == TRANSFORMERS and CONFIG in documents
        if is_stated and (dtype := self._loading_dtype()):
            documents[CONFIG] = _with_dtype(documents[CONFIG], dtype) | {"dtype": dtype}
        return {file: _json(content) for file, content in documents.items()}

    def index(self) -> bytes | None:
        """A plain module has no loader that knows where to look, so it always gets one."""
        if not self._is_sharded and self.recipe.library != TORCH:
            return None
        facts = {"total_size": self._total_bytes}
        if self.recipe.parameters:
            facts["total_parameters"] = self.recipe.parameters
        tasks = [task for each in self.files.values() for task in each]
        files = {name: task.file for task in tasks for name in task.specs}
        return _json({"metadata": facts, "weight_map": files})

    def _loading_dtype(self) -> str | None:
        """`from_pretrained` casts to it, so it is the widest. Statistics and norms do not count."""
        specs = [spec for name, spec in self._specs.items() if name not in self.recipe.never_cast]
        floats = [spec for spec in specs if spec.dtype in DTYPES.values()]
        matrices = [spec for spec in floats if len(spec.shape) > 1]
        dtypes = {spec.dtype for spec in matrices or floats}
        if len(dtypes) > 1:
            return "float64" if torch.float64 in dtypes else "float32"
        return str(dtypes.pop()).removeprefix("torch.") if dtypes else None


def require_dtype(dtype: object) -> None:
    if dtype is not None and dtype not in DTYPES.values():
        choices = ", ".join(map(str, DTYPES.values()))
        raise ArgumentError(f"dtype must be None or one of {choices}, not {dtype!r}.")


def steps_of(recipe: Recipe, shapes: Mapping[str, tuple[int, ...]]) -> list[Step]:
    if not recipe.conversion:
        return [Step((name,), (name,)) for name in shapes]
    if (steps := decode_steps(recipe.conversion, shapes)) is None:
        raise UnfitConversion("The recorded conversion does not fit the model's weights.")
    return steps


def _cast_specs(
    recipe: Recipe, specs: Mapping[str, Spec], dtype: torch.dtype | None
) -> dict[str, Spec]:
    cast, never_cast = {}, set(recipe.never_cast)
    for exported, name in recipe.names.items():
        if name in specs:
            shape, own = specs[name]
            if own not in DTYPE_CODES:
                raise CheckpointError(f"safetensors cannot hold {name}, of {own}. Cast it.")
            # An 8-bit float means something only with its scale, so it stays as it is.
            is_cast = own in DTYPES.values() and exported not in never_cast
            cast[exported] = Spec(shape, dtype if dtype and is_cast else own)
    if not cast:
        raise CheckpointError(
            "There are no weights to export. Pass a module that has parameters, or a "
            'checkpoint that holds its state dict under the key "model".'
        )
    return cast


def _shards(blocks: list[_Block], capacity: int) -> list[list[_Block]]:
    """As huggingface_hub cuts them: an oversized block goes ahead of the file being filled."""
    shards: list[list[_Block]] = [[]]
    room = capacity
    for block in blocks:
        if block.nbytes > capacity:
            shards.insert(-1, [block])
            continue
        if block.nbytes > room:
            shards.append([])
            room = capacity
        shards[-1].append(block)
        room -= block.nbytes
    return [shard for shard in shards if shard]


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
    """The submodels of a composite model have configurations of their own."""
    nested = {
        key: _with_dtype(sub, dtype)
        for key, sub in config.items()
        if isinstance(sub, dict) and "model_type" in sub
    }
    return config | nested | ({"dtype": dtype} if config.get("dtype") else {})


def _json(content: object) -> bytes:
    return f"{json.dumps(content, indent=2, sort_keys=True)}\n".encode()
