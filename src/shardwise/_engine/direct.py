"""Where a model that the first release pickled whole looks for its hooks."""

from shardwise._grads.cpu_direct import _enter, _leave  # noqa: F401
