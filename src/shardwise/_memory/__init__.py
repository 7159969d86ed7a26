"""Flat buffers, their reuse on the host, and tensors seen as runs of memory."""
