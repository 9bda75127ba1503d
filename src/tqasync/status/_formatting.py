"""Moved to `tqasync._formatting`."""

from tqasync._formatting import printable, show_duration, show_rate

__all__ = ["printable", "show_duration", "show_rate"]
