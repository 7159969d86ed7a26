"""A copy of the user's model without values, prepared as a rank would prepare the model."""

import copy
import functools
import inspect
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise._comm.group import Group
from shardwise._comm.transport import Then, Work
from shardwise._engine import precision
from shardwise._errors import ArgumentError
from shardwise._params.stage3.discovery import find_blocks
from shardwise._tensor.example import Call, example_call, run_example
from shardwise._tensor.parameter import SplitParameter, make_split
from shardwise._tensor.planning import plan_from_trace
from shardwise._tensor.split import Split
from shardwise._tensor.tracing import Tracer
from shardwise._tools.plan.configuration import use_torch_kernels
from shardwise._tools.plan.shapes_only import ShapesOnly
from shardwise._torch.tensors import map_only


def without_values(model: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    """With its parameters in the dtypes that `shard(compute_dtype=dtype)` would give them."""
    kept = precision.kept_as_they_are(model)
    twins: dict[int, Any] = {}
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ArgumentError(f"{name} has no shape yet. Run the lazy module once first.")
        casts = dtype and param.is_floating_point() and param not in kept
        data = torch.empty(param.shape, dtype=dtype if casts else param.dtype, device="meta")
        twins[id(param)] = nn.Parameter(data, param.requires_grad)
    attributes = [value for module in model.modules() for value in vars(module).values()]
    for value in (*model.buffers(), *attributes):
        if isinstance(value, Tensor):
            twins.setdefault(id(value), _blank(value))
    try:
        twin = copy.deepcopy(model, twins).train()
    except Exception as error:  # whatever an attribute raises when it is pickled
        raise ArgumentError(
            f"The model cannot be copied for tracing ({type(error).__name__}: {error}). "
            "Pass one without that attribute."
        ) from error
    for module in twin.modules():
        use_torch_kernels(vars(module).get("config"))
    return twin


def _blank(tensor: Tensor) -> Tensor:
    if type(tensor) is Tensor and not (tensor.is_meta or tensor.is_floating_point()):
        return tensor.detach().to("cpu", copy=True)  # see `ShapesOnly`
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def cast_inputs(model: nn.Module, dtype: torch.dtype) -> None:
    precision.cast_inputs(model, dtype, is_sharded=lambda _: True)


def checkpoint_blocks(model: Any) -> None:
    if getattr(model, "supports_gradient_checkpointing", False):
        renamed = getattr(model, "activation_checkpointing_enable", None)
        (renamed or model.gradient_checkpointing_enable)({"use_reentrant": False})
        return
    blocks = find_blocks(model) - {model}
    if not blocks:
        raise ArgumentError("This model has no blocks to checkpoint. Leave checkpointing off.")
    for block in blocks:
        vars(block)["forward"] = functools.partial(checkpoint, block.forward, use_reentrant=False)


def given_call(model: nn.Module, inputs: object) -> Call | None:
    """The user's inputs, or those that the model describes, without floating-point values."""
    return cast(Call | None, map_only(Tensor, _blank, example_call(model, inputs)))


def resized(call: Call, batch_size: int, sequence_length: int) -> Call:
    """Of a call that `example_call` has read from a configuration."""

    def resize(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return tensor.new_empty(batch_size, *tensor.shape[1:])
        return tensor.new_ones([batch_size, sequence_length][: tensor.dim()], device="cpu")

    return cast(Call, map_only(Tensor, resize, call))


def with_labels(model: nn.Module, call: Call) -> Call:
    """The loss takes much memory, so try a label for each token and then one for each row."""
    _, inputs = call
    base = getattr(model, "get_base_model", lambda: model)()  # PEFT passes keywords on to it
    if "labels" in inspect.signature(base.forward).parameters:
        first = next(iter(inputs.values()))
        for shape in first.shape[:2], first.shape[:1]:
            labels = torch.zeros(shape, dtype=torch.int64, device="cpu")
            try:
                with ShapesOnly(), torch.no_grad():
                    run_example(model, ((), inputs | {"labels": labels}))
            except ArgumentError:
                continue
            return (), inputs | {"labels": labels}
    return call


class Peers:
    """Stands for a tensor-parallel group, as its first and fullest rank, and counts traffic."""

    rank = 0

    def __init__(self, size: int) -> None:
        self.size = size
        self.bytes_sent = self.collectives = 0

    def all_reduce(self, _label: str, _total: Tensor, tensor: Tensor) -> Work:
        self.bytes_sent += 2 * tensor.nbytes * (self.size - 1) // self.size
        self.collectives += 1
        return Then(None)

    def stack(self, _label: str, tensor: Tensor) -> Tensor:
        self.bytes_sent += tensor.nbytes * (self.size - 1)
        self.collectives += 1
        return torch.stack([tensor] * self.size)


def split_among(peers: Peers, model: nn.Module, call: Call) -> None:
    """As `tensor_parallel` would."""
    with ShapesOnly(), torch.no_grad(), Tracer() as tracer:
        run_example(model, call)
    for param, (dim, ownership) in plan_from_trace(model, tracer, peers.size).items():
        how = Split(cast(Group, peers), dim, ownership)
        part = torch.empty(how.local_shape(param.shape), dtype=param.dtype, device="meta")
        make_split(param, nn.Parameter(part, param.requires_grad), how, SplitParameter)
