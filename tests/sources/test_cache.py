import errno
import fcntl
import gzip
import json
import logging
import multiprocessing
import os
import shutil
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tqasync
from tests.sources.reading import chunks, column, numbered, write_jsonl, write_megatron
from tqasync._codec.columns import ObjectColumn
from tqasync.sources import _blend_order as blend_order
from tqasync.sources import _cache as cache
from tqasync.sources import csv, jsonl, megatron, parquet, text
from tqasync.sources._files import File
from tqasync.sources._formats.jsonl import JsonlIndex

V1 = Path(__file__).with_name("cache_v1")


@pytest.fixture
def builds(caplog):
    """Gives the number of indexes that were built since it was last called."""
    caplog.set_level(logging.INFO, "tqasync.sources")

    def count():
        built = sum("building the index" in message for message in caplog.messages)
        caplog.clear()
        return built

    return count


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", numbered(3))


def test_an_index_is_built_again_only_when_its_file_or_settings_change(path, builds):
    assert (column(path), builds()) == ([0, 1, 2], 1)
    assert (column(path), builds()) == ([0, 1, 2], 0)
    assert (column(jsonl(path, fields=["n"])), builds()) == ([0, 1, 2], 1)

    before = path.stat()
    path.write_text('{"n": 7}\n{"n": 888888888}\n\n')
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert (column(path), builds()) == ([7, 888888888], 1)


def test_a_blend_continues_from_the_blocks_that_another_has_built(monkeypatch):
    def blend(weights):
        return tqasync.Blend([numbered(5), numbered(7, 10)], weights, 100_000)

    drawn, draw = [], blend_order.draw_sources
    monkeypatch.setattr(
        blend_order, "draw_sources", lambda *args: drawn.append(args[2]) or draw(*args)
    )
    row = blend([1, 2])[3000]
    assert blend([1, 2])[3000] == row
    blend([1, 2])[5000], blend([2, 1])[1500]
    assert drawn == [1024, 1024, 2048, 4096, 1024, 1024]


@pytest.mark.parametrize("name", ["places", "manifest.json"])
def test_a_damaged_entry_is_built_again(path, index_cache, name):
    column(path)
    (damaged,) = index_cache.glob(f"v1/*/{name}")
    damaged.write_bytes(damaged.read_bytes()[:-3])
    assert column(path) == [0, 1, 2]


def test_a_source_outlives_its_cache_folder(path, index_cache):
    source = jsonl(path)
    assert source[0] == {"n": 0}
    shutil.rmtree(index_cache)
    assert source[2] == {"n": 2}


def test_a_killed_builder_is_replaced_and_leaves_nothing(path, index_cache):
    def die_building():
        JsonlIndex._scan = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        len(jsonl(path))

    builder = multiprocessing.get_context("fork").Process(target=die_building)
    builder.start()
    builder.join()
    assert len(list(index_cache.glob("v1/*.partial"))) == 1
    assert column(path) == [0, 1, 2]
    assert list(index_cache.glob("v1/*.partial")) == []


def test_a_builder_waits_for_the_flock_of_an_earlier_release_and_says_so(
    path, index_cache, monkeypatch, builds
):
    column(path)
    (lock,) = index_cache.glob("v1/*.lock")
    shutil.rmtree(lock.with_suffix(""))
    builds()
    warnings = []

    def release(message, entry):
        warnings.append((message % entry, builds()))
        fcntl.flock(held, fcntl.LOCK_UN)

    monkeypatch.setattr(cache, "_WARN_AFTER", 0.05)
    monkeypatch.setattr(cache.logger, "warning", release)
    with lock.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert (column(path), builds()) == ([0, 1, 2], 1)
    waiting = f"still waiting for the process that builds the index {lock.with_suffix('')}"
    assert warnings == [(waiting, 0)]


