"""The functions."""

from tqasync.integrations.transfer_queue import *  # noqa: F403
