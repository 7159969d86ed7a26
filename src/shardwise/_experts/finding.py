"""Finds a model's experts, or resolves those that the user names."""

import fnmatch
import functools
import inspect
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList, type_before_parametrizations

from shardwise._errors import ArgumentError

One = nn.Module | nn.Parameter | type[nn.Module] | str
ExpertChoice = One | Iterable[One]

_LISTS = (nn.ModuleList, nn.ModuleDict)
_CHOICES = re.compile(r"(?i)expert|rout|top_?k|ind(ex|ices)|idx|ids$")  # an argument's name
_OTHER_INDICES = re.compile(r"(?i)pos(ition)?_|input|layer|patch|cache|type_")
_HOW = (
    "Pass experts=: an nn.ModuleList of experts, or a module or parameters whose first dimension "
    "counts the experts; or their classes, names or patterns of names. Experts that are flattened "
    "into one matrix, or stored in another way, cannot be divided: stack them as (experts, rows, "
    "columns), or leave out expert_parallel(), and stage 3 shards them."
)


@dataclass
class Found:
    """One layer's experts."""

    name: str
    size: int
    stacked: list[nn.Parameter] = field(default_factory=list)
    listed: list[tuple[nn.Module, list[nn.Parameter]]] = field(default_factory=list)
    module: nn.Module | None = None  # that may be called with tokens and the router's choices
    loops: list[nn.Module] = field(default_factory=list)  # that may use experts one at a time

    @property
    def params(self) -> list[nn.Parameter]:
        return [*self.stacked, *(param for _, params in self.listed for param in params)]


def find_experts(model: nn.Module, choice: ExpertChoice | None) -> list[Found]:
    names = {module: name for name, module in model.named_modules()}
    if choice is None:
        chosen: list[nn.Module | nn.Parameter] = [*filter(holds_experts, names)]
        if not chosen:
            raise ArgumentError(
                f"{type(model).__name__} has no module that stacks or lists experts, and either "
                f"is called with the router's choices or has their number as `num_experts`. {_HOW}"
            )
    else:
        chosen = _resolve(model, choice)
    modules = _outermost(each for each in chosen if isinstance(each, nn.Module))
    found = [_in_module(model, module, names[module]) for module in modules]
    inside = {param for module in modules for param in module.parameters()}
    for name, param in model.named_parameters():
        if param not in inside and any(param is each for each in chosen):
            if not param.dim():
                raise ArgumentError(f"experts: {name} has no dimension to count experts. {_HOW}")
            owners = [m for m in names if any(param is p for p in m.parameters(recurse=False))]
            loops = [loop for owner in owners for loop in _running(model, owner)]
            found.append(Found(name, len(param), [param], loops=loops))
    return found


def holds_experts(module: nn.Module) -> bool:
    """Whether `expert_parallel` takes it without being told."""
    return _stacks_experts(module) or _flattens_experts(module) or _counts_experts(module)


def is_transformers(module: nn.Module) -> bool:
    """Whether it is one of that library's layers of experts, which compute each slot by itself."""
    kind: Any = type_before_parametrizations(module)
    if not (all(map(_is_written_in_transformers, (kind, kind.forward))) and _takes_choices(module)):
        return False
    name = getattr(vars(module).get("config"), "_experts_implementation", None)
    known = getattr(sys.modules.get("transformers.integrations.moe"), "ALL_EXPERTS_FUNCTIONS", {})
    return name not in known or _is_written_in_transformers(known[name])


