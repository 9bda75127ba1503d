"""A write or a sweep that fails leaves nothing behind while the queue runs."""

import asyncio
import threading

import pytest

import tqasync
from tests.backends import stores
from tests.backends.rows import everything, rows
from tqasync.backends.fsspec._local import LocalStorage


@pytest.fixture
def files(tmp_path):
    return stores.Files(tmp_path / "store")


@pytest.fixture
def held_puts(monkeypatch):
    """Once `stored` is set a put has its blob, whose name it gives after `go_on`."""
    stored, resume, put = asyncio.Event(), asyncio.Event(), LocalStorage.put

    async def put_and_wait(self, buffers):
        name = await put(self, buffers)
        stored.set()
        await resume.wait()
        return name

    monkeypatch.setattr(LocalStorage, "put", put_and_wait)
    return stored, resume


@pytest.mark.parametrize("count", [1, 400, 4000])
async def test_a_cancelled_put_leaves_nothing_while_its_client_stays(files, held_puts, count):
    stored, resume = held_puts
    async with tqasync.open(capacity="64MB", **files.settings) as tq:
        putting = asyncio.create_task(tq.put("p", rows(range(count))))
        await stored.wait()
        putting.cancel()
        await asyncio.wait([putting])
        resume.set()
        await files.holds_only([])


async def test_a_redis_that_refused_a_put_as_full_gets_its_room_back(start_redis):
    store = stores.Redis(start_redis("--maxmemory", "16mb").url)
    async with tqasync.open(capacity="128MB", **store.settings) as tq:
        with pytest.raises(tqasync.Full):
            await tq.put("p", rows(range(80), 100_000))
        await store.holds_only([])
        await tq.put("p", rows(range(10), 100_000))
        assert await everything(tq) == list(range(10))


@pytest.mark.parametrize("count", [1, 4000])
async def test_a_writer_deletes_what_it_stored_after_its_queue_closed(files, monkeypatch, count):
    started, closed, put = asyncio.Event(), asyncio.Event(), LocalStorage.put

    async def put_late(self, buffers):
        started.set()
        await closed.wait()
        self._folder.mkdir(exist_ok=True)  # an object store takes a put to a removed folder
        return await put(self, buffers)

    monkeypatch.setattr(LocalStorage, "put", put_late)
    tq = await tqasync.open(capacity="64MB", **files.settings)
    async with tq, tqasync.connect(tq.address) as client:
        putting = asyncio.create_task(client.put("p", rows(range(count))))
        await started.wait()
        await tq.aclose()
        closed.set()
        with pytest.raises(tqasync.Disconnected):
            await putting
    assert not files.blobs()


def fail_once(monkeypatch, name):
    failed, method = threading.Event(), getattr(LocalStorage, name)

    async def flaky(self, *arguments):
        if not failed.is_set():
            failed.set()
            raise OSError("hunter2")
        return await method(self, *arguments)

    monkeypatch.setattr(LocalStorage, name, flaky)


async def test_a_deletion_is_tried_again_whatever_the_backend_raised(files, monkeypatch, caplog):
    async with tqasync.open(**files.settings) as tq:
        await tq.put("p", rows(range(400)))
        fail_once(monkeypatch, "delete")
        await tq.clear("p")
        await files.holds_only([])
    assert "the backend raised OSError" in caplog.text
    assert "hunter2" not in caplog.text


async def test_a_collection_is_tried_again(files, monkeypatch, held_puts):
    stored, _ = held_puts
    async with tqasync.open(**files.settings) as tq:
        fail_once(monkeypatch, "list")
        async with tqasync.connect(tq.address) as client:
            putting = asyncio.create_task(client.put("p", rows(range(400))))
            await stored.wait()
        with pytest.raises(tqasync.Disconnected):
            await putting
        await files.holds_only([])
