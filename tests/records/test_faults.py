"""A record that cannot be written, or is not whole, raises: it never has wrong or fewer steps."""

import asyncio
import errno
import queue
import shutil
import sys
import threading

import fsspec
import pyarrow.parquet as pq
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem

import tqasync
from tests.records.recording import put_numbers, recorded, replayed, snapshot
from tqasync import ConfigError, DataLost, Full, NotFound, Timeout

STREAM = {"task": "t", "fields": ["x"], "batch_size": 2}


class Disk:
    """Watches, holds up or fails the writes of Parquet files to `url`."""

    def __init__(self, folder):
        self.folder, self.url = folder, f"watched://{folder}"
        self.error, self.is_running, self._finished = None, threading.Event(), queue.Queue()
        self.is_running.set()

    async def next_write(self):
        await asyncio.to_thread(self._finished.get, timeout=60)

    def write(self, path, write):
        self.is_running.wait()
        try:
            if self.error:
                raise self.error
            write()
        finally:
            self._finished.put(path)


@pytest.fixture
def disk(tmp_path):
    disk = Disk(tmp_path / "record")

    class Watched(LocalFileSystem):
        protocol = "watched"

        @classmethod
        def _strip_protocol(cls, path):
            return path.removeprefix("watched://")

        def pipe_file(self, path, value):
            def write():
                LocalFileSystem().pipe_file(path, value)

            disk.write(path, write) if path.endswith(".parquet") else write()

    fsspec.register_implementation("watched", Watched, clobber=True)
    yield disk
    disk.is_running.set()


async def take_written(stream, disk, steps):
    """Take steps, each of which gets a file of its own."""
    seen = []
    for _ in range(steps):
        seen.append(snapshot(*await anext(stream)))
        await disk.next_write()
    return seen


def until_error(folder):
    seen = []
    with pytest.raises(DataLost) as raised:
        seen.extend(snapshot(*item) for item in tqasync.replay(folder))
    return seen, str(raised.value)


async def test_a_killed_trainers_record_has_the_step_in_hand_and_then_raises(tq, disk, tmp_path):
    await put_numbers(tq, 8)
    async with tq.stream("p", record=disk.url, **STREAM) as stream:
        seen = await take_written(stream, disk, 2)
        killed = shutil.copytree(disk.folder, tmp_path / "killed")  # what a kill would leave
        await stream.aclose()
    again, message = until_error(killed)
    assert again == seen
    assert "has not closed, so steps after step 1 may be missing" in message
    assert pq.read_table(killed)["x"].to_pylist() == [0, 1, 2, 3]

    seen += await recorded(tq, killed)  # which gets step 1 again, so that none is missing
    assert replayed(killed) == seen


async def test_a_trainer_that_is_killed_before_its_first_step_leaves_no_gap(tq, tmp_path):
    await put_numbers(tq, 4)
    async with tq.stream("p", record=tmp_path / "record", **STREAM):
        killed = shutil.copytree(tmp_path / "record", tmp_path / "killed")
    assert until_error(killed)[0] == []
    seen = await recorded(tq, killed)
    assert replayed(killed) == seen


async def test_steps_that_a_kill_has_lost_are_told_before_those_of_the_restart(tq, disk, tmp_path):
    await put_numbers(tq, 8)
    async with tq.stream("p", record=disk.url, **STREAM) as stream:
        await take_written(stream, disk, 1)
        killed = shutil.copytree(disk.folder, tmp_path / "killed")
        await anext(stream)
    await recorded(tq, killed)
    batches = tqasync.replay(killed)
    assert next(batches)[1].step == 0
    with pytest.raises(DataLost, match="Iterate further"):
        next(batches)
    assert [meta.step for _, meta in batches] == [2, 3]


async def test_the_record_of_a_trainer_that_raises_is_whole_once_its_queue_has_closed(tmp_path):
    async def train():
        async with tqasync.open() as tq:
            await put_numbers(tq, 8)
            async for _, meta in tq.stream("p", record=tmp_path, **STREAM):
                assert meta.step < 2

    with pytest.raises(AssertionError):
        await train()
    assert [meta.step for _, meta in replayed(tmp_path)] == [0, 1, 2]


