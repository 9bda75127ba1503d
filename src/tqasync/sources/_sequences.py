"""Anything that has a length and gives a dict for an index: a list, or a map-style dataset."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tqasync._schema import Field
from tqasync.sources._base import Chunk, IndexedSource, Rows
from tqasync.sources._fields import column_of, describe, join
from tqasync.sources._records import chunk_of

_STRIDE = 1024


class SequenceSource(IndexedSource):
    def __init__(self, items: Any) -> None:
        self._items = items
        self._model: dict[str, None] | None = None
        # A dataset's rows may be costly to make, so only those already in memory are surveyed.
        self._fields: dict[str, Field] | None = None if isinstance(items, list | tuple) else {}

    def __len__(self) -> int:
        return len(self._items)

    def row(self, position: int) -> Any:
        return self._items[position]

    def read(self, rows: Rows) -> Chunk:
        if self._fields is None:
            self._fields = self._survey()
        chunk = self._chunk(rows.tolist())
        for name, field in self._fields.items():
            chunk.columns[name] = column_of(chunk.columns[name], field)
        return chunk

    def _chunk(self, numbers: Sequence[int]) -> Chunk:
        chunk = chunk_of([self._items[number] for number in numbers], numbers, self, self._model)
        self._model = dict.fromkeys(chunk.columns)
        return chunk

    def _survey(self) -> dict[str, Field]:
        seen: dict[str, set[Field | None]] = defaultdict(set)
        for start in range(0, len(self), _STRIDE):
            for name, values in self._chunk(range(len(self))[start:][:_STRIDE]).columns.items():
                seen[name].add(describe(values))
        return {name: join(filter(None, all_)) for name, all_ in seen.items() if None not in all_}

    def __repr__(self) -> str:
        return f"the {type(self._items).__name__}"
