"""Frozen quantised weights, whose parts are sharded and all-gathered as they are packed."""
