"""Feeds datasets into partitions: feeds, their workers, and the shards of ranks."""
