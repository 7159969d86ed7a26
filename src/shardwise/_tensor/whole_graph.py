"""The autograd nodes that lead from whole tensors to split ones, and so get terms in backward."""

from typing import Any, NamedTuple

from torch import Tensor

from shardwise._torch.node_order import edge_of, function_of, number_of

# Keys in a node's metadata, which outlasts a pass: its tensors may be used again in the next.
_FOLLOWS, _AVERAGED = "shardwise.follows_function", "shardwise.averaged_outputs"


class Found(NamedTuple):
    functions: list[Any]  # the nodes of custom autograd functions
    leaves: list[Tensor]


class WholeGraph:
    """Those of one pass. It keeps only their numbers, since hooks on those nodes keep it."""

    def __init__(self) -> None:
        self._follows_function: dict[int, bool] = {}

    def has(self, number: int) -> bool:
        return number in self._follows_function

    def follows_function(self, number: int) -> bool:
        """Whether the node is a custom function that was given a split tensor, or follows one."""
        return self._follows_function.get(number, False)

    def add(self, whole: Tensor) -> Found:
        """Adds the nodes that made it, and returns what is new among them."""
        pending, new, leaves = [edge_of(whole)], [], []
        while pending:
            node, output = pending.pop()
            if not gets_unseen_term(node, output):
                continue
            if hasattr(node, "variable"):
                leaves.append(node.variable)
                continue
            node.metadata[_FOLLOWS] = False
            new.append(node)
            pending += node.next_functions
        for node in sorted(new, key=number_of):
            self._follows_function[number_of(node)] = node.metadata[_FOLLOWS] = any(
                getattr(source, "leads_to_local", False) or source.metadata.get(_FOLLOWS)
                for source, _ in node.next_functions
                if source is not None
            )
        return Found([node for node in new if function_of(node)], leaves)


def note_averaged(tensor: Tensor) -> None:
    """A hook averages its gradient, so no term gets past it."""
    node, output = edge_of(tensor)
    if node is not None:
        node.metadata.setdefault(_AVERAGED, set()).add(output)


def gets_unseen_term(node: Any, output: int) -> bool:
    """Not if a `WholeGraph` has the node, a hook averages this output, or local tensors made it."""
    if node is None or getattr(node, "on_context_group", False):
        return False
    return _FOLLOWS not in node.metadata and output not in node.metadata.get(_AVERAGED, ())


def author_of(node: Any) -> str:
    """The top-level package of a custom function."""
    return str(getattr(function_of(node), "__module__", "")).partition(".")[0]
