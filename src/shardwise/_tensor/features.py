"""Sets of output features that must live on the same rank."""

import torch
from torch import Tensor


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
