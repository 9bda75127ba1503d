"""Encodes TransferQueue's keys, tags and fields for the queue, and decodes them for a read.

TransferQueue lets dtype, shape and kind differ from row to row, while the queue fixes all three.
So each field becomes two *native* fields of the queue: its values as ragged bytes, and for each
value a *header*, a few integers that say how to read it. A put replaces both at once, whatever
the row held before.
"""

import logging
import pickle
import struct
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, Self, TypeAlias
from zlib import crc32

import cloudpickle
import numpy as np
import torch
from msgspec import MsgspecError, msgpack
from numpy.typing import NDArray
from tensordict import NonTensorData, NonTensorStack, is_non_tensor

import tqasync
from tqasync._codec.columns import OptionalColumn, PartialTable, RaggedColumn
from tqasync._codec.inputs import non_tensor_rows
from tqasync._codec.numbers import cast, wider_dtypes
from tqasync._codec.tensors import bytes_of, name_of
from tqasync._codec.torch_private import JaggedOffsets
from tqasync.integrations.transfer_queue.metadata import SHAPES, describe_field, top_level_columns

logger = logging.getLogger("tqasync.integrations.transfer_queue.columns")

Parser: TypeAlias = Callable[[Any], Any]
Headers: TypeAlias = NDArray[np.int64]

# A header: the dtype's code (0 for an object), whether the value was put nested, ndim, the shape.
_DTYPE, _NESTED, _NDIM, _SHAPE = range(4)
_MAX_NDIM = 5  # a tensor with more axes is kept as an object
_WIDTH = _SHAPE + _MAX_NDIM
_HEADER = struct.Struct(f"={_WIDTH}q")
_OBJECT_HEADER = bytes(_HEADER.size)

_VALUES, _HEADERS = "values:", "form:"  # prefixes of native fields, which checkpoints store
STORED = "stored"
"""The native field that marks each row with data, so that `total_storage_size` can count them."""

# Every row has a *native* key in the queue. One with this prefix differs from the user's key:
# either the user gave none, or the queue would refuse the user's.
SPECIAL_PREFIX = "\0"
_ESCAPED = "\0key:"

_PICKLE = 1
_ENCODE_ERRORS = (TypeError, ValueError, OverflowError, RecursionError, MsgspecError)

# A queue's tags are plain values under string names, and can be set but not removed. Any other tag
# travels as bytes with a prefix, in a flagged row, so that ordinary rows need no second look.
_FLAG = "\0wrapped"
_WRAPPED = b"\0tag:"
_REMOVED = b"\0removed"
_PLAIN = (int, float, bool, str, type(None))


# Keys


def native_key(key: str) -> str:
    """The queue's key for a user's key."""
    return key if key and key[0] != SPECIAL_PREFIX else _ESCAPED + key


def anonymous_key(serial: str) -> str:
    """The queue's key for a row that the user gave no key."""
    return f"{SPECIAL_PREFIX}row:{serial}"


def user_key(key: str | None) -> str | None:
    """The user's key for a key of the queue, or None if the row is anonymous."""
    if key is None or key[0] != SPECIAL_PREFIX:
        return key
    return key.removeprefix(_ESCAPED) if key.startswith(_ESCAPED) else None


def native_keys(rows: tqasync.BatchMeta) -> list[str]:
    return [key for key in rows.keys if key is not None]


# Tags and other Python values


def _encode_object(value: Any) -> bytes:
    """Encode a Python value with exactly the conversions that TransferQueue makes.

    TransferQueue sends MessagePack, so a tuple or a set comes back as a list and a dataclass as a
    dict, and pickles the rest. Programs written for it expect that.
    """
    try:
        return msgpack.encode(value, enc_hook=_pickle_ext)
    except _ENCODE_ERRORS:
        return msgpack.encode(_pickle_ext(value))


def _decode_object(data: bytes | memoryview) -> Any:
    return msgpack.decode(data, ext_hook=lambda code, content: pickle.loads(content))


def encode_tag(tag: Mapping[Any, Any] | None, removed: Iterable[Any] = ()) -> dict[str, Any]:
    """Convert a row's tags to tags of the queue, which also mark the `removed` names as gone."""
    native: dict[str, Any] = {_tag_name(name): _REMOVED for name in removed}
    wrapped = bool(native)
    for name, value in (tag or {}).items():
        if _tag_name(name) is name and _is_plain(value):
            native[name] = value
        else:
            native[_tag_name(name)] = _WRAPPED + _encode_object({name: value})
            wrapped = True
    return native | {_FLAG: True} if wrapped else native


