"""What an adapter does with the arguments that Shardwise has no use for."""

from shardwise._log import warn_once


def ignore(adapter: str, **given: bool) -> None:
    """Log each argument that was given, although it only tunes speed or memory."""
    for name, was_given in given.items():
        if was_given:
            warn_once(f"{adapter} ignores `{name}`, which does not change results.")
