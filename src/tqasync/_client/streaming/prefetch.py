"""Reads the steps that a consumer is offered, ahead of their use."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from tqasync import _wire as wire
from tqasync._async.tasks import ignore_outcome
from tqasync._client.context import ClientContext
from tqasync._client.fetch.device import DeviceMover
from tqasync._client.streaming.options import StreamOptions

Fetch: TypeAlias = Callable[[ClientContext, StreamOptions, wire.Offer], Awaitable[list[Any]]]
"""Reads an offer's micro-batches in another way: through a loader's workers."""


@dataclass
class Prefetcher:
    """Holds a consumer's offers, and the read of each.

    A read that needs a task starts when its offer comes, and so runs beside the loop's body. An
    inline read would only hold up the current step. It is put off until `start_deferred`, when the
    consumer is waiting for the controller anyway.
    """

    _client: ClientContext
    _options: StreamOptions
    _mover: DeviceMover
    _fetch: Fetch | None

    def __post_init__(self) -> None:
        self._reads: dict[int, asyncio.Future[list[Any]]] = {}
        self._reads_inline = False  # whether the last read needed no task
        self.offers: dict[int, wire.Offer] = {}

    def add(self, offer: wire.Offer) -> None:
        self._reads.pop(offer.step, None)  # a restarted controller may offer a step again
        self.offers[offer.step] = offer
        if not self._reads_inline:
            self.read(offer.step)

    def start_deferred(self) -> None:
        for step in self.offers:
            self.read(step)

    def read(self, step: int) -> asyncio.Future[list[Any]]:
        """Return the future micro-batches of an offered step, and start their read if need be."""
        if step not in self._reads:
            self._reads[step] = self._start(self.offers[step])
        return self._reads[step]

    def drop(self, step: int) -> None:
        self.offers.pop(step, None)
        if reading := self._reads.pop(step, None):
            reading.cancel()

    def clear(self, *, keep: int | None = None) -> None:
        for step in self.offers.keys() - {keep}:
            self.drop(step)

    def _start(self, offer: wire.Offer) -> asyncio.Future[list[Any]]:
        client, batches = self._client, None
        if not (self._fetch or self._mover.moves):
            pad, copy = self._options.fillers, self._options.copy
            batches = client.reader.read_now(offer.layout, offer.micro_batches, pad=pad, copy=copy)
        self._reads_inline = bool(batches)
        reading: asyncio.Future[list[Any]]
        if batches:
            reading = client.connection.loop.create_future()
            reading.set_result(batches)
        else:
            reading = client.tasks.start(self._read(offer))
            reading.add_done_callback(ignore_outcome)
        return reading

    async def _read(self, offer: wire.Offer) -> list[Any]:
        client, options, mover = self._client, self._options, self._mover
        if self._fetch:
            batches = await self._fetch(client, options, offer)
        else:
            rows = options.key[0], offer.layout, offer.row_metadata, offer.micro_batches
            pad, copy = options.fillers, options.copy
            batches = await client.reader.read(*rows, pad=pad, pinned=mover.pinned, copy=copy)
        if mover.moves:
            batches = await client.threads.run(mover.move, batches)
        return batches
