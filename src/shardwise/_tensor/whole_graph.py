"""The autograd nodes of one pass that lead from whole tensors to split ones."""

from typing import Any

from torch import Tensor

from shardwise._tensor.collectives import TypedFunction
from shardwise._torch.node_order import function_of, next_node_number, node_of, number_of


class WholeGraph:
    """It keeps only their numbers, since hooks on those nodes keep it."""

    def __init__(self) -> None:
        self._first = next_node_number()
        self._follows_function: dict[int, bool] = {}

    def has(self, number: int) -> bool:
        return number in self._follows_function

    def follows_function(self, number: int) -> bool:
        """Whether the node is a custom function that was given a split tensor, or follows one."""
        return self._follows_function.get(number, False)

    def add(self, whole: Tensor) -> list[Any]:
        """Adds the nodes that made it. Returns the new custom functions that follow as above."""
        known, pending, new = self._follows_function, [node_of(whole)], {}
        while pending:
            node = pending.pop()
            if node is None or not node.next_functions:
                continue
            if (number := number_of(node)) >= self._first and number not in known:
                known[number] = False
                if not issubclass(function_of(node) or object, TypedFunction):
                    new[number] = node
                    pending += [source for source, _ in node.next_functions]
        for number, node in sorted(new.items()):
            known[number] = any(
                getattr(source, "leads_to_local", False) or known.get(number_of(source), False)
                for source, _ in node.next_functions
                if source is not None
            )
        return [node for number, node in new.items() if known[number] and function_of(node)]
