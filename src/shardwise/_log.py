"""Messages that are said once for a job, not once for each rank or step."""

import logging

import torch.distributed as dist

logger = logging.getLogger("shardwise")
_said: set[str] = set()


def warn(message: str) -> None:
    """Log on the main rank something that every rank has found."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        logger.warning(message)


def warn_once(message: str) -> None:
    """Like `warn`, but only the first time."""
    if message not in _said:
        _said.add(message)
        warn(message)
