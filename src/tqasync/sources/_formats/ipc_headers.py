"""Reads the headers of the messages in an Arrow IPC file or stream.

They give each record batch's rows and nulls, which pyarrow tells only once it has decompressed the
batch. The numbers of their FlatBuffers slots are those of Arrow's Message.fbs and File.fbs.
"""

import os
import struct
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

FILE_MAGIC = b"ARROW1"

_CONTINUATION = -1
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3


class BatchHeader(NamedTuple):
    """A record batch: where its message lies, and what it holds."""

    offset: int
    size: int
    rows: int
    null_counts: list[int]
    """One for each array: the columns in order, each followed by its children."""

    is_compressed: bool


class DictionaryHeader(NamedTuple):
    """A dictionary batch: where its message lies, and which dictionary it replaces or extends."""

    offset: int
    size: int
    id: int
    is_delta: bool


class _Table:
    """A FlatBuffers table, to which the offset at `reference` points."""

    def __init__(self, data: bytes, reference: int = 0) -> None:
        self._data = data
        self._start = self._follow(reference)
        self._vtable = self._start - self._unpack("<i", self._start)

    def has(self, slot: int) -> bool:
        return self._find(slot) != self._start

    def number(self, slot: int, code: str) -> int:
        return self._unpack(code, self._find(slot)) if self.has(slot) else 0

    def table(self, slot: int) -> "_Table":
        return _Table(self._data, self._find(slot))

    def structs(self, slot: int, code: str) -> Iterator[tuple[Any, ...]]:
        if not self.has(slot):
            return iter(())
        start = self._follow(self._find(slot))
        size = self._unpack("<I", start) * struct.calcsize(code)
        return struct.iter_unpack(code, self._data[start + 4 : start + 4 + size])

    def _find(self, slot: int) -> int:
        entry = 4 + 2 * slot
        is_listed = entry < self._unpack("<H", self._vtable)
        return self._start + (self._unpack("<H", self._vtable + entry) if is_listed else 0)

    def _follow(self, reference: int) -> int:
        return reference + self._unpack("<I", reference)

    def _unpack(self, code: str, offset: int) -> int:
        number: int = struct.unpack_from(code, self._data, offset)[0]
        return number


def read_headers(file: IO[bytes]) -> Iterator[BatchHeader | DictionaryHeader]:
    """The headers of a stream, or those of a file's record batches, in order.

    Raises `ValueError` if one is damaged.
    """
    size = os.fstat(file.fileno()).st_size
    try:
        if _read(file, 0, len(FILE_MAGIC)) == FILE_MAGIC:
            yield from _file_headers(file, size)
        else:
            yield from _stream_headers(file, size)
    except struct.error as error:
        raise ValueError(f"a message is damaged ({error})") from None


def _file_headers(file: IO[bytes], size: int) -> Iterator[BatchHeader | DictionaryHeader]:
    end = size - len(FILE_MAGIC) - 4
    (length,) = struct.unpack("<i", _read(file, end, 4))
    for offset, _, _ in _Table(_read(file, end - length, length)).structs(3, "<qi4xq"):
        header, _ = _message_at(file, offset, size)
        if not isinstance(header, BatchHeader):
            raise ValueError("its footer lists a record batch that is none")
        yield header


def _stream_headers(file: IO[bytes], size: int) -> Iterator[BatchHeader | DictionaryHeader]:
    offset = 0
    while offset < size:
        header, length = _message_at(file, offset, size)
        if header:
            yield header
        elif offset:  # neither a batch nor the schema, which comes first
            if offset + length < size:
                raise ValueError("it goes on after the end of its stream")
            return
        offset += length


def _message_at(
    file: IO[bytes], offset: int, size: int
) -> tuple[BatchHeader | DictionaryHeader | None, int]:
    """The header of a message if it is a batch, and the message's length in bytes."""
    prefix, (length,) = 4, struct.unpack("<i", _read(file, offset, 4))
    if length == _CONTINUATION:
        prefix, (length,) = 8, struct.unpack("<i", _read(file, offset + 4, 4))
    if not length:  # the end of a stream
        return None, prefix
    if not 0 < length <= size - offset - prefix:
        raise ValueError("it ends within a message")
    message = _Table(_read(file, offset + prefix, length))
    kind, total = message.number(1, "<B"), prefix + length + message.number(3, "<q")
    if not prefix + length <= total <= size - offset:
        raise ValueError("it ends within a message")
    if kind == _DICTIONARY_BATCH:
        batch = message.table(2)
        return DictionaryHeader(
            offset, total, batch.number(0, "<q"), bool(batch.number(2, "<B"))
        ), total
    if kind == _RECORD_BATCH:
        batch = message.table(2)
        null_counts = [nulls for _, nulls in batch.structs(1, "<qq")]
        return BatchHeader(offset, total, batch.number(0, "<q"), null_counts, batch.has(3)), total
    return None, total


def _read(file: IO[bytes], offset: int, size: int) -> bytes:
    return os.pread(file.fileno(), size, offset)
