"""Handles writes: declarations, capacity, commits, groups and versions."""
