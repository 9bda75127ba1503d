"""The memory backend: ranges are reused, and no reader ever sees another blob's bytes."""

import asyncio
import errno
import inspect
import os
import pickle
from pathlib import Path
from uuid import uuid4

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tqasync
from tqasync import DataLost, Full
from tqasync.backends.memory import open_memory
from tqasync.backends.memory._allocator import Allocator
from tqasync.backends.memory._arena import SLAB, BlobAddress
from tqasync.backends.memory._copier import Copier
from tqasync.backends.memory._remote_link import RemoteLink
from tqasync.backends.memory._unit import UnitState
from tqasync.backends.memory._unit_server import ShmServer, UnitServer
from tqasync.protocols import Read, Site

MB = 1 << 20
TAKES = st.tuples(st.integers(1, 300), st.integers(0, 300))


@settings(max_examples=150)
@given(st.lists(TAKES | st.integers(0, 30), max_size=60), st.sampled_from([1, MB]))
def test_ranges_never_overlap_and_all_of_them_merge_again(moves, scale):
    size = 1000 * scale
    allocator, held = Allocator(size), []
    for move in moves:
        if isinstance(move, int):
            if held:
                allocator.free(*held.pop(move % len(held)))
            continue
        least, wanted = move[0] * scale, sum(move) * scale
        if taken := allocator.allocate(least, wanted):
            assert least <= taken[1] <= wanted
            held.append(taken)
        edges = [0, *(edge for start, n in sorted(held) for edge in (start, start + n)), size]
        gaps = [end - start for start, end in zip(edges[::2], edges[1::2], strict=True)]
        assert min(gaps) >= 0
        assert taken or max(gaps) < 2 * least
    for taken in held:
        allocator.free(*taken)
    assert allocator.allocate(size, size) == (0, size)


def test_a_freed_range_is_reused_and_its_old_name_is_dead():
    unit = UnitState(1024)
    old = unit.allocate(900, "writer")
    with pytest.raises(Full, match="no room"):
        unit.allocate(900, "writer", overcommit=False)
    unit.free(old)
    new = unit.allocate(900, "writer")
    unit.delete([str(old), "not a name"])

    assert new.offset == old.offset
    assert len(unit.arena.payload(new)) == 900
    with pytest.raises(DataLost, match=f"blob {old} is no longer in memory"):
        unit.arena.payload(old)
    unit.close()


@pytest.fixture
async def storage(tq, shared_memory):
    options = {"address": tq.address, "shared_memory": shared_memory, "connect_timeout": 10}
    storage = await open_memory(Site(url="memory://", queue="q", writer="w", options=options))
    yield storage
    await storage.aclose()


async def read(storage, blob, size, offset=0):
    into = bytearray(size)
    await storage.get([Read(blob, offset, memoryview(into))])
    return bytes(into)


@pytest.mark.parametrize("size", [100, 2 * MB])
async def test_a_reader_of_a_freed_blob_gets_an_error(storage, size):
    old = await storage.put([memoryview(b"a" * size)])
    with pytest.raises(DataLost, match="ends before"):
        await read(storage, old, size, offset=1)
    await storage.delete([old])
    new = await storage.put([memoryview(b"b" * size)])
    with pytest.raises(DataLost, match="no longer in memory"):
        await read(storage, old, size)
    assert await read(storage, new, size) == b"b" * size


@pytest.mark.parametrize("shared_memory", [True])
async def test_a_blob_that_is_reused_during_the_copy_is_an_error(storage, monkeypatch):
    old = await storage.put([memoryview(b"a" * MB)])
    copy = Copier.copy

    async def overtaken(self, copies, nbytes):
        monkeypatch.undo()
        await storage.delete([old])
        new = await storage.put([memoryview(b"b" * MB)])
        assert BlobAddress.parse(new).offset == BlobAddress.parse(old).offset
        await copy(self, copies, nbytes)

    monkeypatch.setattr(Copier, "copy", overtaken)
    with pytest.raises(DataLost, match="no longer in memory"):
        await read(storage, old, MB)


