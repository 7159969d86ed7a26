"""Finds a model's output layer by what the model says, or else by the shapes of its weights."""

from typing import NamedTuple

from torch import Tensor, nn

from shardwise._torch.tensors import own_parameters


class OutputLayer(NamedTuple):
    modules: list[nn.Module]  # a product inside them with `classes` columns gives logits
    classes: int
    weight: Tensor


def find_output_layers(model: nn.Module) -> list[OutputLayer]:
    """A wrong guess costs time and never changes a result."""
    if declared := _declared(model):
        return declared
    tables = [each.weight for each in model.modules() if isinstance(each, nn.Embedding)]
    linears = _outside_blocks(model)
    vocabulary = max(tables, key=len, default=None)
    if vocabulary is None:
        return [_with_adapters(model, linears[-1].weight)] if linears else []
    if exact := [each for each in linears if each.out_features == len(vocabulary)]:
        return [_with_adapters(model, exact[-1].weight)]
    linears = [each for each in linears if each.out_features != vocabulary.shape[1]]
    wide = [each for each in linears if each.out_features > len(vocabulary)]  # a padded one
    last = [_with_adapters(model, (wide or linears)[-1].weight)] if linears else []
    # The model may multiply by its embedding, or by a bare parameter, with no module around that.
    return [*last, OutputLayer([model], len(vocabulary), vocabulary)]


def _declared(model: nn.Module) -> list[OutputLayer]:
    """By the convention of transformers, in the model or in each model that it wraps."""
    getter = getattr(model, "get_output_embeddings", None)
    layer = getter() if callable(getter) else None
    if isinstance(layer, nn.Module):
        weight = getattr(layer, "weight", None)
        if isinstance(weight, Tensor) and weight.dim() == 2:
            classes = getattr(layer, "out_features", len(weight))
            return [OutputLayer([layer], classes, weight)]
    return [found for child in model.children() for found in _declared(child)]


def _outside_blocks(module: nn.Module) -> list[nn.Linear]:
    """Linear layers, without those that feed a sibling and those inside a list's members."""
    found: list[nn.Linear] = []
    children = list(module.children())
    for at, child in enumerate(children):
        if isinstance(child, nn.Linear):
            later = (each for each in children[at + 1 :] if isinstance(each, nn.Linear))
            if not any(each.in_features == child.out_features for each in later):
                found.append(child)
        elif not isinstance(module, nn.ModuleList):
            found += _outside_blocks(child)
    return [module] if isinstance(module, nn.Linear) else found


def _with_adapters(model: nn.Module, weight: Tensor) -> OutputLayer:
    """The linear layers with as many outputs, and the modules that add to them, as LoRA's do."""
    classes = len(weight)
    layers: list[nn.Module] = [m for m in _outside_blocks(model) if m.out_features == classes]
    weight = max((each.weight for each in layers), key=Tensor.numel)  # type: ignore[assignment,arg-type]
    for module in model.modules():
        has_factor = any(p.dim() == 2 and classes in p.shape for p in own_parameters(module))
        if has_factor and any(child in layers for child in module.children()):
            layers.append(module)
    return OutputLayer(layers, classes, weight)
