"""Brings a state up to date with the reweights that were made since its step began.

A step comes with its feed's reweights so far, but a program reweights between steps and saves
before the next, perhaps on another rank. Only the controller knows of that in every process.
"""

import logging

from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._client.connection import request_blocking
from tqasync._net.address import Address
from tqasync._settings import Settings
from tqasync.errors import Error

logger = logging.getLogger("tqasync.feeds.pool")


def may_lack_reweights(mark: wire.Watermark) -> bool:
    """Whether a watermark is of a blend's feed, or is too early to tell."""
    return mark.feed.reweights is not None if mark.feed else not mark.steps


def with_latest_reweights(
    mark: wire.Watermark, partition: str, address: Address, settings: Settings
) -> wire.Watermark:
    """A watermark with all of its feed's reweights. It blocks while it asks the controller.

    It never waits for a restart, since a state may be taken after its queue has been closed.
    """
    try:
        timeout = settings.connect_timeout
        reply = request_blocking(address, settings, timeout, wire.GetRecipe, partition, mark)
    except (Error, RuntimeError):  # the latter where no thread starts, as in an `atexit` handler
        if mark.feed:
            logger.warning(
                "the controller cannot be asked, so if the feed of partition %r was reweighted "
                "since the last step began, this state lacks that: take it while the queue is open",
                partition,
            )
        return mark
    return replace(mark, feed=reply.recipe or mark.feed)
