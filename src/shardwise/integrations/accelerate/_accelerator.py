"""The Accelerator: its options, and every method of the stock one that it overrides."""

import contextlib
import functools
import inspect
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import accelerate  # type: ignore[import-untyped]
import torch
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from accelerate.state import PartialState  # type: ignore[import-untyped]
from torch import Tensor, nn
from torch.optim import Optimizer

import shardwise as sw
from shardwise import _adapter_api as api
from shardwise._adapter_api import ArgumentError
from shardwise.integrations.accelerate import _data_ranks, _setup, _state, _weights
from shardwise.integrations.accelerate._optimizer import PreparedOptimizer
from shardwise.integrations.accelerate._replacing import replaced
from shardwise.integrations.accelerate._roll_call import roll_call
from shardwise.integrations.accelerate._sharding import Sharding

_UNPREPARED = (
    "No optimizer has been prepared. One that is not keeps its whole state on every rank, gathers "
    "for each step, and cannot update weights under compute_dtype. Pass it to "
    "accelerator.prepare()."
)


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """`accelerate.Accelerator`, with the models and optimizers that it prepares sharded.

    Besides the stock arguments it takes, by keyword, the options of `shard` (`stage`,
    `compute_dtype`, `offload`, ...) and of `init` (`tensor_parallel`, `replicas`, ...). Tensor-
    and context-parallel ranks that share a batch count as one process. `experts` is as for
    `expert_parallel`.
    """

    _takes_sharded_models = True  # the stock class refuses them
    _serves_lone_ranks = True  # see Note [Roll calls]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options, world_options = (
            api.take(n, kwargs) for n in (api.SHARD_OPTIONS, api.INIT_OPTIONS)
        )
        experts = kwargs.pop("experts", None)
        api.check_stage(options.get("stage", 3))
        given = dict(inspect.signature(accelerate.Accelerator).bind(*args, **kwargs).arguments)
        _setup.refuse_conflicts(given)
        self._world = world = _setup.join_world(given, world_options)
        self._sharding = self._new_sharding(options)
        self._sharding.experts = experts
        if world.device.type == "cpu" and (world.size > 1 or not PartialState._shared_state):
            given["cpu"] = True
        super().__init__(**given)
        if "device" in world_options or self.device.type != world.device.type:
            PartialState().device = self.state.device = world.device
        self.scaler: Any
        if self.scaler or options.get("compute_dtype") == torch.float16:
            scaling = self.scaler_handler.to_kwargs() if self.scaler_handler else {}
            self.scaler = sw.GradScaler(**scaling)
        roll_call().enrol(self)
        if self._serves_lone_ranks:
            roll_call().enable()

    def _new_sharding(self, options: dict[str, Any]) -> Sharding:
        return Sharding(options)

    # Preparing.

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        models = [each for each in args if isinstance(each, nn.Module)]
        self._shard(models, [each for each in args if isinstance(each, Optimizer)])
        return super().prepare(*args, device_placement=device_placement)

    def _shard(
        self, models: list[nn.Module], optimizers: list[Optimizer], for_evaluation: bool = False
    ) -> None:
        inner = [o.optimizer if isinstance(o, AcceleratedOptimizer) else o for o in optimizers]
        if all(map(api.went_through_shard, models)) and self._sharding.knows(models, inner):
            return
        roll_call().communicate()
        if self._serves_lone_ranks:
            roll_call().keep(self)
        with roll_call().paused():
            self._sharding.add(models, inner, for_evaluation)
            if self._serves_lone_ranks:  # a Trainer seeds its ranks itself
                api.share_random_state_in_group()
        for model in map(api.without_wrappers, models):
            for each in _weights.savers_in(model):
                roll_call().enrol(each)
                if self._serves_lone_ranks or any(map(sw.is_sharded, each.parameters())):
                    _weights.gather_before_saving(each)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        self._shard([model], [], evaluation_mode)
        # What is left is autocast and compilation: no move, and no DDP wrapper.
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Any:
        self._shard([], [optimizer])
        if not isinstance(optimizer, PreparedOptimizer):
            inner = (
                optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
            )
            places = self.device_placement if device_placement is None else device_placement
            optimizer = PreparedOptimizer(
                inner, places and not api.sharded_form(inner), self.scaler
            )
            roll_call().enrol(optimizer)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if api.group_size(self._world) > 1:
            prepared.__class__ = _data_ranks.Scheduler
        return prepared

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        # With one process Accelerate shuffles by torch's own generator, which a group must share.
        is_one_group = self._world.data_size == 1 < self._world.size
        with replaced(self, rng_types=[*self.rng_types, *["torch"] * is_one_group]):
            prepared = super().prepare_data_loader(data_loader, *args, **kwargs)
        return _data_ranks.adopt(prepared, self._world)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return _data_ranks.adopt(super().skip_first_batches(dataloader, num_batches), self._world)

    # The step.

    @contextlib.contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        roll_call().train()
        with super().accumulate(*models):
            yield

    def no_sync(self, model: nn.Module) -> Any:
        """Only stage 1 defers its reductions, since its gradients are whole in any case."""
        return api.no_sync_if_free(model)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        roll_call().train()
        if self._models and not self._optimizers:
            api.warn_once(_UNPREPARED)
        super().backward(loss, **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        roll_call().train()
        chosen = self._current_optimizers() if optimizer is None else optimizer
        for each in chosen if isinstance(chosen, list | tuple) else [chosen]:
            if self.scaler:
                self.scaler.unscale_(
                    each.optimizer if isinstance(each, PreparedOptimizer) else each
                )

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor | None:
        chosen = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self.unscale_gradients()
        for sharded in self._sharded_optimizers():
            if api.settings_of(sharded).step_in_backward and max_norm == math.inf:
                return None  # there are no gradients to measure
            if _trained(chosen) == _trained(api.parameters(sharded)):
                return sharded.clip_grad_norm_(max_norm, norm_type)
        return nn.utils.clip_grad_norm_(chosen, max_norm, norm_type)

    @contextlib.contextmanager
    def join_uneven_inputs(
        self, joinables: Any, even_batches: bool | None = None
    ) -> Iterator[None]:
        roll_call().train()
        with contextlib.ExitStack() as stack:
            for loader in self._dataloaders if even_batches is not None else ():
                if hasattr(sampler := loader.batch_sampler, "even_batches"):
                    stack.enter_context(replaced(sampler, even_batches=even_batches))
            if not (self.even_batches if even_batches is None else even_batches):
                if len(sharded := self._sharded_optimizers()) != 1:
                    raise ArgumentError(
                        f"join_uneven_inputs follows one model's steps, and {len(sharded)} are "
                        "prepared with an optimizer. Leave even_batches at True."
                    )
                stack.callback(roll_call().begin)
                stack.enter_context(roll_call().paused())
                followers = [*self._schedulers, *filter(None, [self.scaler])]
                stack.enter_context(sharded[0].join(*followers))
            yield

    def _current_optimizers(self) -> list[PreparedOptimizer]:
        return [each for each in self._optimizers if not api.is_replaced(each)]

    def _sharded_optimizers(self) -> list[sw.ShardedOptimizer]:
        return [*dict.fromkeys(filter(None, map(api.sharded_form, self._current_optimizers())))]

    # Between processes.

    @property
    def num_processes(self) -> int:
        return self._world.data_size

    @property
    def process_index(self) -> int:
        return self._world.data_rank

    @property
    def is_last_process(self) -> bool:
        return self._world.rank == self._world.size - 1

    @contextlib.contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            with _data_ranks.as_data_ranks():
                own = stack.enter_context(super().split_between_processes(inputs, apply_padding))
            yield own

    def wait_for_everyone(self) -> None:
        roll_call().begin()  # a loop may have ended within a step
        roll_call().barrier()
        super().wait_for_everyone()

    def main_process_first(self) -> Any:
        roll_call().communicate()
        return super().main_process_first()

    def local_main_process_first(self) -> Any:
        roll_call().communicate()
        return super().local_main_process_first()

    def gather(self, tensor: Any) -> Any:
        roll_call().communicate()
        return _data_ranks.of_leaders(super().gather(api.materialized(tensor)), self._world)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        roll_call().communicate()
        input_data = api.materialized(input_data)
        if use_gather_object or not all(isinstance(x, Tensor) for x in api.leaves(input_data)):
            input_data = input_data if api.leads_group(self._world) else []
            use_gather_object = True
        return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        roll_call().communicate()
        tensor = api.materialized(tensor)
        if reduction == "sum":
            tensor = _data_ranks.only_on_leaders(tensor, self._world)
        return super().reduce(tensor, reduction, scale)

    def pad_across_processes(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        roll_call().communicate()
        return super().pad_across_processes(tensor, *args, **kwargs)

    def check_trigger(self) -> bool:
        roll_call().communicate()
        with replaced(self, reduce=super().reduce):  # any rank of a group may have set it
            return bool(super().check_trigger())

    def free_memory(self, *objects: Any) -> Any:
        roll_call().communicate()
        return super().free_memory(*objects)

    def end_training(self) -> None:
        """Unlike the stock method it keeps the process group, over which the weights lie."""
        roll_call().communicate()
        for tracker in self.trackers:
            tracker.finish()

    # Saving and loading.

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        return _weights.state_dict_of(api.without_wrappers(model))

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        whole = _weights.made_whole(obj, self._sharding.models, for_all=False)
        if self._world.is_main:  # the stock method reads the tensors on ranks that write nothing
            super().save(whole, f, safe_serialization)

    def save_model(
        self,
        model: nn.Module,
        save_directory: Any,
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        model = api.without_wrappers(model)
        arguments = model, save_directory, max_shard_size, safe_serialization
        if _weights.stream_to_folder(*arguments):
            return
        with _weights.lending(model, f"save to {save_directory}") as writes:
            if writes:
                super().save_model(*arguments)

    def save_state(
        self, output_dir: Any = None, safe_serialization: bool = True, **kwargs: Any
    ) -> Path:
        stock = functools.partial(super().save_state, output_dir, safe_serialization, **kwargs)
        with roll_call().paused(False):  # rank 0 makes requests, within `join_uneven_inputs` too
            return _state.save_state(self, stock, safe_serialization)

    def load_state(self, *args: Any, strict: bool = True, **kwargs: Any) -> None:
        kwargs = {"map_location": "cpu"} | kwargs  # a stock checkpoint's optimizer state is whole
        _state.load_state(self, functools.partial(super().load_state, *args, **kwargs), strict)


def _trained(params: Iterable[Tensor]) -> set[int]:
    return {id(param) for param in params if param.requires_grad}
