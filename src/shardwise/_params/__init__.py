"""Where weights live: whole on every rank, or partitioned and gathered for use."""
