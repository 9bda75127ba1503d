"""A queue uses each optional ability that a plugin has, alone or behind a wrapper, and no other."""

import asyncio
import sys
import types

import pytest

import tqasync
from tests.backends.rows import drain, everything, rows
from tests.testing.test_storage_suite import Sound
from tqasync._client.connection import Connection


class Wrapper:
    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        return getattr(self._inner, name)


class Plugin:
    """Opens `plugin://` as a `Sound` backend with some more members, and keeps its blobs."""

    def __init__(self, wrap):
        self.wrap, self.queues, self.members = wrap, {}, {}

    async def __call__(self, site):
        return self.wrap(type("Storage", (Sound,), self.members)(self.queues, site))

    def open(self, **members):
        self.members = members
        return tqasync.open("plugin://")

    @property
    def blobs(self):
        [blobs] = self.queues.values()
        return blobs


@pytest.fixture(params=[lambda storage: storage, Wrapper], ids=["bare", "wrapped"])
def plugin(request, tmp_path, monkeypatch):
    info = tmp_path / "plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[tqasync.backends]\nplugin = a_plugin:factory\n")
    monkeypatch.syspath_prepend(tmp_path)
    plugin = Plugin(request.param)
    monkeypatch.setitem(sys.modules, "a_plugin", types.SimpleNamespace(factory=plugin))
    return plugin


@pytest.mark.parametrize("members", [{}, {"shares_blobs": False}, {"shares_blobs": True}], ids=str)
async def test_puts_share_a_blob_only_if_shares_blobs_is_true(plugin, members):
    async with plugin.open(**members) as tq:
        await asyncio.gather(*(tq.put("p", rows([n])) for n in range(8)))
        assert (len(plugin.blobs) == 1) == members.get("shares_blobs", False)
        assert await everything(tq) == list(range(8))


@pytest.mark.parametrize("checks", [False, True])
async def test_checks_alone_spares_the_checksums(plugin, checks):
    async with plugin.open(checks=lambda self, blob: checks) as tq:
        meta = await tq.put("p", {"n": [0]})
        [name] = plugin.blobs
        plugin.blobs[name] = b"\1" + plugin.blobs[name][1:]
        if checks:
            assert (await tq.get(meta))["n"].tolist() == [1]
        else:
            with pytest.raises(tqasync.DataLost, match="checksum"):
                await tq.get(meta)


async def test_put_now_alone_is_tried_before_put(plugin):
    def put_now(self, buffers):
        if self.blobs:
            return None
        self.blobs["now"] = b"".join(buffers)
        return "now"

    async with plugin.open(put_now=put_now) as tq:
        await tq.put("p", rows([0]))
        await tq.put("p", rows([1]))
        assert [name == "now" for name in plugin.blobs] == [True, False]
        assert await everything(tq) == [0, 1]


@pytest.mark.parametrize("undoes_puts", [False, True])
async def test_a_put_is_cancelled_only_if_undoes_puts_is_true(plugin, undoes_puts):
    began, proceed, cancelled = asyncio.Event(), asyncio.Event(), []

    async def put(self, buffers):
        began.set()
        try:
            await proceed.wait()
        except asyncio.CancelledError:
            cancelled.append(True)
            raise
        return await Sound.put(self, buffers)

    async with plugin.open(undoes_puts=undoes_puts, put=put) as tq:
        putting = asyncio.create_task(tq.put("p", rows([0], 300_000)))
        await began.wait()
        putting.cancel()
        await asyncio.wait([putting])
        proceed.set()
    assert bool(cancelled) == undoes_puts


async def test_local_units_alone_is_read_by_a_stream(plugin):
    reads = []
    async with plugin.open(local_units=property(lambda self: reads.append(1) or ("a",))) as tq:
        await tq.put("p", rows(range(8)))
        await tq.seal("p")
        reads.clear()
        assert await drain(tq) == list(range(8))
        assert reads


@pytest.mark.parametrize("method", ["refresh", "refresh_units"])
async def test_a_write_that_is_repeated_calls_refresh_units_and_never_refresh(
    plugin, monkeypatch, method
):
    calls, outages = [], [tqasync.Disconnected("the unit has gone")]

    async def put(self, buffers):
        if outages:
            raise outages.pop()
        return await Sound.put(self, buffers)

    async def record(self):
        calls.append(method)

    async def has_restarted(self, since):
        return True

    monkeypatch.setattr(Connection, "has_restarted", has_restarted)
    async with plugin.open(put=put, local_units=(), **{method: record}) as tq:
        await tq.put("p", rows([0]))
        assert await everything(tq) == [0]
    assert calls == ([] if method == "refresh" else [method])


async def test_a_factory_may_have_a_host_and_client_options_of_its_own(plugin):
    plugin.host, plugin.client_options = "localhost", {}
    async with plugin.open() as tq:
        await tq.put("p", rows([0]))
        assert await everything(tq) == [0]
