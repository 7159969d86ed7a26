"""ZeRO stages 1 and 2, where every rank holds the whole weights."""
