"""`chunked_loss=True`: the output layer and its loss run in chunks of rows."""

from torch import nn

from shardwise._comm.mesh import Mesh


class ChunkedLoss:
    def __init__(self, mesh: Mesh, model: nn.Module, required: bool) -> None:
        self.enabled = True
