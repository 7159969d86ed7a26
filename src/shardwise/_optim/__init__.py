"""Steps the user's optimizers on this rank's shards. Start reading at `updater`."""
