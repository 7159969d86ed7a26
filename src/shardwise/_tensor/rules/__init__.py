"""One small function for each kind of operator. It returns None to have its operands gathered."""
