"""Moved to `tqasync.status._snapshot`."""

from tqasync.status._snapshot import merge_passes

__all__ = ["merge_passes"]
