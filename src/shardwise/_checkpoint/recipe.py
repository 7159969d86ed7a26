"""Which entries of a state dict an export holds, under which names, and the files beside them.

A checkpoint's manifest keeps the recipe, so that exporting from disk needs no model.
"""

import copy
import functools
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from shardwise._checkpoint.conversion import NotARearrangement, Shape, Step, encode_steps, trace
from shardwise._checkpoint.model_state import ModelState
from shardwise._params.packed import format_of, is_part, parts_of
from shardwise._torch.checkpoint import as_if_never_compiled, without_compile_wrappers
from shardwise._torch.conversion import with_other_members
from shardwise._torch.tensors import map_inside

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
HEADER = "__metadata__"  # among the configurations: what each safetensors file states
TRANSFORMERS, DIFFUSERS, PEFT, TORCH = "transformers", "diffusers", "peft", "torch"
_FOLLOWED = "PreTrainedModel", "ModelMixin", "PeftModel"  # whose `save_pretrained` we reproduce
_QUANTISERS = "bitsandbytes", "torchao"

_traced: WeakKeyDictionary[nn.Module, tuple[object, dict[str, Any]]] = WeakKeyDictionary()
_FORMAT_1 = "this checkpoint does not record how transformers converts them"


@dataclass
class Recipe:
    names: dict[str, str]  # exported name, before any conversion: name in the model
    configurations: dict[str, dict[str, Any]] = field(default_factory=dict)  # file name: content
    never_cast: list[str] = field(default_factory=list)  # keys of `names`
    obstacle: str = ""  # why the model cannot be exported
    # Checkpoints of format 1 lack the rest.
    library: str = ""  # whose files these are
    conversion: dict[str, Any] = field(default_factory=dict)  # see `encode_steps`
    parameters: int = 0  # transformers states their number in its index
    caveat: str = ""  # to tell whoever exports it

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> "Recipe | None":
        """None unless the fields, which come from a file, make a recipe."""
        try:
            recipe = cls(**fields)
            texts = [*recipe.names.values(), *recipe.never_cast, recipe.obstacle, recipe.caveat]
            is_well_formed = all(isinstance(text, str) for text in texts) and all(
                name in (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG, HEADER)
                and isinstance(content, dict)
                for name, content in recipe.configurations.items()
            )
            is_well_formed &= recipe.library in ("", TRANSFORMERS, DIFFUSERS, PEFT, TORCH)
            is_well_formed &= type(recipe.parameters) is int and type(recipe.conversion) is dict
        except (TypeError, AttributeError):
            return None
        return recipe if is_well_formed else None

    @property
    def is_adapter(self) -> bool:
        return ADAPTER_CONFIG in self.configurations


class _Obstacle(Exception):
    """The message completes "The model cannot be exported:"."""


def recipe_for(state: ModelState) -> Recipe:
    """Never raises and never communicates: a checkpoint must not depend on other libraries."""
    try:
        recipe = _of_its_library(state, state.model)
        return replace(recipe, caveat=f"{recipe.caveat} {_own_way_to_save(state.model)}".strip())
    except _Obstacle as obstacle:
        return Recipe({}, obstacle=str(obstacle))
    except Exception as error:
        return Recipe(
            {}, obstacle=f"its configuration could not be worked out ({_one_line(error)})"
        )


def _of_its_library(state: ModelState, model: nn.Module) -> Recipe:
    if adapter := _active_adapter(model):
        return _adapter_alone(state, model, adapter)
    stored, names = state.entries(), {name: name for name in state.names}
    header: dict[str, str] = {}
    if wrapped := [name for name, weight in state.quantised.items() if not format_of(weight)]:
        names, header = _as_torchao_saves(state, wrapped[0])
    entries = {new: stored[old] for new, old in names.items()}
    recipe = recipe_of_weights(model, entries, state.tensors.values(), model)
    # Scales, and codes in a floating-point dtype, mean something only as they are.
    kept = [name for name, each in entries.items() if torch.is_tensor(each) and is_part(each)]
    kept += [name for name in state.others if name.rpartition(".")[0] in state.quantised]
    return replace(
        recipe,
        names={name: names[name] for name in recipe.names},
        configurations=recipe.configurations | ({HEADER: header} if header else {}),
        never_cast=[*recipe.never_cast, *kept],
    )


