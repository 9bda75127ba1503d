"""Moved to `feed_interface.py`."""

from tqasync._controller.feed_interface import (
    OTHER_FEED,
    is_of_other_feed,
    window_for,
    with_feed_offset,
)

__all__ = ["OTHER_FEED", "is_of_other_feed", "window_for", "with_feed_offset"]
