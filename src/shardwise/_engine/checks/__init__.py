"""Warnings about habits that make the ranks' result differ from one process's."""
