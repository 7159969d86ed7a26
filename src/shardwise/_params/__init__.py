"""Where weights live: whole on every rank, or sharded and gathered for use."""
