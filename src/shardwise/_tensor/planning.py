"""Turns a trace into a plan: which parameters are split, and which indices go to which rank."""

import fnmatch
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from shardwise._errors import ArgumentError
from shardwise._layout.ownership import Ownership
from shardwise._tensor.tracing import Layer, Tracer

Plan = dict[nn.Parameter, tuple[int, Ownership]]


def plan_from_trace(model: nn.Module, tracer: Tracer, ranks: int) -> Plan:
    own = set(model.parameters())
    layers = {w: layer for w, layer in tracer.layers.items() if w in own and layer.consistent}
    vocabularies = _vocabularies(model, [table for table in tracer.tables if table in own], layers)
    plan: Plan = {}
    for family in _families(layers, tracer):
        columns = {w: roots for w, roots in family.items() if not layers[w].row_parallel}
        # With no row-parallel layer a split costs a gather, which only a widening layer is worth.
        worthwhile = len(columns) < len(family) or any(
            len(roots) > weight.shape[1 - layers[weight].outputs_dim]
            or len(roots) in map(len, vocabularies)
            for weight, roots in columns.items()
            if weight.dim() == 2
        )
        sets = torch.cat(list(family.values())).unique()
        if not worthwhile or len(sets) < 2:
            continue
        owners = Ownership.balanced(len(sets), ranks).runs
        rank_of_set = torch.cat([torch.full((count,), at, device="cpu") for at, count in owners])
        for weight, roots in family.items():
            layer = layers[weight]
            ownership = _ownership(rank_of_set[torch.searchsorted(sets, roots)])
            dim = 1 - layer.outputs_dim if layer.row_parallel else layer.outputs_dim
            plan[weight] = dim, ownership
            bias = None if layer.row_parallel else layer.bias
            if bias in own and bias.shape[0] == ownership.size:
                plan[bias] = 0, ownership
    for table in vocabularies:
        plan.setdefault(table, (0, Ownership.balanced(table.shape[0], ranks)))
    return plan


def _families(
    layers: dict[nn.Parameter, Layer], tracer: Tracer
) -> list[dict[nn.Parameter, Tensor]]:
    """Layers that share features, each with the set that every one of its indices belongs to."""
    roots = {weight: tracer.features.roots(layer.features) for weight, layer in layers.items()}
    for layer in layers.values():
        tracer.features.unite_along(layer.features, [0])
    families: dict[int, dict[nn.Parameter, Tensor]] = {}
    for weight, layer in layers.items():
        family = int(tracer.features.roots(layer.features[:1]))
        families.setdefault(family, {})[weight] = roots[weight]
    return list(families.values())


def _vocabularies(
    model: nn.Module, tables: list[nn.Parameter], layers: dict[nn.Parameter, Layer]
) -> list[nn.Parameter]:
    """The embeddings to split. Each costs an all-reduce, so those of positions stay whole."""
    tokens = getattr(getattr(model, "config", None), "vocab_size", None)
    sizes = [table.shape[0] for table in tables]
    rows = tokens if tokens in sizes else max(sizes, default=0)
    return [table for table in tables if table.shape[0] == rows or table in layers]


def _ownership(ranks: Tensor) -> Ownership:
    owners, lengths = ranks.unique_consecutive(return_counts=True)
    return Ownership.of(zip(owners.tolist(), lengths.tolist(), strict=True))


def plan_from_patterns(model: nn.Module, patterns: Mapping[str, int], ranks: int) -> Plan:
    if not isinstance(patterns, Mapping) or not all(isinstance(each, str) for each in patterns):
        raise ArgumentError(
            'plan must map patterns of parameter names to dimensions, as in {"*.up.weight": 0}.'
        )
    named = dict(model.named_parameters(remove_duplicate=False))
    plan: Plan = {}
    for pattern, wanted in patterns.items():
        names = [name for name in named if fnmatch.fnmatchcase(name, pattern)]
        if not names:
            raise ArgumentError(
                f"The pattern {pattern!r} matches no parameter. Patterns match whole names, "
                f"such as {next(reversed(named), 'weight')!r}."
            )
        for name in names:
            param = named[name]
            dim = checked_dim(param, wanted, name)
            if plan.setdefault(param, (dim, Ownership.balanced(param.shape[dim], ranks)))[0] != dim:
                raise ArgumentError(
                    f"The plan splits {name} along two dimensions. Keep one of its patterns."
                )
    return plan


def checked_dim(param: Tensor, dim: object, name: str) -> int:
    if type(dim) is not int or not -param.dim() <= dim < param.dim():
        raise ArgumentError(
            f"{name} has shape {tuple(param.shape)} and cannot be split along {dim!r}. "
            "Name one of its dimensions."
        )
    return dim % param.dim()
