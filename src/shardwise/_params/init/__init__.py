"""Building a model that no rank ever holds whole."""
