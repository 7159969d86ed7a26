"""A gradient's way from backward to the updated weight, and the public constructors."""
