"""Brings a state up to date with the reweights that were made since its step began.

A step comes with its feed's reweights so far, but a program reweights between steps and saves
before the next. Only the controller knows of that in every process. It is asked only where a
reweight is to be expected: the feed has `ahead`, or has been reweighted.
"""

import logging
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._client.connection import request_blocking
from tqasync._net.address import Address
from tqasync._settings import Settings
from tqasync.errors import Disconnected, Unauthorized

logger = logging.getLogger("tqasync.feeds.pool")


class LocalReweight(NamedTuple):
    """The latest weights that this process has given a feed."""

    port: int  # of the controller, whose host has several names
    partition: str
    weights: tuple[float, ...]


local_reweights: WeakKeyDictionary[object, LocalReweight] = WeakKeyDictionary()
"""By the `Feed` that made each."""


def may_lack_reweights(mark: wire.Watermark, partition: str) -> bool:
    """Whether the feed of a watermark may have been reweighted since the watermark's step began."""
    return _expects_reweights(mark) or any(each.partition == partition for each in _made_here())


def with_latest_reweights(
    mark: wire.Watermark, partition: str, address: Address, settings: Settings
) -> wire.Watermark:
    """A watermark with all of its feed's reweights. It blocks while it asks the controller."""
    feed = address.port, partition
    made = [each.weights for each in _made_here() if (each.port, each.partition) == feed]
    if not (made or _expects_reweights(mark)):  # only another queue's partition has this name
        return mark
    try:
        timeout = settings.connect_timeout
        reply = request_blocking(address, settings, timeout, wire.GetRecipe, partition, mark)
    except (Disconnected, Unauthorized):
        known = mark.feed.reweights if mark.feed else None
        if made and not (known and known[-1].weights in made):
            logger.warning(
                "this state lacks the last reweight of the feed of partition %r, as the controller "
                "is gone: take the state while the queue is open, or reweight again after the load",
                partition,
            )
        return mark
    return replace(mark, feed=reply.recipe or mark.feed)


def _expects_reweights(mark: wire.Watermark) -> bool:
    return mark.feed is not None and mark.feed.reweights is not None


def _made_here() -> list[LocalReweight]:
    return list(local_reweights.values())