def _as_torchao_saves(state: ModelState, first: str) -> tuple[dict[str, str], dict[str, str]]:
    """The entries by their names in its files, and the header from which it puts them together."""
    config = _config(state.model)
    is_stated = getattr(config, "quantization_config", None) is not None
    if config is not None and hasattr(state.model, "from_pretrained") and not is_stated:
        raise _Obstacle(
            f"{first} is quantised, but from_pretrained() would not know that, since the model "
            "was loaded without a quantization_config"
        )
    stored = state.entries() | state.quantised
    try:
        from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

        stand_ins = {name: map_inside(_stand_in, stored[name]) for name in state.names}
        flat, header = flatten_tensor_state_dict(stand_ins)
        names = {name: name for name in state.names}
        for name, weight in state.quantised.items():
            layer, _, own = name.rpartition(".")
            names |= {f"{layer}._{own}_{end[1:]}": name + end for end in parts_of(weight)}
        return {name: names[name] for name in flat}, header
    except Exception as error:
        kind = type(state.quantised[first]).__name__
        raise _Obstacle(
            f"{first} is a {kind}, and torchao cannot put this model in safetensors files "
            f"({_one_line(error)})"
        ) from error


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def recipe_of_weights(
    model: nn.Module, entries: Mapping[str, Any], ties: Iterable[list[str]], origin: nn.Module
) -> Recipe:
    """`ties` are the names that share a tensor. The conversion is remembered for `origin`."""
    if is_instance(model, DIFFUSERS, "ModelMixin") and hasattr(model, "to_json_string"):
        return _of_diffusers(model, entries)
    if not (hasattr(model, "save_pretrained") and hasattr(_config(model), "to_json_string")):
        return Recipe({name: name for name in entries}, library=TORCH)
    recipe = _of_transformers(model, entries, ties)
    if is_instance(model, TRANSFORMERS, "PreTrainedModel"):
        return _with_conversion(recipe, origin, entries)
    return recipe


def _own_way_to_save(model: nn.Module) -> str:
    method = getattr(model, "save_pretrained", None)
    if method is None or getattr(method, "__qualname__", "").partition(".")[0] in _FOLLOWED:
        return ""
    return (
        f"{type(model).__name__} has a save_pretrained() of its own, and the export lacks what "
        "that adds or changes. To get it, call it inside `with shardwise.gathered(model):`."
    )


def _plain_names(names: dict[str, str]) -> dict[str, str]:
    return {without_compile_wrappers(a): without_compile_wrappers(b) for a, b in names.items()}


def _config(model: nn.Module) -> Any:
    return getattr(model, "config", None)


def is_instance(model: object, library: str, name: str) -> bool:
    """Without importing a library that the program does not use."""
    kinds = type(model).__mro__
    return any((k.__module__.partition(".")[0], k.__name__) == (library, name) for k in kinds)


def _of_diffusers(model: Any, names: Iterable[str]) -> Recipe:
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    return Recipe(
        {name: name for name in names},
        {CONFIG: json.loads(model.to_json_string())},
        [name for name in names if kept.intersection(name.split("."))],
        library=DIFFUSERS,
    )


