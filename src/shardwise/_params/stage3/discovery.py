"""Finds the units: modules whose parameters are all-gathered together, as FSDP's wrap policy."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import nn

from shardwise._errors import ArgumentError
from shardwise._torch.checkpoint import without_compile_wrappers
from shardwise._torch.compiler import wrapped_by

UnitChoice = Iterable[nn.Module | type[nn.Module] | str] | Callable[[nn.Module], bool]

# Below this many elements a module is not worth a collective of its own, unless it is a block.
_WORTH_A_UNIT = 1 << 16
_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


@dataclass
class UnitPlan:
    params: list[nn.Parameter]
    modules: list[nn.Module]  # those that keep it whole while they run; several if it is tied


def plan_units(model: nn.Module, choice: UnitChoice | None) -> list[UnitPlan]:
    """A parameter belongs to the innermost chosen module around it, or else to the model."""
    chosen = find_blocks(model) if choice is None else _resolve(model, choice)
    users: dict[nn.Parameter, dict[nn.Module, None]] = {}
    # A local function that called itself would hold the model until a garbage collection.
    pending = [(model, model)]
    while pending:
        module, unit = pending.pop()
        unit = module if module in chosen else unit
        for param in module.parameters(recurse=False):
            users.setdefault(param, {})[unit] = None
        pending += reversed([(child, unit) for child in module.children()])
    plans: dict[tuple[nn.Module, ...], UnitPlan] = {}
    for param, modules in users.items():
        plans.setdefault(tuple(modules), UnitPlan([], list(modules))).params.append(param)
    return list(plans.values())


def find_blocks(model: nn.Module) -> set[nn.Module]:
    names = {
        name for each in model.modules() for name in getattr(each, "_no_split_modules", None) or ()
    }
    total, chosen = _size(model), set()
    pending = [(model, False)]
    while pending:
        module, in_list = pending.pop()
        module = _unwrapped(module)
        size = _size(module)
        if type(module).__name__ in names and module is not _unwrapped(model):
            chosen.add(module)
            continue
        # The members of a list are blocks, except a large stage that holds a list of its own.
        is_stage = size > max(total // 3, 16 * _WORTH_A_UNIT) and _holds_blocks(module, names)
        if in_list and not is_stage and _can_run(module):
            chosen.add(module)
            continue
        own = sum(param.shape.numel() for param in module.parameters(recurse=False))
        if own >= min(_WORTH_A_UNIT, total / 8) and _can_run(module):
            chosen.add(module)
        pending += [(child, isinstance(module, _LISTS)) for child in module.children()]
    return chosen


def _size(module: nn.Module) -> int:
    return sum(param.shape.numel() for param in module.parameters())


def _holds_blocks(module: nn.Module, names: set[str]) -> bool:
    return any(
        isinstance(each, _LISTS) or type(each).__name__ in names for each in module.modules()
    )


def _can_run(module: nn.Module) -> bool:
    return type(_unwrapped(module)).forward is not nn.Module.forward


def _unwrapped(module: nn.Module) -> nn.Module:
    """What `torch.compile` was given, if it made this module."""
    wrapped = wrapped_by(module)
    return module if wrapped is None else _unwrapped(wrapped)


def _resolve(model: nn.Module, choice: UnitChoice) -> set[nn.Module]:
    modules = {
        without_compile_wrappers(f"{name}.")[:-1]: module
        for name, module in model.named_modules()
        if wrapped_by(module) is None
    }
    if isinstance(choice, type | str) or (isinstance(choice, nn.Module) and _can_run(choice)):
        choice = [choice]
    if isinstance(choice, Iterable):
        choices = list(choice)
    elif callable(choice):
        return _some({module for module in modules.values() if choice(module)}, choice)
    else:
        choices = [choice]

    def matches(wanted: object, name: str, module: nn.Module) -> bool:
        if isinstance(wanted, type):
            return isinstance(module, wanted)
        if isinstance(wanted, nn.Module):
            return _unwrapped(wanted) is module
        if isinstance(wanted, str):
            wanted = without_compile_wrappers(f"{wanted}.")[:-1]
        return wanted in (name, type(module).__name__)

    chosen: set[nn.Module] = set()
    for wanted in choices:
        chosen |= _some({m for name, m in modules.items() if matches(wanted, name, m)}, wanted)
    return chosen


def _some(modules: set[nn.Module], wanted: object) -> set[nn.Module]:
    if not modules:
        raise ArgumentError(
            f"units: {wanted!r} matches no module of the model. Pass modules, their classes, their "
            "names or class names, or a function that says whether a module is a unit."
        )
    return modules
