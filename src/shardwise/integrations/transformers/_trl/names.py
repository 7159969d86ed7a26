"""Recognises TRL's trainers, and replaces the functions that their modules have imported."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from shardwise.integrations.transformers._private import replaced


def modules_of(trainer: object) -> list[ModuleType]:
    """Those of TRL that define the trainer's classes. Empty if it is not one of TRL's."""
    names = dict.fromkeys(each.__module__ for each in type(trainer).__mro__)
    return [sys.modules[name] for name in names if name.startswith("trl.")]


def kind_of(trainer: object) -> str:
    """TRL's short name of the method, such as "DPO"; "" for any other trainer."""
    return getattr(trainer, "_name", "TRL") if modules_of(trainer) else ""


@contextlib.contextmanager
def wrapping_imports(trainer: object, **wrappers: Callable[[Any], object]) -> Iterator[None]:
    """In the block, each of these names in those modules is `wrapper(what it was)`."""
    with contextlib.ExitStack() as stack:
        for module in modules_of(trainer):
            known = vars(module)
            wrapped = {name: wrap(known[name]) for name, wrap in wrappers.items() if name in known}
            stack.enter_context(replaced(module, **wrapped))
        yield
