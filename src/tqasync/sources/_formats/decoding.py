"""Copies a text file that is remote, compressed or in another encoding to plain local UTF-8."""

import codecs
import posixpath
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import IO

from tqasync._formatting import abbreviate
from tqasync.errors import ConfigError, Error, SchemaError
from tqasync.sources._files import File, name_of
from tqasync.sources._suffixes import compression_of, is_data

_GZIP = b"\x1f\x8b"
_READ_BYTES = 1 << 18
_ZSTD_READ_BYTES = 1 << 14  # nothing else bounds what one step decompresses
_PACKAGES = {"zstd": "zstandard", "lz4": "lz4"}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}  # fmt: skip


def check_encoding(encoding: str | None) -> str | None:
    """The codec's own name, or None for UTF-8."""
    if encoding is None:
        return None
    try:
        "a".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise ConfigError(
            f"{encoding!r} is not an encoding: name one such as `encoding='cp1252'`"
        ) from None
    name = codecs.lookup(encoding).name
    return None if name in ("utf-8", "utf-8-sig") else name


def encoding_advice(start: bytes, failed: str = "utf-8") -> str:
    """What to do about a file that starts with these bytes, and is not in the encoding `failed`."""
    marked = _marked_encoding(start)
    if marked and failed.startswith(marked):
        return "its byte-order mark says that it is, so it is damaged"
    if marked:
        return f"its byte-order mark says {marked}: pass `encoding={marked!r}`"
    example = "with `encoding=`" if failed == "cp1252" else "as in `encoding='cp1252'`"
    return f"save it as UTF-8, or name the encoding that all of the files have, {example}"


def _marked_encoding(start: bytes) -> str | None:
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)


def plain_path(file: File, encoding: str | None, copy: Path) -> Path:
    """The path of the file as plain local UTF-8: its own, or else `copy`, which this writes."""
    with file.open() as stored:
        compression = compression_of(name_of(file))
        if stored.read(len(_GZIP)) == _GZIP:
            compression = "gzip"
        elif compression == "gzip":  # browsers and HTTP clients decompress, and keep the name
            compression = None
    if file.is_local and not compression and not encoding:
        return Path(file.url)
    with file.open() as stored, copy.open("wb") as out:
        blocks = _decompressed(file, stored, compression) if compression else _blocks(stored)
        out.writelines(_as_utf8(file, blocks, encoding) if encoding else blocks)
    return copy


def _as_utf8(file: File, blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    start = next(blocks, b"")
    if not encoding.startswith(_marked_encoding(start) or ""):  # cp1252 would take nearly any bytes
        raise SchemaError(f"{file}: not {encoding}; {encoding_advice(start, encoding)}")
    try:
        yield from map(str.encode, codecs.iterdecode(chain([start], blocks), encoding))
    except UnicodeError as error:
        advice = encoding_advice(start, encoding)
        raise SchemaError(f"{file}: not {encoding} ({error}); {advice}") from None


def _blocks(stream: IO[bytes], size: int = _READ_BYTES) -> Iterator[bytes]:
    return iter(partial(stream.read, size), b"")


def _decompressed(file: File, stored: IO[bytes], compression: str) -> Iterator[bytes]:
    from fsspec.compression import compr

    try:
        if compression == "zip":
            yield from _zip_blocks(file, stored)
        elif compression == "zstd" and find_spec("zstandard"):
            yield from _zstd_blocks(stored)
        elif compression in compr:
            yield from _blocks(compr[compression](stored, mode="rb"))
        elif package := _PACKAGES.get(compression):
            raise ConfigError(f"{file} needs the package {package}: pip install {package}")
        else:
            raise ConfigError(f"{file} needs {compression}, which this Python was built without")
    except Exception as error:  # each library has errors of its own
        if isinstance(error, Error | MemoryError) or getattr(error, "errno", None):
            raise
        raise SchemaError(f"{file}: a damaged {compression} file ({error})") from None


def unzipped(file: File) -> File:
    """The one data file in a zip archive, at a URL that tells its name."""
    with file.open() as stored:
        try:
            with zipfile.ZipFile(stored) as archive:
                name = _only_member(file, archive)
        except zipfile.BadZipFile as error:
            raise SchemaError(f"{file}: a damaged zip file ({error})") from None
    if name is None:
        return file
    return replace(File.at(f"zip://{name}::{file.url}", None), partition=file.partition)


def _zip_blocks(file: File, stored: IO[bytes]) -> Iterator[bytes]:
    with zipfile.ZipFile(stored) as archive:
        if name := _only_member(file, archive):
            with archive.open(name) as member:
                yield from _blocks(member)


def _only_member(file: File, archive: zipfile.ZipFile) -> str | None:
    """The archive's one data file, if any. fsspec would read its first, and drop the others."""
    names = archive.namelist()
    names = list(filter(is_data, names)) or names
    if len(names) > 1:
        largest = max(names, key=lambda name: archive.getinfo(name).file_size)
        pattern = f"zip://**/*{posixpath.splitext(largest)[1]}::{file}"
        raise ConfigError(
            f"{file} holds several files ({abbreviate(names, len(names), 3)}): "
            f"choose with a URL, such as {pattern!r}"
        )
    return names[0] if names else None


def _zstd_blocks(stored: IO[bytes]) -> Iterator[bytes]:
    """All frames. The reader that fsspec takes from zstandard ends in silence at a cut."""
    import zstandard

    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # as `zstd --long` writes
    frame = None
    for data in _blocks(stored, _ZSTD_READ_BYTES):
        while data:
            frame = frame or decompressor.decompressobj()
            yield frame.decompress(data)
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame:
        raise EOFError("it ends within a frame")
