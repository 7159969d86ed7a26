"""Running the user's optimizers on this rank's share of the parameters."""
