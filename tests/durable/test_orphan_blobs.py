"""Blobs that a writer stores after its session has ended are deleted, and needed ones stay."""

import asyncio

import pytest

import tqasync
from tests.backends import stores
from tests.backends.rows import everything, rows
from tests.proxy import proxy_to
from tqasync import Disconnected, Full
from tqasync._formats.journal import Journal
from tqasync.backends.fsspec._local import LocalStorage


@pytest.fixture
def files(tmp_path):
    return stores.Files(tmp_path / "store")


@pytest.fixture
def watch_listing(monkeypatch):
    """Makes an event, which is set once the controller has listed a departed writer's blobs."""

    def watch():
        loop, event, original = asyncio.get_running_loop(), asyncio.Event(), LocalStorage.list

        async def list_and_signal(self, writer=None):
            found = await original(self, writer)
            if writer:
                loop.call_soon_threadsafe(event.set)
            return found

        monkeypatch.setattr(LocalStorage, "list", list_and_signal)
        return event

    return watch


async def store_while_cut_off(client, proxy, watch_listing):
    """Returns a put whose blob was stored after the controller had given up on its client."""
    given_up, stored, put = watch_listing(), asyncio.Event(), client._client._storage.put

    async def put_and_signal(buffers):
        name = await put(buffers)
        stored.set()
        return name

    client._client._storage.put = put_and_signal
    proxy.refusing = True
    proxy.cut()
    await given_up.wait()
    putting = asyncio.create_task(client.put("p", rows([0])))
    await stored.wait()
    return putting


async def test_blobs_are_deleted_if_their_client_returns_too_late(files, watch_listing):
    async with (
        tqasync.open(**files.settings, grace=0.01, reconnect_timeout=600) as tq,
        proxy_to(tq.address) as proxy,
        tqasync.connect(proxy.address, reconnect_timeout=600) as client,
    ):
        putting = await store_while_cut_off(client, proxy, watch_listing)
        assert files.blobs()
        proxy.refusing = False
        with pytest.raises(Disconnected, match="longer than the controller's `grace`"):
            await putting
        await files.holds_only([])


async def test_blobs_are_deleted_if_their_client_never_returns(files, watch_listing, monkeypatch):
    timeout_ends, sleep = asyncio.Event(), asyncio.sleep
    loop = asyncio.get_running_loop()

    async def sleep_until_signalled(seconds):
        if seconds != 600:
            return await sleep(seconds)
        return await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(timeout_ends.wait(), loop)
        )

    monkeypatch.setattr(asyncio, "sleep", sleep_until_signalled)
    async with (
        tqasync.open(**files.settings, grace=0.01, reconnect_timeout=600) as tq,
        proxy_to(tq.address) as proxy,
        tqasync.connect(proxy.address, reconnect_timeout=600) as client,
    ):
        putting = await store_while_cut_off(client, proxy, watch_listing)
        assert files.blobs()
        timeout_ends.set()
        await files.holds_only([])
        proxy.refusing = False
        with pytest.raises(Disconnected):
            await putting


async def test_a_blob_is_not_deleted_for_a_clear_that_the_journal_refused(tmp_path, monkeypatch):
    listing, append, original = asyncio.Event(), Journal.append, LocalStorage.list
    loop, refused = asyncio.get_running_loop(), asyncio.Event()  # the controller's loop waits

    async def list_slowly(self, writer=None):
        found = await original(self, writer)
        loop.call_soon_threadsafe(listing.set)
        await refused.wait()
        return found

    def refuse(self, entry):
        refused.set()
        raise Full("the disk is full")

    settings = {"storage": tmp_path / "blobs", "state_dir": tmp_path / "state", "grace": 0.01}
    async with tqasync.open(**settings) as tq, proxy_to(tq.address) as proxy:
        monkeypatch.setattr(LocalStorage, "list", list_slowly)
        async with tqasync.connect(proxy.address, reconnect_timeout=0.01) as client:
            await client.put("p", rows([7]))
            proxy.refusing = True
            proxy.cut()
            await listing.wait()
        monkeypatch.setattr(Journal, "append", refuse)
        with pytest.raises(Disconnected, match="could not write its journal"):
            await tq.clear("p")
    monkeypatch.setattr(Journal, "append", append)
    monkeypatch.setattr(LocalStorage, "list", original)
    async with tqasync.open(**settings) as tq:
        assert await everything(tq) == [7]
