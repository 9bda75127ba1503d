"""Sources whose rows are Python dicts: sequences, and sync and async iterables."""

import copy
import random
from collections import defaultdict
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from itertools import chain
from typing import Any

import numpy as np

from tqasync._async.threads import iterate_in_thread
from tqasync._schema import OBJECTS, Field
from tqasync.errors import SchemaError
from tqasync.sources._base import Chunk, IndexedSource, Indices, SequentialSource
from tqasync.sources._fields import column_of, infer_field, join_fields

_SCAN_ROWS = 1024

SHUFFLE_ROWS = 1024
"""The rows in the shuffle buffer of a sequential source."""

_ATOMS = (bool, int, float, str, bytes)


class SequenceSource(IndexedSource):
    """Anything that has a length and gives a dict for an index: a list or a map-style dataset."""

    _keys: tuple[str, ...] | None = None

    def __init__(self, items: Any) -> None:
        self._items = items
        self._fields: dict[str, Field] | None = None

    def __len__(self) -> int:
        return len(self._items)

    def row(self, position: int) -> Any:
        return with_keys(self._items[position], self._known_keys())

    def read(self, rows: Indices) -> Chunk:
        if self._fields is None:
            self._fields = self._infer_fields()
        chunk = self._chunk(rows.tolist())
        for name, field in self._fields.items():
            chunk.columns[name] = column_of(chunk.columns[name], field)
        return chunk

    def _chunk(self, numbers: Sequence[int]) -> Chunk:
        records = [self._items[number] for number in numbers]
        chunk = _to_chunk(records, numbers, self, self._known_keys())
        self._keys = tuple(chunk.columns)
        return chunk

    @property
    def _in_memory(self) -> Sequence[Any]:
        """The rows that may be scanned. A dataset's may be costly to make."""
        return self._items if isinstance(self._items, list | tuple) else ()

    def _known_keys(self) -> tuple[str, ...]:
        """The keys of all rows of a list, or of those that a dataset has given so far."""
        if self._keys is None:
            self._keys = keys_of(self._in_memory)
        return self._keys

    def _infer_fields(self) -> dict[str, Field]:
        """Scan the rows for the field of each column, but leave columns of arrays to `put`."""
        seen: dict[str, set[Field | None]] = defaultdict(set)
        numbers = range(len(self._in_memory))
        for start in numbers[::_SCAN_ROWS]:
            for name, values in self._chunk(numbers[start:][:_SCAN_ROWS]).columns.items():
                has_none = any(value is None for value in values)
                seen[name].add(OBJECTS if has_none else infer_field(values))
        return {
            name: join_fields(filter(None, found))
            for name, found in seen.items()
            if None not in found or OBJECTS in found
        }

    def __repr__(self) -> str:
        return f"the {type(self._items).__name__}"


class IterableSource(SequentialSource):
    """A sync or async iterable of dicts. With a seed, it is shuffled within a window."""

    def __init__(self, rows: Iterable[Any] | AsyncIterable[Any], seed: int | None = None) -> None:
        self._rows = rows
        self._seed = seed
        self.repeatable = not isinstance(rows, Iterator | AsyncIterator)

    def chunks(self, size: int) -> AsyncGenerator[Chunk, None]:
        chunker = _Chunker(size, self._seed, self)
        if isinstance(self._rows, AsyncIterable):
            return _chunks_async(self._rows, chunker)
        return iterate_in_thread(_chunks(self._rows, chunker))

    def shuffled(self, seed: int) -> SequentialSource:
        return IterableSource(self._rows, seed)

    def __repr__(self) -> str:
        return f"the {type(self._rows).__name__}"


