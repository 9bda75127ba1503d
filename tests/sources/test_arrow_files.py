"""Arrow IPC files and streams, and the folders that Hugging Face saves."""

import io
import json
import pickle
import re
import sys

import fsspec
import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import feather

import tqasync
from tests.sources.reading import chunks, column, plain, stored
from tqasync.sources import arrow
from tqasync.sources._formats import pieces
from tqasync.sources._resolve import as_source

WRITERS = {"file": pa.ipc.new_file, "stream": pa.ipc.new_stream}
ROWS = range(3000)
TABLE = pa.table(
    {
        "n": pa.array(ROWS, pa.int32()),
        "ids": [[n] * (n % 3) for n in ROWS],
        "subject": pa.array([f"s{n % 5}" for n in ROWS]).dictionary_encode(),
        "chat": [[{"content": str(n)}] for n in ROWS],
        "late null": [*ROWS[:-1], None],
    }
)


def write(path, table=TABLE, form="file", rows=None, **options):
    batches = table if isinstance(table, list) else table.to_batches(rows)
    settings = pa.ipc.IpcWriteOptions(**options)
    with WRITERS[form](str(path), batches[0].schema, options=settings) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return path


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE_ROWS", 100)


@pytest.mark.parametrize("rows", [7, 1100, 3000])
@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize("form", WRITERS)
def test_every_form_gives_the_same_rows_in_any_order(tmp_path, form, compression, rows):
    source = as_source(write(tmp_path / "a.arrow", TABLE, form, rows, compression=compression))
    assert {name: column(source, name, 500) for name in TABLE.column_names} == TABLE.to_pydict()
    first = next(chunks(source)).columns
    assert (first["n"].dtype, first["ids"].values.dtype) == (np.int32, np.int64)
    assert isinstance(first["late null"], list)

    read = list(chunks(pickle.loads(pickle.dumps(source.shuffled(1))), 256))
    order = [n for chunk in read for n in plain(chunk.columns["n"])]
    assert sorted(order) == list(ROWS)
    assert np.count_nonzero(np.diff(order) == 1) < 50
    assert [ids for chunk in read for ids in plain(chunk.columns["ids"])] == [
        [n] * (n % 3) for n in order
    ]


async def test_feather_is_known_by_its_suffix_and_fields_choose_columns(tq, tmp_path):
    feather.write_feather(TABLE.slice(0, 3), tmp_path / "a.feather")
    assert (await stored(tq, tmp_path / "a.feather"))["n"].dtype == torch.int32
    chosen = arrow(tmp_path / "a.feather", fields=["subject", "n"])
    assert list(chosen[2].items()) == [("subject", "s2"), ("n", 2)]


@pytest.mark.parametrize("deltas", [False, True])
def test_a_stream_may_replace_or_extend_its_dictionaries(tmp_path, deltas):
    def batch(n):
        words = [f"w{k}" for k in range(n + 1)]
        growing = pa.DictionaryArray.from_arrays([n, 0], words)
        return pa.record_batch({"a": growing, "b": pa.array([-n, 7]).dictionary_encode()})

    batches = [batch(n) for n in range(6)]
    source = arrow(write(tmp_path / "a", batches, "stream", emit_dictionary_deltas=deltas))
    rows = [row for batch in batches for row in batch.to_pylist()]
    assert [source[t] for t in reversed(range(12))] == rows[::-1]


@pytest.mark.parametrize("form", WRITERS)
def test_empty_batches_and_files_have_no_rows(tmp_path, form):
    (batch,) = TABLE.select(["n"]).slice(0, 2).to_batches()
    write(tmp_path / "a.arrow", [batch.slice(0, 0), batch, batch.slice(0, 0), batch], form)
    WRITERS[form](str(tmp_path / "b.arrow"), pa.schema({"n": pa.string()})).close()
    assert next(chunks(tmp_path)).columns["n"].tolist() == [0, 1, 0, 1]
    assert len(arrow(tmp_path / "b.arrow")) == 0


