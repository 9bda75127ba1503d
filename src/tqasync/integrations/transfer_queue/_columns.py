"""Fields whose dtype, shape and kind may differ from row to row, in a queue that fixes all three.

Each field becomes two of the queue's: its values as ragged bytes, and beside each its *form*, a few
integers that say how to read them. A put replaces both at once, whatever the row held before.
"""

import logging
import struct
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, Self, TypeAlias
from zlib import crc32

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import NonTensorData, NonTensorStack, is_non_tensor

from tqasync._codec.columns import RaggedColumn
from tqasync._codec.jagged import jagged_from
from tqasync._codec.tensors import bytes_of
from tqasync.integrations.transfer_queue import _objects as objects

logger = logging.getLogger("tqasync.integrations.transfer_queue.columns")

Forms: TypeAlias = NDArray[np.int64]

# A form: the dtype's code or 0 for an object, whether it was put nested, the rank, and the shape.
_DTYPE, _NESTED, _RANK, _SHAPE = range(4)
_MAX_RANK = 5  # a tensor with more axes is kept as an object
_WIDTH = _SHAPE + _MAX_RANK
_FORM = struct.Struct(f"={_WIDTH}q")
_OBJECT = bytes(_FORM.size)

_VALUES, _FORMS = "values:", "form:"
STORED = "stored"
"""A field of every row that holds any data, by which `total_storage_size` counts."""


def values_name(field: str) -> str:
    return _VALUES + field


def form_name(field: str) -> str:
    return _FORMS + field


def fields_among(names: Iterable[Any]) -> list[str]:
    """The fields that these of the queue's stand for."""
    return [name.removeprefix(_FORMS) for name in names if name.startswith(_FORMS)]


