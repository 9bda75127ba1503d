"""A record and a dump are tables that any reader of Parquet can use."""

import asyncio
import json
import sys

import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import tqasync
from tests.records.recording import every_kind, put_every_kind, recorded, replayed, snapshot
from tqasync import Rank
from tqasync.cli import main


async def test_each_field_is_a_column_beside_the_rows_metadata(tq, tmp_path):
    fields = await put_every_kind(tq, rows=7)
    arguments = {"fields": fields, "tail": "pad", "passes": 2, "pad": {"ids": -1}}
    await asyncio.gather(*(recorded(tq, tmp_path, rank=Rank(r, 2), **arguments) for r in range(2)))

    table, data = pq.read_table(tmp_path), every_kind(7)
    assert table["padding"].to_pylist().count(True) == 1
    rows = sorted((row for row in table.to_pylist() if not row["padding"]), key=lambda r: r["id"])
    assert [(row["key"], row["group"], row["step"], row["dp_rank"]) for row in rows] == [
        (f"k{row}", row // 2, row // 4, row // 2 % 2) for row in range(7)
    ]
    assert [json.loads(row["tags"])["n"] for row in rows] == list(range(7))
    for name in ("reward", "ids", "rope", "bool", "uint64", "nothing"):
        assert [row[name] for row in rows] == [value.tolist() for value in data[name]]
    for name in ("text", "file"):
        assert [row[name] for row in rows] == data[name]
    assert rows[3]["obs.rgb"] == data["obs"]["rgb"][3].tolist()
    torch.testing.assert_close(
        torch.tensor(rows[3]["logits"]), data["logits"][3].float(), rtol=0, atol=0, equal_nan=True
    )
    shown = [None, '[["a",[1,2.5]],[3,"eA=="]]', "12", "12", '["<RGB image of 3x2>"]', "2.0"]
    assert [row["extra"] for row in rows[:6]] == shown
    assert table.to_pandas()["reward"].max() == 1.5


async def test_a_field_keeps_its_name_and_other_columns_give_way(tq, tmp_path):
    data = {"step": [7], "_step": [8], "key": ["mine"], "a.b": [1], "a": {"b": [2]}}
    await tq.put("p", data, keys=["k"])
    await tq.seal("p")
    seen = await recorded(tq, tmp_path, fields=list(data))
    [row] = pq.read_table(tmp_path).to_pylist()
    names = "step", "_step", "__step", "key", "_key", "a.b", "_a.b"
    assert [row[name] for name in names] == [7, 8, 0, "mine", "k", 1, 2]
    assert replayed(tmp_path) == seen


@pytest.mark.parametrize(
    ("values", "column"),
    [
        ([True, 2, 0.5], [1, 2, 0.5]),
        ([[], [1], [0.5, 2]], [[], [1], [0.5, 2]]),
        ([[], [[1, 2]]], [[], [[1, 2]]]),
        ([12, "x + 1", None, {"a": 1}], ["12", "x + 1", None, '{"a":1}']),
        ([[1, 2], "x"], ["[1,2]", "x"]),
        ([[1, 2], 3, b"\xff"], [b"[1,2]", b"3", b"\xff"]),
    ],
    ids=str,
)
async def test_a_field_that_widens_between_files_is_one_column(tq, tmp_path, values, column):
    seen = []
    for value in values:  # each stream closes before the next type is known
        await tq.put("p", {"x": [value]})
        seen += await recorded(tq, tmp_path, batch_size=1, max_steps=1)
    assert pq.read_table(tmp_path)["x"].to_pylist() == column
    assert replayed(tmp_path) == seen


async def test_a_field_may_widen_within_a_stream(tq, tmp_path):
    seen = []
    async with tq.stream("p", task="t", fields=["x"], batch_size=1, record=tmp_path) as stream:
        for value in (1, 2, 0.5, "text"):
            await tq.put("p", {"x": [value]})
            seen.append(snapshot(*await anext(stream)))
    assert pq.read_table(tmp_path)["x"].to_pylist() == ["1", "2", "0.5", "text"]
    assert replayed(tmp_path) == seen


async def test_an_image_that_rows_share_is_written_once(tq, tmp_path):
    image = Image.effect_noise((1200, 1000), 50)
    await tq.put("p", {"x": list(range(8))}, shared={"image": image, "ids": [1, 2]})
    seen = await recorded(tq, tmp_path, fields=["x", "image", "ids"], batch_size=8, max_steps=1)
    assert replayed(tmp_path) == seen
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.1 * 1200 * 1000


async def test_a_tensor_as_large_as_an_image_is_a_column_of_its_bytes(tq, tmp_path):
    pixels = torch.randint(256, (2, 3, 160, 160), dtype=torch.uint8)
    await tq.put("p", {"x": pixels})
    await recorded(tq, tmp_path, max_steps=1)
    assert pq.read_table(tmp_path)["x"].to_pylist() == [row.numpy().tobytes() for row in pixels]
    assert next(tqasync.replay(tmp_path))[0]["x"].equal(pixels)


@pytest.fixture
def dump(tq, tmp_path, monkeypatch, capsys):
    """Runs `tqasync dump`. Returns what it printed or failed with, and the file's table if any."""

    async def run(partition, *flags, file=tmp_path / "rows.parquet"):
        arguments = ["tqasync", "dump", partition, str(file), "--address", tq.address, *flags]
        monkeypatch.setattr(sys, "argv", arguments)

        def exit_code():
            with pytest.raises(SystemExit) as ended:
                main()
            return ended.value.code

        failure = await asyncio.to_thread(exit_code)
        return failure or capsys.readouterr().out, pq.read_table(file) if file.exists() else None

    return run


async def test_a_dump_has_the_columns_of_a_record_and_consumes_nothing(tq, dump, tmp_path):
    fields = await put_every_kind(tq)
    said, table = await dump("p")
    await recorded(tq, tmp_path / "record", fields=fields, batch_size=6)
    record = pq.read_table(tmp_path / "record")
    assert said == "wrote 6 rows\n"
    for name in {*fields, "obs.rgb", "id", "key", "tags", "group", "version"} - {"obs"}:
        assert repr(table[name].to_pylist()) == repr(record[name].to_pylist()), name


async def test_a_dump_has_null_where_a_row_lacks_a_field(tq, dump, monkeypatch):
    monkeypatch.setattr("tqasync._client.records.dump._ROW_GROUP_BYTES", 16)
    meta = await tq.put("p", {"x": [1, 2, 3, 4], "text": ["a", "b", {"c": 1}, b"d"]})
    await tq.update(meta[[1, 3]], {"ids": [[], [5, 6]], "note": ["n", None]})
    await tq.put("p", {"x": [0.5]})
    _, table = await dump("p")
    assert table.select(["x", "text", "ids", "note"]).to_pydict() == {
        "x": [1, 2, 3, 4, 0.5],
        "text": ["a", "b", '{"c":1}', "<1 bytes>", None],
        "ids": [None, [], None, [5, 6], None],
        "note": [None, "n", None, None, None],
    }


async def test_a_dump_leaves_out_and_counts_rows_that_go_meanwhile(tq, dump, monkeypatch):
    meta, find = await tq.put("p", {"x": [1, 2, 3]}), tqasync.Queue.find

    async def find_and_clear(queue, *arguments, **keywords):
        found = await find(queue, *arguments, **keywords)
        await queue.clear(meta[1])
        return found

    monkeypatch.setattr(tqasync.Queue, "find", find_and_clear)
    said, table = await dump("p")
    assert said == "wrote 2 rows, and left out 1 that were freed meanwhile\n"
    assert table["x"].to_pylist() == [1, 3]


async def test_a_dump_of_dropped_rows_says_why_each_was_dropped(tq, dump):
    await tq.declare("p", tasks=["t"], keep_dropped=5)
    await tq.put("p", {"x": [1, 2], "error": [0.5, 0.25]})
    said, table = await dump("p", "--dropped")
    assert (said, table.num_rows) == ("wrote 0 rows\n", 0)

    arguments = {"task": "t", "fields": ["x"], "batch_size": 1, "ack": "manual"}
    async with tq.stream("p", max_deliveries=1, **arguments) as stream:
        await stream.release((await anext(stream))[1], error=ValueError("no answer"))
    _, table = await dump("p", "--dropped")
    assert table.select(["x", "error", "task", "reason", "_error"]).to_pylist() == [
        {"x": 1, "error": 0.5, "task": "t", "reason": "failed", "_error": "ValueError: no answer"}
    ]


async def test_a_dump_that_fails_says_why_and_leaves_no_file(tq, dump, tmp_path):
    await tq.put("p", {"x": [1]})
    assert "there is no partition 'q'" in (await dump("q"))[0]
    assert "keeps no dropped rows" in (await dump("p", "--dropped"))[0]
    assert "does not exist" in (await dump("p", file=tmp_path / "no" / "rows.parquet"))[0]
    assert list(tmp_path.iterdir()) == []