def test_a_stream_in_the_legacy_framing_is_read(tmp_path):
    path = write(tmp_path / "a", TABLE, "stream", 700, use_legacy_format=True)
    assert column(arrow(path)) == list(ROWS)


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("damage", ["cut", "empty", "text"])
def test_a_damaged_file_is_named(tmp_path, form, damage):
    data = write(tmp_path / "a.arrow", TABLE, form, 1000).read_bytes()
    damaged = {"cut": data[: len(data) // 2], "empty": b"", "text": b'{"n": 1}\n' * 9}[damage]
    (tmp_path / "a.arrow").write_bytes(damaged)
    with pytest.raises(tqasync.SchemaError, match=r"a\.arrow cannot be read as Arrow"):
        len(arrow(tmp_path / "a.arrow"))


@pytest.mark.filterwarnings("ignore:.*Feather")
def test_feather_1_is_refused_until_it_is_saved_again(tmp_path):
    feather.write_feather(TABLE.select(["n"]), tmp_path / "old", version=1)
    with pytest.raises(tqasync.SchemaError, match=r"Feather 1: load it with pyarrow\.feather"):
        len(arrow(tmp_path / "old"))
    feather.write_feather(feather.read_table(tmp_path / "old"), tmp_path / "new")
    assert len(arrow(tmp_path / "new")) == len(ROWS)


def test_a_second_stream_in_one_file_is_not_dropped(tmp_path):
    path = write(tmp_path / "a", TABLE, "stream")
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(tqasync.SchemaError, match="goes on after the end of its stream"):
        len(arrow(path))


def test_a_damaged_batch_is_named(tmp_path):
    path = write(tmp_path / "a.arrow", pa.table({"text": ["hello"]}))
    path.write_bytes(path.read_bytes().replace(b"hello", b"hel\xffo"))
    with pytest.raises(tqasync.SchemaError, match=r"column 'text' of .*a\.arrow cannot be read"):
        arrow(path)[0]


def test_a_file_that_changes_is_not_read_through_its_mapping(tmp_path):
    source = arrow(write(tmp_path / "a"))
    assert source[0]["n"] == 0
    (tmp_path / "a").write_bytes(b"")
    with pytest.raises(tqasync.DataLost, match="has changed"):
        source[1]


def test_a_url_is_read_through_fsspec(tmp_path):
    memory = fsspec.filesystem("memory")
    memory.pipe(f"{tmp_path}/a.arrow", write(tmp_path / "a").read_bytes())
    assert column(f"memory://{tmp_path}/a.arrow", size=1000) == list(ROWS)
    memory.rm(str(tmp_path), recursive=True)


# Folders from `save_to_disk`


@pytest.fixture
def dataset():
    import datasets

    return datasets.Dataset.from_dict({"n": range(6), "ids": [[n] * n for n in range(6)]})


def test_a_saved_dataset_comes_in_the_order_of_its_state(tmp_path, dataset):
    dataset.save_to_disk(tmp_path / "set", num_shards=3)
    write(tmp_path / "set/cache-1234.arrow")  # as `map` leaves one
    assert column(tmp_path / "set") == column(arrow(tmp_path / "set")) == list(range(6))

    state = json.loads((tmp_path / "set/state.json").read_text())
    state["_data_files"].reverse()
    (tmp_path / "set/state.json").write_text(json.dumps(state))
    assert column(tmp_path / "set") == [4, 5, 2, 3, 0, 1]

    (tmp_path / "set/data-00001-of-00003.arrow").unlink()
    with pytest.raises(tqasync.SchemaError, match=r"data-00001-of-00003\.arrow, which is missing"):
        as_source(tmp_path / "set")


def test_a_saved_dataset_is_read_from_a_url(tmp_path, dataset):
    dataset.save_to_disk(f"memory://{tmp_path}/set", num_shards=2)
    assert column(f"memory://{tmp_path}/set") == list(range(6))
    fsspec.filesystem("memory").rm(str(tmp_path), recursive=True)


@pytest.mark.parametrize("reader", [as_source, arrow])
def test_a_dataset_dict_is_refused_with_the_folder_of_a_split(tmp_path, dataset, reader):
    import datasets

    datasets.DatasetDict(train=dataset, test=dataset.select([1])).save_to_disk(tmp_path / "set")
    with pytest.raises(tqasync.ConfigError, match="holds a DatasetDict") as refusal:
        reader(tmp_path / "set")
    advised = re.findall(r"'(.*?)'", str(refusal.value))
    assert [column(reader(folder)) for folder in advised] == [list(range(6)), [1]]


@pytest.mark.parametrize("ending", ["", "/*"])
@pytest.mark.parametrize("reader", [as_source, arrow])
def test_saved_datasets_and_plain_folders_are_read_together(tmp_path, dataset, reader, ending):
    dataset.select([0, 1]).save_to_disk(tmp_path / "set/k=a", num_shards=2)
    write(tmp_path / "set/k=a/cache-1234.arrow")
    (tmp_path / "set/k=b").mkdir()
    write(tmp_path / "set/k=b/a.arrow", pa.table({"n": [2]}))
    dataset.select([3]).save_to_disk(tmp_path / "set/k=c")
    source = reader(f"{tmp_path}/set{ending}")
    assert (column(source), column(source, "k")) == ([0, 1, 2, 3], [*"aabc"])


async def test_a_saved_dataset_with_no_shards_is_an_empty_source(tq, tmp_path, dataset, caplog):
    dataset.select([]).save_to_disk(tmp_path / "none")
    assert not list(tmp_path.glob("none/*.arrow"))
    async with tq.feed("p", tmp_path / "none", tasks=["t"], shuffle=True) as feed:
        await feed.wait()
    assert caplog.messages == ["the saved dataset, the source of partition 'p', is empty"]
    assert len(arrow(tmp_path / "none", fields=["n"])) == 0
    dataset.save_to_disk(tmp_path / "some")
    assert column([tmp_path / "none", tmp_path / "some"]) == list(range(6))


def test_the_images_of_a_saved_dataset_are_pil_images(tmp_path, monkeypatch):
    import datasets

    red, grey = Image.new("RGB", (3, 2), "red"), Image.new("L", (1, 2), 9)
    features = datasets.Features(
        {
            "image": datasets.Image(),
            "turns": datasets.List({"n": datasets.Value("int8"), "view": datasets.Image("RGB")}),
            "raw": datasets.Image(decode=False),
        }
    )
    rows = {"image": [red, None], "turns": [[{"n": 1, "view": grey}], []], "raw": [red, red]}
    datasets.Dataset.from_dict(rows, features).save_to_disk(tmp_path / "set")
    first, second = as_source(tmp_path / "set")
    assert first["image"].tobytes() == red.tobytes()
    assert first["turns"] == [{"n": 1, "view": grey.convert("RGB")}]
    assert Image.open(io.BytesIO(first["raw"]["bytes"])).size == (3, 2)
    assert (second["image"], second["turns"]) == (None, [])

    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(tqasync.ConfigError, match=r"column 'image' .* pip install pillow"):
        as_source(tmp_path / "set")[0]
