"""Plans the storage reads of a batch, and decodes the bytes that they bring into a TensorDict.

Most batches are small, and a loop over their cells takes less time than a few calls of NumPy.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from tqasync._codec.column_encoder import item_bytes
from tqasync._codec.jagged import JaggedBuilder
from tqasync._codec.layout import checksum
from tqasync._codec.numbers import as_numbers, round_to
from tqasync._codec.objects import ObjectCodec
from tqasync._codec.tensordict_private import unchecked_tensordict
from tqasync._codec.tensors import flat_tensor, torch_dtype, unmovable
from tqasync._schema import OBJECTS, Field, are_flat, field_path, parents_of, show_field
from tqasync._wire import BLOB, CELL_WORDS, CHECK, OFFSET, SIZE, Cells, Layout, MixedField
from tqasync.errors import ConfigError, DataLost
from tqasync.protocols import Read, Span

_MANY_ROWS = 256

_LARGE_OBJECT_BYTES = 512 << 10
"""From this size on an object is read into memory of its own, which its arrays then keep."""

_cached_item_bytes = lru_cache(1024)(item_bytes)

_MAX_ITEMS = 2**44  # in one value: no memory holds them


class _Part(NamedTuple):
    """Some rows of a field that is read in parts: those of one stored type, or a large object."""

    rows: list[int]
    field: Field  # in which they are to come
    has_tensors: bool
    is_stored: bool  # if not, they lack an optional field


class ColumnRead:
    """One field of one batch: its values end to end in `memory`, once `spans` are read into it."""

    __slots__ = (
        "_checksums",
        "_width",
        "field",
        "memory",
        "name",
        "nbytes",
        "part",
        "pinned",
        "sizes",
        "spans",
        "strings",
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

        self.part: _Part | None = None
        self.strings: list[str] | None = None
        """The values, if they were decoded early. It may then have no `memory`."""

    @property
    def is_checked(self) -> bool:
        return any(self._checksums)

    def rows(self) -> Sequence[int]:
        """The positions in the batch of the values that this reads."""
        return self.part.rows if self.part else range(len(self.sizes))

    def reads(self) -> list[Read]:
        memory, at = self.memory, 0
        return [
            Read(blob, start, memory[at : (at := at + size)]) for blob, start, size in self.spans
        ]

    def values(self) -> Iterator[memoryview]:
        """The bytes of each value. Those that share their memory with others are read-only."""
        memory = self.memory if len(self.sizes) == 1 else self.memory.toreadonly()
        width, bounds = self._width, pairwise(accumulate(self.sizes, initial=0))
        return (memory[start * width : stop * width] for start, stop in bounds)

    def damaged_rows(self) -> list[int]:
        """The rows whose value does not match its checksum."""
        if not self.is_checked:
            return []
        rows = zip(self.rows(), self.values(), self._checksums, strict=True)
        return [row for row, value, check in rows if check and checksum(value) != check]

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
    """Plan the reads of the layout's rows from `start` to `stop`.

    There is one for each field and stored type, and one for each large object.
    """
    step = CELL_WORDS * len(layout.fields)
    words = memoryview(layout.cells).cast("I")[start * step : stop * step]
    reads: list[ColumnRead] = []
    for index, (name, field) in enumerate(layout.fields.items()):
        own, mixed = words[CELL_WORDS * index :], layout.mixed.get(name)
        has_large = field.kind == "object" and max(own[SIZE::step]) >= _LARGE_OBJECT_BYTES
        if mixed or has_large:
            cells = np.asarray(words).reshape(-1, len(layout.fields), CELL_WORDS)[:, index]
            reads += _partial_reads(name, field, cells, mixed, layout.blobs)
        else:
            reads.append(ColumnRead(name, field, own, step, layout.blobs))
    return reads


def _partial_reads(
    name: str, field: Field, cells: Cells, mixed: MixedField | None, blobs: Mapping[int, str]
) -> Iterator[ColumnRead]:
    parts: dict[tuple[Field | None, int | None], list[int]] = {}
    for row, (blob, size) in enumerate(cells[:, [BLOB, SIZE]].tolist()):
        stored: Field | None = field
        if mixed:
            stored = mixed.stored.get(blob, field) if blob or field != OBJECTS else None
        is_large = size >= _LARGE_OBJECT_BYTES and stored == OBJECTS
        parts.setdefault((stored, row if is_large else None), []).append(row)
    for (stored, _), rows in parts.items():
        own = cells[rows]
        if not stored or stored.kind == "dense":
            own[:, SIZE] = bool(stored)  # and not a length, if the field has become ragged
        read = ColumnRead(name, stored or OBJECTS, own.reshape(-1).data, CELL_WORDS, blobs)
        read.part = _Part(rows, field, bool(mixed and mixed.has_tensors), stored is not None)
        yield read


def decode(
    column_reads: Sequence[ColumnRead],
    rows: int,
    objects: ObjectCodec,
    jagged: JaggedBuilder,
    pad: Mapping[str, Any],
) -> TensorDict:
    """Build a batch's TensorDict. Ragged fields are jagged, unless `pad` has a value for them."""
    columns: dict[str, Any] = {}
    by_lengths: dict[tuple[int, ...], dict[str, Field]] = {}  # the fields that will be jagged
    gathered: dict[int, Any] = {}  # the rows of a field that is read in parts
    for column in column_reads:
        name, field, lengths = column.name, column.field, column.sizes
        try:
            if column.part:
                gathered.update(zip(column.part.rows, converted_rows(column, objects), strict=True))
                if len(gathered) < rows:
                    continue
                field = column.part.field
                value, lengths = _joined([gathered.pop(row) for row in range(rows)], field)
            elif field.kind == "object":
                value = _stack(column.strings or map(objects.decode, column.values()))
            else:
                value = _concatenated_rows(column)
            if field.kind == "ragged":
                if pad and (pad_value := pad_value_of(name, pad)) is not None:
                    value = _padded(value, lengths, field, pad_value)
                else:
                    by_lengths.setdefault(tuple(lengths), {})[name] = field
                    value = value if field.shape[0] < 0 else value.contiguous()
        except ConfigError as error:
            raise ConfigError(f"field {show_field(name)} {error}") from error.__cause__
        except NotImplementedError:
            problem = unmovable(field.dtype, "put it viewed")
            raise ConfigError(f"field {show_field(name)} {problem}") from None
        columns[name] = value
    for shared, fields in by_lengths.items():
        tensors = jagged.build(shared, tuple(fields.values()), [columns[name] for name in fields])
        columns.update(zip(fields, tensors, strict=True))
    tree: dict[Any, Any] = columns if are_flat(columns) else nested(columns)
    return unchecked_tensordict(tree, batch_size=torch.Size((rows,)))


