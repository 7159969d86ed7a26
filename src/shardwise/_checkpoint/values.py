"""Values that are not tensors, in the subset of pickle that can be read without running code."""

import io
import re
from typing import IO, Any

import torch

from shardwise._comm.agreement import digest
from shardwise._errors import CheckpointError, ShardwiseError
from shardwise._memory.elements import checksum
from shardwise._torch.tensors import map_only


def encode(value: object, what: str) -> bytes:
    """Refuses now what could not be loaded later."""
    stream = io.BytesIO()
    try:
        torch.save(map_only(_is_numpy_number, lambda number: number.item(), value), stream)
        stream.seek(0)
        decode(stream)
    except ShardwiseError as error:
        raise CheckpointError(
            f"{what} holds sharded tensors. Save several models as one nn.ModuleDict of them."
        ) from error
    except Exception as error:
        # Not torch's advice, which would give a file that no other program can load.
        refused = re.search(r"GLOBAL (\S+)", str(error))
        raise CheckpointError(
            f"{what} cannot be saved, because loading it would have to run code "
            f"({refused[1] if refused else type(error).__name__}). Use numbers, strings, tensors, "
            "lists and dicts."
        ) from None
    return stream.getvalue()


def decode(stream: IO[bytes], device: str = "cpu") -> Any:
    return torch.load(stream, map_location=device, weights_only=True)


def fingerprint(value: object) -> str:
    """For comparing ranks, since equal values can be encoded differently."""
    return digest(map_only(torch.Tensor, checksum, value))


def _is_numpy_number(value: object) -> bool:
    return type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
