import asyncio
import errno
import os
import socket
import sys
import threading
from dataclasses import replace

import anyio
import pytest

from tests.backends.faults import HASTY, once_it_has_caught_up, refusal
from tests.backends.mounted import MountedFileSystem, open_mounted
from tests.servers.process import free_ports
from tqasync import ConfigError, DataLost, Disconnected, Full, Unauthorized
from tqasync.backends.fsspec import open_fsspec
from tqasync.backends.fsspec._folder import MARKER
from tqasync.backends.fsspec._objects import ObjectStorage, ThreadedFolder
from tqasync.testing import Backend, Sites
from tqasync.testing._storage import MIB, fetch, holds, noise, put


@pytest.fixture(params=["", "file://", "mounted://"])
def on_disk(request, tmp_path):
    return Backend(open_mounted, f"{request.param}{tmp_path}")


@pytest.fixture
async def local(tmp_path):
    async with Sites(Backend(open_fsspec, str(tmp_path))) as sites:
        yield sites


@pytest.fixture
def s3(s3_url, s3_options):
    return Backend(open_fsspec, s3_url, s3_options)


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def record_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def record(*arguments, **keywords):
        calls.append(keywords or arguments)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, record)
    return calls


async def test_a_closed_queue_leaves_only_foreign_files(on_disk, tmp_path):
    (tmp_path / "foreign").write_text("kept")
    async with Sites(on_disk) as sites:
        assert sites.owner.shares_blobs
        await put(await sites.open(), b"x")
        await sites.owner.delete(["../foreign", "owner"])
        assert sorted(os.listdir(tmp_path)) == ["foreign", f"tqasync-v1-{sites.queue}"]
    assert os.listdir(tmp_path) == ["foreign"]


async def test_an_owner_that_keeps_its_blobs_finds_them_again(on_disk):
    sites = Sites(on_disk)
    first = await on_disk.factory(sites.site(owner=True))
    blob = await put(first, b"kept")
    await first.aclose()
    async with sites:
        assert await holds(await sites.open(), blob, b"kept")


async def test_a_host_that_does_not_see_the_folder_is_named_with_the_path(on_disk, tmp_path):
    with pytest.raises(ConfigError) as raised:
        await Sites(on_disk).open()
    assert socket.gethostname() in str(raised.value)
    assert str(tmp_path) in str(raised.value)
    assert not os.listdir(tmp_path)


async def test_a_truncated_file_is_data_lost(on_disk, tmp_path):
    async with Sites(on_disk) as sites:
        blob = await put(sites.owner, bytes(100))
        [file] = tmp_path.glob(f"*/{blob}*")
        os.truncate(file, 50)
        with pytest.raises(DataLost, match=blob):
            await fetch(sites.owner, [(blob, 40, 20)])


async def test_a_full_disk_is_full_and_keeps_nothing_of_that_put(local, monkeypatch):
    monkeypatch.setattr(os, "pwritev", failing(errno.ENOSPC))
    with pytest.raises(Full, match="free some space"):
        await put(local.owner, b"x")
    assert not await local.owner.list()


@pytest.mark.parametrize(
    ("code", "kind", "advice"),
    [(errno.EROFS, ConfigError, "read-only"), (errno.EACCES, Unauthorized, "permissions")],
)
async def test_a_folder_that_cannot_be_written_is_named(
    on_disk, tmp_path, monkeypatch, code, kind, advice
):
    monkeypatch.setattr(os, "mkdir", failing(code))
    message = await refusal(on_disk, kind)
    assert advice in message
    assert str(tmp_path) in message


async def test_a_file_in_place_of_the_folder_is_refused(on_disk, tmp_path):
    (tmp_path / "file").touch()
    assert "Not a directory" in await refusal(
        replace(on_disk, url=f"{on_disk.url}/file"), ConfigError
    )


async def test_partial_transfers_are_resumed(local, monkeypatch):
    for name in ("preadv", "pwritev"):
        move = getattr(os, name)
        monkeypatch.setattr(os, name, lambda fd, views, at, move=move: move(fd, [views[0][:3]], at))
    blob = await put(local.owner, b"abcdefg", b"hij", b"k")
    assert await fetch(local.owner, [(blob, 0, 4), (blob, 4, 7)]) == [b"abcd", b"efghijk"]


async def test_touching_ranges_of_a_file_share_a_system_call(local, monkeypatch):
    blob = await put(local.owner, bytes(1000))
    calls = record_calls(monkeypatch, os, "preadv")
    await fetch(local.owner, [(blob, offset, 10) for offset in range(0, 1000, 10)])
    assert len(calls) == 1


