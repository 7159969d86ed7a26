"""Mixed precision: which parameters compute in 16 bits, and the casts of inputs that this needs.

Warns if casting the model's inputs loses more than ordinary rounding does.
"""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from shardwise._log import warn_at_user_line
from shardwise._params.packed import is_8_bit_float
from shardwise._params.param import Bucket, sharded_param, sharded_params
from shardwise._params.stage3.unit import ShardedBucket
from shardwise._torch.autograd import in_function_transform
from shardwise._torch.compiler import compiled_only_inline, on_wrapping, wrapped_by
from shardwise._torch.fake import faking
from shardwise._torch.hooks import Hooks
from shardwise._torch.tensors import is_norm_with_statistics, leaves, map_only, own_parameters

_CALLS_ON_HOST, _CALLS_ON_DEVICE = 8, 2  # reading a device's tensor makes the host wait
_MOST_ELEMENTS = 1 << 20  # of one input
_TARGETS = re.compile(r"label|target|^y$")
_TIMES = re.compile(r"time_?steps?$|^ts?$")
_MASK = 1e4  # below minus this, a value only stands for minus infinity


class CastCheck:
    """Checks the inputs of a model's first calls for values that the cast would damage."""

    def __init__(self) -> None:
        self.calls = 0

    @property
    def is_done(self) -> bool:
        return self.calls >= _CALLS_ON_HOST

    def run(self, module: nn.Module, dtype: torch.dtype, args: Any, kwargs: Any) -> None:
        if faking() or in_function_transform():
            return
        self.calls += 1
        for name, argument in _named(module, args, kwargs):
            for value in leaves(argument):
                if not _is_narrowed(value, dtype) or _TARGETS.search(name):
                    continue
                if not value.is_cpu and (self.calls > _CALLS_ON_DEVICE or _is_capturing(value)):
                    continue
                if (worst := _worst_loss(name, value.detach(), dtype)) is not None:
                    self.calls = _CALLS_ON_HOST
                    warn_at_user_line(
                        "cast inputs",
                        f"compute_dtype casts the model's floating inputs to {dtype}, so in "
                        f"`{name}` {float(worst):.7g} arrives as {float(worst.to(dtype)):.7g}. If "
                        "that matters, as for a timestep or a position, pass cast_inputs=False to "
                        "shard(): torch's own layers still cast what reaches them.",
                        any_rank=True,
                    )
                    return


def _named(module: nn.Module, args: Any, kwargs: Any) -> list[tuple[str, object]]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError):  # a scripted module
        names = []
    names += [f"args[{index}]" for index in range(len(names), len(args))]
    return [*zip(names, args, strict=False), *kwargs.items()]


def _is_narrowed(value: object, dtype: torch.dtype) -> bool:
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested:
        return False
    has_values = value.numel() > 0 and not value.is_meta
    return has_values and value.is_floating_point() and value.itemsize > dtype.itemsize < 4


def _is_capturing(value: Tensor) -> bool:
    capturing = getattr(torch.get_device_module(value.device), "is_current_stream_capturing", None)
    return bool(capturing and capturing())