def test_a_builder_holds_the_flock_that_an_earlier_release_asks_for(tmp_path):
    def build(folder):
        (lock,) = folder.parent.glob("*.lock")
        with lock.open() as other, pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return lock.name

    entry = cache.IndexCache(tmp_path).entry("kind", [], build)
    with entry.folder.with_name(entry.metadata).open() as other:
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_still_holds_indexes(path, monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert column(path) == [0, 1, 2]


def test_a_folder_that_cannot_be_written_is_named(path):
    with pytest.raises(tqasync.ConfigError, match=r"a\.jsonl/v1 .*TQASYNC_CACHE_DIR"):
        len(jsonl(path, cache_dir=path))
    assert len(jsonl(path, cache_dir=path.with_name("indexes"))) == 3


def build_every_kind(folder):
    (folder / "a.jsonl").write_text('{"n": 1, "xs": [0.5]}\n\n{"n": 2, "xs": []}\n')
    len(jsonl(folder / "a.jsonl"))
    len(megatron(write_megatron(folder / "a", [[[1, 2], [3]], [[4]]])))
    pq.write_table(pa.table({"n": [1, None], "xs": [[1], []]}), folder / "a.parquet")
    len(parquet(folder / "a.parquet"))
    tqasync.Blend([numbered(1)] * 2, [0.3, 0.7], 2048)[2047]


def test_version_1_of_the_format_never_changes(tmp_path, index_cache):
    """Caches outlive releases. Other contents need another version."""

    def contents(entry):
        files = {file.name: file.read_bytes() for file in entry.iterdir()}
        return files | {"manifest.json": json.loads(files["manifest.json"])}

    build_every_kind(tmp_path)
    built = {
        entry.name.split("-")[0]: contents(entry)
        for entry in index_cache.glob("v1/*")
        if entry.is_dir()
    }
    assert built == {entry.name: contents(entry) for entry in V1.iterdir() if entry.name != "jsonl"}


def plant_released_index(path, **facts):
    """Put the first release's index of a file with two rows in the cache, with these facts."""

    def build(folder):
        shutil.copy(V1 / "jsonl/places", folder)
        return json.loads((V1 / "jsonl/manifest.json").read_text())["facts"] | facts

    cache.IndexCache(None).entry("jsonl", [File.at(str(path), None).identity(), None], build)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_an_index_of_the_first_release_is_still_used(tmp_path, builds, name):
    (path := tmp_path / name).write_text('{"n": 1, "xs": [0.5]}\n\n{"n": 2, "xs": []}\n')
    plant_released_index(path)
    builds()
    assert (column(path), column(path, "xs", size=1), builds()) == ([1, 2], [[0.5], []], 0)


def test_an_index_of_the_first_release_that_would_round_is_replaced(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"n":9007199254740993}\n{"n": 0.5}        \n')
    plant_released_index(path, fields={"n": ["dense", "float64", []]})
    (chunk,) = chunks(path)
    assert (type(chunk.columns["n"]), chunk.columns["n"]) == (ObjectColumn, [2**53 + 1, 0.5])


def in_jsonl(path, tokens):
    return jsonl(write_jsonl(path, [{"text": "x" * row.nbytes} for row in tokens]))


def in_csv(path, tokens):
    path.write_text("text\n" + "".join("x" * row.nbytes + "\n" for row in tokens))
    return csv(path)


def in_text(path, tokens):
    path.write_bytes(gzip.compress(b"".join(b"x" * row.nbytes + b"\r" for row in tokens), 1))
    return text(path)


def in_parquet(path, tokens):
    lists = pa.FixedSizeListArray.from_arrays(tokens.ravel(), tokens.shape[1])
    pq.write_table(pa.table({"tokens": lists}), path, use_dictionary=False, compression=None)
    return parquet(path)


def in_megatron(path, tokens):
    return megatron(write_megatron(path, [[tokens.ravel()]], "i8"), tokens.shape[1])


@pytest.mark.parametrize("write", [in_jsonl, in_csv, in_text, in_parquet, in_megatron])
def test_reading_holds_a_small_part_of_a_file(tmp_path, write):
    tokens = np.arange(5_000_000).reshape(-1, 2500)
    source = write(tmp_path / "a", tokens)
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        arrow = max(pa.total_allocated_bytes() - before for _ in chunks(source, 50))
        python = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert arrow + python < tokens.nbytes / 2
