"""Sources that are not files, and what is no source at all."""

import asyncio
import subprocess
import sys
import threading
from contextlib import aclosing

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import tqasync
from tests.sources.reading import column, numbered, plain, read_pass, stored, write_jsonl
from tqasync.sources._resolve import as_source


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, n):
        return {"n": torch.tensor(n * n)}


class Counting(torch.utils.data.IterableDataset):
    def __len__(self):
        return 5

    def __iter__(self):
        return iter(numbered(5))


def reusing_one_dict():
    row = {}
    for row["n"] in range(5):
        yield row


async def arriving(count=5):
    for row in numbered(count):
        yield row


async def test_a_list_decides_its_fields_by_all_its_rows(tq):
    rows = [{"x": 1, "xs": [], "maybe": 1}] * 1100 + [{"xs": [2], "maybe": None, "x": 0.5}]
    batch = await stored(tq, rows, size=600)
    assert [plain(batch[name])[-2:] for name in rows[0]] == [[1, 0.5], [[], [2]], [1, None]]


@pytest.mark.parametrize("data", [{"n": [0, 1]}, TensorDict({"n": torch.arange(2)}, [2])])
def test_columns_are_refused_with_the_code_that_makes_rows_of_them(data):
    with pytest.raises(tqasync.ConfigError, match=r"is not a source: .*pass its rows") as refusal:
        as_source(data)
    assert column(eval(str(refusal.value).split("`")[1], {"data": data})) == [0, 1]


def test_a_map_style_dataset_is_indexed():
    assert column(Squares()) == [0, 1, 4]


@pytest.mark.parametrize("size", [*range(1, 20), 1000, 4097])
def test_a_shuffle_gives_each_row_once(size):
    assert sorted(column(as_source(numbered(size)).shuffled(size), size=999)) == list(range(size))


def test_a_shuffle_depends_on_its_seed_alone_and_favours_no_index():
    source = as_source(numbered(6))
    assert column(source.shuffled(0)) == [2, 3, 4, 0, 5, 1]
    orders = np.array([column(source.shuffled(seed)) for seed in range(600)])
    times = [np.bincount(index) for index in orders.T]
    assert 60 < np.min(times) <= np.max(times) < 140


@pytest.mark.parametrize(
    ("make", "repeatable"), [(Counting, True), (reusing_one_dict, False), (arriving, False)]
)
async def test_iterables_come_in_chunks(make, repeatable):
    source = as_source(make())
    assert [chunk.columns["n"] for chunk in await read_pass(source, 2)] == [[0, 1], [2, 3], [4]]
    assert source.repeatable is repeatable


async def test_a_generator_may_fill_its_lists_and_arrays_again():
    def rows():
        row = {"list": [0], "array": np.zeros(1, int)}
        for row["list"][0] in range(3):
            row["array"][:] = row["list"]
            yield row

    (chunk,) = await read_pass(rows(), 3)
    assert chunk.columns["list"] == np.array(chunk.columns["array"]).tolist() == [[0], [1], [2]]


async def test_an_iterable_is_shuffled_within_a_window():
    async def order(rows, seed, size):
        found = await read_pass(as_source(rows).shuffled(seed), size)
        return [n for chunk in found for n in chunk.columns["n"]]

    rows = await order(iter(numbered(3000)), 1, 64)
    assert sorted(rows) == list(range(3000))
    assert all(n <= index + 1024 for index, n in enumerate(rows))
    assert rows == await order(arriving(3000), 1, 7) != await order(arriving(3000), 2, 7)


async def test_a_source_that_blocks_holds_up_neither_the_loop_nor_a_cancellation():
    loop, asked, answer, closed = (
        asyncio.get_running_loop(),
        asyncio.Event(),
        threading.Event(),
        threading.Event(),
    )

    def slow():
        try:
            loop.call_soon_threadsafe(asked.set)
            answer.wait()
            yield {"n": 0}
        finally:
            closed.set()

    reading = asyncio.create_task(read_pass(slow(), 1))
    await asked.wait()
    reading.cancel()
    await asyncio.wait([reading])
    answer.set()
    assert await asyncio.to_thread(closed.wait, 60)


async def test_a_generator_that_is_left_is_closed_on_the_thread_that_ran_it():
    threads = []

    def rows():
        try:
            threads.append(threading.get_ident())
            yield from numbered(9)
        finally:
            threads.append(threading.get_ident())

    async with aclosing(as_source(rows()).chunks(2)) as stream:
        await anext(stream)
    assert threads[0] == threads[1] != threading.get_ident()


async def test_a_source_that_exits_does_not_stop_the_loop():
    with pytest.raises(RuntimeError, match=r"SystemExit\(3\)"):
        await read_pass(map(sys.exit, [3]), 1)


async def test_a_row_that_does_not_fit_is_named():
    rows = [*numbered(2), (1,)]
    with pytest.raises(tqasync.SchemaError, match="row 2 of the list is a tuple"):
        column(rows, size=1)
    with pytest.raises(tqasync.SchemaError, match="row 2 of the list_iterator is a tuple"):
        await read_pass(iter(rows), 1)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("*.parquet", r"\*\.parquet: No file matches"),
        ("missing.jsonl", r"missing\.jsonl: No such file"),
        ("rows.dat", r"rows\.dat does not tell its format.*sources\.jsonl"),
        (["a.jsonl", "b.parq"], r"a\.jsonl and .*b\.parq differ in their format"),
        (".", "holds files of several formats"),
        ("nothing://user:secret@a.jsonl", r"cannot open nothing://user:\*\*\*@a\.jsonl"),
        ({"n": [1]}, r"a dict is not a source.*'n'"),
        (arriving, "call it"),
        (None, "a NoneType is not a source"),
    ],
)
def test_what_is_no_source_is_refused_by_name(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    for name in ("rows.dat", "a.jsonl", "b.parq"):
        (tmp_path / name).touch()
    with pytest.raises(tqasync.ConfigError, match=message):
        as_source(source)


async def test_what_a_refusal_advises_is_a_source():
    splits = {"train": numbered(2)}
    with pytest.raises(tqasync.ConfigError, match=r"pass one of its values \('train'\)"):
        as_source(splits)
    assert column(splits["train"]) == [0, 1]

    with pytest.raises(tqasync.ConfigError, match="call it"):
        as_source(reusing_one_dict)
    assert [chunk.rows for chunk in await read_pass(reusing_one_dict(), 9)] == [5]

    with pytest.raises(tqasync.ConfigError, match="pass a list"):
        tqasync.Blend([iter(numbered(2))])
    assert column(tqasync.Blend([numbered(2)])) == [0, 1]


def test_reading_a_file_imports_no_heavy_library(tmp_path):
    (path := tmp_path / "a.csv").write_text("n\n0\n")
    other = write_jsonl(tmp_path / "a.jsonl", numbered(1, start=1))
    program = (
        "import sys, tqasync; print(tqasync.Blend(sys.argv[1:])[1], "
        "{'torch', 'pyarrow', 'datasets', 'ray'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, path, other], text=True)
    assert output == "{'n': 1} set()\n"