def user_tags(tags: Iterable[dict[str, Any]]) -> list[dict[Any, Any]]:
    """Convert each row's tags back from the queue's."""
    return [_unwrap_tag(tag) if _FLAG in tag else tag for tag in tags]


def _unwrap_tag(native: dict[str, Any]) -> dict[Any, Any]:
    tag = {}
    for name, value in native.items():
        if type(value) is bytes and value.startswith(_WRAPPED):
            tag.update(_decode_object(value[len(_WRAPPED) :]))
        elif name != _FLAG and value != _REMOVED:
            tag[name] = value
    return tag


def _tag_name(name: Any) -> str:
    return name if type(name) is str and not name.startswith("\0") else f"\0{name!r}"


def _is_plain(value: Any) -> bool:
    """Whether the queue can store a value unwrapped, so that other readers can filter by it."""
    kind = type(value)
    if kind is list or kind is tuple:
        return all(type(item) in _PLAIN and _is_plain(item) for item in value)
    return -(2**63) <= value < 2**64 if kind is int else kind in _PLAIN


def _pickle_ext(value: Any) -> msgpack.Ext:
    if type(value) is torch.Tensor:
        # A view would take its whole storage along, and a device might not be the reader's.
        value = value.detach().to("cpu", copy=True)
    return msgpack.Ext(_PICKLE, cloudpickle.dumps(value))


# Fields


def values_name(field: str) -> str:
    return _VALUES + field


def header_name(field: str) -> str:
    return _HEADERS + field


def fields_among(names: Iterable[Any]) -> list[str]:
    """The user's fields that these native field names stand for."""
    return [name.removeprefix(_HEADERS) for name in names if name.startswith(_HEADERS)]


