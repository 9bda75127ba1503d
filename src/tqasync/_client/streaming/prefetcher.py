"""Holds a consumer's offers, and reads each into the batches of its steps."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

from tqasync import _wire as wire
from tqasync._async.tasks import ignore_outcome
from tqasync._client.context import ClientContext
from tqasync._client.fetch.device import DeviceMover
from tqasync._client.streaming.mini_steps import MiniStepBatches, batch_rows
from tqasync._client.streaming.options import StreamOptions
from tqasync._codec.stored_columns import StoredColumns

Share: TypeAlias = tuple[list[Any], StoredColumns | None]
"""All the batches of a step, and its rows if they are to be recorded."""

Fetch: TypeAlias = Callable[[ClientContext, StreamOptions, wire.Offer], Awaitable[Share]]
"""Reads an offer's micro-batches in another way: through a loader's workers."""


@dataclass(slots=True)
class _OfferRead:
    """An offer, and the one read that serves all its steps."""

    offer: wire.Offer
    held: int = 0  # how many of its steps are neither taken nor dropped
    batches: list[Any] | None = None
    task: asyncio.Future[list[Any]] | None = None
    columns: StoredColumns | None = None  # for the record


class Prefetcher:
    """Holds a consumer's offered steps, and the read of each offer.

    A read that needs a task starts when its offer comes, and so runs beside the loop's body. An
    inline read would only hold up the current step. It is put off until its step is due, or until
    `start_deferred`, when the consumer is waiting for the controller anyway.
    """

    def __init__(
        self, client: ClientContext, options: StreamOptions, mover: DeviceMover, fetch: Fetch | None
    ) -> None:
        self._client = client
        self._options = options
        self._mover = mover
        self._fetch = fetch
        self._records = options.writes_record
        is_reused = self._records or options.config.mini_steps > 1
        self._needs_task = bool(fetch or mover.moves or is_reused)
        self._steps: dict[int, tuple[_OfferRead, int]] = {}  # with its index in the offer
        self._taken = -1  # the last step that was
        self._reads_inline = False  # whether the last read needed no task

    def __contains__(self, step: int) -> bool:
        return step in self._steps

    @property
    def reads_many(self) -> bool:
        """Whether it can read an offer of several steps. Workers and a record take one each."""
        return self._fetch is None and not self._records

    def add(self, offer: wire.Offer) -> None:
        read = _OfferRead(offer)
        for index, step in enumerate(offer.steps):
            # A restarted controller offers a step again if it has yet to hear that it was begun.
            if step > self._taken and step not in self._steps:
                self._steps[step] = read, index
                read.held += 1
        if read.held and not self._reads_inline:
            self._start(read)

    def start_deferred(self) -> None:
        """Start the reads that were put off. With none to do, prepare for the next batch."""
        if not self._steps and self._fetch is None:
            self._client.reader.build_ahead()
        for read, _ in self._steps.values():
            if read.batches is None and read.task is None:
                self._start(read)

    def pending(self, step: int) -> asyncio.Future[list[Any]] | None:
        """Start an offered step's read if need be. Returns it, unless the step can be taken.

        One that is done has failed, or was cancelled.
        """
        read, index = self._steps[step]
        if read.batches is None and read.task is None:
            self._start(read)
        if read.batches is not None or (task := read.task) is None:
            return None
        if not task.done() or task.cancelled():
            return task
        if task.exception() is None:
            read.batches = task.result()
            return None
        if not read.offer.later:
            return task
        for offer in read.offer.split()[index:]:  # so that only the step at fault raises
            if offer.step in self._steps:
                self._steps[offer.step] = _OfferRead(offer, held=1), 0
        return self.pending(step)

    def columns(self, step: int) -> StoredColumns | None:
        """The rows of a step that has been read, if they are to be recorded."""
        return self._steps[step][0].columns

    def take(self, step: int) -> tuple[wire.Offer, int, list[Any]]:
        """Remove a step that has been read. Returns its offer, its index there, and its batches.

        With mini-steps there is one `MiniStepBatches` in place of the batches.
        """
        read, index = self._steps.pop(step)
        assert read.batches is not None
        read.held, self._taken = read.held - 1, step
        count = len(read.offer.micro_batches)
        own = slice(index * count, (index + 1) * count)
        batches, read.batches[own] = read.batches[own], [None] * count
        return read.offer, index, batches

    def drop(self, step: int) -> None:
        if held := self._steps.pop(step, None):
            read = held[0]
            read.held -= 1
            if read.task and not read.held:
                read.task.cancel()

    def clear(self, *, keep: int | None = None) -> None:
        for step in self._steps.keys() - {keep}:
            self.drop(step)

    def _start(self, read: _OfferRead) -> None:
        client, options, offer = self._client, self._options, read.offer
        sizes = offer.micro_batches * (len(offer.later) + 1)
        if not self._needs_task:
            read.batches = client.reader.read_now(
                offer.layout, sizes, pad=options.fillers, copy=options.copy
            )
        self._reads_inline = read.batches is not None
        if read.batches is None:
            read.task = client.tasks.start(self._read(read, sizes))
            read.task.add_done_callback(ignore_outcome)

    async def _read(self, read: _OfferRead, sizes: list[int]) -> list[Any]:
        client, options, mover, offer = self._client, self._options, self._mover, read.offer
        if self._fetch:  # a worker makes all the batches, so that its transforms have a fixed order
            batches, read.columns = await self._fetch(client, options, offer)
            if offer.mini_steps:
                return [await self._move_by_mini_step(batches, offer.mini_steps)]
        elif offer.mini_steps or self._records:
            return await self._fetch_and_select(read)
        else:
            batches = await client.reader.read(
                options.key[0],
                offer.layout,
                offer.row_metadata,
                sizes,
                pad=options.fillers,
                pinned=mover.pinned,
                copy=options.copy,
            )
        return await self._move(batches) if mover.moves else batches

    async def _move(self, batches: list[Any]) -> list[Any]:
        mover = self._mover
        return await self._client.threads.run(mover.move, batches) if mover.moves else batches

    async def _move_by_mini_step(
        self, batches: list[Any], mini_steps: list[wire.MiniStep]
    ) -> MiniStepBatches:
        """Hold all the batches of a share, and move its first mini-step's."""
        made = iter(batches)
        held = {
            at: list(islice(made, len(each.micro_batches))) for at, each in enumerate(mini_steps)
        }

        async def make(number: int) -> list[Any]:
            return await self._move(held.pop(number))

        return MiniStepBatches(await make(0), make, self._client.tasks)

    async def _fetch_and_select(self, read: _OfferRead) -> list[Any]:
        """Fetch a share that is used more than once, and copy its first batches out of it."""
        client, options, offer = self._client, self._options, read.offer
        reader, pinned, mini_steps = client.reader, self._mover.pinned, offer.mini_steps
        copy = options.copy or self._records  # a view would keep its blob until it is written
        fetched = await reader.fetch(options.key[0], offer.layout, offer.row_metadata, copy=copy)
        if self._records:
            read.columns = await fetched.columns(client.threads)

        async def make(number: int) -> list[Any]:
            rows = mini_steps[number].micro_batches if mini_steps else batch_rows(offer)
            batches = await reader.select(fetched, rows, pad=options.fillers, pinned=pinned)
            return await self._move(batches)

        first = await make(0)
        return [MiniStepBatches(first, make, client.tasks)] if mini_steps else first
