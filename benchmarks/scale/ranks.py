"""1,024 ranks in lockstep, each on a socket of its own."""

import asyncio
from collections import deque
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.findings import Finding
from benchmarks.scale.growth import Meter, compare, expect, served
from tqasync import _wire as wire
from tqasync._client.connection import Call, Connection
from tqasync._client.fetch.storage import site_for
from tqasync._client.streaming.pace import Pace
from tqasync._net.address import Address
from tqasync._plugins import open_storage
from tqasync._settings import Settings
from tqasync.errors import Error
from tqasync.protocols import Read, Storage

RANKS = 1024
STEPS = 16
BATCH = 8
TASK = ("rows", "train", 0)


async def measure(size: float, runs: int) -> list[Finding]:
    quick = await compare(_run, RANKS * size, "ranks", runs)
    return quick + await compare(partial(_run, is_quick=False), RANKS * size, "slow ranks", runs)


class Rank:
    """A simulated rank: it sends what a stream sends and reads its rows, but builds no tensor."""

    def __init__(self, address: Address, settings: Settings, dp_rank: int) -> None:
        self.connection = Connection(address, settings)
        self._dp_rank = dp_rank
        self._offers: dict[int, wire.Offer] = {}
        self._rows: dict[int, np.ndarray] = {}
        self._consent: deque[wire.Begin] = deque()
        self._next: Call[wire.Begin | wire.End] | None = None
        self._stream = f"rank {dp_rank}"

    async def join(self, ranks: int) -> None:
        connection = self.connection
        config = wire.TaskConfig(("number",), BATCH, ranked=True, dp_size=ranks)
        params = wire.ConsumerParams(rank_id=(self._dp_rank, 0))
        await connection.open()
        connection.listeners[self._stream] = self
        await connection.request(None, wire.Join, self._stream, TASK, config, params)

    async def train(self, storage: Storage, is_quick: bool) -> list[list[int]]:
        """The rows of each step, without any padding. A rank that is not quick asks for each."""
        steps, ack, pace = [], (), Pace(lockstep=True)
        while isinstance(begin := await self._begin(ack, pace.ahead * is_quick), wire.Begin):
            offer, ack = self._offers.pop(begin.step), (begin.step,)
            if begin.step not in self._rows:
                numbers = np.empty((offer.layout.rows, 1), np.int64)
                await storage.get(list(_reads(offer.layout, numbers)))
                self._rows.update(
                    zip(offer.steps, np.split(numbers, len(offer.steps)), strict=True)
                )
            pace.start()
            padding = [position - offer.start for position in offer.padding]
            numbers = self._rows.pop(begin.step)
            steps.append(np.delete(numbers, padding).tolist() if padding else [*numbers.flat])
            pace.stop(ends_step=True)
        return steps

    async def _begin(self, ack: tuple[int, ...], ahead: int) -> wire.Begin | wire.End:
        connection = self.connection
        if ahead and self._consent:
            begin = self._consent.popleft()
            connection.notify(wire.Ack(TASK, self._stream, ack, begin.step, ahead))
            if not connection.flush():
                await connection.drain(None)
            return begin
        self._consent.clear()
        self._next = connection.send(None, wire.Next, TASK, self._stream, ack, None, ahead)
        return await self._next.result()

    def receive(self, message: wire.ToStream) -> None:
        if isinstance(message, wire.Offer):
            self._offers |= dict.fromkeys(message.steps, message)
            return
        assert isinstance(message, wire.Consent)
        if self._next is None or self._next.reply.done():
            self._consent += message.steps

    def restarted(self) -> None:
        raise AssertionError("the controller has restarted")

    def fail(self, error: Error) -> None:
        """Do nothing: the rank's next call raises the same error."""

    def abandon(self, *, in_order: bool) -> None:
        """Do nothing: the rank holds only offers."""


def _reads(layout: wire.Layout, into: np.ndarray) -> Iterator[Read]:
    cells = wire.unpack_cells(layout.cells, layout.rows, 1)[:, 0].tolist()
    for cell, row in zip(cells, into, strict=True):
        yield Read(layout.blobs[cell[wire.BLOB]], cell[wire.OFFSET], row.data.cast("B"))


async def _run(meter: Meter, count: int, rounds: int, *, is_quick: bool = True) -> None:
    # The last step has a row for only half of the ranks, so the others get padding.
    steps, tail = STEPS * rounds, count // 2 or 1
    rows, settings = steps * count * BATCH + tail, Settings.load()
    async with served() as (controller, queue):
        await queue.declare("rows", tasks=["train"])
        await queue.put("rows", {"number": torch.arange(rows)})
        await queue.seal("rows")
        ranks = [Rank(Address.parse(controller.address), settings, rank) for rank in range(count)]
        try:
            with meter.measure(controller, "a rank joins", count):
                await asyncio.gather(*(rank.join(count) for rank in ranks))
            storage = await open_storage(site_for(ranks[0].connection, settings), 30)
            with meter.measure(controller, "a rank's step", count * (steps + 1)):
                received = await asyncio.gather(*(rank.train(storage, is_quick) for rank in ranks))
            await storage.aclose()
        finally:
            with meter.measure(controller, "a rank leaves", count):
                await asyncio.gather(*(rank.connection.aclose(lost=False) for rank in ranks))
        expect("the steps of each rank", set(map(len, received)), {steps + 1})
        in_order = [row for step in zip(*received, strict=True) for share in step for row in share]
        expect("the rows of the steps", in_order, list(range(rows)))
        expect("the rows left", (await queue.status()).partitions["rows"].rows, 0)
