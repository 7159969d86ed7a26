"""Where offloaded master weights and optimizer state live: host memory, or files."""
