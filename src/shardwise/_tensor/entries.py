"""Where a whole tensor is cut along the sequence: in the input of the first layers, and of blocks.

Note [Where the sequence is cut]
Token ids are cut as they go into an embedding, and an image as it goes into the convolution that
makes its patches. So the model still has them whole for its masks and positions. Each block cuts
its input too if that is whole, as after a fallback, and evens it out if tokens were added. Every
cut gives the same result, so a wrong guess of the dimension can only cost time and memory.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise import _operators as operators
from shardwise._comm.group import Group
from shardwise._errors import ArgumentError
from shardwise._layout.ownership import Ownership
from shardwise._tensor import collectives, masks, recent, terms
from shardwise._tensor.split import Split
from shardwise._tensor.tensor import (
    NOT_IN_ONE_GRAPH,
    ContextTensor,
    Function,
    SplitTensor,
    in_context,
    local_of,
    splits_of,
    wrap,
)
from shardwise._torch.autograd import reads_values
from shardwise._torch.compiler import break_graph, compiled_only_inline
from shardwise._torch.hooks import Hooks
from shardwise._torch.tensors import leaves

KEY = "shardwise.context"
_MARK = "_shardwise_context"  # on a model and its blocks; true once a pass has cut something
_TRANSFORMER_LAYERS = nn.TransformerEncoderLayer, nn.TransformerDecoderLayer, nn.MultiheadAttention
_FIRST_LAYERS = nn.Embedding, nn.Linear, nn.LayerNorm, nn.RMSNorm
_LENGTH_DIMS = {"scaled_dot_product_attention": -2, "softmax": -2, "conv1d": -1}
_CACHES = ("past_key_values", "cache_params")


class _Pass(threading.local):
    def __init__(self) -> None:
        self.has_split, self.undo = False, contextlib.ExitStack()
        self.is_paused = False
        self.lengths: set[int] = set()  # of the sequences that masks are now built for


_pass = _Pass()


def find(model: nn.Module, blocks: set[nn.Module]) -> list[nn.Module]:
    """The outermost blocks, and the layers outside of them that may be the first to get tokens."""
    found: dict[nn.Module, None] = {}
    pending = [(model, False)]
    while pending:
        module, is_listed = pending.pop()
        embeds = any(isinstance(m, nn.Embedding) or _patch_height(m) for m in module.modules())
        is_block = module in blocks and any(module.children()) and (is_listed or not embeds)
        is_layer = isinstance(module, _FIRST_LAYERS) and not any(module.children())
        if is_block or is_layer or isinstance(module, _TRANSFORMER_LAYERS) or _patch_height(module):
            found[module] = None
        else:
            in_list = isinstance(module, nn.ModuleList)
            pending += reversed([(child, in_list) for child in module.children()])
    return [each for each in found if not isinstance(each, torch.jit.ScriptModule)]


def mark(model: nn.Module, dims: Mapping[nn.Module, int | None]) -> None:
    """`dims` has the sequence dimension of each entry's input, where it is known."""
    vars(model).setdefault(_MARK, False)
    for module, dim in dims.items():
        if isinstance(module, _TRANSFORMER_LAYERS):
            dim = int(bool(getattr(module, "self_attn", module).batch_first))
        if any(module.children()):
            vars(module).setdefault(_MARK, True)
        Hooks(KEY, functools.partial(_cut, dim), with_kwargs=True).add_to(module)


def unmark(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_MARK, None)
        Hooks(KEY, _cut).remove_from(module)


def are_in(module: nn.Module) -> bool:
    """Whether a call of it splits the sequence. That of a lone embedding does not."""
    return any(_MARK in vars(each) for each in module.modules())


@contextlib.contextmanager
def paused() -> Iterator[None]:
    before, _pass.is_paused = _pass.is_paused, True
    try:
        yield
    finally:
        _pass.is_paused = before


def stays_whole(args: Iterable[object], kwargs: Mapping[str, object]) -> bool:
    """Generation fills a cache a token at a time, which leaves nothing to split."""
    has_cache = any(kwargs.get(name) is not None for name in _CACHES) or any(
        hasattr(each, "get_seq_length") for each in (*args, *kwargs.values())
    )
    return _pass.is_paused or (has_cache and not torch.is_grad_enabled())


@compiled_only_inline
class _InModel(masks.RowMasks):
    """Also notices hooks; see Note [Hooks that see a term]. A second mode would slow each call."""

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not torch.compiler.is_compiling() and (
            func is Tensor.retain_grad or (func is Tensor.register_hook and reads_values(args[1]))
        ):
            terms.watch(args[0], is_hooked=True)
        return super().__torch_function__(func, types, args, kwargs)


def begin(group: Group, inputs: object) -> None:
    """Before a model, or a part of one that backward recomputes."""
    lengths = {splits_of(each)[0].ownership.size for each in leaves(inputs) if in_context(each)}
    _pass.has_split, _pass.lengths = False, lengths
    terms.begin(group)
    _pass.undo.enter_context(_InModel(group, _pass.lengths))
    _pass.undo.callback(masks.forget_rows)


