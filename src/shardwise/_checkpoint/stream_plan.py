"""What `stream_weights` yields and in which batches, worked out without communication."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from shardwise._checkpoint.conversion import Step
from shardwise._checkpoint.export_plan import steps_of
from shardwise._checkpoint.merging import Unadapted, base_of, has_adapters
from shardwise._checkpoint.model_state import ModelState
from shardwise._checkpoint.recipe import recipe_for, recipe_of_weights
from shardwise._errors import ShardwiseError
from shardwise._log import warn_once
from shardwise._params.packed import FOUR_BIT, dense_shape, format_of
from shardwise._params.reading import sparams_of
from shardwise._params.stage3.discovery import plan_units
from shardwise._params.stage3.unit import unit_of

_NOTES = ".SCB", ".weight_format"  # what bitsandbytes lists beside an 8-bit weight


@dataclass(eq=False)
class Source:
    """How to get one entry of the plain model's state dict."""

    tensor: Tensor
    layer: nn.Module | None = None  # whose adapters are merged into it
    attribute: str = ""  # of that layer's base
    is_transposed: bool = False  # a `Conv1D` has become a quantised `Linear`
    may_cast: bool = True

    @property
    def reads(self) -> list[Tensor]:
        return [self.tensor] if self.layer is None else [*self.layer.parameters()]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(dense_shape(self.tensor))[:: -1 if self.is_transposed else 1]


@dataclass
class Batch:
    """The steps that need the same units."""

    units: frozenset[object]
    steps: list[tuple[Step, list[Source]]] = field(default_factory=list)

    @property
    def reads(self) -> list[Tensor]:
        return [t for _, sources in self.steps for source in sources for t in source.reads]


def plan_batches(model: nn.Module, merge_adapters: bool) -> list[Batch]:
    steps = _of_base(model, merge_adapters)
    if not merge_adapters and has_adapters(model):
        steps += _of_adapter(model)
    # Below stage 3, the units that it would have had.
    blocks = {param: i for i, plan in enumerate(plan_units(model, None)) for param in plan.params}

    def unit(tensor: Tensor) -> object:
        sparams = sparams_of(tensor)
        own = unit_of(sparams[0].param) if sparams else None
        return own if own and not own.from_construction else blocks.get(tensor)  # type: ignore[call-overload]

    batches: dict[frozenset[object], Batch] = {}
    for step, sources in steps:
        units = frozenset(unit(t) for source in sources for t in source.reads) - {None}
        batches.setdefault(units, Batch(units)).steps.append((step, sources))
    return list(batches.values())


def _of_base(model: nn.Module, merge: bool) -> list[tuple[Step, list[Source]]]:
    plain = Unadapted(model, merge)
    state = ModelState(plain.model)
    state.require_values()
    entries = state.entries() | state.quantised
    notes = {name.rpartition(".")[0] + end for name in state.quantised for end in _NOTES}
    sources = {
        name: Source(entries[name], *plain.layer_around(name))
        for name in state.names
        if isinstance(entries[name], Tensor) and name not in notes and not _is_scale(name, state)
    }
    for name in state.quantised:
        origin = getattr(plain.model.get_submodule(name.rpartition(".")[0]), "source_cls", None)
        sources[name].is_transposed = getattr(origin, "__name__", "") == "Conv1D"
    ties = [_still_tied(names, sources) for names in state.tensors.values() if len(names) > 1]
    shapes = {name: source.shape for name, source in sources.items()}
    stand_ins = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    recipe = recipe_of_weights(plain.model, stand_ins, ties, base_of(model))
    if recipe.caveat:
        warn_once(recipe.caveat)
    for name in recipe.never_cast:
        sources[name].may_cast = False
    steps = steps_of(recipe, {name: shapes[name] for name in recipe.names})
    order = {name: place for place, name in enumerate(sources)}
    steps.sort(key=lambda step: order[step.inputs[0]])
    return [(step, [sources[name] for name in step.inputs]) for step in steps]


def _is_scale(name: str, state: ModelState) -> bool:
    """bitsandbytes lists those of a 4-bit weight under the weight's name."""
    weights = (state.quantised.get(name.rsplit(".", depth)[0]) for depth in (1, 2))
    found = any(each is not None and format_of(each) == FOUR_BIT for each in weights)
    return found and name not in state.quantised


def _still_tied(names: list[str], sources: dict[str, Source]) -> list[str]:
    tied = [name for name in names if name in sources]
    if len({frozenset(map(id, sources[name].reads)) for name in tied}) <= 1:
        return tied
    warn_once(
        f"{' and '.join(tied)} are tied, and differ once the adapters are merged. Load the stream "
        "into a model in which they are not tied."
    )
    return []


def _of_adapter(model: nn.Module) -> list[tuple[Step, list[Source]]]:
    """Under the names of its file."""
    state = ModelState(model)
    recipe, entries = recipe_for(state), state.entries()
    if not recipe.is_adapter:
        reason = recipe.obstacle or "it is not the PEFT model itself"
        raise ShardwiseError(
            f"The model's adapter cannot be streamed on its own: {reason}. Change that, or leave "
            "out merge_adapters=False."
        )
    return [(Step((old,), (new,)), [Source(entries[old])]) for new, old in recipe.names.items()]
