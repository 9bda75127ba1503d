"""The conformance suite for storage backends, and its fixtures."""

import asyncio
import ctypes
import multiprocessing
import random
import time
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np
import pytest
import pytest_asyncio

from tqasync import protocols
from tqasync._async.tasks import exponential_backoff, retry
from tqasync._plugins import supports
from tqasync.errors import DataLost
from tqasync.protocols import Read, Site, Storage, StorageFactory

T = TypeVar("T")

MIB = 1 << 20
_UNDO_SECONDS = 30.0
_CANCEL_POINTS = (1, 2, 3, 5, 8, 20, 100)  # in iterations of the event loop


@dataclass(frozen=True)
class Backend:
    """A backend under test. Another process must be able to import `factory`."""

    factory: StorageFactory
    url: str = field(repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)


class Sites:
    """Opens a backend for one new queue as a real queue does: the owner first, and closed last.

    Leaving the context deletes the queue's blobs, and closes every client.
    """

    owner: Storage

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.queue = uuid.uuid4().hex
        self._clients: list[Storage] = []

    async def __aenter__(self) -> Self:
        self.owner = await self.backend.factory(self.site(owner=True))
        return self

    async def __aexit__(self, *_: object) -> None:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.owner.aclose)
            stack.push_async_callback(self._delete_blobs)
            for client in self._clients:
                stack.push_async_callback(client.aclose)

    def site(self, writer: str | None = None, *, owner: bool = False) -> Site:
        return Site(
            url=self.backend.url,
            queue=self.queue,
            writer=writer or uuid.uuid4().hex,
            owner=owner,
            options=self.backend.options,
        )

    async def open(self, writer: str | None = None) -> Storage:
        """Open the site as one more client."""
        client = await self.backend.factory(self.site(writer))
        self._clients.append(client)
        return client

    async def close(self, client: Storage) -> None:
        """Close a client before the context ends."""
        self._clients.remove(client)
        await client.aclose()

    async def _delete_blobs(self) -> None:
        await self.owner.delete(await self.owner.list())


def noise(size: int, seed: int = 0) -> bytes:
    return np.random.default_rng(seed).bytes(size)


async def put(storage: Storage, *pieces: bytes) -> str:
    return await storage.put([memoryview(piece) for piece in pieces])


