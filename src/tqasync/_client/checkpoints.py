"""Copies a queue to a checkpoint and back.

The controller supplies only its state. The payload moves between storage and this client.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Self, TypeVar

import numpy as np

from tqasync import _checks as checks
from tqasync import _wire as wire
from tqasync._async.tasks import for_each, ignore_outcome, shielded
from tqasync._client.connection import Connection
from tqasync._client.fetch.storage import StorageClient, Watchdog, connect_with_storage
from tqasync._client.location import Location
from tqasync._formats.checkpoint_file import CheckpointIndex, CheckpointReader, CheckpointWriter
from tqasync._hosting import is_hosted
from tqasync._net.address import Address
from tqasync._plugins import scheme_of
from tqasync._settings import Settings, StrPath, checked_url
from tqasync.errors import ConfigError, DataLost, Disconnected, Full, NotFound
from tqasync.protocols import Read

T = TypeVar("T")

_Options = Mapping[str, Any] | None
_Names = dict[int, str]  # of stored blobs, by their number in the checkpoint

_FRAME_BYTES = 8 << 20
_FRAME_BLOBS = 4096
_CONCURRENT_PUTS = 16


@dataclass
class _Folder:
    """A checkpoint's folder or URL. One thread does all of its I/O, in order."""

    location: Location
    watchdog: Watchdog
    timeout: float | None
    """For any one wait of the save or the restore."""

    def __post_init__(self) -> None:
        # Python joins an executor at exit, so a checkpoint is never left half moved or removed.
        self._thread = ThreadPoolExecutor(1, "tqasync-checkpoint")

    def start(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        def on_thread() -> T:
            with self.location.access():
                return work(*arguments)

        job = asyncio.wrap_future(self._thread.submit(on_thread))
        job.add_done_callback(ignore_outcome)
        return job

    async def result(self, job: asyncio.Future[T]) -> T:
        return await self.watchdog.watch(job, f"the checkpoint at {self.location}", self.timeout)

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await self.result(self.start(work, *arguments))

    async def close(self, last: Callable[[], None]) -> None:
        """Run `last` and stop the thread. A silent file system holds up the caller only briefly."""
        job = asyncio.wrap_future(self._thread.submit(last))
        job.add_done_callback(ignore_outcome)
        self._thread.shutdown(wait=False)
        await shielded(asyncio.wait([job], timeout=3))


@dataclass
class CheckpointClient:
    """Saves and restores checkpoints, through a client's connection and storage."""

    connection: Connection
    storage: StorageClient
    settings: Settings
    watchdog: Watchdog

    @classmethod
    @asynccontextmanager
    async def connect(cls, address: Address, settings: Settings) -> AsyncIterator[Self]:
        """Connect for a program that has no `Queue`, and so need not import torch."""
        connection, _, storage = await connect_with_storage(address, settings)
        client = cls(connection, StorageClient(storage), settings, Watchdog(settings.warn_after))
        try:
            yield client
        finally:
            client.watchdog.close()
            try:
                await shielded(client.storage.aclose())
            finally:
                await shielded(connection.aclose(lost=False))

    async def save(
        self, url: StrPath, options: _Options = None, timeout: float | None = None
    ) -> None:
        connection, folder = self.connection, self._folder(url, options, timeout)
        run, writer, begun = connection.run, None, None
        try:
            writer = CheckpointWriter(*await folder.run(folder.location.open))
            begun = await connection.request(timeout, wire.BeginCheckpoint, timeout)
            run = connection.run
            await self._copy_out(begun.id, folder, writer)
            await folder.run(writer.finish)
            writer = None
        except DataLost as error:
            if connection.run != run:
                text = "the controller restarted during a checkpoint: try again"
                raise Disconnected(text) from None
            raise DataLost(
                f"cannot write a checkpoint, since storage has lost some rows ({error}): "
                "clear them, or put them again"
            ) from None
        finally:
            try:
                await folder.close(writer.abandon if writer else lambda: None)
            finally:
                if begun:
                    connection.notify(wire.Cancel(begun.id))

    async def _copy_out(self, id: int, folder: _Folder, writer: CheckpointWriter) -> None:
        """Copy a begun checkpoint's state, and then its blobs, a frame at a time.

        Each frame is read while the last is written, and the queue may free what has been read.
        """
        state, blobs, sizes = list[bytes](), list[str](), list[int]()
        connection, timeout = self.connection, folder.timeout
        while page := (await connection.request(timeout, wire.ReadCheckpoint, id)).page:
            state.append(page.state)
            blobs += page.blobs
            sizes += page.sizes
        run = connection.run
        index = CheckpointIndex(sizes, await folder.run(_frame_counts, sizes))
        writing = folder.start(writer.begin, index, *state)
        buffers = [np.empty(_FRAME_BYTES, np.uint8).data for _ in range(2)]
        for number, (first, stop) in enumerate(pairwise([0, *accumulate(index.frames)])):
            bounds = [0, *accumulate(sizes[first:stop])]
            frame = buffers[number % 2][: bounds[-1]]
            if len(frame) < bounds[-1]:
                frame = np.empty(bounds[-1], np.uint8).data
            extents = zip(blobs[first:stop], pairwise(bounds), strict=True)
            reads = [Read(blob, 0, frame[start:end]) for blob, (start, end) in extents]
            await self.watchdog.watch(self.storage.get(reads), "storage to answer a read", timeout)
            if connection.run == run:  # a restarted controller would apply it to its own
                connection.notify(wire.ReleaseBlobs(stop))
            await folder.result(writing)
            writing = folder.start(writer.add, frame)
        await folder.result(writing)

    async def restore(
        self,
        url: StrPath,
        options: _Options = None,
        timeout: float | None = None,
        *,
        replace: bool = False,
    ) -> None:
        connection, folder = self.connection, self._folder(url, options, timeout)
        reader, stored, begun = None, _Names(), None
        try:
            reader = CheckpointReader(*await folder.run(folder.location.open))
            index, state = await folder.run(reader.begin)
            if replace:
                begun = await connection.request(
                    timeout, wire.BeginRestore, state, index.sizes, folder.timeout
                )
                if begun.is_done:
                    return
            else:
                await connection.request(timeout, wire.Restore, state, index.sizes)
            await self._copy_in(index, folder, reader, stored)
            blobs = [stored[number] for number in range(len(stored))]
            await connection.request(timeout, wire.Restore, state, index.sizes, blobs, replace)
        except (ConfigError, DataLost, Full, NotFound) as error:
            raise type(error)(f"cannot restore {folder.location}: {error}") from None
        finally:
            # The controller keeps the blobs that a committed restore has named.
            connection.notify(wire.Discard(list(stored.values())))
            if begun:
                connection.notify(wire.Cancel(begun.id))
            self.storage.unreported -= len(stored)
            await folder.close(reader.close if reader else lambda: None)

    async def _copy_in(
        self, index: CheckpointIndex, folder: _Folder, reader: CheckpointReader, stored: _Names
    ) -> None:
        """Copy the blobs from the checkpoint to storage, and note their new names in `stored`."""
        starts = [0, *accumulate(index.sizes)]

        async def put(frame: memoryview, base: int, number: int) -> None:
            blob = [frame[starts[number] - base : starts[number + 1] - base]]
            stored[number] = self.storage.put_now(blob) or await self.storage.put(blob)

        for first, stop in pairwise([0, *accumulate(index.frames)]):
            frame = memoryview(await folder.run(reader.next, starts[stop] - starts[first]))
            put_blob = partial(put, frame, starts[first])
            puts = for_each(range(first, stop), put_blob, limit=_CONCURRENT_PUTS)
            await self.watchdog.watch(puts, "storage to take a write", folder.timeout)

    def _folder(self, location: StrPath, options: _Options, timeout: float | None) -> _Folder:
        self.connection.check()
        url = checked_url(location, "the place of a checkpoint")
        if options is None:
            options = self.default_options(scheme_of(url))
        return _Folder(Location(url, options), self.watchdog, checks.seconds("timeout", timeout))

    def default_options(self, scheme: str) -> dict[str, Any]:
        """The queue's `storage_options`, unless they are for storage of another kind."""
        welcome = self.connection.welcome
        url = welcome.spill or welcome.storage
        if scheme != "file" and (scheme_of(url) in (scheme, "file") or is_hosted(url)):
            return welcome.storage_options | self.settings.storage_options
        return {}


async def restore_at_start(address: Address, settings: Settings) -> None:
    """Load the checkpoint that the `restore` setting names, if any."""
    if settings.restore:
        async with CheckpointClient.connect(address, settings) as checkpoints:
            await checkpoints.restore(settings.restore)


def _frame_counts(sizes: list[int]) -> list[int]:
    """Divide blobs of these sizes into frames, and return each frame's count."""
    frames: list[int] = []
    room = 0
    for size in sizes:
        if not frames or size > room or frames[-1] == _FRAME_BLOBS:
            frames.append(0)
            room = _FRAME_BYTES
        frames[-1] += 1
        room -= size
    return frames
