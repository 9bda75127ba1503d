"""Anything that has a length and gives a dict for an index: a list, or a map-style dataset."""

from typing import Any

from tqasync.sources.base import Chunk, Indexed, Rows
from tqasync.sources.records import chunk_of


class Items(Indexed):
    def __init__(self, items: Any) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def read(self, rows: Rows) -> Chunk:
        numbers = rows.tolist()
        return chunk_of([self._items[number] for number in numbers], numbers, self)

    def __repr__(self) -> str:
        return f"the {type(self._items).__name__}"
