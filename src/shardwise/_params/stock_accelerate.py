"""Makes Accelerate's own `Accelerator` refuse sharded state, and name the import to change.

It would wrap the model in DDP, and save one rank's shards as if they were the whole.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from torch import nn

from shardwise._comm.mesh import Mesh
from shardwise._errors import ShardwiseError
from shardwise._params.param import sharded_params

_MODULE = "accelerate.accelerator"
_REMEDY = (
    "Replace `from accelerate import Accelerator` with `from shardwise.integrations.accelerate "
    "import Accelerator`, or import Trainer from shardwise.integrations.transformers."
)


def install(mesh: Mesh) -> None:
    mesh.install_once(_Guard, lambda: _Guard().install())


class _Guard:
    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()

    def install(self) -> Callable[[], None]:
        if module := sys.modules.get(_MODULE):
            self._wrap(module)
        else:  # importing it here would cost seconds
            sys.meta_path.insert(0, self)
            self._undo.callback(sys.meta_path.remove, self)
        return self._undo.close

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        if name != _MODULE or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_wrap(module: ModuleType) -> None:
            execute(module)
            self._wrap(module)

        loader.exec_module = execute_and_wrap
        return spec

    def _wrap(self, module: ModuleType) -> None:
        for name, check in ("prepare_model", _check_model), ("save_state", _check_optimizers):
            plain = getattr(module.Accelerator, name)
            setattr(module.Accelerator, name, _checking(plain, check))
            self._undo.callback(setattr, module.Accelerator, name, plain)


def _checking(method: Callable[..., Any], check: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(method)
    def checked(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(accelerator, "_takes_sharded_models", False):
            check(accelerator, *args, **kwargs)
        return method(accelerator, *args, **kwargs)

    return checked


def _check_model(_accelerator: object, model: nn.Module, *_: object, **__: object) -> None:
    sparams = sharded_params(model.parameters())
    # An optimizer that is sharded by itself leaves the model fit for DDP.
    went_through_shard = any("no_sync" in vars(module) for module in model.modules())
    if any(
        not each.is_copy and (went_through_shard or not each.bucket.is_replicated)
        for each in sparams
    ):
        raise ShardwiseError(
            f"This {type(model).__name__} is sharded, which Accelerate's own Accelerator cannot "
            f"prepare. {_REMEDY}"
        )


def _check_optimizers(accelerator: Any, *_: object, **__: object) -> None:
    groups = (group for each in accelerator._optimizers for group in each.param_groups)
    sparams = sharded_params(param for group in groups for param in group["params"])
    if any(each.bucket.group.size > 1 for each in sparams):
        raise ShardwiseError(
            "Accelerate's own save_state would keep only rank 0's shards of this optimizer's "
            f"state. {_REMEDY}"
        )