def end() -> None:
    terms.end()
    _pass.undo.close()


def require_cut(model: nn.Module) -> None:
    """When a model's forward pass ends."""
    if terms.in_model() and vars(model).get(_MARK) is False:
        if not _pass.has_split:
            raise nothing_to_split(model)
        vars(model)[_MARK] = True


def nothing_to_split(model: nn.Module) -> ArgumentError:
    return ArgumentError(
        f"context_parallel() found no sequence in {type(model).__name__}, so each rank of a group "
        "would do all of the work. It cuts token ids before an nn.Embedding, an image before the "
        "convolution that makes its patches, and floating inputs of three dimensions before a "
        "block or linear layer. For other models, leave out context_parallel() and its option in "
        "init()."
    )


def _patch_height(module: nn.Module) -> int:
    """Of a convolution that makes patches; otherwise zero."""
    if not isinstance(module, nn.Conv2d) or module.padding not in ((0, 0), "valid"):
        return 0
    height = module.kernel_size[0]
    return height if height == module.stride[0] > 1 and module.dilation[0] == 1 else 0


def _first_input(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> object:
    if args:
        return args[0]
    name = next(iter(inspect.signature(module.forward).parameters), "")
    return kwargs.get(name)


def _split_for(module: nn.Module, tensor: Tensor, dim: int | None, group: Group) -> Split | None:
    shape = tensor.shape
    if height := _patch_height(module):
        if len(shape) != 4 or shape[2] % height or shape[2] // height < group.size:
            return None
        return Split(group, 2, Ownership.zigzag(shape[2] // height, group.size).stretched(height))
    if isinstance(module, nn.Embedding):
        if len(shape) not in (1, 2) or module.max_norm is not None or module.scale_grad_by_freq:
            return None
        dim = 0 if len(shape) == 1 else dim
    elif len(shape) == 2 and isinstance(module, _TRANSFORMER_LAYERS):
        dim = 0
    elif (
        len(shape) != 3
        or not tensor.is_floating_point()
        or (isinstance(tensor, ContextTensor) and not any(module.children()))
    ):
        return None
    if dim is None:
        is_cut = isinstance(tensor, ContextTensor) and tensor.sharding.dim < 2
        dim = tensor.sharding.dim if is_cut else int(shape[1] >= shape[0])  # type: ignore[attr-defined]
    if shape[dim] < 2 and not isinstance(tensor, ContextTensor):
        _pass.has_split = True  # there is a sequence, and nothing to gain
        return None
    return Split(group, dim, Ownership.zigzag(shape[dim], group.size))


@compiled_only_inline
def _cut(dim: int | None, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():
        break_graph(NOT_IN_ONE_GRAPH)
    if (group := terms.running.group) is None:
        return None
    tensor = _first_input(module, args, kwargs)
    _pass.has_split |= in_context(tensor)
    if type(tensor) is SplitTensor or not isinstance(tensor, Tensor) or tensor.is_nested:
        return None
    if (split := _split_for(module, tensor, dim, group)) is None:
        return None
    _pass.has_split = True
    recent.forget_copies()
    if any(module.children()):  # only its arguments count, which a recomputed block has too
        _pass.lengths.clear()
    inputs = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    _pass.lengths |= {each.shape[split.dim] for each in inputs if each.dim() == tensor.dim()}
    if not isinstance(tensor, SplitTensor):
        collectives.observe("cut", str(split.dim))
        cut = wrap(collectives.enter(tensor, split), split)
    elif tensor.sharding != split:
        cut = wrap(local_of(tensor, split), split)
    else:
        return None
    # Attention tells self-attention by the identity of its inputs.
    args = tuple(cut if each is tensor else each for each in args)
    return args, {key: cut if each is tensor else each for key, each in kwargs.items()}


@compiled_only_inline
class Finder(TorchFunctionMode):
    """Finds the entries' sequence dimensions in one pass, from the lengths that attention has."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        super().__init__()
        self._lengths: set[int] = set()
        self._shapes: dict[nn.Module, torch.Size] = {}
        self.hooks = contextlib.ExitStack()
        for module in modules:
            self.hooks.enter_context(module.register_forward_pre_hook(self._note, with_kwargs=True))

    def _note(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if isinstance(tensor := _first_input(module, args, kwargs), Tensor):
            self._shapes[module] = tensor.shape

    def __torch_function__(
        self, func: Function, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = operators.name_of(func)
        if args and name == "multi_head_attention_forward":
            self._lengths.add(len(args[0]))
        elif args and name in _LENGTH_DIMS and args[0].dim() > 2:
            self._lengths.add(args[0].shape[_LENGTH_DIMS[name]])
        return func(*args, **(kwargs or {}))

    def dim_of(self, module: nn.Module) -> int | None:
        sizes = self._shapes.get(module, ())[:2]
        dims = [dim for dim, size in enumerate(sizes) if size in self._lengths]
        return dims[0] if len(dims) == 1 else None
