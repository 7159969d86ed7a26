"""What a parameter made under `zero.Init` shows of itself."""

import enum
import inspect
import itertools
from types import FrameType

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._params.access import local_shard
from shardwise._params.init import building
from shardwise._params.param import ParamClasses
from shardwise._params.stage3.placeholder import Placeholder
from shardwise._params.stage3.unsharded import UnshardedParameter
from shardwise._torch.subclasses import CopiedAsPlain
from shardwise._torch.tensors import as_leaf, called_by_parameter_constructor, own_parameters


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3  # never shown: a prefetch is not visible on the parameter


# Beside the parameters, so that a copy or a pickle does not take the number along.
_ids = WeakIdKeyDictionary()
_next_id = itertools.count()


class _Described(nn.Parameter):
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
        """This rank's elements, for reading."""
        if (construction := building.construction()) is None:
            return local_shard(self)
        construction.shard([self])
        return local_shard(self).to(construction.final_dtype(self))


class _Absent(_Described):
    ds_status = ZeroParamStatus.NOT_AVAILABLE

    def numel(self) -> int:
        """1, except to code that would go wrong: torch, Shardwise and the module's constructor."""
        frame = inspect.currentframe()
        caller = frame.f_back if frame else None
        package = caller.f_globals.get("__name__", "").partition(".")[0] if caller else ""
        if package in ("torch", "shardwise") or _is_being_made(self, caller):
            return self.ds_numel
        return 1

    nelement = numel


def _is_being_made(param: nn.Parameter, frame: FrameType | None) -> bool:
    while frame and building.construction():
        code = frame.f_code
        if code.co_name == "__init__" and code.co_argcount:
            module = frame.f_locals.get(code.co_varnames[0])
            if isinstance(module, nn.Module) and any(p is param for p in own_parameters(module)):
                return True
        frame = frame.f_back
    return False


class _Waiting(_Absent):
    """Whole until its initialisers have run, which nobody should notice."""

    def detach(self) -> Tensor:
        values = super().detach()
        return as_leaf(_Waiting, values) if called_by_parameter_constructor() else values


class _Partitioned(_Absent, Placeholder):
    pass


class _Open(_Described, UnshardedParameter):
    pass


class _Gathered(_Described, CopiedAsPlain):
    pass


CLASSES = ParamClasses(
    sharded=_Partitioned,
    unsharded=_Open,
    gathered=_Gathered,
    building=_Waiting,
    enroll=lambda param: _ids.setdefault(param, next(_next_id)),
)
