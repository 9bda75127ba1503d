"""Plans the storage reads of a batch, and decodes the bytes that they bring into a TensorDict.

Most batches are small, and a loop over their cells takes less time than a few calls of NumPy.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from tqasync._codec.encode import item_bytes
from tqasync._codec.layout import checksum
from tqasync._codec.numbers import as_numbers, fit
from tqasync._codec.objects import ObjectCodec
from tqasync._codec.tensordict_private import unchecked_tensordict
from tqasync._codec.tensors import torch_dtype, unmovable
from tqasync._codec.torch_private import JaggedOffsets
from tqasync._schema import Field, field_key, is_within, show_field
from tqasync._wire import BLOB, CELL_WORDS, CHECK, OFFSET, SIZE, Cells, Layout
from tqasync.errors import ConfigError, DataLost
from tqasync.protocols import Read, Span

_MANY_ROWS = 256

_cached_item_bytes = lru_cache(1024)(item_bytes)

_MAX_ITEMS = 2**44  # in one value: no memory holds them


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
        self.sizes: list[int] = words[SIZE::step].tolist()
        self.nbytes = sum(self.sizes) * width
        if len(self.sizes) > _MANY_ROWS:
            self.spans = self._merge_many(words, step, blobs)
        else:
            self.spans = self._merge_few(words, step, blobs)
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

    def _merge_few(self, words: memoryview, step: int, names: Mapping[int, str]) -> list[Span]:
        """One span for each run of values that are neighbours in a blob."""
        spans, width = [], self._width
        current = start = end = 0
        cells = zip(words[BLOB::step], words[OFFSET::step], self.sizes, strict=True)
        for blob, offset, size in cells:
            if offset != end or blob != current:
                if end > start:
                    spans.append((names[current], start, end - start))
                current, start = blob, offset
            end = offset + size * width
        if end > start:
            spans.append((names[current], start, end - start))
        return spans

    def _merge_many(self, words: memoryview, step: int, names: Mapping[int, str]) -> list[Span]:
        """`_merge_few` in NumPy, which is faster for many rows."""
        numbers, starts = np.asarray(words[BLOB::step]), np.asarray(words[OFFSET::step], np.int64)
        ends = starts + np.asarray(words[SIZE::step], np.int64) * self._width
        edge = np.ones(len(starts) + 1, bool)
        edge[1:-1] = (numbers[1:] != numbers[:-1]) | (starts[1:] != ends[:-1])
        first, last = edge[:-1], edge[1:]
        runs = zip(
            numbers[first].tolist(), starts[first].tolist(), ends[last].tolist(), strict=True
        )
        return [(names[blob], start, end - start) for blob, start, end in runs if end > start]


def column_reads_of(layout: Layout, start: int, stop: int) -> list[ColumnRead]:
    """One `ColumnRead` for each field of the layout's rows from `start` to `stop`."""
    step = CELL_WORDS * len(layout.fields)
    words = memoryview(layout.cells).cast("I")[start * step : stop * step]
    return [
        ColumnRead(name, field, words[CELL_WORDS * index :], step, layout.blobs)
        for index, (name, field) in enumerate(layout.fields.items())
    ]


def decode(
    column_reads: Sequence[ColumnRead], rows: int, objects: ObjectCodec, pad: Mapping[str, Any]
) -> TensorDict:
    """Build a batch's TensorDict. Ragged fields are jagged, unless `pad` has a value for them."""
    tree: dict[Any, Any] = {}
    shared: dict[tuple[int, ...], JaggedOffsets] = {}
    for column in column_reads:
        name, field = column.name, column.field
        try:
            if field.kind == "dense":
                value: Any = _flat(column).view(rows, *field.shape)
            elif field.kind == "object":
                value = _objects(column, objects)
            elif pad and (pad_value := _pad_value(name, pad)) is not None:
                value = _padded(column, pad_value)
            else:
                value = _jagged(column, shared)
        except ConfigError as error:
            raise ConfigError(f"field {show_field(name)} {error}") from error.__cause__
        except NotImplementedError:
            problem = unmovable(field.dtype, "put it viewed")
            raise ConfigError(f"field {show_field(name)} {problem}") from None
        branch, key = tree, field_key(name)
        if not isinstance(key, str):
            *parents, key = key
            for parent in parents:
                branch = branch.setdefault(parent, {})
        branch[key] = value
    return unchecked_tensordict(tree, batch_size=torch.Size((rows,)))


