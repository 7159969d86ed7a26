"""Knows where each rank is, and turns a hang into an error that says so. See `watchdog`."""