class _Chunker:
    """Collects rows into chunks. With a seed, each row first waits in a shuffle buffer."""

    def __init__(self, size: int, seed: int | None, source: IterableSource) -> None:
        self._size = size
        self._source = source
        self._random = None if seed is None else random.Random(seed)
        self._count = 0
        self._keys: tuple[str, ...] = ()
        self._buffer: list[tuple[int, Any]] = []
        self._ready: list[tuple[int, Any]] = []

    def add(self, row: Any) -> Chunk | None:
        """Add a row, and return a chunk if that fills one."""
        # A copy, since a generator may fill one dict or array again and again.
        self._buffer.append((self._count, copy_value(row)))
        self._count += 1
        return None if self._random and len(self._buffer) <= SHUFFLE_ROWS else self._draw()

    def flush(self) -> Iterator[Chunk]:
        """Yield the remaining rows, once the iterable has ended."""
        while self._buffer:
            if chunk := self._draw():
                yield chunk
        if self._ready:
            yield self._take_chunk()

    def _draw(self) -> Chunk | None:
        """Move a row from the buffer to the next chunk, and return that chunk if it is full."""
        buffer = self._buffer
        if self._random:
            index = int(self._random.random() * len(buffer))
            buffer[index], buffer[-1] = buffer[-1], buffer[index]
        self._ready.append(buffer.pop())
        return self._take_chunk() if len(self._ready) == self._size else None

    def _take_chunk(self) -> Chunk:
        numbers, records = zip(*self._ready, strict=True)
        self._ready = []
        chunk = _to_chunk(records, numbers, self._source, self._keys)
        self._keys = tuple(chunk.columns)
        return chunk


def _chunks(rows: Iterable[Any], chunker: _Chunker) -> Generator[Chunk, None, None]:
    iterator = iter(rows)
    try:
        for row in iterator:
            if chunk := chunker.add(row):
                yield chunk
    finally:
        if isinstance(iterator, Generator):
            iterator.close()
    yield from chunker.flush()


async def _chunks_async(rows: AsyncIterable[Any], chunker: _Chunker) -> AsyncGenerator[Chunk, None]:
    iterator = aiter(rows)
    try:
        async for row in iterator:
            if chunk := chunker.add(row):
                yield chunk
    finally:
        if isinstance(iterator, AsyncGenerator):
            await iterator.aclose()
    for chunk in chunker.flush():
        yield chunk


def _to_chunk(
    records: Sequence[Any], numbers: Iterable[int], source: object, known_keys: Iterable[str]
) -> Chunk:
    """Turn dicts into a column for each of their keys and the known ones, with None for gaps.

    An error names a row by its number in `source`.
    """
    for number, record in zip(numbers, records, strict=True):
        if not isinstance(record, Mapping):
            raise SchemaError(
                f"row {number} of {source!r} is a {type(record).__name__}: a row must be a dict, "
                "such as {'text': ...}"
            )
        if not record:
            raise SchemaError(f"row {number} of {source!r} is empty: a row needs at least one key")
    names = dict.fromkeys(chain(known_keys, *records))
    columns = {name: [record.get(name) for record in records] for name in names}
    return Chunk(columns, None, len(records), provisional=True)


def keys_of(rows: Iterable[Any]) -> tuple[str, ...]:
    """Every key of those rows that are dicts, in the order of their first appearance."""
    records = (row.keys() for row in rows if isinstance(row, Mapping))
    return tuple(dict.fromkeys(chain.from_iterable(records)))


def with_keys(row: Any, keys: Sequence[str]) -> Any:
    """The row itself, or a copy with None for those of these keys that it lacks."""
    if not isinstance(row, Mapping) or all(key in row for key in keys):
        return row
    return dict.fromkeys(keys) | dict(row)


def copy_value(value: Any) -> Any:
    """Copy a value's dicts, lists, arrays and tensors, and share objects of other kinds.

    A user's code may change a value while it waits to be put.
    """
    try:
        return _copy(value)
    except RecursionError:  # it holds itself or nests too deeply, and `put` refuses it by name
        return value


def _copy(value: Any) -> Any:
    if isinstance(value, _ATOMS):
        return value
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, list):
        items = copy.copy(value)  # a column's class tells its field
        if not set(map(type, items)).issubset(_ATOMS):
            items[:] = map(_copy, value)
        return items
    if isinstance(value, np.ndarray):
        return value.copy()
    from_torch = type(value).__module__.startswith(("torch", "tensordict"))
    return value.clone() if from_torch and hasattr(value, "clone") else value
