"""`deepspeed.zero`: build a sharded model, and gather its parameters."""

import contextlib
import enum
import inspect
import itertools
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise import _adapter_api as api
from shardwise import gathered, init
from shardwise._adapter_api import ArgumentError, ignore
from shardwise.compat.deepspeed._config import Config
from shardwise.compat.deepspeed._source import ConfigSource

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "register_external_parameter"]


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3  # never shown: a prefetch is not visible on the parameter


# Not an attribute, so that a copy or a pickle of a parameter does not inherit its `ds_id`.
_ids = WeakIdKeyDictionary()
_next_id = itertools.count()


class _ZeroParameter(nn.Parameter):
    """A parameter of `Init`, with the `ds_*` attributes. It has a subclass for each state."""

    ds_status = ZeroParamStatus.AVAILABLE

    @property
    def ds_id(self) -> int:
        return int(_ids[self])

    @property
    def ds_shape(self) -> torch.Size:
        return self.shape

    @property
    def ds_numel(self) -> int:
        return self.shape.numel()

    @property
    def ds_tensor(self) -> Tensor:
        """This rank's shard, for reading."""
        return api.final_local_shard(self)


class _NotAvailable(_ZeroParameter):
    ds_status = ZeroParamStatus.NOT_AVAILABLE

    def numel(self) -> int:
        """1, as scripts expect; the true size for torch, Shardwise and the module's constructor."""
        frame = inspect.currentframe()
        caller = frame.f_back if frame else None
        package = caller.f_globals.get("__name__", "").partition(".")[0] if caller else ""
        if package in ("torch", "shardwise") or _is_being_made(self, caller):
            return self.ds_numel
        return 1

    nelement = numel


def _is_being_made(param: nn.Parameter, frame: FrameType | None) -> bool:
    while frame and api.in_sharded_init():
        code = frame.f_code
        if code.co_name == "__init__" and code.co_argcount:
            module = frame.f_locals.get(code.co_varnames[0])
            if isinstance(module, nn.Module) and any(
                p is param for p in api.own_parameters(module)
            ):
                return True
        frame = frame.f_back
    return False


class _Building(_NotAvailable):
    """Looks sharded, but stays whole until its initialisers have run."""

    def detach(self) -> Tensor:
        values = super().detach()
        return api.as_leaf(_Building, values) if api.called_by_parameter_constructor() else values


class _Sharded(_NotAvailable, api.Placeholder):
    pass


class _Unsharded(_ZeroParameter, api.UnshardedParameter):
    pass


class _Gathered(_ZeroParameter, api.CopiedAsPlain):
    pass


_CLASSES = api.ParamClasses(
    sharded=_Sharded,
    unsharded=_Unsharded,
    gathered=_Gathered,
    building=_Building,
    enroll=lambda param: _ids.setdefault(param, next(_next_id)),
)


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

    The dtype is `dtype`, else the configuration's, else fp16. A `module` is sharded at once.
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
        super().__init__(lambda: api.constructing(dtype, _CLASSES))
        if module is not None:
            if not isinstance(module, nn.Module):
                raise ArgumentError(f"module must be an nn.Module, not {type(module).__name__}.")
            with self:
                api.adopt(module)


class GatheredParameters(_Reusable):
    """`shardwise.gathered`. It does nothing if none of the parameters is sharded."""

    def __init__(
        self,
        params: Tensor | Iterable[Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        listed = list(api.parameters_in(params)) if enabled else []
        ours = any(map(api.is_managed, listed))
        super().__init__((lambda: gathered(listed, modifier_rank)) if ours else None)
        if fwd_module is not None:
            for param in listed:
                register_external_parameter(fwd_module, param)


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Keep `parameter` unsharded throughout the forward pass of `module`."""
    if not isinstance(module, nn.Module) or not isinstance(parameter, nn.Parameter):
        raise ArgumentError(
            "register_external_parameter() takes an nn.Module and an nn.Parameter, not "
            f"{type(module).__name__} and {type(parameter).__name__}."
        )
    api.unshard_during_forward(module, parameter)


def _is_subgroup(group: dist.ProcessGroup | None) -> bool:
    return group is not None and dist.get_world_size(group) != dist.get_world_size()


def _refuse(**given: object) -> None:
    for name in filter(given.get, given):
        raise ArgumentError(
            f"zero.Init does not support this {name}: Shardwise shards unquantised weights "
            "over all ranks. Leave it out."
        )
