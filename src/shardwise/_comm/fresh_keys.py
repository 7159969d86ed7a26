"""Keys that no earlier job has used, in a store that outlives jobs.

torchrun's store survives a restart, with the addresses of the dead ranks in it. No counter can
tell attempts apart, since ranks may die between any two writes and hosts count restarts
differently. So rank 0 draws a name, and gives it to everyone who takes a ticket.
"""

import secrets
import time

from shardwise._errors import RankLostError
from shardwise._torch.distributed import PrefixStore, Store

_LONGEST_PAUSE = 0.05


def fresh_keys(store: Store, rank: int, size: int, timeout: float) -> Store:
    """Every rank calls it."""
    if rank == 0:
        name = _hand_out(store, size, timeout)
    else:
        name = store.get(f"shardwise/ticket/{store.add('shardwise/tickets', 1)}").decode()
        store.add(f"{name}/arrived", 1)
        store.get(f"{name}/complete")  # or a next ticket could be given this name again
    own: Store = PrefixStore(name, store)
    return own


def _hand_out(store: Store, size: int, timeout: float) -> str:
    name, start = f"shardwise/{secrets.token_hex(8)}", time.monotonic()
    served = store.add("shardwise/served", 0)
    while (arrived := store.add(f"{name}/arrived", 0) + 1) < size:
        for ticket in range(served + 1, store.add("shardwise/tickets", 0) + 1):
            store.set(f"shardwise/ticket/{ticket}", name)
            served = ticket
        if (waited := time.monotonic() - start) > timeout:
            raise RankLostError(
                f"Only {arrived} of {size} ranks came to form a group within {timeout:g} s. Check "
                "that every rank has started and calls init(), or raise init(timeout=...)."
            )
        time.sleep(min(_LONGEST_PAUSE, 0.0005 + waited / 10))
    store.set("shardwise/served", str(served))
    store.set(f"{name}/complete", "")
    return name
