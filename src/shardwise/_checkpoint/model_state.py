"""A model's weights and buffers in a checkpoint."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from shardwise._checkpoint.parts import Item, Key, is_first_holder, parts_of, whole_item
from shardwise._checkpoint.values import encode
from shardwise._errors import ArgumentError, CheckpointError
from shardwise._params.init.meta import is_unfilled
from shardwise._params.param import sharded_param
from shardwise._params.selection import is_ordinary
from shardwise._params.stage3.placeholder import PlaceholderData
from shardwise._params.stage3.runtime import runtime
from shardwise._tensor.parameter import local_param, split_of
from shardwise._torch.checkpoint import without_compile_wrappers, without_wrappers

MODEL, UNSAVED_BUFFERS = "model", "non_persistent_buffers"
EDITED = ("weights_edited_by_hand",)  # frozen ones that had got a master


def is_blank(tensor: Tensor) -> bool:
    return tensor.is_meta or is_unfilled(local_param(tensor))


class ModelState:
    """The state dict by kind of value, under the names of the model without its wrappers."""

    def __init__(self, model: object) -> None:
        if not isinstance(model, nn.Module):
            raise ArgumentError(
                f"The path comes first and then an nn.Module, not {type(model).__name__}."
            )
        self.model = without_wrappers(model)
        own = {id(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())}
        self.names: list[str] = []
        self.tensors: dict[Tensor, list[str]] = {}
        self.others: dict[str, tuple[str, Any]] = {}  # made by a hook, or a module's extra state
        for raw_name, value in self.model.state_dict(keep_vars=True).items():
            name = without_compile_wrappers(raw_name)
            self.names.append(name)
            if isinstance(value, PlaceholderData) and id(value.origin) in own:
                value = value.origin  # a hook has detached it
            if id(value) not in own:
                self.others[name] = raw_name, value
                continue
            if id(value) in runtime.gathered:
                raise CheckpointError(
                    f"{name} is inside a `gathered` block. Leave the block first."
                )
            if not is_ordinary(local_param(value)):
                raise CheckpointError(
                    f"{name} is a {type(value).__name__} with layout {value.layout}, which a "
                    "checkpoint cannot hold. Save a module without it, such as the trained part."
                )
            self.tensors.setdefault(value, []).append(name)
        buffers = {
            without_compile_wrappers(name): each for name, each in self.model.named_buffers()
        }
        self.buffers = {
            self.tensors[each][0]: each for each in buffers.values() if each in self.tensors
        }
        # Saved too, since a model that is built on the meta device has no other source for them.
        self.non_persistent = {
            name: each
            for name, each in buffers.items()
            if each not in self.tensors and is_ordinary(each)
        }

    def entries(self) -> dict[str, Any]:
        entries = {name: tensor for tensor, tied in self.tensors.items() for name in tied}
        return entries | {name: value for name, (_, value) in self.others.items()}

    def require_values(self) -> None:
        for tensor, names in self.tensors.items():
            if is_blank(tensor):
                raise CheckpointError(
                    f"{names[0]} was built on the meta device and has no values. Load it first."
                )

    def values(self, rank: int) -> dict[Key, bytes]:
        others = {
            name: value for name, (_, value) in self.others.items() if not isinstance(value, Tensor)
        }
        encoded: dict[Key, bytes] = {
            (MODEL, name): encode(value, name) for name, value in others.items()
        }
        sparams = {names[0]: sharded_param(tensor) for tensor, names in self.tensors.items()}
        if edited := [
            name for name, sparam in sparams.items() if sparam and sparam.bucket.edited_by_hand
        ]:
            encoded[EDITED] = encode(edited, EDITED[0])
        return encoded if rank == 0 else {}

    def items(self, rank: int) -> Iterator[Item]:
        for tensor, names in self.tensors.items():
            sparam, split = sharded_param(tensor), split_of(tensor)
            local = sparam.bucket.master_shard(sparam) if sparam else local_param(tensor).detach()
            parts = parts_of(local, sparam, split) if is_first_holder(sparam, split) else []
            yield Item([(MODEL, name) for name in names], tuple(tensor.shape), local.dtype, parts)
        if rank == 0:
            for name, (_, value) in self.others.items():
                if isinstance(value, Tensor):
                    yield whole_item((MODEL, name), value)
            for name, buffer in self.non_persistent.items():
                if not is_blank(buffer):
                    yield whole_item((UNSAVED_BUFFERS, name), buffer)