def decode_cost(column_reads: Sequence[ColumnRead], pad: Mapping[str, Any]) -> int:
    """The bytes that checking and decoding go through. Most tensors are only wrapped."""
    return sum(
        column.nbytes
        for column in column_reads
        if column.field.kind == "object"
        or (column.field.kind == "ragged" and (pad or column.field.axis))
        or column.is_checked
    )


def undecodable_rows(column: ColumnRead, objects: ObjectCodec) -> list[int]:
    """The rows with an object whose bytes are no value. For when `decode` has failed."""
    rows = []
    for row, value in enumerate(column.values() if column.field.kind == "object" else ()):
        try:
            objects.decode(value)
        except DataLost:
            rows.append(row)
    return rows


def rows_with_bad_cells(layout: Layout, cells: Cells) -> list[int]:
    """The rows with a cell that no value of its field could have. For when a read has failed."""
    wrong = ~np.isin(cells[..., BLOB], list(layout.blobs))
    for index, field in enumerate(layout.fields.values()):
        sizes, width = cells[:, index, SIZE], abs(prod(filter(None, field.shape)))
        wrong[:, index] |= sizes * float(width) > _MAX_ITEMS
        if field.kind == "dense":
            wrong[:, index] |= sizes != 1
    rows: list[int] = np.flatnonzero(wrong.any(axis=1)).tolist()
    return rows


def _flat(column: ColumnRead) -> torch.Tensor:
    if column.pinned is not None:
        return column.pinned
    dtype = torch_dtype(column.field.dtype)
    if not column.nbytes:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(column.memory, dtype=dtype)


def _objects(column: ColumnRead, objects: ObjectCodec) -> NonTensorStack:
    # The stack wraps a string faster than we can, but may take other values for its own kind.
    decoded = map(objects.decode, column.values())
    items = [obj if type(obj) is str else NonTensorData(data=obj) for obj in decoded]
    return NonTensorStack(*items)


def _pad_value(name: str, pad: Mapping[str, Any]) -> Any:
    """The pad value for a field, or else for the nearest field that it is nested in."""
    named = [key for key in pad if key == name or is_within(name, key)]
    return pad[max(named, key=len)] if named else None


def _concatenated_rows(column: ColumnRead) -> torch.Tensor:
    flat, field = _flat(column), column.field
    if len(field.shape) == 1:
        return flat
    values = flat.view(sum(column.sizes), *(size for size in field.shape if size >= 0))
    return values.movedim(0, field.axis) if field.axis else values


def _jagged(column: ColumnRead, shared: dict[tuple[int, ...], JaggedOffsets]) -> torch.Tensor:
    key, axis, values = tuple(column.sizes), column.field.axis, _concatenated_rows(column)
    offsets = shared.get(key) or shared.setdefault(key, JaggedOffsets.of(key))
    return offsets.jagged(values.contiguous() if axis else values, axis + 1)


def _padded(column: ColumnRead, value: Any) -> torch.Tensor:
    field, sizes = column.field, column.sizes
    shape = [len(sizes), *(max(sizes) if size < 0 else size for size in field.shape)]
    number = as_numbers([value])
    pad_value = None if number is None else fit(number, field.dtype)
    if pad_value is None:
        raise ConfigError(f"is {field.dtype}, so it cannot be padded with {value!r}")
    filler = torch.as_tensor(pad_value, device="cpu")
    padded = filler.expand(shape).clone(memory_format=torch.contiguous_format)
    rows = _concatenated_rows(column).split_with_sizes(sizes, field.axis)
    for target, row in zip(padded, rows, strict=True):
        target.narrow(field.axis, 0, row.shape[field.axis]).copy_(row)
    return padded
