"""Sources whose rows are Python dicts: sequences, and sync and async iterables."""

import copy
import random
import sys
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
from tqasync._codec.cuda_streams import current_streams, synchronize_on_thread, wait_for_tensors
from tqasync._schema import OBJECTS, Field
from tqasync.errors import SchemaError
from tqasync.sources._base import Chunk, IndexedSource, Indices, SequentialSource
from tqasync.sources._fields import column_of, infer_field, join_fields
from tqasync.sources._fingerprint import Fingerprinter
from tqasync.sources._shares import Extent

_SCAN_ROWS = 1024

SHUFFLE_ROWS = 1024
"""The rows in the shuffle buffer of a sequential source."""

_MOST_EMPTY_ROWS = 1 << 16  # before a source's first key, so that an endless one does not hang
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

    def extents(self, start: int, stop: int) -> list[Extent]:
        return [Extent(id(self._items), range(start, stop))]

    def fingerprint(self, into: Fingerprinter) -> None:
        if self._in_memory:
            into.add_rows(self._in_memory)
        else:
            into.add_dataset(self._items, lambda position: _as_dict(self._items[position]))

    def _chunk(self, numbers: Sequence[int]) -> Chunk:
        records = [_as_dict(self._items[number]) for number in numbers]
        for number, record in zip(numbers, records, strict=True):
            _check_row(record, number, self)
        chunk = _to_chunk(records, self._known_keys() or keys_of(records) or self._first_keys())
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

    def _first_keys(self) -> tuple[str, ...]:
        """The keys of the first row that has any. A chunk without columns would lose its rows."""
        count = min(len(self), _MOST_EMPTY_ROWS)
        for position in range(count):
            if keys := keys_of([self._items[position]]):
                return keys
        raise _no_keys(count, self)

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

    def column(self, name: str, values: list[Any]) -> list[Any]:
        """A chunk's values of one key as a column. A subclass may know their type."""
        return values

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
        self._buffer: list[Any] = []
        self._ready: list[Any] = []

    def add(self, row: Any) -> list[Chunk]:
        """Add a row, and return the chunks that are now full."""
        # A copy, since a generator may fill one dict or array again and again.
        row = copy_value(_as_dict(row))
        _check_row(row, self._count, self._source)
        self._buffer.append(row)
        self._count += 1
        return [] if self._random and len(self._buffer) <= SHUFFLE_ROWS else self._draw()

    def flush(self) -> Iterator[Chunk]:
        """Yield the remaining rows, once the iterable has ended."""
        while self._buffer:
            yield from self._draw()
        if self._ready:
            if not self._keys:
                raise _no_keys(self._count, self._source)
            yield self._take_chunk()

    def _draw(self) -> list[Chunk]:
        """Move a row from the buffer to the next chunk, and return the chunks that are full.

        Empty rows wait for the first key, since a chunk without columns would lose them.
        """
        buffer = self._buffer
        if self._random:
            index = int(self._random.random() * len(buffer))
            buffer[index], buffer[-1] = buffer[-1], buffer[index]
        self._ready.append(row := buffer.pop())
        self._keys = self._keys or tuple(row)
        if not self._keys:
            if len(self._ready) == _MOST_EMPTY_ROWS:
                raise _no_keys(_MOST_EMPTY_ROWS, self._source)
            return []
        return [self._take_chunk() for _ in range(len(self._ready) // self._size)]

    def _take_chunk(self) -> Chunk:
        chunk = _to_chunk(self._ready[: self._size], self._keys)
        del self._ready[: self._size]
        for name, values in chunk.columns.items():
            chunk.columns[name] = self._source.column(name, values)
        self._keys = tuple(chunk.columns)
        return chunk


def _chunks(rows: Iterable[Any], chunker: _Chunker) -> Generator[Chunk, None, None]:
    iterator = iter(rows)
    try:
        for row in iterator:
            chunks = chunker.add(row)
            wait_for_tensors(row)
            yield from chunks
    finally:
        if isinstance(iterator, Generator):
            iterator.close()
    yield from chunker.flush()


async def _chunks_async(rows: AsyncIterable[Any], chunker: _Chunker) -> AsyncGenerator[Chunk, None]:
    iterator = aiter(rows)
    try:
        async for row in iterator:
            chunks = chunker.add(row)
            if streams := current_streams(row):
                await synchronize_on_thread(streams)
            for chunk in chunks:
                yield chunk
    finally:
        if isinstance(iterator, AsyncGenerator):
            await iterator.aclose()
    for chunk in chunker.flush():
        yield chunk


def _as_dict(row: Any) -> Any:
    """A TensorDict or a tensorclass as a dict of its leaves, and any other row as it is."""
    if type(row) is dict:
        return row
    tensordict = sys.modules.get("tensordict")  # never imported here, since it imports torch
    if tensordict is None or not tensordict.is_tensor_collection(row):
        return row
    leaves = row.items(include_nested=True, leaves_only=True, is_leaf=tensordict.is_leaf_nontensor)
    return {key: leaf.tolist() if tensordict.is_non_tensor(leaf) else leaf for key, leaf in leaves}


def _check_row(row: Any, number: int, source: object) -> None:
    if not isinstance(row, Mapping):
        raise SchemaError(
            f"row {number} of {source!r} is a {type(row).__name__}: a row must be a dict, "
            "such as {'text': ...}"
        )


def _no_keys(rows: int, source: object) -> SchemaError:
    return SchemaError(f"the first {rows} rows of {source!r} are empty: give one of them a key")


def _to_chunk(records: Sequence[Any], known_keys: Iterable[str]) -> Chunk:
    """Turn dicts into a column for each of their keys and the known ones, with None for gaps."""
    names = dict.fromkeys(chain(known_keys, *records))
    columns = {name: [record.get(name) for record in records] for name in names}
    return Chunk(columns, None, len(records), provisional=True)


def keys_of(rows: Iterable[Any]) -> tuple[str, ...]:
    """Every key of those rows that are dicts, in the order of their first appearance."""
    records = (row.keys() for row in map(_as_dict, rows) if isinstance(row, Mapping))
    return tuple(dict.fromkeys(chain.from_iterable(records)))


def with_keys(row: Any, keys: Sequence[str]) -> Any:
    """The row itself, or a copy with None for those of these keys that it lacks."""
    record = _as_dict(row)
    if not isinstance(record, Mapping) or all(key in record for key in keys):
        return row
    return dict.fromkeys(keys) | dict(record)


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