@pytest.mark.parametrize("native", [True, False], ids=["task", "scope"])
async def test_a_stalled_disk_delays_a_cancellation_and_not_the_loop(local, monkeypatch, native):
    blob = await put(local.owner, b"x")
    loop, stalled, resume = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
    scope = anyio.CancelScope()

    def stall(*_):
        loop.call_soon_threadsafe(stalled.set)
        resume.wait()
        return 1

    async def read():
        with scope:
            await fetch(local.owner, [(blob, 0, 1)])

    monkeypatch.setattr(os, "preadv", stall)
    reading = asyncio.create_task(read())
    await stalled.wait()
    for _ in range(10):
        (reading if native else scope).cancel()
        await asyncio.sleep(0)
    still_waiting = not reading.done()
    resume.set()
    await asyncio.wait([reading])
    assert still_waiting
    assert reading.cancelled() if native else scope.cancelled_caught


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("memory://queue", "memory:// exists in one process only"),
        ("http://127.0.0.1/queue", "http:// is read-only"),
        ("zip://queue.zip", "zip:// cannot be written by several"),
        ("simplecache::file:///queue", "simplecache:// only wraps"),
        ("nonesuch://user:hunter2@queue", "install the package that provides nonesuch://"),
        ("s3://id:hunter2@bucket", "go in storage_options"),
        ("s3://", "s3://bucket/path"),
        ("file://", "names no folder"),
    ],
)
async def test_a_url_that_cannot_hold_a_queue_is_refused(url, reason):
    assert reason in await refusal(Backend(open_fsspec, url), ConfigError, hides="hunter2")


async def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "tqasync.backends.fsspec._s3", raising=False)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert "tqasync[s3]" in await refusal(Backend(open_fsspec, "s3://bucket"), ConfigError)


async def test_a_short_outage_is_retried(tmp_path, monkeypatch):
    outages = iter([errno.ECONNRESET, errno.ECONNREFUSED])
    write = MountedFileSystem.pipe_file

    def flaky(*arguments):
        return (failing(code) if (code := next(outages, None)) else write)(*arguments)

    async with Sites(Backend(open_mounted, f"mounted://{tmp_path}")) as sites:
        monkeypatch.setattr(MountedFileSystem, "pipe_file", flaky)
        assert await holds(sites.owner, await put(sites.owner, b"x"), b"x")
    assert next(outages, None) is None


class HeldUploads:
    """Holds each upload to `mounted://` until it is released. Two may be under way at once."""

    def __init__(self, monkeypatch, refused=None):
        self.begun, self.landed = [], []
        self.two_have_begun, self.released = asyncio.Event(), asyncio.Event()
        start, write = ThreadedFolder.__init__, ThreadedFolder.write

        def start_with_two(folder, *arguments):
            start(folder, *arguments)
            folder.concurrency = 2

        async def held_write(folder, name, views):
            if name == MARKER:
                await write(folder, name, views)
                return
            self.begun.append(name)
            if len(self.begun) == 2:
                self.two_have_begun.set()
            if len(self.begun) == refused:
                raise OSError(errno.ENOSPC, "no space")
            await self.released.wait()
            await write(folder, name, views)
            self.landed.append(name)

        monkeypatch.setattr(ThreadedFolder, "__init__", start_with_two)
        monkeypatch.setattr(ThreadedFolder, "write", held_write)
        monkeypatch.setattr(ObjectStorage, "part_size", 1)


async def test_cancelled_puts_finish_the_uploads_under_way_and_begin_no_other(
    tmp_path, monkeypatch
):
    uploads = HeldUploads(monkeypatch)
    async with Sites(Backend(open_mounted, f"mounted://{tmp_path}")) as sites:
        storage = await sites.open("writer")
        puts = [asyncio.create_task(put(storage, b"four")) for _ in range(3)]
        await uploads.two_have_begun.wait()
        for task in puts:
            task.cancel()
        await asyncio.wait(puts)
        uploads.released.set()
        await storage.aclose()
        assert len(uploads.begun) == len(uploads.landed) == 2


async def test_a_refused_put_deletes_its_parts_once_none_is_under_way(tmp_path, monkeypatch):
    uploads = HeldUploads(monkeypatch, refused=2)
    async with Sites(Backend(open_mounted, f"mounted://{tmp_path}")) as sites:
        refused = asyncio.create_task(put(sites.owner, b"four"))
        await uploads.two_have_begun.wait()
        await anyio.wait_all_tasks_blocked()
        uploads.released.set()
        with pytest.raises(Full):
            await refused
        assert len(uploads.landed) == 1
        assert await sites.owner.list() == []


