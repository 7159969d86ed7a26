"""Where a model that the first release pickled whole looks for its hooks."""

from shardwise._params.stage3.runtime import _after_forward, _before_forward  # noqa: F401
