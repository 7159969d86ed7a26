"""Collectives on CPU tensors, and exchanges of Python objects: over shared memory or Gloo."""
