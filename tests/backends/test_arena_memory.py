"""An arena's resident memory: bounded under any sizes and lifetimes, and given back when free."""

import asyncio
import math
import os
import random

import pytest
import torch

import tqasync
from tqasync import DataLost, Full
from tqasync.backends.memory import _unit, open_memory
from tqasync.backends.memory._arena import END, HEADER, LARGE, BlobAddress, footprint
from tqasync.backends.memory._copier import Copier
from tqasync.backends.memory._pages import PAGE
from tqasync.backends.memory._protocol import with_digest
from tqasync.backends.memory._unit import NO_WRITER, Download, UnitState
from tqasync.protocols import Read, Site

KB, MB = 1 << 10, 1 << 20


def resident(unit):
    """The kernel's count of an arena's bytes in memory."""
    return os.fstat(unit.descriptor).st_blocks * 512


def reclaim_all(unit):
    while unit.reclaim(math.inf):
        pass


class Load:
    """Writes blobs as clients do, and checks the unit's memory after each one."""

    def __init__(self, capacity, lends_slabs=True):
        self.unit, self.capacity, self.lends_slabs = UnitState(capacity), capacity, lends_slabs
        self.blobs, self.held = {}, 0
        self._slab, self._next, self._end, self._stamp = None, 0, 0, 0

    def put(self, size):
        unit = self.unit
        if size > LARGE or not self.lends_slabs:
            name = unit.allocate(size, "w")
        else:
            if self._next + footprint(size) + HEADER > self._end:
                self.return_slab()
                self._slab, length, self._stamp = unit.allocate_slab(size, "w")
                self._next, self._end = self._slab, self._slab + length
            name = BlobAddress(unit.id, self._next, self._stamp)
            self._next, self._stamp = self._next + footprint(size), self._stamp + 1
            unit.arena.set_header(self._next, 0, END)
            unit.arena.set_header(name.offset, name.stamp, size)
        unit.payload(name)[:] = self.contents(name, size)
        self.blobs[name] = size
        self.held += size
        assert resident(unit) <= 2 * self.capacity
        return name

    @staticmethod
    def contents(name, size):
        return (name.stamp.to_bytes(8, "little") * (size // 8 + 1))[:size]

    def fill(self, size):
        return [self.put(size) for _ in range((self.capacity - self.held) // size)]

    def free(self, names):
        for name in names:
            size = self.blobs.pop(name)
            assert bytes(self.unit.payload(name)) == self.contents(name, size)
            self.unit.free(name)
            self.held -= size

    def return_slab(self):
        if self._slab is not None:
            self.unit.release_slab(self._slab)
        self._slab, self._next, self._end = None, 0, 0

    def finish(self):
        """Check that the unit has exactly the live blobs, and that freeing them leaves nothing."""
        self.return_slab()
        assert sorted(self.unit.names("w")) == sorted(map(str, self.blobs))
        assert self.unit.room == self.capacity - sum(map(footprint, self.blobs.values()))
        self.free(list(self.blobs))
        reclaim_all(self.unit)
        assert (self.unit.names(None), self.unit.room) == ([], self.capacity)
        assert resident(self.unit) <= self.capacity // 8  # the two slabs that the unit fills
        self.unit.close()


def one_tiny_survivor_in_each_page(load):
    for _ in range(3 * load.capacity // PAGE):
        load.put(4)
        load.free([load.put(PAGE - 100)])


def tiny_survivors_between_rows(load):
    for _ in range(100):
        rows = [load.put(240_000) for _ in range(4)]
        load.put(4)
        load.free(rows)


def every_other_survives_as_sizes_double(load):
    """Each size is too large for the holes that the last has left."""
    rounds = []
    for power in range(10, 21):
        rounds.append(load.fill(1 << power))
        for names in rounds:
            load.free(names[1::2])
            del names[1::2]


def random_sizes_and_lifetimes(load):
    rng, live = random.Random(0), []
    for _ in range(1500):
        size = int(2 ** rng.uniform(0, 19))
        while load.held + size > load.capacity:
            load.free([live.pop(rng.randrange(len(live)))])
        live.append(load.put(size))


def a_client_for_each_tiny_blob(load):
    for _ in range(3 * load.capacity // PAGE):
        load.put(4)
        load.return_slab()


@pytest.mark.parametrize("lends_slabs", [True, False], ids=["shared memory", "http"])
@pytest.mark.parametrize(
    "mix",
    [
        one_tiny_survivor_in_each_page,
        tiny_survivors_between_rows,
        every_other_survives_as_sizes_double,
        random_sizes_and_lifetimes,
        a_client_for_each_tiny_blob,
    ],
)
def test_resident_memory_stays_within_twice_the_capacity(mix, lends_slabs):
    load = Load(4 * MB, lends_slabs)
    mix(load)
    load.finish()


def test_the_slabs_of_many_writers_are_a_small_part_of_the_capacity():
    unit = UnitState(256 * MB)
    assert sum(unit.allocate_slab(100, f"w{n}")[1] for n in range(500)) < 128 * MB
    unit.close()


def test_pages_stay_for_reuse_until_they_have_been_free_for_long():
    load = Load(8 * MB)
    large, small = [load.put(MB) for _ in range(4)], load.fill(30_000)
    load.return_slab()
    load.free(large + [name for index, name in enumerate(small) if index % 16])
    assert not load.unit.reclaim(-math.inf)
    assert resident(load.unit) > 7 * MB
    reclaim_all(load.unit)
    assert resident(load.unit) < 2 * load.held
    load.finish()


def test_a_blob_is_not_moved_during_its_upload():
    load = Load(4 * MB, lends_slabs=False)
    upload = load.unit.allocate(5, NO_WRITER)
    target = load.unit.payload(upload)
    load.free(load.fill(50_000))
    reclaim_all(load.unit)
    target[:] = b"whole"
    load.unit.set_writer(upload, "other")
    reclaim_all(load.unit)
    assert load.unit.locate(upload) != upload
    assert (load.unit.payload(upload), load.unit.names("other")) == (b"whole", [str(upload)])
    load.unit.free(upload)
    load.finish()


@pytest.mark.parametrize("size", [10_000, LARGE])
async def test_a_download_is_whole_though_its_blobs_move(size):
    load = Load(16 * MB)
    names = load.fill(size)
    load.return_slab()
    kept = names[::4]
    load.free(set(names) - set(kept))
    download = Download(load.unit, [(str(name), 0, size) for name in kept])
    pieces = []
    async for piece in with_digest(download):
        pieces.append(piece)
        reclaim_all(load.unit)
    assert load.unit.locate(kept[0]) != kept[0]
    assert b"".join(pieces[:-1]) == b"".join(load.contents(name, size) for name in kept)
    assert download.is_intact()
    load.free(kept[:1])
    assert not download.is_intact()
    load.finish()


def test_a_huge_page_takes_in_no_free_page_and_is_made_again_after_a_release():
    unit = UnitState(64 * MB)

    def first_frame():
        blob = unit.allocate(5 * MB, "w")
        frame = unit.first_frame_to_collapse(blob)
        unit.free(blob)
        return frame

    early, _ = unit.allocate(MB, "w"), unit.allocate(LARGE + 1, "w")
    assert [first_frame(), first_frame()] == [0, 3]  # the second has none left to collapse
    unit.free(early)
    reclaim_all(unit)
    assert first_frame() == 1
    unit.close()


def scatter(unit, size=64 * MB):
    """Leave no hole of `size` in a unit's address space, with a few blobs that touch no page."""
    end, spacers = len(unit.arena.bytes), []
    while not spacers or spacers[-1].offset + 2 * size < end:
        spacers.append(unit.allocate(size - MB, "w"))
        unit.allocate(LARGE + 1, "w")
    for spacer in spacers:
        unit.free(spacer)


def test_only_the_sum_of_the_blobs_makes_a_unit_full():
    unit = UnitState(256 * MB)
    scatter(unit)
    assert len(unit.payload(unit.allocate(200 * MB, "w", overcommit=False))) == 200 * MB
    with pytest.raises(Full, match="no room for 200 MB"):
        unit.allocate(200 * MB, "w", overcommit=False)
    with pytest.raises(Full, match="no room for 2 GB"):
        unit.allocate(2048 * MB, "w")
    unit.close()


@pytest.fixture
def units(monkeypatch):
    """The state of each unit that is started, with the event loop on which it runs."""
    started, initialize = [], UnitState.__init__

    def note(self, capacity):
        initialize(self, capacity)
        started.append(RunningUnit(self))

    monkeypatch.setattr(UnitState, "__init__", note)
    return started


class RunningUnit:
    def __init__(self, state):
        self.state, self._loop = state, asyncio.get_running_loop()

    async def call(self, function, *arguments):
        async def run():
            return function(self.state, *arguments)

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), self._loop))


async def keep_tiny_rows(tq, steps):
    """Put rows of 240 KB that are soon cleared, and among them a metric that stays."""
    row = {"x": torch.ones(1, 60_000)}
    for step in range(steps):
        for _ in range(4):
            await tq.put("work", row)
        await tq.put("metrics", {"step": [step]})
        await tq.clear("work")


async def test_tiny_rows_that_stay_do_not_fill_the_arena(units, shared_memory):
    async with tqasync.open(capacity="4MB", shared_memory=shared_memory) as tq:
        await keep_tiny_rows(tq, 30)
        assert units[0].state.compactions
        assert (await tq.get(await tq.find("metrics")))["step"].tolist() == list(range(30))
        await tq.seal("metrics")
        stream = tq.stream("metrics", task="t", fields=["step"], batch_size=4)
        assert [n async for batch, _ in stream for n in batch["step"].tolist()] == list(range(30))
        assert resident(units[0].state) <= 8 * MB


async def test_an_idle_unit_gives_back_the_pages_of_rows_and_of_dropped_views(units, monkeypatch):
    monkeypatch.setattr(_unit, "RETENTION", 0.01)
    async with tqasync.open(capacity="512MB") as tq:

        async def until_resident_is_under(nbytes):
            while resident(units[0].state) >= nbytes:  # nothing announces a release
                await tq.status()

        await tq.put("large", {"x": torch.ones(4, MB)})
        async with tq.stream("large", task="t", fields=["x"], batch_size=2, copy=False) as stream:
            view = (await anext(stream))[0]["x"]
        del stream
        await keep_tiny_rows(tq, 8)
        await tq.clear("large")
        await until_resident_is_under(11 * MB)
        assert view.eq(1).all()
        del view
        await until_resident_is_under(2 * MB)

        before = resident(units[0].state)
        assert (await tq.get(await tq.find("metrics")))["step"].tolist() == list(range(8))
        assert resident(units[0].state) <= before  # though it has looked in released pages


@pytest.fixture
async def storage(units):
    async with tqasync.open(capacity="4MB") as tq:
        options = {"address": tq.address, "shared_memory": True, "connect_timeout": 10}
        storage = await open_memory(Site(url="memory://", queue="q", writer="w", options=options))
        yield storage
        await storage.aclose()


async def test_blobs_that_move_during_a_read_are_read_whole(storage, units, monkeypatch):
    kept = [await storage.put([memoryview(b"%04d" % n)]) for n in range(1500)]
    await storage.delete([await storage.put([memoryview(bytes(LARGE // n))]) for n in (2, 1)])
    copy = Copier.copy

    async def overtaken(self, copies, nbytes):
        monkeypatch.setattr(Copier, "copy", copy)
        await units[0].call(reclaim_all)
        await copy(self, copies, nbytes)

    monkeypatch.setattr(Copier, "copy", overtaken)
    reads = [Read(blob, 0, memoryview(bytearray(4))) for blob in kept]
    await storage.get(reads)
    assert units[0].state.compactions
    assert [int(read.into) for read in reads] == list(range(1500))
    assert sorted(await storage.list()) == sorted(kept)

    await storage.delete(kept[-1:])
    with pytest.raises(DataLost, match=f"blob {kept[-1]} is no longer in memory"):
        await storage.get(reads)


@pytest.mark.parametrize(("width", "copy"), [(5000, True), (100_000, True), (100_000, False)])
async def test_clients_follow_an_arena_that_grows(units, width, copy):
    """The row's blob starts within the old mapping, and ends beyond it."""

    def take_all_but_a_few_pages(unit):
        size = len(unit.arena.bytes) - unit._heap.used - 2 * PAGE
        unit._heap.allocate(size, size)
        return len(unit.arena.bytes)

    rows = torch.rand(1, width)
    async with tqasync.open(capacity="4MB") as tq, tqasync.connect(tq.address) as reader:
        size = await units[0].call(take_all_but_a_few_pages)
        await tq.put("p", {"x": rows})
        assert len(units[0].state.arena.bytes) > size
        [blob] = await tq._client._storage.list()
        target = memoryview(bytearray(rows.nbytes))
        assert not reader._client._storage.get_now([(target, [(blob, 0, rows.nbytes)])])
        async with reader.stream("p", task="t", fields=["x"], batch_size=1, copy=copy) as stream:
            assert torch.equal((await anext(stream))[0]["x"], rows)
