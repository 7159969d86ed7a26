"""How each operator runs on local tensors. A rule returns None to have its operands gathered."""
