"""Shardwise inside other training tools. Each needs its extra, and is imported by its own name."""

__all__: list[str] = []
