"""Logits that are not built: a stand-in records what is done to them, and losses run in chunks."""
