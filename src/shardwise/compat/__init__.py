"""Other libraries' names as thin adapters, with no algorithm of their own."""

__all__: list[str] = []
