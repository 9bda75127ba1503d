import gzip
import json
import math
import os
import pickle
import zipfile

import fsspec
import pytest
import torch

import tqasync
from tests.sources.reading import column, numbered, plain, stored, write_jsonl
from tqasync.sources import _files as files
from tqasync.sources import jsonl
from tqasync.sources._resolve import as_source

ROWS = [
    {"text": "één", "score": 1.0, "logp": [], "n": 0},
    {"text": "a\u2028b\x85", "score": 0.5, "logp": [2.0, 0.25], "n": 1},
]
CLEAN = (
    '{"text": "één", "score": 1.0, "logp": [], "n": 0}\n'
    '{"text": "a\u2028b\x85", "score": 0.5, "logp": [2.0, 0.25], "n": 1}\n'
).encode()
BOM = b"\xef\xbb\xbf"
SAVED = {
    "clean": CLEAN,
    "bom": BOM + CLEAN,
    "joined files": BOM + b"\n" + CLEAN.replace(b"\n", b"\n" + BOM),
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "blank lines": b"\n" + CLEAN.replace(b"\n", b"\n \t\r\n"),
    "no final newline": CLEAN.rstrip(),
    "key order": CLEAN.replace(b', "n": 1', b"").replace(b'{"text": "a', b'{"n": 1, "text": "a'),
    "integers among floats": CLEAN.replace(b".0", b""),
    "gzip": gzip.compress(BOM + CLEAN),
    "gzip in members": gzip.compress(CLEAN[:20]) + gzip.compress(CLEAN[20:]),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    (path := tmp_path / "rows").write_bytes(content)
    assert repr(list(jsonl(path))) == repr(ROWS)


@pytest.mark.parametrize(
    "name", ["a.JSONL", "a.json", "a[1].jsonl", "a::b #?.ndjson", "a.jsonl.gz"]
)
def test_a_file_is_found_whatever_it_is_called(tmp_path, name):
    write_jsonl(tmp_path / "a1.jsonl", numbered(1))
    (path := tmp_path / name).write_bytes(CLEAN)
    assert list(as_source(path)) == list(as_source(f"file://{path}")) == ROWS


async def test_no_chunk_decides_a_field_by_what_it_happens_to_hold(tq, tmp_path):
    first = {"x": 1, "xs": [], "grid": [], "maybe": 1, "words": [], "time": 0, "flag": True}
    second = {
        "x": 0.5,
        "xs": [1, 0.5],
        "grid": [[1, 2]],
        "maybe": None,
        "words": ["a"],
        "time": 1700000000.5,
        "flag": 2,
    }
    batch = await stored(tq, write_jsonl(tmp_path / "a.jsonl", [first, second]))
    assert {name: plain(batch[name]) for name in first} == {
        name: [first[name], second[name]] for name in first
    }
    dtypes = [batch[name].dtype for name in ("x", "xs", "grid", "time")]
    assert dtypes == [torch.float32, torch.float32, torch.int64, torch.float64]


async def test_numbers_take_a_declared_dtype(tq, tmp_path):
    await tq.declare("p", dtypes={"n": torch.int16})
    batch = await stored(tq, write_jsonl(tmp_path / "a.jsonl", numbered(2)))
    assert (batch["n"].tolist(), batch["n"].dtype) == ([0, 1], torch.int16)


async def test_a_globs_files_are_one_source_in_the_order_of_their_names(tq, tmp_path):
    write_jsonl(tmp_path / "c.jsonl", [{"n": 2.5}])
    write_jsonl(tmp_path / "b.jsonl", [])
    write_jsonl(tmp_path / "a.jsonl", numbered(2))
    batch = await stored(tq, tmp_path / "*.jsonl")
    assert (batch["n"].tolist(), batch["n"].dtype) == ([0, 1, 2.5], torch.float32)
    assert column([tmp_path / "c.jsonl", tmp_path / "a.jsonl"]) == [2.5, 0, 1]


def test_a_float_late_in_a_long_file_makes_floats_of_all(tmp_path):
    rows = [{"n": n, "text": "x" * 1000} for n in [*range(600), 0.5]]
    assert repr(jsonl(write_jsonl(tmp_path / "a", rows))[1]["n"]) == "1.0"


def test_what_python_writes_beyond_json_is_read(tmp_path):
    rows = [{"x": math.nan, "id": 2**70, "text": "\ud83d"}, {"x": -math.inf, "id": 1, "text": ""}]
    assert repr(list(jsonl(write_jsonl(tmp_path / "a", rows)))) == repr(rows)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"n": "cut', r"4: not JSON \(Unterminated string"),
        (b'{"n": 1}{"n": 2}', r"4: not JSON \(Extra data: column 9"),
        (b'{"n":\n1}', r"4: not JSON \(Expecting value"),
        (b"[1]", "4: expected an object"),
        (b'{"n": "\xe9"}', "4: not UTF-8"),
    ],
)
def test_a_bad_line_is_named_by_file_and_number(tmp_path, pack, line, message):
    (path := tmp_path / "bad.jsonl").write_bytes(pack(b'{"n": 0}\n{"n": 1}\n\r\n' + line))
    with pytest.raises(tqasync.SchemaError, match=rf"bad\.jsonl:{message}"):
        len(jsonl(path))


