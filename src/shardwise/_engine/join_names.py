"""Names for the objects in a call that `optimizer.join()` sends: each rank has its own."""

import functools
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from shardwise._engine.engine import Engine
from shardwise._errors import ShardwiseError
from shardwise._grads.sharded_grad import LocalShard, ShardedGrad
from shardwise._torch.tensors import Operator, leaves


class EngineNames:
    def __init__(self, engine: Engine) -> None:
        self._params = engine.gradients.params
        self._objects: list[Any] = [engine, *engine.adapters, *self._params]
        self._indices = {id(each): index for index, each in enumerate(self._objects)}
        self._device = next((bucket.device for bucket in engine.gradients.buckets), "cpu")
        self._serials = itertools.count()
        self._results: weakref.WeakKeyDictionary[LocalShard, int] = weakref.WeakKeyDictionary()

    def note(self, result: object) -> None:
        for each in leaves(result):
            if isinstance(each, ShardedGrad) and not each.source.owner():
                self._results.setdefault(each.source, next(self._serials))

    def name(self, value: object) -> object:
        if id(value) in self._indices:
            return "own", self._indices[id(value)]
        if isinstance(value, ShardedGrad):
            source = value.source
            if source.owner():
                return "gradient", source.sparam, value.geometry
            return "result", self._results.get(source), value.geometry
        if isinstance(value, Operator):
            return "operator", str(value)
        if isinstance(value, Tensor) and not value.is_cpu:
            return "on device", value.cpu()
        return None

    def resolve(self, name: Any) -> object:
        match name:
            case "own", index:
                return self._objects[index]
            case "gradient", sparam, geometry:
                return ShardedGrad(self._params[sparam].grad.source, geometry)  # type: ignore[union-attr]
            case "operator", path:
                return functools.reduce(getattr, path.split("."), torch.ops)
            case "on device", tensor:
                return tensor.to(self._device)
        _, serial, geometry = name
        for source, number in self._results.items():
            if number == serial:
                return ShardedGrad(source, geometry)
        raise ShardwiseError(
            "Inside optimizer.join(), a rank uses a copy of a gradient that the finished ranks no "
            "longer have. Use copies of gradients only within the step that made them."
        )