@dataclass(slots=True)
class Column:
    """One encoded field of a put. Its buffers may be the caller's memory.

    The buffers hold the rows end to end, and `sizes` has each row's length in bytes.
    """

    buffers: list[bytes | bytearray | memoryview]
    sizes: list[int]
    headers: bytes
    absent: Collection[int] = ()
    """The rows that lack the field. They are None, unless the queue has a value for them."""

    @classmethod
    def of(cls, column: Any) -> Self:
        """Encode a tensor, a nested tensor or a sequence of rows, without a copy if possible."""
        if type(column) is torch.Tensor and not column.is_nested:
            rows, *shape = column.shape
            if rows and len(shape) <= _MAX_NDIM and column.layout == torch.strided:
                data = bytes_of(column)
                return cls([data], [len(data) // rows] * rows, _header(column.dtype, shape) * rows)
        elif isinstance(column, torch.Tensor) and _is_contiguous_jagged(column):
            return cls._of_jagged(column)
        nested = getattr(column, "is_nested", False) is True
        packed = [_pack_value(row, nested) for row in rows_of(column)]
        buffers = [data for data, _ in packed]
        return cls(buffers, list(map(len, buffers)), b"".join([header for _, header in packed]))

    @classmethod
    def of_row(cls, row: Any) -> Self:
        data, header = _pack_value(row, nested=False)
        return cls([data], [len(data)], header)

    @classmethod
    def _of_jagged(cls, jagged: Any) -> Self:
        offsets = jagged.offsets().tolist()
        values = jagged.values()[offsets[0] : offsets[-1]]
        lengths, rest = [stop - start for start, stop in pairwise(offsets)], values.shape[1:]
        itemsize = rest.numel() * values.dtype.itemsize
        headers = b"".join([_header(values.dtype, (length, *rest), True) for length in lengths])
        return cls([bytes_of(values)], [length * itemsize for length in lengths], headers)

    @classmethod
    def join(cls, columns: Sequence[Self]) -> Self:
        """Concatenate columns into a new buffer."""
        absent, start = [], 0
        for column in columns:
            if column.absent:
                absent += [start + row for row in column.absent]
            start += len(column.sizes)
        return cls(
            [bytearray().join([buffer for column in columns for buffer in column.buffers])],
            [size for column in columns for size in column.sizes],
            b"".join([column.headers for column in columns]),
            set(absent),
        )

    def take(self, rows: Sequence[int]) -> Self:
        """Select rows by position."""
        data, bounds, width = self.data(), [0, *accumulate(self.sizes)], _HEADER.size
        return type(self)(
            [data[bounds[row] : bounds[row + 1]] for row in rows],
            [self.sizes[row] for row in rows],
            b"".join([self.headers[row * width : (row + 1) * width] for row in rows]),
            {index for index, row in enumerate(rows) if row in self.absent},
        )

    def data(self) -> memoryview:
        """The rows' bytes in one buffer."""
        buffers = self.buffers
        return memoryview(buffers[0] if len(buffers) == 1 else bytearray().join(buffers))


def pack(data: Any, rows: int, parser: Parser | None) -> dict[str, Column]:
    """Encode each field of a TensorDict or dict, after the user's `data_parser` if any."""
    columns = {
        field: non_tensor_rows(field, column) if is_non_tensor(column) else column
        for field, column in top_level_columns(data).items()
    }
    absent = {field: each.absent for field, each in columns.items() if type(each) is OptionalColumn}
    if parser is not None:
        columns = _run_parser(columns, parser)
    packed = {_checked_name(field): Column.of(column) for field, column in columns.items()}
    for field, column in packed.items():
        if len(column.sizes) != rows:
            kind = ValueError if parser is None else RuntimeError
            raise kind(f"field {field!r} has {len(column.sizes)} values for {rows} rows")
    for field, lacking in absent.items():  # for which the parser may have made values
        values = rows_of(columns[field])
        packed[field].absent = {row for row in lacking if values[row] is None}
    return packed


def pack_row(row: Mapping[str, Any], parser: Parser | None) -> dict[str, Column]:
    """Encode the fields of a single row, as `pack` does for a batch."""
    values = {key: cell.data if type(cell) is NonTensorData else cell for key, cell in row.items()}
    for field, value in values.items():
        if isinstance(value, torch.Tensor) and value.is_nested:
            raise ValueError(f"field {field!r} is a nested tensor: put batches with kv_batch_put")
    if parser is None:
        return {_checked_name(field): Column.of_row(value) for field, value in values.items()}
    batch = {key: cell[None] if torch.is_tensor(cell) else [cell] for key, cell in values.items()}
    return pack(batch, 1, parser)


def _checked_name(field: Any) -> str:
    if not isinstance(field, str):
        raise TypeError(f"a field's name must be a string, not {field!r}")
    return field


def _run_parser(columns: dict[str, Any], parser: Parser) -> dict[str, Any]:
    # A parser may work in place, and the data is still the caller's.
    copies = {field: _copy_column(column) for field, column in columns.items()}
    try:
        parsed = parser(copies)
    except Exception as error:
        raise RuntimeError(f"data_parser failed: {type(error).__name__}: {error}") from error
    if not isinstance(parsed, dict) or parsed.keys() != columns.keys():
        raise RuntimeError(f"data_parser must return a dict with the fields {list(columns)}")
    return parsed


def _copy_column(column: Any) -> Any:
    if isinstance(column, torch.Tensor) and not column.is_nested:
        return column.detach().clone()
    rows = rows_of(column)
    return [row.detach().clone() if torch.is_tensor(row) else deepcopy(row) for row in rows]


def native_table(columns: Mapping[str, Column]) -> dict[str, Any] | None:
    """The data to give the queue for these columns, or None if there are no columns."""
    table: dict[str, Any] = {}
    absent: dict[str, list[int]] = {}
    for field, column in columns.items():
        data, offsets = np.frombuffer(column.data(), np.uint8), np.cumsum([0, *column.sizes])
        table[values_name(field)] = RaggedColumn(data, offsets)
        table[header_name(field)] = np.frombuffer(column.headers, np.int64).reshape(-1, _WIDTH)
        if column.absent:
            absent[values_name(field)] = absent[header_name(field)] = sorted(column.absent)
    if not table:
        return None
    table[STORED] = np.empty((len(column.sizes), 0), np.uint8)
    return PartialTable(table, absent) if absent else table


def rows_of(column: Any) -> list[Any]:
    if is_non_tensor(column):
        return list(column.tolist())
    return list(column.unbind(0) if hasattr(column, "unbind") else column)


def schema_of(headers: Headers) -> dict[str, Any]:
    """Describe a field for a `BatchMeta`. As in TransferQueue, a scalar has the shape [1]."""
    tensors = headers[headers[:, _DTYPE] != 0]
    if not len(tensors):
        return describe_field(non_tensor=True)
    first = tensors[0].tolist()
    nested = bool(tensors[:, _NESTED].any() or (tensors[:, _NDIM:] != first[_NDIM:]).any())
    dtype = _dtypes()[first[_DTYPE]]
    if not nested:
        return describe_field(dtype, _shape(first) or [1])
    shapes = [_shape(header) or [1] if header[_DTYPE] else None for header in headers.tolist()]
    return describe_field(dtype, nested=True) | {SHAPES: shapes}


def read_column(
    field: str, values: Any, headers: Headers, offsets: dict[bytes, JaggedOffsets]
) -> Any:
    """Decode one field of a batch.

    Jagged fields of equal lengths share a tensor from `offsets`, so that torch can combine them.
    """
    first = headers[0].tolist()
    matches = headers == first
    matches[:, [_NESTED, _SHAPE]] = True
    if not (first[_DTYPE] and matches.all()):
        return stack(field, read_rows(values, headers))
    flat = values.values().view(_dtypes()[first[_DTYPE]])
    if not first[_NDIM]:
        return flat
    lengths = headers[:, _SHAPE]
    if (key := lengths.tobytes()) not in offsets:
        bounds = torch.from_numpy(np.concatenate([[0], lengths.cumsum()]))
        offsets[key] = JaggedOffsets(bounds, int(lengths.min()), int(lengths.max()))
    return offsets[key].jagged(flat.view(int(lengths.sum()), *_shape(first)[1:]), 1)


def read_rows(values: Any, headers: Headers) -> list[Any]:
    """Decode one field into a list with a value for each row."""
    flat, spans = values.values(), pairwise(values.offsets().tolist())
    data = bytes_of(flat)
    return [
        # The clone aligns the bytes for their dtype.
        flat[start:stop].clone().view(_dtypes()[header[_DTYPE]]).view(_shape(header))
        if header[_DTYPE]
        else _decode_object(data[start:stop])
        for (start, stop), header in zip(spans, headers.tolist(), strict=True)
    ]


def stack(field: str, rows: list[Any]) -> Any:
    """Combine rows into a batch's column.

    Scalars become a dense tensor, and other tensors a jagged one, or failing that a strided nested
    one. Anything else becomes a `NonTensorStack`, as do tensors whose values no one dtype holds.
    """
    if all(isinstance(row, torch.Tensor) for row in rows):
        batch = _as_tensor(rows)
        if batch is not None and not _has_values_of(batch, rows):
            batch = _widened(rows)
            kind = "objects" if batch is None else batch.dtype
            logger.warning("rows of field %r differ in dtype, so they come as %s", field, kind)
        if batch is not None:
            return batch
    return NonTensorStack(*[NonTensorData(data=row) for row in rows])


def _has_values_of(batch: torch.Tensor, rows: list[torch.Tensor]) -> bool:
    """Whether torch has combined rows, which may differ in dtype, without changing a value."""
    if all(row.dtype == batch.dtype for row in rows):
        return True
    expected = _cast_all(rows, name_of(batch.dtype)) or []
    return list(map(bytes_of, expected)) == list(map(bytes_of, batch.unbind()))


def _widened(rows: list[torch.Tensor]) -> torch.Tensor | None:
    """Combine tensors in the narrowest of the usual dtypes that changes none of their values."""
    for dtype in wider_dtypes(*{name_of(row.dtype) for row in rows if row.numel()}):
        if converted := _cast_all(rows, dtype):
            return _as_tensor(converted)
    return None


def _cast_all(rows: list[torch.Tensor], dtype: str) -> list[torch.Tensor] | None:
    """The tensors in this dtype, or None if that would change a value."""
    converted = [cast(row, dtype) for row in rows]
    return None if any(row is None for row in converted) else list(map(torch.as_tensor, converted))


def _as_tensor(rows: list[torch.Tensor]) -> torch.Tensor | None:
    if not any(row.ndim for row in rows):
        return torch.stack(rows)
    for layout in (torch.jagged, torch.strided):
        with suppress(RuntimeError, TypeError):
            return torch.nested.as_nested_tensor(rows, layout=layout)
    return None


def _pack_value(row: Any, nested: bool) -> tuple[bytes | bytearray | memoryview, bytes]:
    """Encode a value as its bytes and its header."""
    flat = isinstance(row, torch.Tensor) and row.layout == torch.strided and not row.is_nested
    if flat and len(shape := row.shape) <= _MAX_NDIM:
        return bytes_of(row), _header(row.dtype, shape, nested)
    return _encode_object(row), _OBJECT_HEADER


def _is_contiguous_jagged(column: Any) -> bool:
    if column.layout != torch.jagged or column.lengths() is not None:
        return False
    return not isinstance(column.shape[1], int) and column.ndim <= _MAX_NDIM + 1


def _header(dtype: torch.dtype, shape: Sequence[int], nested: bool = False) -> bytes:
    return _HEADER.pack(_code(dtype), nested, len(shape), *shape, *[0] * (_MAX_NDIM - len(shape)))


def _shape(header: list[int]) -> list[int]:
    return header[_SHAPE : _SHAPE + header[_NDIM]]


@cache
def _code(dtype: torch.dtype) -> int:
    """A number for a dtype, made from its name so that every release of torch agrees on it."""
    return crc32(str(dtype).encode()) + 1


@cache
def _dtypes() -> dict[int, torch.dtype]:
    return {_code(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
