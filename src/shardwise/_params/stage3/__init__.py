"""ZeRO stage 3: a rank holds shards, and all-gathers a unit's weights while it uses them."""
