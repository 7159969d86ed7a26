"""Where a model that the first release pickled whole looks for one of its attributes."""

from shardwise._params.stage3.runtime import _UnlessGathered  # noqa: F401
