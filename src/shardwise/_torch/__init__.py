"""Every use of a private or version-dependent torch name."""
