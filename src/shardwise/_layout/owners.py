"""One owner for each tensor, for optimizers that need tensors whole."""

from collections.abc import Sequence


def assign_owners(sizes: Sequence[int], loads: list[int]) -> list[int]:
    """Give each tensor, largest first, to the rank that has least. Adds to `loads`."""
    owners = [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += sizes[index]
    return owners