def _of_transformers(model: Any, entries: Iterable[str], ties: Iterable[list[str]]) -> Recipe:
    names = {name: name for name in entries}
    find_ties = getattr(model, "get_expanded_tied_weights_keys", None)
    sources = _plain_names(find_ties(all_submodels=True) if find_ties else {})
    for tied in ties:
        for name in tied:  # left out only if `from_pretrained` will tie it to one that stays
            source = sources.get(name)
            if source != name and source in tied and source in names:
                del names[name]
    config = json.loads(model.config.to_json_string())
    config.pop("transformers_weights", None)  # names the file that the model came from
    configurations = {CONFIG: config | {"architectures": [type(model).__name__]}}
    if generation := copy.copy(getattr(model, "generation_config", None)):
        generation.compile_config = None  # cannot be read back from a file
        configurations[GENERATION_CONFIG] = json.loads(generation.to_json_string())
    patterns = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    never_cast = [name for name in names if any(re.search(each, name) for each in patterns)]
    return Recipe(names, configurations, never_cast, library=TRANSFORMERS)


def _with_conversion(recipe: Recipe, model: Any, entries: Mapping[str, Any]) -> Recipe:
    """Adds what `save_pretrained` does to a state dict. Only the shapes of `entries` are read."""
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    names = {name: name for name in recipe.names if name not in unsaved}
    tensors = {name: entries[name] for name in names if isinstance(entries[name], torch.Tensor)}
    recipe = replace(recipe, names=names, parameters=model.num_parameters())
    try:
        return replace(recipe, conversion=_conversion(model, tensors))
    except Exception as error:
        reason = str(error) if isinstance(error, NotARearrangement) else _one_line(error)
        return _unconverted(recipe, f"their conversion cannot be done in parts ({reason})")


