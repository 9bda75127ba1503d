"""Plans the storage reads of a batch, field by field, merging neighbouring values into spans.

Most batches are small, and a loop over their cells takes less time than a few calls of NumPy.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np
import torch

from tqasync._codec.encode import item_bytes
from tqasync._codec.layout import checksum
from tqasync._schema import Field
from tqasync._wire import BLOB, CHECK, OFFSET, SIZE, Layout
from tqasync.protocols import Read, Span

_CELL_WORDS = 4
_MANY_ROWS = 256

_cached_item_bytes = lru_cache(1024)(item_bytes)


class ColumnRead:
    """One field of one batch: its values end to end in `memory`, once `spans` are read into it."""

    __slots__ = (
        "_checksums",
        "_width",
        "field",
        "memory",
        "name",
        "nbytes",
        "pinned",
        "sizes",
        "spans",
    )

    memory: memoryview

    def __init__(
        self, name: str, field: Field, words: memoryview, step: int, blobs: Mapping[int, str]
    ) -> None:
        """`words` starts with the first row's cell, and each next row's is `step` words on."""
        self.name, self.field = name, field
        self._width = width = _cached_item_bytes(field)
        self._checksums = words[CHECK::step]
        sizes = words[SIZE::step]
        self.sizes: list[int] = sizes.tolist()
        self.nbytes = sum(self.sizes) * width
        merge = _merge_many if len(self.sizes) > _MANY_ROWS else _merge_few
        self.spans = merge(words[BLOB::step], words[OFFSET::step], sizes, width, blobs)
        self.pinned: torch.Tensor | None = None
        """The tensor that `memory` belongs to, if that is pinned."""

    @property
    def is_checked(self) -> bool:
        return any(self._checksums)

    def reads(self) -> list[Read]:
        memory, at = self.memory, 0
        return [
            Read(blob, start, memory[at : (at := at + size)]) for blob, start, size in self.spans
        ]

    def values(self) -> Iterator[memoryview]:
        memory, width = self.memory, self._width
        bounds = pairwise(accumulate(self.sizes, initial=0))
        return (memory[start * width : stop * width] for start, stop in bounds)

    def damaged_rows(self) -> list[int]:
        """The rows whose value does not match its checksum."""
        if not self.is_checked:
            return []
        rows = enumerate(zip(self.values(), self._checksums, strict=True))
        return [row for row, (value, check) in rows if check and checksum(value) != check]


def column_reads_of(layout: Layout, start: int, stop: int) -> list[ColumnRead]:
    """One `ColumnRead` for each field of the layout's rows from `start` to `stop`."""
    step = _CELL_WORDS * len(layout.fields)
    words = memoryview(layout.cells).cast("I")[start * step : stop * step]
    return [
        ColumnRead(name, field, words[_CELL_WORDS * index :], step, layout.blobs)
        for index, (name, field) in enumerate(layout.fields.items())
    ]


def _merge_few(
    blobs: memoryview,
    offsets: memoryview,
    sizes: memoryview,
    width: int,
    names: Mapping[int, str],
) -> list[Span]:
    """One span for each run of values that are neighbours in a blob."""
    spans = []
    current = start = end = 0
    for blob, offset, size in zip(blobs, offsets, sizes, strict=True):
        if offset != end or blob != current:
            if end > start:
                spans.append((names[current], start, end - start))
            current, start = blob, offset
        end = offset + size * width
    if end > start:
        spans.append((names[current], start, end - start))
    return spans


def _merge_many(
    blobs: memoryview,
    offsets: memoryview,
    sizes: memoryview,
    width: int,
    names: Mapping[int, str],
) -> list[Span]:
    """`_merge_few` in NumPy, which is faster for many rows."""
    numbers, starts = np.asarray(blobs), np.asarray(offsets, np.int64)
    ends = starts + np.asarray(sizes, np.int64) * width
    edge = np.ones(len(starts) + 1, bool)
    edge[1:-1] = (numbers[1:] != numbers[:-1]) | (starts[1:] != ends[:-1])
    first, last = edge[:-1], edge[1:]
    runs = zip(numbers[first].tolist(), starts[first].tolist(), ends[last].tolist(), strict=True)
    return [(names[blob], start, end - start) for blob, start, end in runs if end > start]
