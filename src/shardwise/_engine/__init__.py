"""The public constructors, and the engine that joins parameters, gradients and optimizers."""