def _conversion(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Remembered, since tracing a large mixture of experts would hold up every save for seconds."""
    from transformers.core_model_loading import revert_weight_conversion

    shapes = [(name, tuple(tensor.shape)) for name, tensor in tensors.items()]
    key = shapes, repr(getattr(model, "_weight_conversions", None))
    if model not in _traced or _traced[model][0] != key:
        plain = _without_quantiser(as_if_never_compiled(model))
        steps = trace(functools.partial(revert_weight_conversion, plain), tensors)
        if any(step.layout and is_part(tensors[name]) for step in steps for name in step.inputs):
            raise NotARearrangement("it would move the elements of packed weights")
        is_needed = steps != [Step((name,), (name,)) for name in tensors]
        _traced[model] = key, encode_steps(steps) if is_needed else {}
    return _traced[model][1]


def _without_quantiser(model: Any) -> Any:
    """transformers records how it packed the weights among its conversions, and cannot undo it."""
    conversions = getattr(model, "_weight_conversions", None)
    if not conversions or getattr(model, "quantization_method", None) not in _QUANTISERS:
        return model
    kept = []
    for each in map(copy.copy, conversions):
        each.quantization_operation = None
        kinds = [type(operation).__name__ for operation in getattr(each, "operations", ())]
        kept += [] if any(kind.endswith("Deserialize") for kind in kinds) else [each]
    twin = with_other_members(model, {}, {})
    vars(twin)["_weight_conversions"] = kept
    return twin


def _unconverted(recipe: Recipe, reason: str) -> Recipe:
    return replace(
        recipe,
        caveat=f"The weights keep the names and shapes of the model in memory, because {reason}. "
        "For the published layout, build the model from its configuration, pass them to its "
        "load_state_dict(), and call its save_pretrained().",
    )


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def _active_adapter(model: nn.Module) -> str | None:
    """None also once the adapters are merged and unloaded, which can leave their configuration."""
    if not isinstance(getattr(model, "peft_config", None), dict):
        return None
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

    if isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning:
        raise _Obstacle("PEFT computes a learned prompt when it saves one")
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    active = sorted({name for layer in layers for name in layer.active_adapters})
    if layers and len(active) != 1:
        raise _Obstacle(f"an export holds one adapter, and {len(active)} are active")
    return active[0] if active else None


def _adapter_alone(state: ModelState, model: Any, adapter: str) -> Recipe:
    """As `save_pretrained` of PEFT, plus whatever else sets the model apart from its base."""
    import peft

    config = copy.copy(model.peft_config[adapter])
    base = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    # On stand-ins, whatever PEFT computes cannot gather a weight.
    stand_ins = {
        name: _stand_in(value)
        for name, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, torch.Tensor)
    }
    origins = {id(stand_in): name for name, stand_in in stand_ins.items()}
    chosen = peft.get_peft_model_state_dict(model, stand_ins, adapter, save_embedding_layers=False)
    if not all(id(value) in origins for value in chosen.values()):
        raise _Obstacle("PEFT computes this kind of adapter's weights when it saves them")
    names = _plain_names({name: origins[id(value)] for name, value in chosen.items()})

    config.base_model_name_or_path = (
        config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    )
    covered, inactive = set(names.values()), set(model.peft_config) - {adapter}
    for tensor in _changed_in_base(base, config.base_model_name_or_path):
        tied = state.tensors.get(tensor, [])
        if covered.isdisjoint(tied):
            names |= {name: name for name in tied if inactive.isdisjoint(name.split("."))}

    config.inference_mode = True
    if config.task_type is None:  # for `AutoPeftModel`
        kind = type(base)
        config.auto_mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    content = json.loads(json.dumps(config.to_dict(), default=sorted))  # sets, in a fixed order
    prefix = "base_model.model." if model is base else ""
    names = {prefix + new: old for new, old in names.items()}
    return Recipe(names, {ADAPTER_CONFIG: content}, library=PEFT)


def _changed_in_base(base: Any, origin: str | None) -> Iterable[torch.Tensor]:
    """Trained weights, running statistics, and embeddings that may have been resized."""
    yield from (param for param in base.parameters() if param.requires_grad)
    for module in base.modules():
        if getattr(module, "track_running_stats", False):
            yield from module.buffers(recurse=False)
    if origin and hasattr(base, "get_input_embeddings") and _may_be_resized(_config(base), origin):
        for embedding in filter(None, (base.get_input_embeddings(), base.get_output_embeddings())):
            yield from embedding.parameters()


def _may_be_resized(config: Any, origin: str) -> bool:
    size = getattr(config.get_text_config(), "vocab_size", None)
    if size is None:
        return False
    try:
        original = type(config).from_pretrained(origin, local_files_only=True)
    except (OSError, ValueError):
        return True
    return bool(original.get_text_config().vocab_size != size)


def with_format_1_conversion(recipe: Recipe, shapes: Mapping[str, Shape]) -> Recipe:
    """Format 1 stored no conversion, so trace it on a meta model of the configured class."""
    if CONFIG not in recipe.configurations:
        return replace(recipe, library=PEFT if recipe.is_adapter else TORCH)
    recipe, config = replace(recipe, library=TRANSFORMERS), recipe.configurations[CONFIG]
    if '"auto_map"' in json.dumps(config):
        return _unconverted(recipe, f"{_FORMAT_1}, and its model may have code of its own")
    try:
        model = _without_weights(config)
        entries = model.state_dict()
    except Exception as error:
        return _unconverted(
            recipe, f"{_FORMAT_1}, and its model cannot be built ({_one_line(error)})"
        )
    if not all(n in entries and entries[n].shape == shapes.get(n) for n in recipe.names):
        return _unconverted(
            recipe, f"{_FORMAT_1}, and the installed {type(model).__name__} has others"
        )
    return _with_conversion(recipe, model, entries)


def _without_weights(config: dict[str, Any]) -> Any:
    import transformers

    [name] = config["architectures"]
    kind: Any = getattr(transformers, name)
    if not issubclass(kind, transformers.PreTrainedModel):
        raise TypeError(f"{name} is not a model")
    # The name of an attention's or an expert's implementation can be a repository of code.
    harmless = json.loads(
        json.dumps(config),
        object_hook=lambda values: {k: v for k, v in values.items() if "implementation" not in k},
    )
    with torch.device("meta"):
        return kind(kind.config_class.from_dict(harmless | {"attn_implementation": "eager"}))
