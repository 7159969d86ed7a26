"""Warnings that are logged once for a job, not once for each rank or step."""

import logging
from collections.abc import Hashable

import torch.distributed as dist

from shardwise._source_line import user_line

logger = logging.getLogger("shardwise")
_said: set[Hashable] = set()


def warn(message: str) -> None:
    """Log on the main rank something that every rank has found."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        logger.warning(message)


def warn_once(message: str) -> None:
    """Like `warn`, but only the first time."""
    if message not in _said:
        _said.add(message)
        warn(message)


def warn_at_user_line(
    key: Hashable, message: str, *, any_rank: bool = False, line: str = ""
) -> None:
    """Like `warn`, but once for `key`, and with the line of the user's program that led here.

    `any_rank` is for what the main rank may not have found: the rank that calls it then logs it.
    `line` is an earlier `user_line()`, for what is found out later.
    """
    if key in _said:
        return
    _said.add(key)
    if line := line or user_line():
        message = f"{message}\n  at {line}"
    if any_rank and dist.is_initialized() and dist.get_rank():
        logger.warning(f"On rank {dist.get_rank()}: {message}")
    else:
        warn(message)
