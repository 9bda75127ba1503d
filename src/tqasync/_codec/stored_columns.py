"""Holds rows by column, with their values as storage has them, and decodes batches from those."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict

from tqasync._codec.column_encoder import item_bytes
from tqasync._codec.decode import ColumnRead, converted_rows, decode
from tqasync._codec.jagged import JaggedBuilder
from tqasync._codec.objects import ObjectCodec
from tqasync._codec.tensors import bytes_of, flat_tensor, without_inference_mode
from tqasync._schema import Field
from tqasync._wire import CELL_WORDS, SIZE


class StoredColumn(NamedTuple):
    """One field of some rows: their values end to end, and their sizes, as in cells."""

    field: Field
    sizes: list[int]
    data: torch.Tensor  # of bytes, which a loader's worker thus sends without pickling them

    @classmethod
    def of(cls, field: Field, sizes: list[int], pieces: Iterable[Any]) -> Self:
        """Join some buffers of bytes in new memory."""
        memory = np.empty(sum(sizes) * item_bytes(field), np.uint8)
        if memory.size:
            arrays = [np.frombuffer(piece, np.uint8) for piece in pieces]
            np.concatenate(arrays, out=memory)
        return cls(field, sizes, flat_tensor(memory.data, torch.uint8))

    @classmethod
    def joined(cls, columns: Sequence[Self]) -> Self:
        """The rows of several columns of one type."""
        if len(columns) == 1:
            return columns[0]
        sizes = list(chain.from_iterable(column.sizes for column in columns))
        return cls.of(columns[0].field, sizes, [column.array for column in columns])

    @property
    def array(self) -> NDArray[np.uint8]:
        return self.data.numpy()

    @property
    def bounds(self) -> NDArray[np.int64]:
        """The offset in bytes at which each value starts, and the end of the last."""
        return np.cumsum([0, *self.sizes], dtype=np.int64) * item_bytes(self.field)

    def values(self) -> list[NDArray[np.uint8]]:
        """The bytes of each value."""
        return np.split(self.array, self.bounds[1:-1])


StoredColumns: TypeAlias = dict[str, StoredColumn]


def columns_of(reads: Sequence[ColumnRead]) -> StoredColumns:
    """One column for each field of some filled reads, whose memory it takes over if it can."""
    columns: StoredColumns = {}
    scattered: dict[int, tuple[int, list[memoryview]]] = {}  # of a field that is read in parts
    rows = sum([len(read.sizes) for read in reads if read.name == reads[0].name])
    for read in reads:
        if not read.part:
            data = flat_tensor(read.memory, torch.uint8)
            columns[read.name] = StoredColumn(read.field, read.sizes, data)
            continue
        scattered.update(zip(read.part.rows, _values_of_part(read), strict=True))
        if len(scattered) == rows:
            sizes, values = zip(*map(scattered.pop, range(rows)), strict=True)
            columns[read.name] = StoredColumn.of(read.part.field, list(sizes), chain(*values))
    return columns


def _values_of_part(read: ColumnRead) -> list[tuple[int, list[memoryview]]]:
    """The size and the bytes of each row of a partial read, in the type that its field has now."""
    assert read.part is not None
    field = read.part.field
    if read.field == field and read.part.is_stored:
        return [(size, [value]) for size, value in zip(read.sizes, read.values(), strict=True)]
    objects = ObjectCodec(allow_pickle=False)  # only numbers and None are left to encode
    rows = converted_rows(read, objects)
    if field.kind == "object":
        return [(sum(map(len, value)), value) for value in map(objects.encode, rows)]
    if field.kind == "dense":
        return [(1, [bytes_of(row)]) for row in rows]
    return [(row.shape[field.axis], [bytes_of(row.movedim(field.axis, 0))]) for row in rows]


class BatchDecoder:
    """Decodes any rows of some columns into a batch with memory of its own, as a stream would."""

    def __init__(self, columns: StoredColumns, objects: ObjectCodec) -> None:
        self._columns = columns
        self._values = {name: column.values() for name, column in columns.items()}
        self._objects = objects

    def decode(self, rows: Sequence[int], pad: Mapping[str, Any]) -> TensorDict:
        reads = []
        for name, (field, all_sizes, _) in self._columns.items():
            sizes, values = [all_sizes[row] for row in rows], self._values[name]
            cells = np.zeros((len(rows), CELL_WORDS), np.uint32)
            cells[:, SIZE] = sizes
            read = ColumnRead(name, field, cells.reshape(-1).data, CELL_WORDS, {0: ""})
            read.memory = StoredColumn.of(field, sizes, [values[row] for row in rows]).array.data
            reads.append(read)
        with without_inference_mode():
            return decode(reads, len(rows), self._objects, JaggedBuilder(), pad)
