"""Autograd numbers its nodes in the order in which a thread makes them."""

from typing import NamedTuple

import torch

from shardwise._torch.autograd import running_node


class RunningNode(NamedTuple):
    number: int
    is_checkpoint: bool  # a reentrant one, whether torch's or another library's


def next_node_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def running_node_number() -> RunningNode | None:
    if (node := running_node()) is None:
        return None
    return RunningNode(node._sequence_nr(), "checkpoint" in node.name().lower())
