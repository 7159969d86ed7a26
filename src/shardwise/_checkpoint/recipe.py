"""Which tensors an export holds, under which names, and the configuration files beside them.

A checkpoint's manifest keeps the recipe, so that exporting from disk needs no model.
"""

import copy
import json
from dataclasses import dataclass
from typing import Any

from shardwise._checkpoint.model_state import ModelState

_CONFIGURATIONS = ("config.json", "generation_config.json", "adapter_config.json")


@dataclass
class Recipe:
    names: dict[str, str]  # exported name: name in the model
    configurations: dict[str, dict[str, Any]]  # file name: content

    @property
    def is_adapter(self) -> bool:
        return "adapter_config.json" in self.configurations

    def is_well_formed(self) -> bool:
        return (
            isinstance(self.names, dict)
            and all(isinstance(name, str) for name in self.names.values())
            and isinstance(self.configurations, dict)
            and all(
                name in _CONFIGURATIONS and isinstance(content, dict)
                for name, content in self.configurations.items()
            )
        )


def recipe_for(state: ModelState) -> Recipe:
    model: Any = state.model
    names = {name: name for tied in state.tensors.values() for name in tied}
    if isinstance(getattr(model, "peft_config", None), dict) and model.peft_config:
        return _adapters_alone(state)
    config = getattr(model, "config", None)
    if config is None or not hasattr(config, "to_json_string"):
        return Recipe(names, {})
    # `from_pretrained` ties these again by itself.
    tied_again = getattr(model, "all_tied_weights_keys", None) or ()
    for tied in state.tensors.values():
        for name in [each for each in tied if each in tied_again][: len(tied) - 1]:
            del names[name]
    kind = type(getattr(model, "_orig_mod", model))
    configurations = {
        "config.json": json.loads(config.to_json_string()) | {"architectures": [kind.__name__]}
    }
    if generation := getattr(model, "generation_config", None):
        configurations["generation_config.json"] = json.loads(generation.to_json_string())
    return Recipe(names, configurations)


def _adapters_alone(state: ModelState) -> Recipe:
    """As PEFT's own `save_pretrained`, for the active adapter."""
    import peft

    model: Any = state.model
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    by_name = {name: tensor for tensor, tied in state.tensors.items() for name in tied}
    chosen = peft.get_peft_model_state_dict(model, by_name, active[0], save_embedding_layers=False)
    prefix = "" if isinstance(model, peft.PeftModel) else "base_model.model."
    names = {
        prefix + name: state.tensors[tensor][0]
        for name, tensor in chosen.items()
        if tensor in state.tensors
    }
    config = copy.copy(model.peft_config[active[0]])
    config.inference_mode = True
    content = json.dumps(
        config.to_dict(),
        default=lambda value: sorted(value) if isinstance(value, set) else str(value),
    )
    # Some kinds of adapter compute what they save, and only PEFT can export those.
    return Recipe(
        names if len(names) == len(chosen) else {}, {"adapter_config.json": json.loads(content)}
    )
