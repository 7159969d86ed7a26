"""Less activation memory: the chunked loss, recomputation, offload, and the memory budget."""
