"""Copies a text file that is remote, compressed or in another encoding to plain local UTF-8."""

import codecs
import posixpath
import zipfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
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

ENCODING_ADVICE = "name its encoding, such as `encoding='cp1252'` or `encoding='utf-16'`"


def check_encoding(encoding: str | None) -> str | None:
    """The codec's own name, or None for UTF-8."""
    if encoding is None:
        return None
    try:
        "a".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise ConfigError(f"{encoding!r} is not an encoding: {ENCODING_ADVICE}") from None
    name = codecs.lookup(encoding).name
    return None if name in ("utf-8", "utf-8-sig") else name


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
        try:
            out.writelines(
                map(str.encode, codecs.iterdecode(blocks, encoding)) if encoding else blocks
            )
        except UnicodeError as error:
            raise SchemaError(f"{file}: not {encoding} ({error}); {ENCODING_ADVICE}") from None
    return copy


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


def _zip_blocks(file: File, stored: IO[bytes]) -> Iterator[bytes]:
    """The archive's one data file. fsspec would read its first, and drop the others."""
    with zipfile.ZipFile(stored) as archive:
        names = archive.namelist()
        names = list(filter(is_data, names)) or names
        if len(names) > 1:
            pattern = f"zip://**/*{posixpath.splitext(names[0])[1]}::{file}"
            raise ConfigError(
                f"{file} holds several files ({abbreviate(names, len(names), 3)}): "
                f"choose with a URL, such as {pattern!r}"
            )
        for name in names:
            with archive.open(name) as member:
                yield from _blocks(member)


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
