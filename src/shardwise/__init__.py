"""Train a PyTorch model across processes without changing the model or the loop."""
