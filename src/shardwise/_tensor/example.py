"""Runs a model once on example inputs, and leaves no trace of that."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._errors import ArgumentError
from shardwise._tensor.randomness import same_random_state_after
from shardwise._torch.tensors import map_only

Call = tuple[tuple[Any, ...], dict[str, Any]]

# With the second, eval mode makes bitsandbytes repack its weights in place and round their scales.
_TURNED_OFF = "training", "support_avx512bf16_for_cpu"


def example_call(model: nn.Module, inputs: object) -> Call | None:
    """The user's inputs as arguments, or else those that the model describes."""
    if inputs is None:
        inputs = getattr(model, "example_input_array", None)
    if inputs is None:
        inputs = _from_configuration(model)
    if inputs is None:
        return None
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}


def _from_configuration(model: nn.Module) -> dict[str, Any] | None:
    """Hugging Face models name their main input, and their configuration gives its shape."""
    name, config = getattr(model, "main_input_name", None), getattr(model, "config", None)
    weight = next((param for param in model.parameters() if param.is_floating_point()), None)
    if weight is None or config is None:
        return None
    tokens = torch.ones(2, 3, dtype=torch.int64, device=weight.device)
    side = getattr(config, "image_size", None)
    if name == "input_ids":
        value = tokens
    elif name == "pixel_values" and side and hasattr(config, "num_channels"):
        sides = (side, side) if isinstance(side, int) else side
        value = weight.new_zeros(2, config.num_channels, *sides)
    else:
        return None
    return {name: value} | (
        {"decoder_input_ids": tokens} if getattr(config, "is_encoder_decoder", False) else {}
    )


def run_example(model: nn.Module, call: Call) -> None:
    modes = {
        (module, name): getattr(module, name)
        for module in model.modules()
        for name in _TURNED_OFF
        if hasattr(module, name)
    }
    try:
        for module, name in modes:
            setattr(module, name, False)
        with same_random_state_after():
            args, kwargs = map_only(Tensor, Tensor.clone, call)  # a model may edit its inputs
            model(*args, **kwargs)
    except Exception as error:
        raise ArgumentError(
            f"The model raised {type(error).__name__} on its example inputs: {error}\nPass "
            "example_inputs= that it accepts: a tensor, a tuple of arguments or a dict of keywords."
        ) from error
    finally:
        for (module, name), value in modes.items():
            setattr(module, name, value)
