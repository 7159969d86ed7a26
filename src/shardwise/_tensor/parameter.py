"""A split parameter: the object that the model holds, around a parameter for its local tensor.

ZeRO shards that inner parameter like any other.
"""

import copy
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._comm.weight_use import announce
from shardwise._tensor.collectives import scatter_to
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import SplitTensor, local_of, placeholder, wrap
from shardwise._torch.compiler import compiled_only_inline, hide_from_compiler
from shardwise._torch.fake import keep_fake
from shardwise._torch.observation import read_grad, write_grad
from shardwise._torch.subclasses import set_class
from shardwise._torch.tensors import ignoring_subclasses


@compiled_only_inline
class SplitParameter(SplitTensor, nn.Parameter):
    local_tensor: nn.Parameter

    @property
    def local(self) -> Tensor:
        return self.local_tensor

    def gradient_reaches_local(self) -> bool:
        return True

    @property
    def data(self) -> Tensor:
        # An edit of the local tensor would miss a parameter that has just been gathered.
        return self.data if announce(in_forward=False) else super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        if announce(in_forward=False):
            self.data = value
        else:
            vars(SplitTensor)["data"].__set__(self, value)

    @property
    def grad(self) -> Tensor | None:
        grad = self.local_tensor.grad
        return None if grad is None else wrap(grad, self.sharding)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is None:
            self.local_tensor.grad = None
        elif isinstance(value, SplitTensor):
            self.local_tensor.grad = local_of(value, self.sharding)
        else:
            self.local_tensor.grad = self.sharding.scatter(value.detach()).clone()

    @property
    def requires_grad(self) -> bool:
        return self.local_tensor.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, mode: bool = True, **named: bool) -> Tensor:
        mode = named.get("requires_grad", mode)
        self.local_tensor.requires_grad_(mode)
        with ignoring_subclasses():
            return Tensor.requires_grad_(self, mode)

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        param = weakref.ref(self)
        return self.local_tensor.register_post_accumulate_grad_hook(lambda _: hook(param()))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = nn.Parameter(placeholder(self.local_tensor, self.sharding), self.requires_grad)
        make_split(twin, copy.deepcopy(self.local_tensor, memo), self.sharding, type(self))
        return twin


def make_split(
    param: nn.Parameter, local: nn.Parameter, split: Split, kind: type[SplitParameter]
) -> None:
    """Turn the object `param` into a split parameter whose local tensor is `local`."""
    keep_fake(param)
    set_class(param, nn.Parameter)
    if param.grad is not None:
        local.grad, param.grad = split.scatter(param.grad).clone(), None
    if "sharding" not in vars(param):
        param.requires_grad_(True)
        vars(param)["scatter_hook"] = param.register_post_accumulate_grad_hook(_scatter_gradient)
        param.requires_grad_(local.requires_grad)
    vars(param).update(local_tensor=local, sharding=split)
    set_split_class(param, kind)
    hide_from_compiler(kind, SplitTensor)


def set_split_class(param: nn.Parameter, kind: type[nn.Parameter]) -> None:
    """Give the parameter its split class, and a placeholder of the whole shape as its data."""
    set_class(param, kind, placeholder(vars(param)["local_tensor"], vars(param)["sharding"]))


def make_whole(param: SplitParameter) -> None:
    """Undo `make_split`. Every rank of the group calls it."""
    split, local = vars(param).pop("sharding"), vars(param).pop("local_tensor")
    vars(param).pop("scatter_hook").remove()
    set_class(param, nn.Parameter, split.gather(local.detach(), "undo a split"))
    param.grad = None if local.grad is None else split.gather(local.grad, "undo a split")


def _scatter_gradient(param: Tensor) -> None:
    """A whole gradient has reached the parameter itself; see Note [Two ways for a gradient]."""
    with ignoring_subclasses():
        grad = read_grad(param)
        write_grad(param, None)
    if grad is not None:
        local = scatter_to(grad, vars(param)["sharding"])
        torch.autograd.backward(local_param(param), local, create_graph=torch.is_grad_enabled())


def split_of(param: Tensor) -> Split | None:
    """How a parameter is split, even inside `gathered`, where its class is `nn.Parameter`."""
    split = vars(param).get("sharding")
    return split if isinstance(split, Split) else None


def local_param(param: Tensor) -> Any:
    """The parameter that holds the local tensor: the parameter itself unless it is split."""
    return (
        param.__dict__["local_tensor"]
        if "sharding" in param.__dict__ and split_of(param)
        else param
    )
