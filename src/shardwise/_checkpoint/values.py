"""Values that are not tensors, in the part of pickle that can be read without running code."""

import io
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
        reason = next((line for line in str(error).splitlines() if "GLOBAL" in line), str(error))
        raise CheckpointError(
            f"{what} cannot be saved, because loading it would have to run code "
            f"({reason.strip()[:200]}). Use numbers, strings, tensors, lists and dicts, or an "
            "object with state_dict()."
        ) from error
    return stream.getvalue()


def decode(stream: IO[bytes], device: str = "cpu") -> Any:
    return torch.load(stream, map_location=device, weights_only=True)


def fingerprint(value: object) -> str:
    """For comparing ranks, since equal values can be encoded differently."""
    return digest(map_only(torch.Tensor, checksum, value))


def _is_numpy_number(value: object) -> bool:
    return type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
