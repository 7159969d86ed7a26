"""`deepspeed.zero`: build a partitioned model, and gather its parameters."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise._comm.world import init
from shardwise._errors import ArgumentError
from shardwise._params.access import gathered, parameters_in
from shardwise._params.init import building
from shardwise._params.init.sharded_init import adopt, constructing
from shardwise._params.param import stored_param
from shardwise._params.stage3.runtime import runtime
from shardwise.compat._arguments import ignore
from shardwise.compat.deepspeed._config import Config
from shardwise.compat.deepspeed._parameters import CLASSES, ZeroParamStatus
from shardwise.compat.deepspeed._source import ConfigSource

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "register_external_parameter"]


class _Reusable(contextlib.ContextDecorator):
    """A context that can be entered again, also from inside itself."""

    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[None]] | None) -> None:
        self._make = make or contextlib.nullcontext
        self._entered: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        context = self._make()
        context.__enter__()
        self._entered.append(context)

    def __exit__(self, *exception: Any) -> None:
        self._entered.pop().__exit__(*exception)


class Init(_Reusable):
    """`shardwise.sharded_init` with DeepSpeed's arguments and `ds_*` attributes.

    The dtype is `dtype`, else the configuration's, else fp16. A `module` is partitioned at once.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: dist.ProcessGroup | None = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: ConfigSource | None = None,
        config: ConfigSource | None = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: object = None,
        zero_param_parallel_group: object = None,
        zero_quantized_weights: bool = False,
        zero_quantized_nontrainable_weights: bool = False,
        sequence_data_parallel_group: dist.ProcessGroup | None = None,
        param_swapper: object = None,
        tensor_overrides: object = None,
    ) -> None:
        if not enabled:
            super().__init__(None)
            return
        source = config_dict_or_path if config is None else config
        settings = None if source is None else Config(source)
        _refuse(
            mpu=mpu is not None,
            data_parallel_group=_is_subgroup(data_parallel_group),
            sequence_data_parallel_group=_is_subgroup(sequence_data_parallel_group),
            zero_quantized_weights=zero_quantized_weights,
            zero_quantized_nontrainable_weights=zero_quantized_nontrainable_weights,
        )
        ignore(
            "zero.Init",
            mem_efficient_linear=not mem_efficient_linear,
            remote_device=remote_device not in (None, "none"),
            pin_memory=pin_memory,
            zero_param_parallel_group=zero_param_parallel_group is not None,
            param_swapper=param_swapper is not None,
            tensor_overrides=tensor_overrides is not None,
        )
        if settings is not None:
            init()  # so that one rank speaks
            settings.report_ignored()
        if dtype is None:
            dtype = torch.float16 if settings is None else settings.compute_dtype or torch.float32
        super().__init__(lambda: constructing(dtype, CLASSES))
        if module is not None:
            if not isinstance(module, nn.Module):
                raise ArgumentError(f"module must be an nn.Module, not {type(module).__name__}.")
            with self:
                adopt(module)


class GatheredParameters(_Reusable):
    """`shardwise.gathered`. It does nothing if none of the parameters is sharded."""

    def __init__(
        self,
        params: Tensor | Iterable[Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        listed = list(parameters_in(params)) if enabled else []
        ours = any(stored_param(param) or building.is_building(param) for param in listed)
        super().__init__((lambda: gathered(listed, modifier_rank)) if ours else None)
        if fwd_module is not None:
            for param in listed:
                register_external_parameter(fwd_module, param)


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Keep `parameter` whole throughout the forward pass of `module`."""
    if not isinstance(module, nn.Module) or not isinstance(parameter, nn.Parameter):
        raise ArgumentError(
            "register_external_parameter() takes an nn.Module and an nn.Parameter, not "
            f"{type(module).__name__} and {type(parameter).__name__}."
        )
    runtime.add_needs(module, [parameter])


def _is_subgroup(group: dist.ProcessGroup | None) -> bool:
    return group is not None and dist.get_world_size(group) != dist.get_world_size()


def _refuse(**given: object) -> None:
    for name in filter(given.get, given):
        raise ArgumentError(
            f"zero.Init does not support this {name}: Shardwise partitions unquantised weights "
            "over all ranks. Leave it out."
        )
