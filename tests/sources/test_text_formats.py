"""Plain text, and what all text formats share: compression, encodings and reading in any order."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import re
import sys
import zipfile

import fsspec.compression
import pytest
import zstandard

import tqasync
from tests.sources.reading import advised, column
from tqasync import sources
from tqasync.sources._formats.lines import BLOCK_BYTES
from tqasync.sources._resolve import as_source

TEXTS = [f"café {n} " + "x" * (n % 300) for n in range(3000)]
CONTENTS = {
    "jsonl": "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS),
    "json": json.dumps([{"text": text} for text in TEXTS], ensure_ascii=False, indent=0),
    "csv": "\r\n".join(["text", *TEXTS]),
    "text": "\n".join(TEXTS),
}


def zipped(data, *others):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("__MACOSX/._a.txt", "a.txt", *others):
            archive.writestr(name, data)
    return buffer.getvalue()


def zstd_in_frames(data):
    return zstandard.compress(data[:1001]) + zstandard.compress(data[1001:])


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "XZ": lambda data: lzma.compress(data, preset=0),
    "zst": zstd_in_frames,
    "zip": zipped,
}


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (b"a\n\n b \n", ["a", "", " b "]),
        (b"\xef\xbb\xbfa\r\n\r\nb\rc", ["a", "", "b", "c"]),
        (b"\na\n\r\n\rb", ["", "a", "", "", "b"]),
        pytest.param(b"a \n" + b" \r\n" * BLOCK_BYTES, ["a "], id="blank lines at the end"),
        ('007\n"a\u2028b\x0c\x85'.encode(), ["007", '"a\u2028b\x0c\x85']),
        (b"\n", []),
        (b"", []),
    ],
)
def test_each_line_of_a_text_file_is_a_row(tmp_path, content, lines):
    (path := tmp_path / "a.TXT").write_bytes(content)
    assert column(path, "text") == column(path, "text", size=1) == lines


@pytest.mark.parametrize("size", [BLOCK_BYTES - 2, BLOCK_BYTES - 1, BLOCK_BYTES, 3 * BLOCK_BYTES])
def test_a_line_end_may_lie_across_blocks(tmp_path, size):
    (path := tmp_path / "a.txt").write_bytes(b"a" * size + b"\r\nb")
    assert column(path, "text") == ["a" * size, "b"]


@pytest.mark.parametrize("size", [1, 7, 2500])
def test_lines_that_were_read_ahead_are_those_asked_for(tmp_path, size):
    for name, lines in [("a.txt", TEXTS), ("b.txt", TEXTS[::-1])]:
        (tmp_path / name).write_text("\n".join(lines), "utf-8")
    source = as_source(tmp_path)
    assert column(source, "text", size) == column(source, "text", size) == TEXTS + TEXTS[::-1]


def test_lines_that_were_read_ahead_are_not_pickled_nor_given_once_their_file_changes(tmp_path):
    (path := tmp_path / "a.txt").write_text(CONTENTS["text"], "utf-8")
    source = as_source(path)
    assert [source[t]["text"] for t in range(3)] == TEXTS[:3]
    assert "café".encode() not in pickle.dumps(source)
    path.write_text("other")
    with pytest.raises(tqasync.DataLost, match="has changed"):
        source[3]


@pytest.mark.parametrize("format", CONTENTS)
def test_a_source_is_shuffled_split_blended_and_pickled(tmp_path, format):
    (path := tmp_path / f"a.{format}").write_text(CONTENTS[format], "utf-8")
    source = pickle.loads(pickle.dumps(as_source([path, path])))
    order = column(as_source([{"n": n} for n in range(6000)]).shuffled(1))
    assert column(source.shuffled(1), "text") == [TEXTS[n % 3000] for n in order]
    train, valid, _ = tqasync.split(path, "2,1")
    assert column(tqasync.Blend([train, valid], size=3), "text") == [TEXTS[n] for n in (0, 2000, 1)]


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("format", CONTENTS)
def test_a_compressed_file_reads_like_the_plain_one(tmp_path, format, suffix):
    (path := tmp_path / f"a.{format}.{suffix}").write_bytes(
        PACKERS[suffix](CONTENTS[format].encode())
    )
    assert column(path, "text") == TEXTS


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_file_that_was_cut_is_refused(tmp_path, suffix):
    (path := tmp_path / f"a.txt.{suffix}").write_bytes(
        PACKERS[suffix](CONTENTS["text"].encode())[:-9]
    )
    with pytest.raises(tqasync.SchemaError, match=rf"a\.txt\.{suffix}: a damaged \w+ file"):
        len(as_source(path))


def test_a_missing_decompressor_is_named(tmp_path, monkeypatch):
    (path := tmp_path / "a.txt.zst").write_bytes(zstandard.compress(b"a"))
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "zstandard", None)
        without.delitem(fsspec.compression.compr, "zstd")
        with pytest.raises(tqasync.ConfigError, match="pip install zstandard"):
            len(as_source(path))
    assert column(path, "text") == ["a"]


def test_a_zip_of_several_files_is_refused_with_a_url_that_reads_them(tmp_path):
    (path := tmp_path / "a.txt.zip").write_bytes(zipped(b"a", "more/b.txt"))
    with pytest.raises(tqasync.ConfigError, match="holds several files") as refusal:
        len(as_source(path))
    assert column(re.search("such as '(.*)'", str(refusal.value))[1], "text") == ["a", "a"]


@pytest.mark.parametrize("format", CONTENTS)
def test_the_file_in_a_zip_tells_the_format(tmp_path, format):
    (tmp_path / "k=1").mkdir()
    with zipfile.ZipFile(path := tmp_path / "k=1/data.zip", "w") as archive:
        archive.writestr(f"set [1]/a.{format}", CONTENTS[format])
        archive.writestr("README.md", "")
    assert column(pickle.loads(pickle.dumps(as_source(path))), "text") == TEXTS
    assert as_source(tmp_path)[0] == {"text": TEXTS[0], "k": 1}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("named", ["cp1252", "latin-1"])
def test_an_encoding_that_a_byte_order_mark_contradicts_is_refused(tmp_path, encoding, named):
    (path := tmp_path / "a.txt").write_text("café", encoding)
    with pytest.raises(tqasync.SchemaError, match="its byte-order mark says") as refusal:
        len(sources.text(path, encoding=named))
    assert column(sources.text(path, **advised(refusal.value, "encoding")), "text") == ["café"]


@pytest.mark.parametrize("format", CONTENTS)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, format):
    read, path = getattr(sources, format), tmp_path / "a"
    path.write_bytes(CONTENTS[format].encode("cp1252"))
    line = {"json": 3, "csv": 2}.get(format, 1)
    with pytest.raises(tqasync.SchemaError, match=f"a:{line}: not UTF-8") as refusal:
        len(read(path))
    assert column(read(path, **advised(refusal.value, "encoding")), "text") == TEXTS

    path.write_bytes(gzip.compress(CONTENTS[format].encode("utf-16")))
    with pytest.raises(tqasync.SchemaError, match="a:1: not UTF-8") as refusal:
        len(read(path))
    with pytest.raises(tqasync.SchemaError, match="a: not ascii"):
        len(read(path, encoding="ascii"))
    assert column(read(path, **advised(refusal.value, "encoding")), "text") == TEXTS
