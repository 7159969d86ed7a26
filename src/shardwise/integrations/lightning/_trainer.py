"""The strategy for Lightning's `Trainer`."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from shardwise import CheckpointError, ShardwiseError, init
from shardwise import _adapter_api as api
from shardwise._adapter_api import (
    current_mesh,
    load_optimizer_state,
    whole_optimizer_state,
    whole_weights,
)
from shardwise.integrations.lightning import _checkpoints as checkpoints
from shardwise.integrations.lightning import _gradients as gradients
from shardwise.integrations.lightning._options import FindsTasks, Options, sampler_options
from shardwise.integrations.lightning._signals import defer_signals

_FOLDER = "shardwise_folder"  # in a loaded checkpoint whose tensors are still on disk


class ShardwiseStrategy(FindsTasks, DDPStrategy):
    """Shards a `LightningModule` and its optimizers. It starts its ranks as `"ddp"` does.

    Args:
        stage: What is sharded: optimizer state (1), also gradients (2), also weights (3).
        state_dict_type: "full" saves Lightning's usual file, which rank 0 puts together.
            "sharded" saves a folder, to which each rank writes its shards.
        options: Those of `shardwise.shard` and `shardwise.init`.
    """

    def __init__(self, stage: int = 3, *, state_dict_type: str = "full", **options: Any) -> None:
        self._options = Options(stage, state_dict_type, options, "precision_plugin")
        super().__init__(**self._options.for_lightning)
        self._data_group: dist.ProcessGroup | None = None

    def __repr__(self) -> str:
        # Fabric and pytorch_lightning quote this when they refuse the strategy.
        return (
            f"<ShardwiseStrategy(stage={self._options.stage}), for lightning.Trainer; not for "
            "pytorch_lightning, and Fabric takes ShardwiseFabricStrategy>"
        )

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def stats(self) -> dict[str, float]:
        """`ShardedOptimizer.stats()` for all the optimizers together."""
        if (sharded := next(filter(None, map(api.sharded_form, self.optimizers)), None)) is None:
            raise ShardwiseError("There is no optimizer yet. Call stats() during or after fit().")
        return dict(sharded.stats())

    # Setting up.

    def setup_environment(self) -> None:
        super().setup_environment()
        self._options.init_world(self.root_device, self.world_size)
        if (step := api.group_size(init())) > 1 and self._data_group is None:
            columns = [list(range(first, self.world_size, step)) for first in range(step)]
            self._data_group, _ = dist.new_subgroups_by_enumeration(columns)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return sampler_options() if dist.is_initialized() else super().distributed_sampler_kwargs

    @contextlib.contextmanager
    def model_sharded_context(self) -> Any:
        with self._options.construction():
            yield

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        defer_signals(trainer)
        model, fitting = self._module, trainer.state.fn == TrainerFn.FITTING
        if fitting and self._layer_sync:
            self._layer_sync.apply(model)
        self.precision_plugin.convert_module(model)
        self._options.split(model)
        _count_each_batch_once(model)
        if fitting:
            self.setup_optimizers(trainer)
        elif not api.is_all_sharded(self._module):
            self._options.shard(model, [])
        self.setup_precision_plugin()

    def setup_optimizers(self, trainer: Trainer) -> None:
        self._module.zero_grad()  # or sharding again would make an earlier fit's gradients whole
        super().setup_optimizers(trainer)
        # A module that configures no optimizer gets one without groups.
        self._options.shard(self._module, [each for each in self.optimizers if each.param_groups])
        self._redirect_wrappers()

    def setup_precision_plugin(self) -> None:
        super().setup_precision_plugin()
        self._redirect_wrappers()
        plugin = self.precision_plugin
        gradients.use_our_scaler(plugin, self.root_device)
        for name, ours in (
            ("clip_grad_by_norm", gradients.clip_by_norm),
            ("clip_grad_by_value", gradients.clip_by_value),
        ):
            if getattr(type(plugin), name) is getattr(Precision, name):
                vars(plugin)[name] = ours

    def _redirect_wrappers(self) -> None:
        """`self.optimizers()` would otherwise run the plain class's methods on sharded state."""
        for wrapper in self._lightning_optimizers:
            methods = api.redirected_methods(wrapper.optimizer)
            vars(wrapper).update({name: each for name, each in methods.items() if name != "step"})

    def teardown(self) -> None:
        """The model stays sharded and on its device, where it can go on running."""
        assert self.cluster_environment is not None and self.accelerator is not None
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    # Steps.

    @contextlib.contextmanager
    def block_backward_sync(self) -> Any:
        with api.no_sync_if_free(self._module):
            yield

    def _as_forward(self, wanted: bool = True) -> contextlib.AbstractContextManager[object]:
        """A step takes the place of `forward`, so it too may read any sharded weight."""
        return api.as_forward() if wanted and self._options.stage == 3 else contextlib.nullcontext()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_forward(self._module.automatic_optimization):  # else it also runs backward
            return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_forward():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_forward():
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_forward():
            outputs = super().predict_step(*args, **kwargs)
        # They are kept, and may be read by one rank alone or after the weights have changed.
        return api.materialized(outputs, "Predicting")

    def on_predict_end(self) -> None:
        """Lightning repeats no sample here. So serve the ranks that have a batch more."""
        current_mesh().all.all_gather_object("end of predict")

    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        """Tensor- and context-parallel ranks have one batch, which a sum must count once."""
        return super().reduce(tensor, group or self._data_group, reduce_op)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = super().reduce(torch.tensor(int(decision), device=self.root_device), None, "sum")
        return bool(votes == self.world_size if all else votes)

    # Checkpoints.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._options.saves_folders:
            return self._module.state_dict(keep_vars=True)
        return whole_weights(self._module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return {} if self._options.saves_folders else whole_optimizer_state(optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if not self._options.saves_folders:
            with checkpoints.together("save", filepath):
                super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        checkpoints.require_plain_io(filepath, self.checkpoint_io, storage_options)
        given, own = checkpoint.get("state_dict", {}), self._module.state_dict(keep_vars=True)
        weights = [
            name for name, param in self._module.named_parameters() if own.get(name) is param
        ]
        if given.keys() != own.keys() or any(given[name] is not own[name] for name in weights):
            raise CheckpointError(
                "A hook or callback has changed checkpoint['state_dict'], but a sharded checkpoint "
                "is written from the model itself. Use state_dict_type='full'."
            )
        optimizers = self.optimizers if "optimizer_states" in checkpoint else []
        checkpoints.save_folder(filepath, self._module, optimizers, checkpoint | {"state_dict": {}})

    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        path: api.PathLike = checkpoint_path
        if checkpoints.is_folder(path):
            return checkpoints.read_rest(path, weights_only) | {_FOLDER: path}
        return super().load_checkpoint(checkpoint_path, weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if _FOLDER in checkpoint:
            checkpoints.load_folder(checkpoint[_FOLDER], self._module, [], strict)
        else:
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        strict = self._module.strict_loading
        if _FOLDER in checkpoint:
            checkpoints.load_folder(checkpoint[_FOLDER], self._module, self.optimizers, strict)
            return
        if self.precision_plugin.precision in ("16-true", "bf16-true"):
            self.load_model_state_dict(checkpoint, strict)  # Lightning's cast lost the low bits
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            load_optimizer_state(optimizer, saved)


def _count_each_batch_once(model: nn.Module) -> None:
    """Or torchmetrics would count a batch once for each rank that shares it."""
    if api.group_size(init()) > 1:
        for metric in model.modules():
            if isinstance(metric, Metric) and not (metric.process_group or metric.dist_sync_fn):
                # Not a process group, which would keep the metric from being copied.
                metric.dist_sync_fn = _from_data_ranks


def _from_data_ranks(state: Tensor, group: Any = None) -> list[Tensor]:
    return gather_all_tensors(state, group)[:: api.group_size(init())]
