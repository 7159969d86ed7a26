"""`plan`, `verify` and the command line."""
