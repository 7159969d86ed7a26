"""Intercepts torch's clipping functions, which have no hook."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import utils

from shardwise._torch.closures import Function, Nesting, wrap_body
from shardwise._torch.compiler import compiled_only_inline

# Called in a function's place, with its body, its first argument as a list, and its other ones.
Around = Callable[[Callable[..., Any], list[Tensor], dict[str, Any]], Any]


def around_clipping(clip: Around, measure: Around) -> Callable[[], object]:
    """Route the three clipping functions and `get_total_norm` through these. Returns the undo."""
    undo, nesting = contextlib.ExitStack(), Nesting()
    for function in utils.clip_grad_norm_, utils.clip_grad_value_, utils.clip_grads_with_norm_:
        undo.callback(wrap_body(function, functools.partial(_routed, clip, nesting)))
    undo.callback(wrap_body(utils.get_total_norm, functools.partial(_routed, measure, nesting)))
    return undo.close


def _routed(around: Around, nesting: Nesting, body: Function) -> Function:
    first, *others = inspect.signature(body).parameters

    @compiled_only_inline
    def prepared(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or nesting.inside or not (args or first in kwargs):
            return body(*args, **kwargs)
        given = args[0] if args else kwargs.pop(first)
        tensors = [given] if isinstance(given, Tensor) else list(given)

        def call(tensors: list[Tensor], **options: Any) -> Any:
            return body(tensors or given, **options)  # torch warns of a generator that is used up

        nesting.inside = True
        try:
            return around(call, tensors, dict(zip(others, args[1:], strict=False), **kwargs))
        finally:
            nesting.inside = False

    return prepared
