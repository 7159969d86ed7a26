"""Finds column- and row-parallel layers by following output features through one forward pass.

Beside each activation runs a tensor that says which feature every element comes from. Operators
that only move elements are applied to it as they are. Operators that combine elements tie their
features into a set that must live on one rank: a head's, or a gate's with what it gates. A layer
whose input still has several sets can be row-parallel; the layers that made them are then
column-parallel.
"""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from shardwise import _operators as operators
from shardwise._tensor.dispatch import COMPOSITES
from shardwise._tensor.rules.reductions import reduced_dims
from shardwise._tensor.rules.shapes import REORDERINGS, RESHAPES
from shardwise._tensor.tensor import Function
from shardwise._torch.calls import look_inside
from shardwise._torch.tensors import leaves, map_only

_MOVES = frozenset({
    *RESHAPES, *REORDERINGS, "expand", "broadcast_to", "repeat_interleave", "__getitem__", "narrow",
    "select", "unbind", "split", "split_with_sizes", "chunk", "cat", "concat", "stack",
    "view_as", "reshape_as", "concatenate",
})  # fmt: skip
_PRODUCTS = ("matmul", "__matmul__", "mm", "bmm")
_KEEPS = frozenset({*operators.CONVERSIONS, "clone", "detach", "dropout", "softmax", "log_softmax"})


class Features:
    """Union-find over numbered features, a tensor of them at a time. A set's root is its least."""

    def __init__(self) -> None:
        self._parents = torch.empty(0, dtype=torch.int64, device="cpu")
        self._count = 0

    def new(self, count: int) -> Tensor:
        first, self._count = self._count, self._count + count
        if self._count > len(self._parents):
            more = torch.arange(len(self._parents), 2 * self._count, device="cpu")
            self._parents = torch.cat([self._parents, more])
        return torch.arange(first, self._count, device="cpu")

    def roots(self, features: Tensor) -> Tensor:
        while not torch.equal(parents := self._parents[features], features):
            self._parents[features] = self._parents[parents]  # halves the paths
            features = parents
        return features

    def unite(self, first: Tensor, second: Tensor) -> Tensor:
        """Element by element, with broadcasting. Returns the roots."""
        first, second = torch.broadcast_tensors(self.roots(first), self.roots(second))
        while not torch.equal(first, second):
            greater, lesser = torch.maximum(first, second), torch.minimum(first, second)
            self._parents.scatter_reduce_(0, greater.reshape(-1), lesser.reshape(-1), "amin")
            first, second = self.roots(first), self.roots(second)
        return first

    def unite_along(self, features: Tensor, dims: list[int]) -> Tensor:
        """Returns the roots, with size 1 in those dimensions."""
        return self.unite(features, features.amin(dims, keepdim=True)).amin(dims, keepdim=True)


@dataclass
class Layer:
    """The first use of a weight as a linear layer."""

    outputs_dim: int
    bias: nn.Parameter | None
    features: Tensor  # of its inputs if it is row-parallel, else of its outputs
    row_parallel: bool
    consistent: bool = True  # all its uses are of the same kind


class Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.features = Features()
        self.layers: dict[nn.Parameter, Layer] = {}
        self.tables: dict[nn.Parameter, None] = {}  # embeddings
        self._origins = WeakIdKeyDictionary()
        self._transposes = WeakIdKeyDictionary()  # of weights, each with its weight
        self._narrowed = WeakIdKeyDictionary()  # outputs of layers with more inputs than outputs

    def __torch_function__(
        self, func: Function, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = operators.name_of(func), kwargs or {}
        if name in COMPOSITES and look_inside:
            with self:
                return look_inside(func, types, args, kwargs)
        result = func(*args, **kwargs)
        outputs = [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]
        if name not in operators.METADATA and args and outputs:
            # Every plan computes the same, so losing track of an unusual call costs only speed.
            with contextlib.suppress(RuntimeError, IndexError, TypeError):
                origins = self._follow(func, name, args, kwargs, outputs)
                for output, origin in zip(outputs, leaves(origins), strict=False):
                    if origin is not None:
                        self._origins[output] = origin.expand(output.shape)
        return result

    def _origin(self, value: object) -> Tensor | None:
        """Each element's set. None if unknown, or if one set leaves nothing to split."""
        origin: Tensor | None = self._origins.get(value) if isinstance(value, Tensor) else None
        if origin is None or not origin.numel():
            return None
        roots = self.features.roots(origin)
        return roots if roots.min() != roots.max() else None

    def _follow(
        self, func: Function, name: str, args: Any, kwargs: Any, outputs: list[Tensor]
    ) -> Any:
        if name == "embedding" and isinstance(args[1], nn.Parameter):
            self.tables[args[1]] = None
        if name in REORDERINGS and _is_matrix(args[0]) and outputs[0].shape == args[0].shape[::-1]:
            self._transposes[outputs[0]] = args[0]
        if use := self._as_layer(name, args, kwargs):
            inputs, weight, bias, outputs_dim = use
            if weight.shape[outputs_dim] < weight.shape[1 - outputs_dim]:
                self._narrowed[outputs[0]] = True
            return self._layer(inputs, weight, bias, outputs_dim)
        operands = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        origins = [self._origin(operand) for operand in operands]
        if all(origin is None for origin in origins):
            return None
        if name in _KEEPS:
            return origins[0]
        if name in _MOVES:
            return self._move(func, args, kwargs, list(zip(operands, origins, strict=True)))
        if operators.acts_elementwise(name):
            united = self._unite_all(origins)
            for operand in operands:
                self._note_vector(operand, united)
            return united
        if name == "scaled_dot_product_attention" and origins[0] is not None:
            return self._attention(*origins[:3])
        if (name in _PRODUCTS and len(args) == 2) or (name == "baddbmm" and len(args) == 3):
            left, right = origins[-2:]
            if min(operand.dim() for operand in operands[-2:]) >= 2:
                return self._unite_all([self._along(left, [-1]), self._along(right, [-2])])
        if name in ("layer_norm", "rms_norm") and len(args) > 1:
            return self._along(origins[0], list(range(-len(args[1]), 0)))
        if name in ("sum", "mean"):
            dims = reduced_dims(args[0], args[1] if len(args) > 1 else kwargs.get("dim"))
            origin = self._along(origins[0], sorted(dims)) if len(dims) < args[0].dim() else None
            return None if origin is None else origin.reshape(outputs[0].shape)
        return None

    def _as_layer(self, name: str, args: Any, kwargs: Any) -> tuple[Any, Any, Any, int] | None:
        """The inputs, weight and bias, and the weight's dimension of outputs."""
        if name == "linear":
            inputs, weight, outputs_dim = args[0], args[1], 0
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
        elif name in (*_PRODUCTS, "addmm"):
            inputs, weight, outputs_dim = args[-2], args[-1], 1
            bias = args[0] if name == "addmm" else None
        else:
            return None
        if weight in self._transposes:
            weight, outputs_dim = self._transposes[weight], 1 - outputs_dim
        return (inputs, weight, bias, outputs_dim) if _is_matrix(weight) else None

    def _note_vector(self, operand: Tensor, origin: Tensor | None) -> None:
        """A bias or scale that is applied apart from its layer goes with that layer's features."""
        if not isinstance(operand, nn.Parameter) or operand in self.layers:
            return
        if origin is not None and operand.shape == origin.shape[-1:]:
            rows = origin.reshape(-1, len(operand))
            if (rows == rows[0]).all():
                self.layers[operand] = Layer(0, None, rows[0], row_parallel=False)

    def _move(
        self, func: Function, args: Any, kwargs: Any, traced: list[tuple[Tensor, Tensor | None]]
    ) -> Any:
        """Apply the operator to the origins. `traced` pairs each operand with its origin."""
        if any(origin is None and operand.numel() for operand, origin in traced):
            return None
        if any(isinstance(leaf, torch.dtype) for leaf in leaves((args, kwargs))):
            return None
        stand_ins = {
            id(operand): torch.empty(operand.shape, dtype=torch.int64, device="cpu")
            if origin is None
            else origin.contiguous()
            for operand, origin in traced
        }
        args, kwargs = map_only(Tensor, lambda operand: stand_ins[id(operand)], (args, kwargs))
        return func(*args, **kwargs)

    def _along(self, origin: Tensor | None, dims: list[int]) -> Tensor | None:
        return None if origin is None else self.features.unite_along(origin, dims)

    def _unite_all(self, origins: list[Tensor | None]) -> Tensor | None:
        """An operand with one set is replicated, and ties nothing: heads may share a key head."""
        united = None
        for origin in origins:
            if origin is not None and origin.min() != origin.max():
                united = origin if united is None else self.features.unite(united, origin)
        return united

    def _attention(self, query: Any, key: Any, value: Any) -> Tensor | None:
        given = (each for each in (query, key, value) if each is not None)
        heads = [self.features.unite_along(each, [-2, -1]) for each in given]
        return self._unite_all(
            [each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in heads]
        )

    def _layer(
        self, inputs: Tensor, weight: nn.Parameter, bias: object, outputs_dim: int
    ) -> Tensor | None:
        # The two factors of a low-rank adapter act as one layer, whose outputs are the second's.
        widens = weight.shape[outputs_dim] > weight.shape[1 - outputs_dim]
        origin = None if widens and inputs in self._narrowed else self._origin(inputs)
        if origin is not None:
            rows = origin.reshape(-1, origin.shape[-1])
            origin = self.features.unite_along(rows, [0])[0]
            origin = origin if origin.min() != origin.max() else None
        if weight not in self.layers:
            features = self.features.new(weight.shape[outputs_dim]) if origin is None else origin
            own_bias = bias if isinstance(bias, nn.Parameter) and bias.dim() == 1 else None
            self.layers[weight] = Layer(outputs_dim, own_bias, features, origin is not None)
        layer = self.layers[weight]
        if (layer.outputs_dim, layer.row_parallel) != (outputs_dim, origin is not None):
            layer.consistent = False
            return None
        if origin is None:
            return layer.features
        self.features.unite(layer.features, origin)
        return None


def _is_matrix(value: object) -> bool:
    return isinstance(value, nn.Parameter) and value.dim() == 2 and value.numel() > 0