async def test_a_slow_disk_holds_up_the_stream_only_at_the_bound(tq, disk, monkeypatch):
    monkeypatch.setattr("tqasync._client.streaming.recorder.MAX_UNWRITTEN_BYTES", 250_000)
    await tq.put("p", {"x": torch.zeros(12, 50_000, dtype=torch.uint8)})
    await tq.seal("p")
    async with tq.stream("p", record=disk.url, timeout=30, **STREAM) as stream:
        disk.is_running.clear()
        seen = [await anext(stream) for _ in range(3)]
        with monkeypatch.context() as patch:
            patch.setattr("tqasync._client.fetch.storage.SLACK", -30)
            with pytest.raises(Timeout, match=r"the record at watched://.* to be written"):
                await anext(stream)
        disk.is_running.set()
        seen += [item async for item in stream]
    assert [meta for _, meta in tqasync.replay(disk.folder)] == [meta for _, meta in seen]
    assert len(seen) == 6


async def test_a_failed_write_is_raised_by_the_stream_and_leaves_the_record_open(tq, disk):
    await put_numbers(tq, 2000)
    stream = tq.stream("p", record=disk.url, **STREAM)
    seen = await take_written(stream, disk, 1)
    disk.error = OSError(errno.ENOSPC, "No space left on device")
    await take_written(stream, disk, 1)
    with pytest.raises(Full, match=r"cannot record task 't': watched://.* is full"):
        [item async for item in stream]
    assert until_error(disk.folder)[0] == seen


async def test_a_failure_of_the_last_write_is_raised_as_the_stream_closes(tq, disk):
    await put_numbers(tq, 4)
    disk.error = PermissionError("no")
    with pytest.raises(tqasync.Unauthorized, match="cannot record task 't'"):
        async with tq.stream("p", record=disk.url, **STREAM) as stream:
            await anext(stream)


async def test_a_place_that_cannot_hold_a_record_is_refused_before_any_step(tq, tmp_path):
    await put_numbers(tq, 2)
    (tmp_path / "file").touch()
    for place in (3, "", "host:1", "nowhere://x", tmp_path / "file"):
        with pytest.raises(ConfigError, match="record"):
            await recorded(tq, place)
    assert (await tq.status()).partitions["p"].tasks == {}
    with pytest.raises(NotFound, match="holds no record"):
        tqasync.replay(tmp_path / "missing")


async def test_a_missing_pyarrow_is_named_with_its_extra(tq, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ConfigError, match=r"record= needs pyarrow: .*tqasync\[parquet\]"):
        tq.stream("p", record=tmp_path, **STREAM)
    with pytest.raises(ConfigError, match=r"replay needs pyarrow: .*tqasync\[parquet\]"):
        tqasync.replay(tmp_path)


async def test_two_jobs_are_never_mixed(tq, tmp_path):
    await put_numbers(tq, 2)
    seen = await recorded(tq, tmp_path / "a")
    with pytest.raises(ConfigError, match=r"is of task 't'.*a new folder"):
        await recorded(tq, tmp_path / "a", task="other")
    async with tqasync.open() as restarted:
        await put_numbers(restarted, 2)
        with pytest.raises(ConfigError, match=r"is of another queue.*a new folder"):
            await recorded(restarted, tmp_path / "a")
        await recorded(restarted, tmp_path / "b")
    assert replayed(tmp_path / "a") == seen

    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    with pytest.raises(ConfigError, match="mixes two jobs"):
        tqasync.replay(tmp_path / "a")


async def test_any_damage_is_named_and_no_batch_is_wrong(tq, disk):
    await put_numbers(tq, 6)
    async with tq.stream("p", record=disk.url, **STREAM) as stream:
        seen = await take_written(stream, disk, 2)
    seen += await recorded(tq, disk.folder)
    files = sorted(disk.folder.iterdir())
    assert len(files) == 5
    for path in files:
        data = path.read_bytes()
        places = range(0, len(data) - 1, len(data) // 12)
        flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in places]
        others = [other.read_bytes() for other in files if other != path]
        for damaged in [None, b"", data[: len(data) // 2], data + b"x", *flipped, *others]:
            path.unlink() if damaged is None else path.write_bytes(damaged)
            again, message = until_error(disk.folder)
            assert again == seen[: len(again)]
            assert "is damaged" in message
        path.write_bytes(data)
    assert replayed(disk.folder) == seen

    for path in disk.folder.glob("*rank0.0-0000-*"):
        path.unlink()
    assert "stream number 0 are missing" in until_error(disk.folder)[1]


async def test_a_newer_record_asks_for_an_upgrade(tq, tmp_path):
    await put_numbers(tq, 2)
    await recorded(tq, tmp_path)
    versions = {".json": b'"format":%d', ".parquet": b"tqasync-record-%d"}
    for path in tmp_path.iterdir():
        data, version = path.read_bytes(), versions[path.suffix]
        path.write_bytes(data.replace(version % 1, version % 2))
        with pytest.raises(ConfigError, match=r"has format 2.*upgrade tqasync"):
            replayed(tmp_path)
        path.write_bytes(data)