async def test_small_blobs_that_pass_through_many_slabs_keep_to_a_few(storage):
    payload, kept, offsets = memoryview(bytes(SLAB // 8)), [], []
    for n in range(80):
        blob = await storage.put([memoryview(bytes([n])), payload])
        offsets.append(BlobAddress.parse(blob).offset)
        if n % 20:
            await storage.delete([blob])
        else:
            kept.append(blob)
    assert [await read(storage, blob, 1) for blob in kept] == [bytes([n]) for n in (0, 20, 40, 60)]
    assert max(offsets) < 5 * SLAB


async def test_a_late_delete_spares_the_rows_put_since(tq, shared_memory, monkeypatch):
    loop, stalled, deleted = asyncio.get_running_loop(), asyncio.Queue(), asyncio.Event()
    delete = UnitServer.delete

    async def stall(self, blobs):
        go = asyncio.Event()
        loop.call_soon_threadsafe(stalled.put_nowait, (asyncio.get_running_loop(), go))
        await go.wait()
        await delete(self, blobs)
        loop.call_soon_threadsafe(deleted.set)

    async with tqasync.connect(tq.address, shared_memory=shared_memory) as client:
        x = await client.put("p", {"v": torch.zeros(1, 100_000)}, keys=["k"])
        with monkeypatch.context() as patch:
            patch.setattr(UnitServer, "delete", stall)
            await client.clear(x)
            its_loop, go = await stalled.get()
        y = await client.put("p", {"v": torch.ones(1, 100_000)}, keys=["k"])
        its_loop.call_soon_threadsafe(go.set)
        await deleted.wait()
        assert (await client.get(y))["v"].eq(1).all()


async def test_a_row_cleared_between_its_lease_and_its_read_is_read_whole(
    tq, shared_memory, monkeypatch
):
    reading, go = asyncio.Event(), asyncio.Event()
    async with tqasync.connect(tq.address, shared_memory=shared_memory) as client:
        storage = client._client._storage
        get = storage.get

        async def stall(reads):
            reading.set()
            await go.wait()
            await get(reads)

        monkeypatch.setattr(storage, "get", stall)
        monkeypatch.setattr(client._client.reader, "read_now", lambda *args, **options: None)
        for start in (
            client.get,
            lambda _: anext(client.stream("p", task="t", fields=["v"], batch_size=1)),
        ):
            reading.clear()
            go.clear()
            meta = await tq.put("p", {"v": torch.ones(1, 100_000)})
            call = asyncio.create_task(start(meta))
            await reading.wait()
            await tq.clear(meta)
            await tq.put("other", {"v": torch.zeros(1, 100_000)})
            go.set()
            result = await call
            assert (result[0] if isinstance(result, tuple) else result)["v"].eq(1).all()


async def test_rows_whose_blob_is_gone_are_named_and_the_others_still_read(tq, storage):
    kept = await tq.put("p", {"x": [None]})
    before = await storage.list()
    await tq.put("p", {"x": ["large" * SLAB]}, keys=["gone"])
    await storage.delete([blob for blob in await storage.list() if blob not in before])
    with pytest.raises(DataLost, match=r"lost id 1 \('gone'\) of partition 'p'") as raised:
        await tq.get(await tq.find("p"))
    assert raised.value.keys == ("gone",)
    assert (await tq.get(kept))["x"] == [None]


async def test_the_blobs_of_writes_that_never_commit_are_deleted():
    async with tqasync.open(capacity="1KB", shared_memory=False) as tq:
        await tq.put("p", {"x": torch.zeros(1, 256)})
        with pytest.raises(tqasync.Timeout):
            await tq.put("p", {"x": torch.zeros(1, 256)}, timeout=0)
        await tq.seal("p")
        with pytest.raises(tqasync.Sealed):
            await tq.put("p", {"x": torch.zeros(1, 256)})
        await tq.clear("p")
        while await tq._client._storage.list():  # nothing announces a deletion
            await tq.status()


@pytest.mark.parametrize(
    ("controller", "variable", "over_http"),
    [(True, "", False), (True, "false", True), (False, "true", True)],
)
async def test_either_end_can_turn_shared_memory_off(monkeypatch, controller, variable, over_http):
    uploads, put = [], RemoteLink.put
    monkeypatch.setattr(RemoteLink, "put", lambda *args: uploads.append(1) or put(*args))
    async with tqasync.open(capacity="1MB", shared_memory=controller) as tq:
        monkeypatch.setenv("TQASYNC_SHARED_MEMORY", variable)
        async with tqasync.connect(tq.address) as client:
            assert (await tq.get(await client.put("p", {"x": [7]})))["x"].tolist() == [7]
    assert bool(uploads) is over_http


async def round_trip(**settings):
    """Put and get a row through a new queue, and say whether that used shared memory."""
    async with tqasync.open(**settings) as tq:
        assert (await tq.get(await tq.put("p", {"x": [7]})))["x"].tolist() == [7]
        return bool(tq._client._storage.local_units)


def failing(code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    return fail


async def test_a_python_without_memfd_create_shares_memory(monkeypatch, caplog):
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert await round_trip(capacity="64GB")
    assert not caplog.records


@pytest.mark.parametrize(
    ("call", "code", "warning"),
    [
        ("_pages.create_memfd", errno.EPERM, "cannot share its memory"),
        ("_local_link.map_aligned", errno.ENOMEM, "cannot be mapped"),
    ],
)
async def test_a_fall_back_to_http_warns_with_its_cause(monkeypatch, caplog, call, code, warning):
    monkeypatch.setattr(f"tqasync.backends.memory.{call}", failing(code))
    assert not await round_trip(capacity="64GB")
    [message] = caplog.messages
    assert all(part in message for part in (warning, os.strerror(code), "TCP"))

    assert not await round_trip(capacity="1MB", shared_memory=False)
    assert caplog.messages == [message]


async def test_a_unit_on_another_host_is_no_cause_for_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(ShmServer, "start", lambda self: setattr(self, "name", f"\0{uuid4()}"))
    assert not await round_trip(capacity="1MB")
    assert not caplog.records


async def test_a_capacity_beyond_the_address_space_is_refused_by_name():
    with pytest.raises(tqasync.ConfigError, match=r"cannot map .* lower `capacity`"):
        await round_trip(capacity="100000TB")


async def test_a_closed_queue_maps_no_arena(shared_memory):
    def arenas():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line for line in lines if "memfd:tqasync" in line}

    before = arenas()
    async with tqasync.open(capacity="16MB", shared_memory=shared_memory) as tq:
        batch = await tq.get(await tq.put("p", {"x": torch.ones(2, 300_000)}))
        assert arenas() - before
    assert arenas() <= before
    assert batch["x"].eq(1).all()


def test_the_factory_is_a_coroutine_function_that_pickles_by_name():
    assert inspect.iscoroutinefunction(open_memory)
    assert pickle.loads(pickle.dumps(open_memory)) is open_memory


async def test_a_queue_works_through_a_wrapper_of_the_factory(monkeypatch):
    opened = []

    async def wrapper(site):
        opened.append(site)
        return await open_memory(site)

    monkeypatch.setattr("tqasync.backends.memory.open_memory", wrapper)
    async with tqasync.open() as tq:
        assert (await tq.get(await tq.put("p", {"n": [7]})))["n"].tolist() == [7]
    assert [site.owner for site in opened] == [False]
