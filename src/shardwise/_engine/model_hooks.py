"""Hooks that tell an engine of a model's forward and load. Stateless, so a copy can keep them."""

import torch
from torch import nn

from shardwise._comm.group import Group
from shardwise._engine.engine import engines_of
from shardwise._torch.compiler import compiled_only_inline
from shardwise._torch.hooks import Hooks


def install(model: nn.Module, group: Group, device: torch.device, step_in_backward: bool) -> None:
    if isinstance(model, torch.jit.ScriptModule):
        return
    if group.uses_backend(device) or step_in_backward:
        _BEFORE_FORWARD.add_to(model)
    if step_in_backward:
        model.register_load_state_dict_pre_hook(before_load)


def before_load(model: nn.Module, *_: object) -> None:
    for engine in engines_of(model.parameters()):
        engine.gradients.before_load()


@compiled_only_inline
def _free_gradients(model: nn.Module, _args: object) -> None:
    """`model.zero_grad()` has no hook, so free its gradient buffers before activations grow."""
    if not torch.compiler.is_compiling() and (engine := next(engines_of(model.parameters()), None)):
        engine.gradients.tidy_if_discarded()


_BEFORE_FORWARD = Hooks(
    "shardwise.free_gradients", _free_gradients, outermost=True, dispensable=True
)