async def test_secrets_that_a_file_system_repeats_are_masked(tmp_path, monkeypatch):
    def boast(self, **options):
        raise ValueError(f"cannot log in with {options}")

    monkeypatch.setattr(MountedFileSystem, "__init__", boast)
    backend = Backend(open_mounted, f"mounted://{tmp_path}", {"login": {"token": "hunter2"}})
    assert "cannot log in" in await refusal(backend, ConfigError, hides="hunter2")


async def test_a_closed_queue_leaves_only_foreign_objects(s3, s3_server):
    root, files = f"{s3_server.bucket}/tidy", s3_server.files()
    files.pipe_file(f"{root}/foreign", b"kept")
    async with Sites(replace(s3, url=f"s3://{root}")) as sites:
        blob = await put(await sites.open(), bytes(16 * MIB + 1))
        folder = f"{root}/tqasync-v1-{sites.queue}"
        assert set(files.find(folder)) == {
            f"{folder}/{n}" for n in (f"{blob}.0", f"{blob}.1", "owner")
        }
    assert files.find(root) == [f"{root}/foreign"]


async def test_neighbouring_ranges_share_a_request_and_distant_ones_do_not(s3, monkeypatch):
    from s3fs import S3FileSystem

    async with Sites(s3) as sites:
        blob = await put(sites.owner, data := noise(2 * MIB))
        calls = record_calls(monkeypatch, S3FileSystem, "_cat_file")
        offsets = [0, 100, 5000, MIB]
        found = await fetch(sites.owner, [(blob, offset, 100) for offset in offsets])
        assert calls == [{"start": 0, "end": 5100}, {"start": MIB, "end": MIB + 100}]
    assert found == [data[offset : offset + 100] for offset in offsets]


@pytest.mark.parametrize("offset", [0, 60])
async def test_a_truncated_object_is_data_lost(s3, s3_server, offset):
    async with Sites(s3) as sites:
        blob = await put(sites.owner, bytes(100))
        s3_server.files().pipe_file(f"{s3.url}/tqasync-v1-{sites.queue}/{blob}.0", bytes(20))
        with pytest.raises(DataLost):
            await fetch(sites.owner, [(blob, offset, 40)])


async def test_a_client_that_does_not_see_the_owners_objects_is_named(s3):
    with pytest.raises(ConfigError, match=f"does not see {s3.url}"):
        await Sites(s3).open()


async def test_a_missing_bucket_is_named(s3):
    message = await refusal(replace(s3, url="s3://no-such-bucket/queues"), ConfigError)
    assert "no-such-bucket" in message
    assert "create the bucket" in message


async def test_a_wrong_secret_or_a_read_only_key_is_unauthorized(s3, s3_server):
    for options in (s3.options | {"secret": "hunter2"}, s3_server.options("reader")):
        message = await refusal(replace(s3, options=options), Unauthorized, hides=options["secret"])
        assert "credentials" in message


async def test_a_refused_delete_is_not_taken_for_done(s3, s3_server):
    async with Sites(s3) as sites:
        blob = await put(sites.owner, b"x")
        reader = await open_fsspec(replace(sites.site(), options=s3_server.options("reader")))
        with pytest.raises(Unauthorized):
            await reader.delete([blob])
        await reader.aclose()


async def test_a_misspelt_s3_option_is_named(s3):
    misspelt = replace(s3, options=s3.options | {"endpoint": "x"})
    assert "endpoint" in await refusal(misspelt, ConfigError)


async def test_an_unreachable_endpoint_is_named():
    endpoint = f"http://127.0.0.1:{free_ports(1)[0]}"
    options = {"key": "id", "secret": "hunter2", "endpoint_url": endpoint, "patience": 2}
    backend = Backend(open_fsspec, "s3://bucket", options)
    assert endpoint in await refusal(backend, Disconnected, hides="hunter2")


async def test_a_frozen_server_fails_every_waiting_call_and_is_used_again(s3, s3_server):
    async with Sites(s3) as sites:
        site = replace(sites.site(), options=s3.options | HASTY)
        hasty = await once_it_has_caught_up(lambda: open_fsspec(site))
        blob = await put(sites.owner, b"x")
        with s3_server.process.frozen():
            reads = (holds(hasty, blob, b"x") for _ in range(100))
            errors = await asyncio.gather(*reads, return_exceptions=True)
        assert {type(error) for error in errors} == {Disconnected}
        assert await once_it_has_caught_up(lambda: holds(hasty, blob, b"x"))
        await hasty.aclose()