def _worst_loss(name: str, value: Tensor, dtype: torch.dtype) -> Tensor | None:
    """The number that changes most, if the input is of a kind that needs its digits.

    A feature or a pixel loses a small share of its size, and that does no harm.
    """
    one_for_each_sample = value.dim() == 0 or value.numel() == len(value)
    rows = value.reshape(1, -1) if one_for_each_sample else value.reshape(-1, value.shape[-1])
    rows = rows[: max(1, _MOST_ELEMENTS // rows.shape[1]), :_MOST_ELEMENTS].cpu().double()
    rows = torch.where(rows.isfinite() & (rows > -_MASK), rows, 0)
    rounded = rows.to(dtype).double()
    errors = (rounded - rows).abs()
    worst = errors.max()
    # Only its name tells one number for each frame from a table of features.
    one_for_each_frame = value.dim() == 2 and bool(_TIMES.search(name))
    is_timestep = (one_for_each_sample or one_for_each_frame) and worst > 0.25 and rows.min() >= 0
    # Positions count up, and neighbours among them become equal.
    are_positions = rows.shape[1] >= 8 and (rows.diff() > 0).all() and (rounded.diff() == 0).any()
    # An offset, as in timestamps, leaves few bits for the differences.
    has_offset = worst > (rows.max() - rows.min()) / 16 > 0
    matters = is_timestep or (worst > 0.5 and (are_positions or has_offset))
    return rows.flatten()[errors.argmax()] if matters else None


_KEY = "shardwise.cast"
_AUTOCAST_ADVICE = (
    "Stage 3 is running fp32 weights under autocast. It gathers twice the bytes, and autocast "
    "keeps a whole 16-bit copy of the model on every rank until backward. Pass "
    "compute_dtype=torch.bfloat16 (or torch.float16) to shard(), to the Trainer in place of "
    "bf16=True, or to Lightning's strategy. The master weights stay fp32."
)


def kept_as_they_are(model: nn.Module) -> set[nn.Parameter]:
    """Those that the model marks as fp32 or that match fp32 statistics; FP8 codes and scales."""
    kept: set[nn.Parameter] = set()
    for module in model.modules():
        if is_norm_with_statistics(module):
            kept.update(module.parameters())
        own = dict(module.named_parameters(recurse=False))
        if any(map(is_8_bit_float, own.values())):
            kept.update(p for name, p in own.items() if is_8_bit_float(p) or "scale" in name)
        marks = [
            mark
            for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
            for mark in getattr(module, attribute, None) or ()
        ]
        if marks:
            pattern = "|".join(re.escape(mark).replace(r"\*", ".*") for mark in marks)
            marked = re.compile(rf"(^|\.)({pattern})($|\.)")
            named = module.named_parameters(remove_duplicate=False)
            kept.update(param for name, param in named if marked.search(name))
    return kept


def advise_against_autocast(buckets: list[Bucket]) -> None:
    """For stage 3 without `compute_dtype`. Small fp32 adapters on a 16-bit model cost nothing."""
    sizes = {bucket: bucket.layout.size for bucket in buckets}
    wide = [bucket for bucket in buckets if bucket.dtype == torch.float32]
    if 2 * sum(sizes[bucket] for bucket in wide) > sum(sizes.values()):
        for bucket in wide:
            if isinstance(bucket, ShardedBucket) and bucket.group.size > 1:
                bucket.unit.autocast_advice = _AUTOCAST_ADVICE


def cast_inputs(
    model: nn.Module,
    dtype: torch.dtype,
    of_model: bool = True,
    is_sharded: Callable[[Tensor], object] = sharded_param,
) -> None:
    """Cast the floating inputs of torch's own layers, and those of the model if `of_model`.

    An fp32 buffer or module turns activations back into fp32, which such a layer would refuse.
    Other modules are left to their own casts.
    """
    # Where torch's code takes the inputs, it is a layer that needs them cast.
    is_users = not _is_stock(type(model).forward)
    for module in model.modules():
        if module is model and not of_model and (is_users or not _is_stock_layer(module)):
            Hooks(_KEY, _cast).remove_from(module)  # of an earlier `shard`
            continue
        check = CastCheck() if module is model and _takes_own_inputs(model) else None
        params = own_parameters(module)
        if parametrize.is_parametrized(module):
            params += module.parametrizations.parameters()  # type: ignore[union-attr]
        params = [param for param in params if is_sharded(param) and param.is_floating_point()]
        if len({param.dtype for param in params}) == 1 and _is_stock_layer(module):
            # A norm with fp32 statistics takes 16-bit inputs, and then returns 16 bits.
            if not (is_norm_with_statistics(module) and params[0].itemsize > dtype.itemsize):
                _cast_like(params[0], module, check, prepend=False)
        elif module is model:
            computing = (param for param in model.parameters() if param.dtype == dtype)
            if (first := next(computing, None)) is not None:
                _cast_like(first, module, check, prepend=True)


def _cast_like(param: Tensor, module: nn.Module, check: CastCheck | None, prepend: bool) -> None:
    """The hook reads the dtype from `param`, so it stays right in a copy that is cast again."""
    hook = functools.partial(_cast, param, check=check)
    Hooks(_KEY, hook, outermost=prepend, with_kwargs=True).add_to(module)
    if check and (sparams := sharded_params(module.parameters())):
        mesh = sparams[0].bucket.mesh
        mesh.install_once(_check_on_wrapper, lambda: on_wrapping(_check_on_wrapper))


def _check_on_wrapper(wrapper: nn.Module, module: nn.Module) -> None:
    """Compiled code cannot read values, so check in a hook on `torch.compile`'s wrapper."""
    if (hook := Hooks(_KEY, _cast).found_on(module)) and (check := hook.keywords.get("check")):
        Hooks(_KEY, functools.partial(_check, hook.args[0], check), with_kwargs=True).add_to(
            wrapper
        )


@compiled_only_inline
def _check(like: Tensor, check: CastCheck, module: nn.Module, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and not check.is_done:
        inside = wrapped_by(module)
        check.run(module if inside is None else inside, like.dtype, args, kwargs)


def _takes_own_inputs(module: nn.Module) -> bool:
    """Whether user code gets the inputs first. It could need more bits than a layer does."""
    if isinstance(module, nn.Sequential) and _is_stock(type(module).forward) and len(module):
        return _takes_own_inputs(module[0])
    return not _is_stock(type(module).forward)


def _is_stock(definition: object) -> bool:
    return getattr(definition, "__module__", "").startswith("torch.nn.modules.")


def _is_stock_layer(module: nn.Module) -> bool:
    stock = list(filter(_is_stock, type(module).__mro__))
    return stock[0].__module__.rpartition(".")[2] not in ("module", "container")


@compiled_only_inline
def _cast(
    like: Tensor, module: nn.Module, args: Any, kwargs: Any, check: CastCheck | None = None
) -> Any:
    if check is not None:
        _check(like, check, module, args, kwargs)
    dtype = like.dtype

    def differs(value: object) -> bool:
        return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != dtype

    if not any(map(differs, leaves((args, kwargs)))):
        return None
    # Attention takes a faster path if its inputs are one object. `id` would make the compiler
    # start anew for each batch.
    cast: list[tuple[Tensor, Tensor]] = []

    def convert(value: Tensor) -> Tensor:
        if not differs(value):
            return value
        for original, converted in cast:
            if original is value:
                return converted
        cast.append((value, value.to(dtype)))
        return cast[-1][1]

    return map_only(Tensor, convert, (args, kwargs))