def nested(columns: dict[str, Any]) -> dict[str, Any]:
    """Arrange columns with flat names in nested dicts."""
    tree: dict[str, Any] = {}
    for name, column in columns.items():
        branch, (*parents, key) = tree, field_path(name)
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[key] = column
    return tree


def decode_cost(column_reads: Sequence[ColumnRead], pad: Mapping[str, Any]) -> int:
    """The bytes that checking and decoding go through. Most tensors are only wrapped."""
    return sum(
        column.nbytes
        for column in column_reads
        if column.field.kind == "object"
        or (column.field.kind == "ragged" and (pad or column.field.axis))
        or column.is_checked
        or column.part
    )


def undecodable_rows(column: ColumnRead, objects: ObjectCodec) -> list[int]:
    """The rows with an object whose bytes are no value. For when `decode` has failed."""
    rows = []
    values = column.values() if column.field.kind == "object" and not column.strings else ()
    for row, value in zip(column.rows(), values, strict=False):
        try:
            objects.decode(value)
        except DataLost:
            rows.append(row)
    return rows


def rows_with_bad_cells(layout: Layout, cells: Cells) -> list[int]:
    """The rows with a cell that no value of its field could have. For when a read has failed."""
    wrong = ~np.isin(cells[..., BLOB], list(layout.blobs))
    for index, (name, field) in enumerate(layout.fields.items()):
        if name in layout.mixed and field == OBJECTS:  # whose optional values have no blob
            wrong[:, index] &= cells[:, index, BLOB] != 0
        sizes, width = cells[:, index, SIZE], abs(prod(filter(None, field.shape)))
        wrong[:, index] |= sizes * float(width) > _MAX_ITEMS
        if field.kind == "dense":
            wrong[:, index] |= sizes != 1
    rows: list[int] = np.flatnonzero(wrong.any(axis=1)).tolist()
    return rows


