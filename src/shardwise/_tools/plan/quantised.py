"""Quantised weights. The traced model has a dense one in the place of each, and notes its parts."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._params import packed

_PARTS = "_shardwise_planned_parts"
_BLOCK, _NESTED_BLOCK = 64, 256  # bitsandbytes' values to a scale, and scales to one of theirs

Parts = list[nn.Parameter]


def parts(param: Tensor) -> Parts:
    """The codes and scales that it is stored in, without values. Empty for an ordinary weight."""
    if packed.is_quantised(param):
        return [_part(each.shape.numel(), each.dtype) for each in packed.parts_of(param).values()]
    return vars(param).get(_PARTS, [])  # type: ignore[no-any-return]


def _part(numel: int, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(numel, dtype=dtype, device="meta"), requires_grad=False)


def stand_in(shape: torch.Size, dtype: torch.dtype, stored: Parts) -> nn.Parameter:
    dense = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)
    vars(dense)[_PARTS] = stored
    return dense


def stored_bytes(param: Tensor) -> int:
    return sum(each.nbytes for each in parts(param)) or param.shape.numel() * param.itemsize


def library_state(model: nn.Module) -> Iterator[object]:
    """What bitsandbytes keeps on its layers. It holds values, and so must not be copied."""
    for module in filter(_is_of_bitsandbytes, model.modules()):
        yield from (vars(module).get(name) for name in ("state", "quant_state"))


def use_dense_layers(model: nn.Module, twin: nn.Module) -> None:
    for module, copy in zip(model.modules(), twin.modules(), strict=True):
        if _is_of_bitsandbytes(module):
            bases = type(module).__mro__
            copy.__class__ = next(kind for kind in bases if kind.__module__.startswith("torch."))


def _is_of_bitsandbytes(module: nn.Module) -> bool:
    return any(map(packed.format_of, module.parameters(recurse=False)))


def settings_to_apply(model: nn.Module) -> dict[str, Any] | None:
    """What a configuration asks for, if the model's weights have not been quantised by it."""
    settings = getattr(getattr(model, "config", None), "quantization_config", None)
    if not settings or any(map(parts, model.parameters())):
        return None
    return settings if isinstance(settings, dict) else settings.to_dict()


def apply(twin: nn.Module, settings: dict[str, Any]) -> None:
    """As transformers would on loading. A method that is not known here changes nothing."""
    if (parts_for := _method(settings)) is None:
        return
    named = settings.get("llm_int8_skip_modules") or settings.get("modules_to_not_convert")
    head = getattr(twin, "get_output_embeddings", lambda: None)()
    tables = {each.weight for each in twin.modules() if isinstance(each, nn.Embedding)}
    for name, module in twin.named_modules():
        is_linear = type(module) is nn.Linear or type(module).__name__ == "Conv1D"
        is_skipped = any(f".{each}." in f".{name}." for each in named) if named else module is head
        weight: Any = getattr(module, "weight", None)
        if is_linear and not is_skipped and "lora_" not in name and weight not in tables:
            shape = weight.shape if isinstance(module, nn.Linear) else weight.shape[::-1]
            stored = [_part(*each) for each in parts_for(*shape)]
            module.weight = stand_in(weight.shape, weight.dtype, stored)
            module.requires_grad_(False)


_Sizes = list[tuple[int, torch.dtype]]


def _method(settings: dict[str, Any]) -> Callable[[int, int], _Sizes] | None:
    if settings.get("load_in_4bit"):
        return functools.partial(_four_bit, bool(settings.get("bnb_4bit_use_double_quant")))
    if settings.get("load_in_8bit"):
        return lambda rows, columns: [(rows * columns, torch.int8), (rows, torch.float32)]
    if settings.get("quant_method") != "torchao":
        return None
    try:
        config = importlib.import_module("transformers").TorchAoConfig.from_dict(settings)
        method = functools.cache(functools.partial(_torchao, config.get_apply_tensor_subclass()))
        return method if method(256, 256) else None
    except Exception:  # the library is missing, or this format needs values or a GPU
        return None


def _four_bit(is_nested: bool, rows: int, columns: int) -> _Sizes:
    blocks = -(-rows * columns // _BLOCK)
    nested = [(blocks, torch.uint8), (-(-blocks // _NESTED_BLOCK), torch.float32)]
    return [
        (-(-rows * columns // 2), torch.uint8),
        *(nested if is_nested else [(blocks, torch.float32)]),
    ]


def _torchao(config: object, rows: int, columns: int) -> _Sizes:
    layer = nn.Linear(columns, rows, bias=False, device="meta", dtype=torch.bfloat16)
    if hasattr(config, "set_inductor_config"):  # it would change the whole process
        config.set_inductor_config = False
    importlib.import_module("torchao.quantization").quantize_(layer, config)
    found = packed.parts_of(layer.weight).values()
    return [(each.numel(), each.dtype) for each in found] or [(rows * columns, torch.bfloat16)]