def _is_written_in_transformers(code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith("transformers.")


def _takes_choices(module: nn.Module) -> bool:
    """Whether it is called as transformers' experts are."""
    return _names_choices(type(module).forward)


@functools.lru_cache(maxsize=64)
def _names_choices(forward: Callable[..., object]) -> bool:
    arguments = list(inspect.signature(forward).parameters.values())[1:]
    plain = [each.name for each in arguments if each.kind is each.POSITIONAL_OR_KEYWORD]
    return len(plain) == 3 and any(
        _CHOICES.search(n) and not _OTHER_INDICES.search(n) for n in plain[1:]
    )


def _stacks_experts(module: nn.Module) -> bool:
    own = list(module.parameters(recurse=False))
    if len({param.shape[:1] for param in own}) != 1 or not any(p.dim() == 3 for p in own):
        return False
    # A class token or a table of positions also has three dimensions.
    is_counted = vars(module).get("num_experts") == len(own[0])
    may_be_uncounted = len(own[0]) > 1 and not _is_written_in_transformers(type(module))
    return (is_counted or may_be_uncounted) and _takes_choices(module)


def _flattens_experts(module: nn.Module) -> bool:
    """Each expert is a run of rows, as in DBRX. No trial could check that of other code."""
    if type(number := vars(module).get("num_experts")) is not int or not is_transformers(module):
        return False
    if any(isinstance(each, (nn.Linear, *_LISTS)) for each in module.modules()):
        return False
    fits = [param.dim() == 2 and len(param) % number == 0 for param in module.parameters()]
    return bool(fits) and all(fits)


def _counts_experts(module: nn.Module) -> bool:
    """Whether it holds `num_experts` of them and nothing else, however it is called."""
    if type(number := vars(module).get("num_experts")) is not int:
        return False
    if isinstance(module, _LISTS):
        return len(_members(module)) == number
    shapes = [param.shape for param in module.parameters()]
    has_matrices = any(param.dim() == 3 for param in module.parameters(recurse=False))
    return has_matrices and all(len(shape) > 1 and shape[0] == number for shape in shapes)


def _members(listing: nn.Module) -> list[nn.Module]:
    """One without weights, such as an identity, runs where it is called."""
    return [each for each in listing.children() if next(each.parameters(), None) is not None]


def _in_module(model: nn.Module, module: nn.Module, name: str) -> Found:
    if _flattens_experts(module):
        return Found(name, vars(module)["num_experts"], list(module.parameters()), module=module)
    own = list(module.parameters(recurse=False))
    own += [
        p for m in module.modules() if isinstance(m, ParametrizationList) for p in m.parameters()
    ]
    lists = [each for each in (module, *module.children()) if isinstance(each, _LISTS)]
    if matrices := [param for param in own if param.dim() >= 3]:
        size = len(matrices[0])
        if _stacks_experts(module):  # such as a norm with a weight for each expert
            own += [param for param in module.parameters() if param.dim() > 1]
        stacked = [param for param in dict.fromkeys(own) if param.shape[:1] == (size,)]
        is_known = _stacks_experts(module) and is_transformers(module)
        loops = [] if is_known else _callers(model, module)
        return Found(name, size, stacked, module=module if _runs(module) else None, loops=loops)
    if not lists or not (experts := _members(max(lists, key=len))):
        raise ArgumentError(
            f"experts: {name or 'the model'} neither lists experts nor stacks their weights. {_HOW}"
        )
    listing = max(lists, key=len)
    # What experts share with each other or with the rest of the model stays on every rank.
    holders = Counter(param for expert in experts for param in expert.parameters())
    outside = set(_parameters_beside(model, listing))
    alone = {p for p, count in holders.items() if p.dim() and count == 1 and p not in outside}
    listed = [(each, [p for p in each.parameters() if p in alone]) for each in experts]
    return Found(name, len(experts), listed=listed, loops=_running(model, listing))


def _parameters_beside(module: nn.Module, excluded: nn.Module) -> Iterable[nn.Parameter]:
    if module is not excluded:
        yield from module.parameters(recurse=False)
        for child in module.children():
            yield from _parameters_beside(child, excluded)


def _runs(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _parents(model: nn.Module, module: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if any(module is c for c in each.children())]


def _running(model: nn.Module, module: nn.Module) -> list[nn.Module]:
    """The module, or if it has no `forward`, the nearest around it that have."""
    if _runs(module):
        return [module]
    if not (found := [m for each in _parents(model, module) for m in _running(model, each)]):
        raise ArgumentError(
            "No module around these experts has a `forward`. Pass the model that calls them."
        )
    return found


def _callers(model: nn.Module, module: nn.Module) -> list[nn.Module]:
    """Where a loop over the module's experts may be: in its parents, unless it has the router."""
    takes = len(inspect.signature(type(module).forward).parameters) - 1
    parents = [] if _runs(module) and takes < 2 else _parents(model, module)
    return [each for parent in parents or [module] for each in _running(model, parent)]


def _outermost(modules: Iterable[nn.Module]) -> list[nn.Module]:
    listed = list(dict.fromkeys(modules))
    inner = {each for module in listed for each in module.modules() if each is not module}
    return [module for module in listed if module not in inner]


def by_name(model: nn.Module, choice: ExpertChoice) -> list[One]:
    """The same choice for a copy of the model."""
    names = {id(each): n for n, each in (*model.named_modules(), *model.named_parameters())}
    return [names.get(id(each), each) for each in _listed(choice)]


def _listed(choice: ExpertChoice) -> list[Any]:
    is_one = isinstance(choice, nn.Module | nn.Parameter | type | str)
    return list(choice) if isinstance(choice, Iterable) and not is_one else [choice]


def _resolve(model: nn.Module, choice: ExpertChoice) -> list[nn.Module | nn.Parameter]:
    choices = _listed(choice)
    named: list[tuple[str, nn.Module | nn.Parameter]] = [*model.named_modules()]
    named += model.named_parameters()

    def matches(wanted: object, name: str, item: object) -> bool:
        if isinstance(wanted, str):
            patterns = wanted, f"*.{wanted}"
            is_named = any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
            return is_named or wanted == type(item).__name__
        return isinstance(item, wanted) if isinstance(wanted, type) else item is wanted

    for wanted in choices or [choice]:
        if not any(matches(wanted, name, item) for name, item in named):
            what = f"this {type(wanted).__name__}" if hasattr(wanted, "requires_grad_") else wanted
            raise ArgumentError(f"experts: {what!r} matches nothing in the model. {_HOW}")
    chosen = [item for name, item in named if any(matches(w, name, item) for w in choices)]
    # The members of a list, as a class or a pattern names them, stand for that list.
    members = set(map(id, chosen))
    lists = [m for m in model.modules() if isinstance(m, _LISTS) and len(m) > 1]
    whole = [m for m in lists if all(id(c) in members and _is_single(c) for c in m.children())]
    return [*whole, *chosen]


def _is_single(module: nn.Module) -> bool:
    """One expert, and not a layer of them."""
    is_stacked = any(param.dim() >= 3 for param in module.parameters(recurse=False))
    return not is_stacked and not any(isinstance(each, _LISTS) for each in module.modules())
