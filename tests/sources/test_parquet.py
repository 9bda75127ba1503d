import datetime
import decimal
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import tqasync
from tests.client.forked import child
from tests.sources.reading import chunks, column, plain, stored
from tqasync.sources import parquet
from tqasync.sources._formats import pieces


def write(path, columns, **options):
    pq.write_table(pa.table(columns), path, **options)
    return path


@pytest.fixture
def decoded(monkeypatch):
    """The sizes of the pieces that are decoded, which are small here."""
    sizes, decode = [], pieces.PieceReader._next_batch
    monkeypatch.setattr(pieces, "_PIECE_ROWS", 10)
    monkeypatch.setattr(
        pieces.PieceReader, "_next_batch", lambda *args: sizes.append(args[3]) or decode(*args)
    )
    return sizes


async def test_columns_keep_their_types_whatever_a_chunk_holds(tq, tmp_path):
    pair = pa.list_(pa.float32(), 2)
    columns = {
        "n": pa.array([1, 2, 3], pa.int16()),
        "flag": pa.array([True, False, True]),
        "equal": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int32())),
        "some empty": pa.array([[], [True], [False, True]], pa.large_list(pa.bool_())),
        "fixed": pa.array([[1, 2], [3, 4], [5, 6]], pair),
        "pairs": pa.array([[], [[1, 2]], [[3, 4], [5, 6]]], pa.list_(pair)),
        "late null": pa.array([1, 2, None]),
        "inner null": pa.array([[1], [2], [None]]),
        "lists": pa.array([[[1]], [[2]], [[3], []]]),
        "text": pa.array(["a", "b", "a"]).dictionary_encode(),
        "chat": pa.array([[{"role": "user"}], [], None]),
    }
    batch = await stored(tq, write(tmp_path / "a.parquet", columns, row_group_size=2))
    assert {name: plain(batch[name]) for name in columns} == pa.table(columns).to_pydict()
    tensors = {name: value for name in columns if isinstance(value := batch[name], torch.Tensor)}
    assert {name: (tensor.dtype, tensor.is_nested) for name, tensor in tensors.items()} == {
        "n": (torch.int16, False),
        "flag": (torch.bool, False),
        "equal": (torch.int32, True),
        "some empty": (torch.bool, True),
        "fixed": (torch.float32, False),
        "pairs": (torch.float32, True),
    }


def test_nulls_are_found_without_statistics(tmp_path):
    path = write(tmp_path / "a", {"n": [1, None], "m": [1, 2]}, write_statistics=False)
    first = next(chunks(parquet(path), 1)).columns
    assert (isinstance(first["n"], list), first["m"].dtype) == (True, np.int64)


def test_dates_and_decimals_are_text_and_tensors_keep_their_shape(tmp_path):
    image = np.arange(6).reshape(1, 2, 3)
    columns = {
        "day": [datetime.date(2024, 2, 1)],
        "bill": [{"price": decimal.Decimal("1.10")}],
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(image),
    }
    row = parquet(write(tmp_path / "a", columns))[0]
    assert (row["day"], row["bill"]) == ("2024-02-01", {"price": "1.10"})
    assert row["image"].tolist() == image[0].tolist()


async def test_files_that_differ_in_types_give_one_type(tq, tmp_path):
    narrow = {"n": pa.array([1], pa.int8()), "xs": pa.array([[1, 2]], pa.list_(pa.int8(), 2))}
    write(tmp_path / "a.parquet", narrow)
    write(tmp_path / "b.parquet", {"xs": [[300], []], "n": [2, 300]})
    for size in (1, 3):
        batch = await stored(tq, tmp_path / "*.parquet", size, partition=f"by {size}")
        assert (plain(batch["n"]), plain(batch["xs"])) == ([1, 2, 300], [[1, 2], [300], []])


@pytest.mark.parametrize("group", [7, 95, 1000])
def test_a_shuffle_gives_every_row_and_decodes_each_once(tmp_path, decoded, group):
    rows = list(range(1000))
    columns = {"n": rows, "xs": [[n] * (n % 3) for n in rows]}
    source = parquet(write(tmp_path / "a", columns, row_group_size=group))
    read = list(chunks(pickle.loads(pickle.dumps(source.shuffled(1))), 16))
    order = [n for chunk in read for n in plain(chunk.columns["n"])]
    assert (sorted(order), sum(decoded)) == (rows, 1000)
    assert [xs for chunk in read for xs in plain(chunk.columns["xs"])] == [
        [n] * (n % 3) for n in order
    ]
    assert np.count_nonzero(np.diff(order) == 1) < 50
    assert order == column(source.shuffled(1), size=100) != column(source.shuffled(2))


def test_a_shuffled_split_keeps_its_rows_and_stays_cheap(tmp_path, decoded):
    path = write(tmp_path / "a.parquet", {"n": range(1000)}, row_group_size=95)
    valid = tqasync.split(path, "333,555,112").valid
    assert sorted(column(valid.shuffled(0), size=16)) == list(range(333, 888))
    assert sum(decoded) < 555 + 2 * 95


def test_the_first_batch_decodes_only_the_start_of_a_row_group(tmp_path, decoded):
    source = parquet(write(tmp_path / "a", {"n": range(1000)}))
    assert (source[3], decoded) == ({"n": 3}, [10])
    assert [source[t]["n"] for t in (-1, 0, 500)] == [999, 0, 500]


def test_threads_may_read_at_once_and_change_what_they_get(tmp_path, decoded):
    source = parquet(write(tmp_path / "a", {"n": range(400)}, row_group_size=150))

    def doubled(start):
        values = source.read(np.arange(start, start + 8)).columns["n"]
        values *= 2
        return values.tolist()

    with ThreadPoolExecutor(4) as threads:
        batches = list(threads.map(doubled, [*range(0, 400, 8), 392]))
    assert [n for batch in batches for n in batch] == [*range(0, 800, 2), *range(784, 800, 2)]


def test_a_fork_can_read_while_a_thread_of_its_parent_does(tmp_path, monkeypatch):
    source = parquet(write(tmp_path / "a", {"n": range(3)}))
    decode = pieces.PieceReader._next_batch
    inside, go_on = threading.Event(), threading.Event()

    def stall_once(*arguments):
        if not inside.is_set():
            inside.set()
            go_on.wait()
        return decode(*arguments)

    monkeypatch.setattr(pieces.PieceReader, "_next_batch", stall_once)
    with ThreadPoolExecutor(1) as threads:
        ours = threads.submit(column, source)
        inside.wait()
        with child(lambda pipe: pipe.send(column(source))) as fork:
            go_on.set()
            assert fork.hear() == ours.result() == [0, 1, 2]


def test_a_url_is_read_through_fsspec(tmp_path):
    memory = fsspec.filesystem("memory")
    memory.pipe(f"{tmp_path}/a.pq", write(tmp_path / "a", {"n": [1, 2], "m": [3, 4]}).read_bytes())
    assert list(parquet(f"memory://{tmp_path}/*.pq", fields=["m"])) == [{"m": 3}, {"m": 4}]
    memory.rm(str(tmp_path), recursive=True)


def test_a_cut_file_and_a_missing_column_are_named(tmp_path):
    path = write(tmp_path / "a.parquet", {"n": [1]})
    with pytest.raises(tqasync.SchemaError, match=r"a\.parquet has no column 'm'.*\['n'\]"):
        len(parquet(path, fields=["m"]))
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(tqasync.SchemaError, match=r"a\.parquet cannot be read as Parquet"):
        len(parquet(path))
