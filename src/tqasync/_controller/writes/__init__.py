"""The rules for adding rows: declarations, room, commits, groups and versions."""