@dataclass(slots=True)
class Column:
    """One field of a put. Its buffers, which may be the caller's memory, hold rows end to end."""

    buffers: list[bytes | bytearray | memoryview]
    sizes: list[int]
    forms: bytes

    @classmethod
    def of(cls, column: Any) -> Self:
        if type(column) is torch.Tensor and not column.is_nested:
            rows, *shape = column.shape
            if rows and len(shape) <= _MAX_RANK and column.layout == torch.strided:
                data = bytes_of(column)
                return cls([data], [len(data) // rows] * rows, _form(column.dtype, shape) * rows)
        elif isinstance(column, torch.Tensor) and _lies_end_to_end(column):
            return cls._of_jagged(column)
        return cls.of_rows(rows_of(column), nested=getattr(column, "is_nested", False) is True)

    @classmethod
    def of_rows(cls, rows: Iterable[Any], *, nested: bool = False) -> Self:
        packed = [_pack(row, nested) for row in rows]
        buffers = [data for data, _ in packed]
        return cls(buffers, list(map(len, buffers)), b"".join([form for _, form in packed]))

    @classmethod
    def of_row(cls, row: Any) -> Self:
        data, form = _pack(row, False)
        return cls([data], [len(data)], form)

    @classmethod
    def _of_jagged(cls, jagged: Any) -> Self:
        offsets = jagged.offsets().tolist()
        values = jagged.values()[offsets[0] : offsets[-1]]
        lengths, rest = [stop - start for start, stop in pairwise(offsets)], values.shape[1:]
        step = rest.numel() * values.dtype.itemsize
        forms = b"".join([_form(values.dtype, (length, *rest), True) for length in lengths])
        return cls([bytes_of(values)], [length * step for length in lengths], forms)

    @classmethod
    def join(cls, columns: Sequence[Self]) -> Self:
        """A copy, with the rows of all."""
        return cls(
            [bytearray().join([buffer for column in columns for buffer in column.buffers])],
            [size for column in columns for size in column.sizes],
            b"".join([column.forms for column in columns]),
        )

    def take(self, rows: Sequence[int]) -> Self:
        data, bounds, width = self._data(), [0, *accumulate(self.sizes)], _FORM.size
        return type(self)(
            [data[bounds[row] : bounds[row + 1]] for row in rows],
            [self.sizes[row] for row in rows],
            b"".join([self.forms[row * width : (row + 1) * width] for row in rows]),
        )

    def native(self, field: str) -> dict[str, Any]:
        values = RaggedColumn(np.frombuffer(self._data(), np.uint8), np.cumsum([0, *self.sizes]))
        forms = np.frombuffer(self.forms, np.int64).reshape(-1, _WIDTH)
        return {values_name(field): values, form_name(field): forms}

    def _data(self) -> memoryview:
        buffers = self.buffers
        return memoryview(buffers[0] if len(buffers) == 1 else bytearray().join(buffers))


def native_table(columns: Mapping[str, Column]) -> dict[str, Any] | None:
    table: dict[str, Any] = {}
    for field, column in columns.items():
        table |= column.native(field)
    return table | {STORED: np.empty((len(column.sizes), 0), np.uint8)} if table else None


def rows_of(column: Any) -> list[Any]:
    if is_non_tensor(column):
        return list(column.tolist())
    return list(column.unbind(0) if hasattr(column, "unbind") else column)


def schema_of(forms: Forms) -> dict[str, Any]:
    """What a `BatchMeta` says of a field. As in TransferQueue, a scalar has the shape [1]."""
    tensors = forms[forms[:, _DTYPE] != 0]
    if not len(tensors):
        return {"dtype": None, "shape": None, "is_nested": False, "is_non_tensor": True}
    first = tensors[0].tolist()
    nested = bool(tensors[:, _NESTED].any() or (tensors[:, _RANK:] != first[_RANK:]).any())
    schema: dict[str, Any] = {
        "dtype": _dtypes()[first[_DTYPE]],
        "shape": None if nested else _shape(first) or [1],
        "is_nested": nested,
        "is_non_tensor": False,
    }
    if nested:
        shapes = [_shape(form) or [1] if form[_DTYPE] else None for form in forms.tolist()]
        schema["per_sample_shapes"] = shapes
    return schema


def read_column(field: str, values: Any, forms: Forms, offsets: dict[bytes, torch.Tensor]) -> Any:
    """A field of a batch. Jagged ones of equal lengths share `offsets`, so they combine."""
    first = forms[0].tolist()
    alike = forms == first
    alike[:, [_NESTED, _SHAPE]] = True
    if not (first[_DTYPE] and alike.all()):
        return stack(field, read_rows(values, forms))
    flat = values.values().view(_dtypes()[first[_DTYPE]])
    if not first[_RANK]:
        return flat
    lengths = forms[:, _SHAPE]
    if (key := lengths.tobytes()) not in offsets:
        offsets[key] = torch.from_numpy(np.concatenate([[0], lengths.cumsum()]))
    rows = flat.view(int(lengths.sum()), *_shape(first)[1:])
    return jagged_from(rows, offsets[key], 1, int(lengths.min()), int(lengths.max()))


def read_rows(values: Any, forms: Forms) -> list[Any]:
    flat, spans = values.values(), pairwise(values.offsets().tolist())
    data = bytes_of(flat)
    return [
        # The clone aligns it.
        flat[start:stop].clone().view(_dtypes()[form[_DTYPE]]).view(_shape(form))
        if form[_DTYPE]
        else objects.decode(data[start:stop])
        for (start, stop), form in zip(spans, forms.tolist(), strict=True)
    ]


def stack(field: str, rows: list[Any]) -> Any:
    """Scalars are dense, and other tensors jagged, or else nested. The rest is a stack."""
    if all(isinstance(row, torch.Tensor) for row in rows):
        batch = _as_tensor(rows)
        if batch is not None:
            if any(not torch.can_cast(row.dtype, batch.dtype) for row in rows):
                logger.warning(
                    "rows of field %r differ in dtype, and lose precision as %s", field, batch.dtype
                )
            return batch
    return NonTensorStack(*[NonTensorData(data=row) for row in rows])


def _as_tensor(rows: list[torch.Tensor]) -> torch.Tensor | None:
    if not any(row.ndim for row in rows):
        return torch.stack(rows)
    for layout in (torch.jagged, torch.strided):
        with suppress(RuntimeError, TypeError):
            return torch.nested.as_nested_tensor(rows, layout=layout)
    return None


def _pack(row: Any, nested: bool) -> tuple[bytes | bytearray | memoryview, bytes]:
    """A value's bytes, and its form."""
    flat = isinstance(row, torch.Tensor) and row.layout == torch.strided and not row.is_nested
    if flat and len(shape := row.shape) <= _MAX_RANK:
        return bytes_of(row), _form(row.dtype, shape, nested)
    return objects.encode(row), _OBJECT


def _lies_end_to_end(column: Any) -> bool:
    if column.layout != torch.jagged or column.lengths() is not None:
        return False
    return not isinstance(column.shape[1], int) and column.ndim <= _MAX_RANK + 1


def _form(dtype: torch.dtype, shape: Sequence[int], nested: bool = False) -> bytes:
    return _FORM.pack(_code(dtype), nested, len(shape), *shape, *[0] * (_MAX_RANK - len(shape)))


def _shape(form: list[int]) -> list[int]:
    return form[_SHAPE : _SHAPE + form[_RANK]]


@cache
def _code(dtype: torch.dtype) -> int:
    """Made from the name, so that it means the same to every release of torch."""
    return crc32(str(dtype).encode()) + 1


@cache
def _dtypes() -> dict[int, torch.dtype]:
    return {_code(it): it for it in vars(torch).values() if isinstance(it, torch.dtype)}
