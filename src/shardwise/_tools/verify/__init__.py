"""`verify`: compare a user's sharded job with plain PyTorch."""
