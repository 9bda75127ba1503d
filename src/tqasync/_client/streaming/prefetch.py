"""The steps that a consumer has on offer, and the reading of their rows."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from tqasync import _wire as wire
from tqasync._async.tasks import ignore_outcome
from tqasync._client.context import ClientContext
from tqasync._client.fetch.device import DeviceMover
from tqasync._client.streaming.options import StreamOptions

Fetch: TypeAlias = Callable[[ClientContext, StreamOptions, wire.Offer], Awaitable[list[Any]]]
"""Gives an offer's micro-batches from somewhere else: a loader's workers."""


class Prefetcher:
    """A read that needs a task starts when its offer comes, and so runs beside the loop's body.

    One that is done on the spot would only hold up the step in hand. It is put off until
    `catch_up`, when the consumer is waiting for the controller anyway.
    """

    def __init__(
        self,
        client: ClientContext,
        options: StreamOptions,
        placement: DeviceMover,
        elsewhere: Fetch | None,
    ) -> None:
        self._client = client
        self._options = options
        self._placement = placement
        self._elsewhere = elsewhere
        self._reads: dict[int, asyncio.Future[list[Any]]] = {}
        self._on_the_spot = False  # whether the last read was
        self.offers: dict[int, wire.Offer] = {}

    def add(self, offer: wire.Offer) -> None:
        self._reads.pop(offer.step, None)  # a restarted controller may offer a step again
        self.offers[offer.step] = offer
        if not self._on_the_spot:
            self.reading(offer.step)

    def catch_up(self) -> None:
        for step in self.offers:
            self.reading(step)

    def reading(self, step: int) -> asyncio.Future[list[Any]]:
        """The micro-batches of a step that is on offer."""
        if step not in self._reads:
            self._reads[step] = self._start(self.offers[step])
        return self._reads[step]

    def drop(self, step: int) -> None:
        self.offers.pop(step, None)
        if reading := self._reads.pop(step, None):
            reading.cancel()

    def clear(self, *, but: int | None = None) -> None:
        for step in self.offers.keys() - {but}:
            self.drop(step)

    def _start(self, offer: wire.Offer) -> asyncio.Future[list[Any]]:
        client, options, batches = self._client, self._options, None
        if not (self._elsewhere or self._placement.moves):
            batches = client.reader.read_now(
                offer.layout, offer.micro_batches, pad=options.fillers, copy=options.copy
            )
        self._on_the_spot = bool(batches)
        reading: asyncio.Future[list[Any]]
        if batches:
            reading = client.connection.loop.create_future()
            reading.set_result(batches)
        else:
            reading = client.tasks.start(self._read(offer))
            reading.add_done_callback(ignore_outcome)
        return reading

    async def _read(self, offer: wire.Offer) -> list[Any]:
        options, placement = self._options, self._placement
        if self._elsewhere:
            batches = await self._elsewhere(self._client, options, offer)
        else:
            batches = await self._client.reader.read(
                options.key[0],
                offer.layout,
                offer.row_metadata,
                offer.micro_batches,
                pad=options.fillers,
                pinned=placement.pinned,
                copy=options.copy,
            )
        if placement.moves:
            batches = await self._client.threads.run(placement.place, batches)
        return batches