async def fetch(storage: Storage, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
    """Read each `(blob, offset, size)`, in one call."""
    reads = [Read(blob, offset, memoryview(bytearray(size))) for blob, offset, size in ranges]
    await storage.get(reads)
    return [bytes(read.into) for read in reads]


async def holds(storage: Storage, blob: str, data: bytes) -> bool:
    """Whether a blob starts with `data`.

    It compares outside an `assert`, where pytest would take minutes to show a difference of MBs.
    """
    return await fetch(storage, [(blob, 0, len(data))]) == [data]


def _store_reversed(factory: StorageFactory, site: Site, blob: str, size: int) -> str:
    """Read a blob and store it reversed. This runs in another process."""

    async def reverse() -> str:
        storage = await factory(site)
        try:
            [data] = await fetch(storage, [(blob, 0, size)])
            return await put(storage, data[::-1])
        finally:
            await storage.aclose()

    return asyncio.run(reverse())


@pytest.mark.asyncio
class StorageSuite:
    """The tests that every `Storage` must pass.

    Inherit from this in a class named `Test...`, and override the fixture `backend`. The tests of
    an optional ability are skipped for a backend that lacks it.
    """

    large_blob_bytes = 34 * MIB + 5
    """Should exceed any size at which the backend cuts a blob up."""

    @pytest.fixture
    def backend(self) -> Backend:
        raise NotImplementedError("override the fixture `backend` to return a Backend")

    @pytest_asyncio.fixture
    async def sites(self, backend: Backend) -> AsyncIterator[Sites]:
        async with Sites(backend) as sites:
            yield sites

    async def test_a_blob_is_its_buffers_joined(self, sites: Sites) -> None:
        writer, reader = await sites.open(), await sites.open()
        blob = await put(writer, b"ab", b"", b"\r\n\0", b"cdef")
        assert isinstance(blob, str)
        assert await fetch(reader, [(blob, 0, 9)]) == [b"ab\r\n\0cdef"]

    async def test_another_process_reads_and_writes(self, sites: Sites) -> None:
        storage = await sites.open()
        blob = await put(storage, b"stressed")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            job = process.submit(_store_reversed, sites.backend.factory, sites.site(), blob, 8)
            answer = await asyncio.wrap_future(job)
        assert await fetch(storage, [(answer, 0, 8)]) == [b"desserts"]

    async def test_a_put_takes_thousands_of_buffers(self, sites: Sites) -> None:
        storage = await sites.open()
        pieces = [noise(index % 700, index) for index in range(5000)]
        assert await holds(storage, await put(storage, *pieces), b"".join(pieces))

    async def test_buffers_may_change_once_put_returns(self, sites: Sites) -> None:
        storage = await sites.open()
        buffer = bytearray(b"before")
        blob = await storage.put([memoryview(buffer)])
        buffer[:] = b"after!"
        assert await fetch(storage, [(blob, 0, 6)]) == [b"before"]

    async def test_an_empty_blob_is_a_blob(self, sites: Sites) -> None:
        storage = await sites.open()
        blobs = [await put(storage), await put(storage, b"")]
        assert await fetch(storage, [(blob, 0, 0) for blob in blobs]) == [b"", b""]
        assert sorted(await sites.owner.list()) == sorted(blobs)

    async def test_empty_requests_do_nothing(self, sites: Sites) -> None:
        storage = await sites.open()
        blob = await put(storage, b"abc")
        await storage.get([])
        await storage.delete([])
        ranges = [(blob, 0, 0), (blob, 3, 0), (blob, 0, 3)]
        assert await fetch(storage, ranges) == [b"", b"", b"abc"]

    async def test_ranges_may_touch_overlap_repeat_and_come_in_any_order(
        self, sites: Sites
    ) -> None:
        storage = await sites.open()
        data = bytes(range(256))
        blob = await put(storage, data)
        ranges = [(200, 56), (0, 10), (10, 10), (5, 100), (5, 100), (7, 1), (255, 1), (110, 3)]
        found = await fetch(storage, [(blob, offset, size) for offset, size in ranges])
        assert found == [data[offset : offset + size] for offset, size in ranges]

    async def test_a_read_touches_nothing_beside_its_buffer(self, sites: Sites) -> None:
        storage = await sites.open()
        blob = await put(storage, b"abcdef")
        frame = memoryview(bytearray(b"......"))
        await storage.get([Read(blob, 0, frame[1:3]), Read(blob, 3, frame[4:5])])
        assert bytes(frame) == b".ab.d."

    async def test_a_get_takes_thousands_of_reads_over_many_blobs(self, sites: Sites) -> None:
        storage = await sites.open()
        stored = {}
        for seed in range(20):
            data = noise(20_000, seed)
            stored[await put(storage, data)] = data
        ranges = [(blob, offset, 100) for blob in stored for offset in range(0, 20_000, 100)]
        random.Random(0).shuffle(ranges)
        found = await fetch(storage, ranges)
        expected = (stored[blob][offset : offset + size] for blob, offset, size in ranges)
        assert all(got == wanted for got, wanted in zip(found, expected, strict=True))

    async def test_a_large_blob_reads_back_whole_and_at_every_seam(self, sites: Sites) -> None:
        storage = await sites.open()
        data = noise(self.large_blob_bytes)
        blob = await put(storage, data[:1000], data[1000:])
        assert await holds(storage, blob, data)
        offsets = range(MIB - 4096, len(data) - 8192, MIB)
        found = await fetch(storage, [(blob, offset, 8192) for offset in offsets])
        assert all(got == data[at : at + 8192] for got, at in zip(found, offsets, strict=True))
        assert list(await sites.owner.list()) == [blob]
        await sites.owner.delete([blob])
        assert not await sites.owner.list()

    async def test_calls_may_overlap(self, sites: Sites) -> None:
        storage = await sites.open()

        async def round_trip(seed: int) -> bool:
            data = noise(13_000 + seed, seed)
            return await holds(storage, await put(storage, data), data)

        assert all(await asyncio.gather(*map(round_trip, range(200))))

    async def test_names_are_never_reused(self, sites: Sites) -> None:
        blobs = []
        for _ in range(2):
            storage = await sites.open()
            for _ in range(3):
                blobs.append(await put(storage, b"the same bytes"))
                await sites.owner.delete(blobs[-1:])
            await sites.close(storage)
        assert len(set(blobs)) == len(blobs)

    @pytest.mark.parametrize(("offset", "size"), [(0, 7), (5, 2), (6, 1), (64 * MIB, 1)])
    async def test_reading_past_the_end_is_data_lost(
        self, sites: Sites, offset: int, size: int
    ) -> None:
        storage = await sites.open()
        blob = await put(storage, b"abcdef")
        with pytest.raises(DataLost):
            await fetch(storage, [(blob, offset, size)])

    async def test_a_deleted_blob_is_data_lost_even_to_a_past_reader(self, sites: Sites) -> None:
        storage = await sites.open()
        kept, gone = await put(storage, b"kept"), await put(storage, b"gone")
        assert await holds(storage, gone, b"gone")
        await sites.owner.delete([gone])
        with pytest.raises(DataLost):
            await fetch(storage, [(kept, 0, 4), (gone, 0, 4)])
        assert await holds(storage, kept, b"kept")

    async def test_delete_ignores_missing_blobs(self, sites: Sites) -> None:
        storage = await sites.open()
        first, second, third = [await put(storage, b"x") for _ in range(3)]
        await sites.owner.delete([first])
        await sites.owner.delete([first, second, second])
        assert list(await sites.owner.list()) == [third]

    async def test_list_sees_what_was_written_since_it_last_looked(self, sites: Sites) -> None:
        storage = await sites.open()
        blobs = []
        for _ in range(2):
            blobs.append(await put(storage, b"x"))
            assert sorted(await sites.owner.list()) == sorted(blobs)

    async def test_list_tells_writers_apart(self, sites: Sites) -> None:
        blobs = {}
        for writer in ("w1", "w10", "xw1"):
            storage = await sites.open(writer)
            blobs[writer] = sorted([await put(storage, b"a"), await put(storage, b"b")])
            await sites.close(storage)
        assert {writer: sorted(await sites.owner.list(writer)) for writer in blobs} == blobs
        assert not await sites.owner.list("w")

    async def test_blobs_outlive_their_writer(self, sites: Sites) -> None:
        writer = await sites.open()
        blob = await put(writer, b"stays")
        await sites.close(writer)
        assert await holds(await sites.open(), blob, b"stays")

    async def test_queues_on_one_site_keep_apart(self, sites: Sites) -> None:
        ours = await sites.open("same")
        blob = await put(ours, b"ours")
        async with Sites(sites.backend) as others:
            theirs = await put(await others.open("same"), b"else")
            assert list(await others.owner.list()) == [theirs]
        assert list(await sites.owner.list()) == [blob]
        assert await holds(await sites.open(), blob, b"ours")

    async def test_a_cancelled_put_stops_and_leaves_only_what_list_reports(
        self, sites: Sites
    ) -> None:
        storage = await sites.open("cancelled")
        data = noise(3 * MIB)
        for iterations in _CANCEL_POINTS:
            await _cancel_after(iterations, put(storage, data))
        assert await holds(storage, await put(storage, data), data)
        await sites.close(storage)
        await sites.owner.delete(await sites.owner.list("cancelled"))
        assert not await sites.owner.list()

    async def test_a_cancelled_get_lets_go_of_its_buffers(self, sites: Sites) -> None:
        storage = await sites.open()
        data = noise(3 * MIB)
        blob = await put(storage, data)
        buffer = memoryview(bytearray(len(data)))

        async def get_then_reuse() -> None:
            try:
                await storage.get([Read(blob, 0, buffer)])
            finally:
                buffer[:] = bytes(len(data))

        for iterations in _CANCEL_POINTS:
            await _cancel_after(iterations, get_then_reuse())
            assert await holds(storage, blob, data)
            untouched = buffer.tobytes() == bytes(len(data))
            assert untouched, "get wrote into a buffer after it had been cancelled"

    # The optional abilities

    async def test_shares_blobs_is_a_flag(self, sites: Sites) -> None:
        storage = _require(await sites.open(), protocols.SupportsSharedBlobs)
        assert storage.shares_blobs in (True, False)

    async def test_with_undoes_puts_a_cancelled_put_leaves_nothing(self, sites: Sites) -> None:
        storage, data = await sites.open(), noise(3 * MIB)
        if not _require(storage, protocols.SupportsPutUndo).undoes_puts:
            pytest.skip("the backend does not undo puts")
        kept = {await _cancel_after(n, put(storage, data)) for n in _CANCEL_POINTS}
        kept.add(await put(storage, data))  # by its end, the cancelled ones have reached the store

        async def check() -> None:
            assert set(await sites.owner.list()) == kept - {None}

        delays = exponential_backoff(deadline=time.monotonic() + _UNDO_SECONDS)
        await retry(check, delays, on=AssertionError)

    async def test_checks_depends_on_the_name_alone(self, sites: Sites) -> None:
        writer = await sites.open()
        blob = await put(writer, b"checked")
        answer = _require(writer, protocols.SupportsChecks).checks(blob)
        assert answer in (True, False)
        await sites.owner.delete([blob])
        assert _require(await sites.open(), protocols.SupportsChecks).checks(blob) == answer

    async def test_put_now_stores_a_blob_or_nothing(self, sites: Sites) -> None:
        storage, reader = await sites.open(), await sites.open()
        put_now = _require(storage, protocols.SupportsPutNow).put_now
        stored = {await put(storage, b"first"): b"first"}
        for size in (0, 1, 1, 1000, 100_000, 3 * MIB):
            buffer = bytearray(data := noise(size, len(stored)))
            if (blob := put_now([memoryview(b"head"), memoryview(buffer)])) is not None:
                assert blob not in stored
                stored[blob] = b"head" + data
            buffer[:] = bytes(size)
        assert all([await holds(reader, blob, data) for blob, data in stored.items()])
        assert sorted(await sites.owner.list()) == sorted(stored)

    async def test_get_now_fills_its_targets_or_declines(self, sites: Sites) -> None:
        storage = await sites.open()
        reader = _require(storage, protocols.SupportsGetNow)
        one, two = await put(storage, b"abcdef"), await put(storage, b"ghi")
        first, second = memoryview(bytearray(5)), memoryview(bytearray(1))
        targets = [(first, [(one, 3, 3), (two, 0, 2)]), (second, [(one, 0, 1)])]
        if reader.maps([one, two]) and reader.get_now(targets):
            assert (bytes(first), bytes(second)) == (b"defgh", b"a")
        assert not (reader.maps([two]) and reader.get_now([(first, [(two, 0, 5)])]))
        await sites.owner.delete([two])
        assert not (reader.maps([one, two]) and reader.get_now(targets))

    async def test_a_view_is_aligned_private_and_outlasts_its_blob(self, sites: Sites) -> None:
        storage, data = await sites.open(), noise(2 * MIB)
        viewer, blob = _require(storage, protocols.SupportsViews), await put(storage, data)
        wanted = [([(blob, MIB, MIB), (blob, 0, 100)], 8), ([(blob, 1, MIB)], 8)]
        for (spans, alignment), view in zip(wanted, await viewer.view(wanted), strict=True):
            if view:
                await storage.get(view.reads)
                assert _is_filled(view.memory, b"".join(data[at : at + n] for _, at, n in spans))
                assert not ctypes.addressof(ctypes.c_char.from_buffer(view.memory)) % alignment
                view.memory[:] = bytes(len(view.memory))
        assert await holds(storage, blob, data)
        if view := (await viewer.view([([(blob, 0, MIB)], 1)]))[0]:
            await storage.get(view.reads)
            await sites.owner.delete([blob])
            await put(storage, bytes(len(data)))
            assert _is_filled(view.memory, data[:MIB])

    async def test_local_units_are_ids_that_can_start_a_name(self, sites: Sites) -> None:
        units = _require(await sites.open(), protocols.SupportsLocalUnits).local_units
        assert isinstance(units, tuple | list)
        assert all(isinstance(unit, str) and "-" not in unit for unit in units)

    async def test_blobs_can_be_read_after_refresh_units(self, sites: Sites) -> None:
        storage = await sites.open()
        blob = await put(storage, b"stays")
        await _require(storage, protocols.SupportsUnitRefresh).refresh_units()
        assert await holds(storage, blob, b"stays")


def _require(storage: Storage, ability: Callable[..., T]) -> T:
    """The storage, typed as having an ability. Skips the test if it lacks that."""
    if not supports(storage, ability):
        pytest.skip(f"the backend does not implement {ability.__name__}")
    return storage


def _is_filled(memory: memoryview, data: bytes) -> bool:
    """Compare outside an `assert`, as `holds` does."""
    return memory.tobytes() == data


async def _cancel_after(iterations: int, work: Coroutine[Any, Any, T]) -> T | None:
    """Cancel a call after so many iterations of the event loop, or return its result by then."""
    call = asyncio.create_task(work)
    for _ in range(iterations):
        await asyncio.sleep(0)
    if not call.cancel():
        return call.result()
    await asyncio.wait([call])
    assert call.cancelled(), "the call swallowed its cancellation"
    return None
