import json
import math

import pytest

import tqasync
from tests.sources.reading import advised, column, numbered, write_jsonl
from tqasync import sources
from tqasync.sources._resolve import as_source

ROWS = [{"text": 'één, "]\n', "score": 1.0, "tools": None}, {"text": "", "score": 0.5, "tools": []}]
SAVED = {
    "one line": json.dumps(ROWS),
    "indented": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "from Windows": "\ufeff" + json.dumps(ROWS, indent="\t").replace("\n", "\r\n") + "\r\n",
    "after blank lines": "\n\n " + json.dumps(ROWS),
    "a key left out": json.dumps(ROWS).replace(', "tools": null', ""),
    "lines": "\n".join(map(json.dumps, ROWS)),
    "objects from jq": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "a.json").write_bytes(text.encode())
        return tmp_path / "a.json"

    return write


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_file_reads_the_same_however_it_was_saved(write, text, caplog):
    source = as_source(write(text))
    assert repr(list(source)) == repr([source[0], source[1]]) == repr(ROWS)
    assert not caplog.messages


def test_several_arrays_are_joined_with_a_warning(write, caplog):
    chats = [numbered(2), numbered(1, 2)]
    assert list(as_source(write("\n".join(map(json.dumps, chats))))) == numbered(3)
    rows = [{"messages": chat} for chat in chats]
    assert list(as_source(write("\n".join(map(json.dumps, rows))))) == rows
    (warning,) = caplog.messages
    assert "a.json holds 2 arrays" in warning


@pytest.mark.parametrize(
    ("text", "place"), [('{"n": 0}\n\n{"n": 1}', ":3"), ('[{"n": 0}, {"n": 1}]', ": row 1")]
)
def test_a_row_tells_its_place(write, text, place):
    assert as_source(path := write(text)).where(1) == f"{path}{place}"


@pytest.mark.parametrize("text", ["", "[]", " [\n]\n"])
def test_a_file_may_be_empty(write, text):
    assert list(as_source(write(text))) == []


@pytest.mark.parametrize("text", ['[{}, {"n": 1}, {}]', '{}\n{"n": 1}\n{}'])
def test_an_empty_object_is_a_row_of_none(write, text):
    assert column(write(text), size=1) == [None, 1, None]


@pytest.mark.parametrize("key", [None, "data"])
@pytest.mark.parametrize("value", [math.nan, "\ud83d", 2**70])
def test_what_python_writes_beyond_json_is_read(write, key, value):
    rows = [{"x": value}, {"x": value}]
    path = write(json.dumps({key: rows} if key else rows, indent=1))
    assert repr(list(sources.json(path, key=key))) == repr(rows)


def test_one_object_is_one_row_and_its_warning_names_the_key(write, caplog):
    document = {"authors": [{"name": "A"}], "tags": ["a", "b", "c", "d"], "data": numbered(3)}
    path = write(json.dumps(document, indent=2))
    assert list(as_source(path)) == list(as_source(path)) == [document]
    first, cached = caplog.messages
    assert first == cached
    assert "a.json is one object, and so one row" in first
    assert list(sources.json(path, **advised(first, "key"))) == numbered(3)
    assert len(caplog.messages) == 2


def test_a_folder_of_single_objects_warns_a_few_times(tmp_path, caplog):
    for n in range(10):
        write_jsonl(tmp_path / f"{n}.json", [{"n": n}])
    write_jsonl(tmp_path / "last.jsonl", [{"n": 10}])
    assert column(tmp_path) == list(range(11))
    assert len(caplog.messages) == 4
    assert caplog.messages[-1].endswith("has 7 more such warnings")


@pytest.mark.parametrize(
    ("document", "message", "key"),
    [
        ({"rows": numbered(1), "data": 1}, "no array under 'data'.*`key=` among 'rows'", "rows"),
        ({"n": 0}, "no array under 'data'.*leave out `key=`", None),
        (numbered(1), "is an array.*leave out `key=`", None),
    ],
)
def test_a_wrong_key_is_refused_with_the_right_one(write, document, message, key):
    path = write(json.dumps(document))
    with pytest.raises(tqasync.SchemaError, match=message):
        len(sources.json(path, key="data"))
    assert list(sources.json(path, key=key)) == numbered(1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"n": 1},\n{"n": 2', ":3: not JSON"),
        ('[\n{"n": 1}\n{"n": 2}]', ":3: not JSON"),
        ('{"n": 1}\n{"n": 2}\n{"n"', ":3: not JSON"),
        ('[{"n": 1}, "a"]', ": row 1: expected an object"),
        ("5", ": row 0: expected an object"),
        pytest.param("[" * 100_000, ": not readable as JSON", id="deep"),
    ],
)
def test_a_fault_is_named_with_its_place(write, text, message):
    with pytest.raises(tqasync.SchemaError, match=rf"a\.json{message}"):
        len(as_source(write(text)))
