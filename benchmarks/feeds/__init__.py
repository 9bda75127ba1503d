"""Measure feeds and shards beside Ray Data and a DataLoader, and what large sources cost."""
