"""The strategy for Lightning Fabric."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from lightning.fabric.strategies.ddp import DDPStrategy
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from lightning.fabric.wrappers import _FabricModule
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise import CheckpointError
from shardwise import _adapter_api as api
from shardwise._adapter_api import (
    ArgumentError,
    load_optimizer_state,
    whole_optimizer_state,
    whole_weights,
)
from shardwise.integrations.lightning import _checkpoints as checkpoints
from shardwise.integrations.lightning import _gradients as gradients
from shardwise.integrations.lightning._options import FindsTasks, Options, sampler_options

State = dict[str, Any]
_IN_FOLDER = "shardwise: in the folder"  # stands for a module or an optimizer among the rest


class _Accumulation(_BackwardSyncControl):
    def no_backward_sync(
        self, module: nn.Module, enabled: bool
    ) -> contextlib.AbstractContextManager[None]:
        return api.no_sync_if_free(module) if enabled else contextlib.nullcontext()


class ShardwiseFabricStrategy(FindsTasks, DDPStrategy):
    """Shards what is given to `fabric.setup`. It takes the arguments of `ShardwiseStrategy`."""

    def __init__(self, stage: int = 3, *, state_dict_type: str = "full", **options: Any) -> None:
        self._options = Options(stage, state_dict_type, options, "precision")
        super().__init__(**self._options.for_lightning)
        self._backward_sync_control = _Accumulation()
        self._setups = _Setups(self._options)

    def __repr__(self) -> str:
        # Trainer quotes this when it refuses the strategy.
        return (
            f"<ShardwiseFabricStrategy(stage={self._options.stage}), for lightning.Fabric; "
            "Trainer takes ShardwiseStrategy>"
        )

    # Setting up.

    def setup_environment(self) -> None:
        super().setup_environment()
        self._options.init_world(self.root_device, self.world_size)
        gradients.use_our_scaler(self.precision, self.root_device)
        api.current_mesh().install_once(_spare_logits, _spare_logits)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return sampler_options() if dist.is_initialized() else super().distributed_sampler_kwargs

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with super().module_init_context(empty_init), self._options.construction():
            yield

    def module_to_device(self, module: nn.Module) -> None:
        if not any(param.is_meta for param in module.parameters()):  # `shard` gives those memory
            super().module_to_device(module)

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None
    ) -> tuple[nn.Module, list[Optimizer], Any]:
        self._options.split(module)
        return module, self._setups.add(module, optimizers), scheduler

    def setup_module(self, module: nn.Module) -> Any:
        return self.setup_module_and_optimizers(module, [])[0]

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        return self._setups.add(None, [optimizer])[0]

    # Clipping.

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        self.precision.unscale_gradients(optimizer)
        return gradients.clip_by_norm(optimizer, max_norm, norm_type, error_if_nonfinite)

    def clip_gradients_value(
        self, module: nn.Module, optimizer: Optimizer, clip_val: float
    ) -> None:
        self.precision.unscale_gradients(optimizer)
        gradients.clip_by_value(optimizer, clip_val)

    # Checkpoints.

    def save_checkpoint(
        self,
        path: Any,
        state: State,
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        for key, value in state.items():
            if isinstance(value, dict) and {"shardwise", "param_groups"} <= value.keys():
                raise CheckpointError(
                    f"state[{key!r}] is only this rank's shard of an optimizer's state. Pass the "
                    "optimizer itself to fabric.save, not its state_dict()."
                )
        if not self._options.saves_folders:
            whole = {key: _whole(value) for key, value in state.items()}
            with checkpoints.together("save", path):
                super().save_checkpoint(path, whole, storage_options, filter)
            return
        checkpoints.require_plain_io(path, self.checkpoint_io, storage_options)
        sharded = _sharded_in(state)
        if not sharded.keys().isdisjoint(filter or ()):
            raise ArgumentError(
                "A sharded checkpoint holds all of a module or optimizer. To filter one, use "
                "state_dict_type='full'."
            )
        rest = state | dict.fromkeys(sharded, _IN_FOLDER)
        rest = self._convert_stateful_objects_in_state(rest, filter or {})
        checkpoints.save_folder(path, *_model_and_optimizers(sharded), rest)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> State:
        is_folder = checkpoints.is_folder(path)
        read = checkpoints.read_rest if is_folder else self.checkpoint_io.load_checkpoint
        if isinstance(state, nn.Module | Optimizer):  # `load_raw`
            if is_folder:
                checkpoints.load_folder(path, *_model_and_optimizers({"": state}), strict)
            else:
                self._restore(state, read(path, weights_only=weights_only), strict)
            return {}
        saved = read(path, weights_only=weights_only)
        state = state or {}
        if strict and (missing := [key for key in state if key not in saved]):
            raise _MissingKeyError(
                f"{path} has no {missing[0]!r}, only {list(saved)}. Pass strict=False to skip it."
            )
        wanted = {key: value for key, value in state.items() if key in saved}
        if is_folder:
            if sharded := _sharded_in(wanted):
                checkpoints.load_folder(path, *_model_and_optimizers(sharded), strict)
            saved = {key: value for key, value in saved.items() if not _is_in_folder(value)}
        for key, value in wanted.items():
            if isinstance(value, Optimizer):
                self._setups.note_use(value)
            if key in saved and hasattr(value, "load_state_dict"):
                self._restore(value, saved.pop(key), strict)
            elif key in saved:
                state[key] = saved.pop(key)
        return saved

    def _restore(self, target: Any, saved: State, strict: bool) -> None:
        if isinstance(target, nn.Module):
            self.load_module_state_dict(target, saved, strict)
        elif isinstance(target, Optimizer):
            self._setups.note_use(target)
            load_optimizer_state(target, saved)
        else:
            target.load_state_dict(saved)


def _spare_logits() -> Callable[[], None]:
    """Fabric hooks each output's gradient, only to insist on `fabric.backward`.

    The chunked loss forms none for the logits, so that hook goes on what they are computed from.
    On a split sequence it would gather the gradient, so it goes on the local tensor.
    """
    stock, name = _FabricModule._register_backward_hook, "_register_backward_hook"

    def register(module: _FabricModule, tensor: Tensor) -> Tensor:
        if isinstance(tensor, api.SplitTensor) and not isinstance(tensor, nn.Parameter):
            register(module, tensor.local_tensor)
            return tensor
        if not isinstance(tensor, api.Logits):
            return stock(module, tensor)
        for source in tensor.store.formula.inputs[:1]:
            if not source.is_leaf:
                stock(module, source)
        return tensor

    setattr(_FabricModule, name, register)
    return lambda: setattr(_FabricModule, name, stock)


class _MissingKeyError(CheckpointError, KeyError):
    """Also what Fabric raises in the same place."""


def _whole(value: object) -> object:
    if isinstance(value, nn.Module):
        return whole_weights(value)
    return whole_optimizer_state(value) if isinstance(value, Optimizer) else value


def _sharded_in(state: State) -> State:
    return {key: value for key, value in state.items() if isinstance(value, nn.Module | Optimizer)}


def _is_in_folder(value: object) -> bool:
    return isinstance(value, str) and value == _IN_FOLDER


def _model_and_optimizers(sharded: State) -> tuple[nn.Module, list[Optimizer]]:
    modules = {key: value for key, value in sharded.items() if isinstance(value, nn.Module)}
    optimizers = [sharded[key] for key in sorted(sharded.keys() - modules.keys())]
    if optimizers and not modules:
        raise ArgumentError(
            "A sharded checkpoint keeps an optimizer's state under its parameters' names. Put "
            "the module into the state too."
        )
    model = next(iter(modules.values())) if len(modules) == 1 else nn.ModuleDict(modules)
    return model, optimizers


@dataclass
class _Unused:
    """An optimizer that has not stepped since it was sharded, and how it was before."""

    optimizer: Optimizer
    attributes: dict[str, Any]
    state: dict[Tensor, Any]

    def restore(self) -> None:
        vars(self.optimizer).clear()
        vars(self.optimizer).update(self.attributes)
        self.optimizer.state.clear()
        self.optimizer.state.update(self.state)


class _Setups:
    """Fabric sets up modules and optimizers one by one, but `shard` needs them together.

    So all that share parameters are sharded again whenever one is added.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._modules: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._unused: list[_Unused] = []

    def add(self, module: nn.Module | None, optimizers: Sequence[Optimizer]) -> list[Optimizer]:
        """Returns the optimizers for Fabric to wrap."""
        if module is not None:
            self._modules[module] = None
        taken = api.held_by(optimizers)
        # An earlier optimizer of the same parameters is replaced, and says so if it is stepped.
        self._unused = [each for each in self._unused if not taken & api.held_by([each.optimizer])]
        found = api.connected_to(
            taken if module is None else taken | api.held_by([module]),
            [*self._modules, *(each.optimizer for each in self._unused)],
        )
        modules = [each for each in self._modules if each in found]
        earlier = [each for each in self._unused if each.optimizer in found]
        for each in earlier:
            each.restore()
        added = [_Unused(each, dict(vars(each)), dict(each.state)) for each in optimizers]
        together = [each.optimizer for each in (*earlier, *added)]
        self._options.shard(modules[0] if len(modules) == 1 else nn.ModuleList(modules), together)

        trainable = {id(p) for each in modules for p in each.parameters() if p.requires_grad}
        self._unused += added
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(lambda stepped, *_: self.note_use(stepped))
        # Fabric's wrapper bypasses all but the methods of a class, so it is best given ours. That
        # stands for all connected optimizers, so this must be the only one there will be.
        if len(together) == len(optimizers) == 1 and taken >= trainable:
            return [api.sharded_form(optimizers[0]) or optimizers[0]]
        return list(optimizers)

    def note_use(self, optimizer: Optimizer) -> None:
        """Its state is now sharded, so it cannot be sharded again with a later optimizer."""
        if self._unused:
            used = api.sharded_form(optimizer)
            self._unused = [e for e in self._unused if api.sharded_form(e.optimizer) is not used]
