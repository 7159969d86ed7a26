"""One training job under Shardwise and its peers: step time, peak memory, and equal losses."""