def test_a_cut_gzip_file_is_named(tmp_path):
    (path := tmp_path / "cut.gz").write_bytes(gzip.compress(CLEAN)[:-9])
    with pytest.raises(tqasync.SchemaError, match=r"cut\.gz: a damaged gzip file"):
        len(jsonl(path))


async def test_a_key_that_a_line_or_a_file_lacks_is_none(tq, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"n": 0, "early": 1}, {"n": 1}, {}])
    write_jsonl(tmp_path / "b.jsonl", [{"n": 3, "late": [2]}])
    batch = await stored(tq, tmp_path / "*")
    assert {name: plain(values) for name, values in batch.items()} == {
        "n": [0, 1, None, 3],
        "early": [1, None, None, None],
        "late": [None, None, None, [2]],
    }
    assert column(jsonl(tmp_path / "*", fields=["late"]), "late") == [None, None, None, [2]]


@pytest.mark.parametrize("at", [0, -1])
def test_a_key_of_one_line_in_a_long_file_is_none_in_all_others(tmp_path, at):
    rows, expected = [{"text": "x" * 1000} for _ in range(600)], [None] * 600
    rows[at]["n"] = expected[at] = 1
    assert column(jsonl(write_jsonl(tmp_path / "a", rows))) == expected


def test_a_field_that_no_line_has_is_refused_with_those_that_there_are(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "a", "n": 1}])
    with pytest.raises(tqasync.SchemaError, match=r"has 'prompt'.*`fields=` among 'question', 'n'"):
        len(jsonl(path, fields=["prompt"]))
    assert list(jsonl(path, fields=["question"])) == [{"question": "a"}]


def test_rows_without_any_key_are_refused(tmp_path):
    with pytest.raises(tqasync.SchemaError, match=r"all rows of jsonl\(.*\) are empty"):
        len(jsonl(write_jsonl(tmp_path / "a.jsonl", [{}, {}])))


async def test_a_large_integer_beside_a_float_is_exact(tq, tmp_path):
    ids = [1234567890123456789, 7.5]
    batch = await stored(tq, write_jsonl(tmp_path / "a.jsonl", [{"id": n} for n in ids]))
    assert plain(batch["id"]) == ids


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_document_is_sent_to_its_own_reader(tmp_path, indent):
    (path := tmp_path / "a.jsonl").write_text(json.dumps(numbered(2), indent=indent))
    with pytest.raises(
        tqasync.SchemaError, match=r"a\.jsonl:1: .*`tqasync\.sources\.json\(path\)`"
    ):
        len(jsonl(path))
    assert list(tqasync.sources.json(path)) == numbered(2)


def test_a_url_is_read_through_fsspec(tmp_path):
    memory = fsspec.filesystem("memory")
    memory.pipe({f"{tmp_path}/a.jsonl": CLEAN, f"{tmp_path}/b.jsonl.gz": gzip.compress(CLEAN)})
    source = as_source(f"memory://{tmp_path}/*")
    assert list(pickle.loads(pickle.dumps(source))) == ROWS * 2
    memory.rm(str(tmp_path), recursive=True)


@pytest.mark.parametrize("stamps", [files._STAMPS, ()])
def test_a_remote_file_of_the_same_size_is_not_taken_for_the_last(tmp_path, monkeypatch, stamps):
    monkeypatch.setattr(files, "_STAMPS", stamps)
    for n in (1, 2):
        with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
            archive.writestr("a.jsonl", f'{{"n": {n}}}')
        assert list(jsonl(f"zip://a.jsonl::{tmp_path}/all.zip")) == [{"n": n}]


def test_a_file_that_changes_under_its_source_is_never_misread(tmp_path):
    source = jsonl(path := write_jsonl(tmp_path / "a.jsonl", numbered(3)))
    assert source[1] == {"n": 1}
    write_jsonl(path, numbered(3, start=10))
    with pytest.raises(tqasync.DataLost, match=r"a\.jsonl has changed"):
        source[1]
    assert jsonl(path)[1] == {"n": 11}


def test_a_pipe_is_refused_for_a_file_that_can_be_read_twice(tmp_path):
    os.mkfifo(path := tmp_path / "a.jsonl")
    with pytest.raises(tqasync.ConfigError, match=r"not a regular file.*save it to one"):
        as_source(path)
    path.unlink()
    assert column(write_jsonl(path, numbered(1))) == [0]
