"""Saving, loading and exporting. docs/checkpoints.md describes the format."""