def _flat(column: ColumnRead) -> torch.Tensor:
    if column.pinned is not None:
        return column.pinned
    return flat_tensor(column.memory, torch_dtype(column.field.dtype))


def _stack(values: Iterable[Any]) -> NonTensorStack:
    # The stack wraps a string faster than we can, but may take other values for its own kind.
    items = [value if type(value) is str else NonTensorData(data=value) for value in values]
    return NonTensorStack(*items)


def converted_rows(column: ColumnRead, objects: ObjectCodec) -> Sequence[Any]:
    """The rows of a partial read, as values of the type that their field has widened to."""
    assert column.part is not None
    stored, (rows, field, has_tensors, is_stored) = column.field, column.part
    if stored.kind == "object":
        return list(map(objects.decode, column.values())) if is_stored else [None] * len(rows)
    if stored.kind == "dense":
        tensors = _concatenated_rows(column).unbind()
    else:
        tensors = _concatenated_rows(column).split_with_sizes(column.sizes, stored.axis)
    if field == OBJECTS:
        return [row.clone() if has_tensors else row.tolist() for row in tensors]
    # An empty row may be from before the field had a shape.
    shape, dtype = [max(size, 0) for size in field.shape], torch_dtype(field.dtype)
    empty = torch.empty(shape, dtype=dtype, device="cpu")
    pairs = zip(tensors, column.sizes, strict=True)
    return [row.to(dtype) if size else empty for row, size in pairs]


def _joined(rows: list[Any], field: Field) -> tuple[Any, list[int]]:
    """Join a field's rows. Ragged ones are concatenated, and come with their lengths."""
    if field.kind != "ragged":
        return torch.stack(rows) if field.kind == "dense" else _stack(rows), []
    return torch.cat(rows, field.axis), [row.shape[field.axis] for row in rows]


def pad_value_of(name: str, pad: Mapping[str, Any]) -> Any:
    """The pad value for a field, or else for the nearest field that it is nested in."""
    return next((pad[key] for key in (name, *reversed(parents_of(name))) if key in pad), None)


def _concatenated_rows(column: ColumnRead) -> torch.Tensor:
    """A column's numbers as one tensor: dense rows stacked, or ragged ones joined on their axis."""
    flat, field = _flat(column), column.field
    if field.kind == "dense":
        shape = len(column.sizes), *field.shape
        return flat if flat.shape == shape else flat.view(shape)
    if len(field.shape) == 1:
        return flat
    values = flat.view(sum(column.sizes), *(size for size in field.shape if size >= 0))
    return values.movedim(0, field.axis) if field.axis else values


def pad_filler(value: Any, dtype: str) -> torch.Tensor:
    """A pad value as a tensor. The error's message is to follow the name of the field."""
    number = as_numbers([value])
    rounded = None if number is None else round_to(number, dtype, [value])
    if rounded is None:
        raise ConfigError(f"is {dtype}, so it cannot be padded with {value!r}")
    return torch.as_tensor(rounded, device="cpu")


def _padded(values: torch.Tensor, sizes: list[int], field: Field, value: Any) -> torch.Tensor:
    shape = [len(sizes), *(max(sizes) if size < 0 else size for size in field.shape)]
    padded = pad_filler(value, field.dtype).expand(shape)
    padded = padded.clone(memory_format=torch.contiguous_format)
    rows = values.split_with_sizes(sizes, field.axis)
    for target, row in zip(padded, rows, strict=True):
        target.narrow(field.axis, 0, row.shape[field.axis]).copy_(row)
    return padded
