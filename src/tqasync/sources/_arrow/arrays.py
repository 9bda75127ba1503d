"""Operations on Arrow arrays that work for every layout, and never import pandas.

Arrow's own `to_numpy` and `array` import pandas, which takes longer than many batches do.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from tqasync.sources._indexing import Indices, is_range

_DTYPES = {
    pa.type_for_alias(name).id: name
    for name in (
        "bool",
        *(f"float{bits}" for bits in (16, 32, 64)),
        *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    )
}
_WITH_OFFSETS = (pa.ListType, pa.LargeListType, pa.MapType)
_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


def is_list(kind: Any) -> bool:
    return isinstance(kind, _LISTS)


def dtype_of(kind: Any) -> str | None:
    """NumPy's name for an Arrow type of numbers, or None for any other type."""
    return _DTYPES.get(kind.id)


def unwrap(array: Any) -> Any:
    """The array in one piece, without its extension type, dictionary or run-end encoding."""
    if isinstance(array, pa.ChunkedArray):
        return unwrap(array.chunk(0) if array.num_chunks == 1 else pa.concat_arrays(array.chunks))
    if isinstance(array, pa.ExtensionArray):
        return unwrap(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return unwrap(_take(array.dictionary, array.indices))
    if isinstance(array, pa.RunEndEncodedArray):
        positions = np.arange(array.offset, array.offset + len(array))
        runs = numbers_of(array.run_ends, "int64").searchsorted(positions, "right")
        return unwrap(_take(array.values, int64_array(runs)))
    return array


def chunks_of(array: Any) -> list[Any]:
    """The unwrapped chunks of an array, of which there is at least one."""
    is_chunked = isinstance(array, pa.ChunkedArray) and array.num_chunks
    return list(map(unwrap, array.chunks if is_chunked else [array]))


def flatten(lists: Any) -> Any:
    """The items of all lists that are not null, as one array."""
    if isinstance(lists.type, _WITH_OFFSETS) and len(lists) and not lists.null_count:
        start, stop = _view(lists.offsets)[:: len(lists)].tolist()
        return lists.values.slice(start, stop - start)
    # Arrow cannot make an empty array of a type that holds an extension type.
    has_items = len(lists) and pc.sum(pc.list_value_length(lists)).as_py()
    return lists.flatten() if has_items else lists.values.slice(0, 0)


def has_nulls(array: Any) -> bool:
    """Whether the array has a null, at any depth of its lists and structs."""
    array = unwrap(array)
    if array.null_count:
        return True
    if types.is_struct(array.type):
        return any(map(has_nulls, array.flatten()))
    return is_list(array.type) and has_nulls(flatten(array))


def numbers_of(array: Any, dtype: str) -> NDArray[Any]:
    """A copy of an array of numbers that has no nulls. Chunks are joined by that one copy."""
    parts = [_view(chunk) for chunk in chunks_of(array) if len(chunk)]
    return np.concatenate(parts, dtype=dtype, casting="unsafe") if parts else np.empty(0, dtype)


def offsets_of(lists: Any) -> Indices:
    """Where each list or map starts among the items of all, and where the last one ends."""
    if isinstance(lists.type, _WITH_OFFSETS) and len(lists):
        offsets = _view(lists.offsets).astype(np.int64)
        offsets -= offsets[0]
        return offsets
    return np.append(0, numbers_of(pc.list_value_length(lists), "int64").cumsum())


def select(batch: Any, rows: Indices) -> Any:
    """These rows of a record batch, of which there is at least one."""
    if is_range(rows):
        return batch.slice(rows[0], len(rows))
    indices = int64_array(rows)
    try:
        return batch.take(indices)
    except pa.ArrowNotImplementedError:
        columns = [_take(column, indices) for column in batch.columns]
        return pa.RecordBatch.from_arrays(columns, schema=batch.schema)


def int64_array(values: Indices) -> Any:
    data = pa.py_buffer(values.astype(np.int64))
    return pa.Array.from_buffers(pa.int64(), len(values), [None, data])


def _view(array: Any) -> NDArray[Any]:
    """An array's numbers in place. Booleans are stored as bits, and so come as a copy."""
    data, first, stored = array.buffers()[1], array.offset, np.dtype(dtype_of(array.type))
    if stored.kind == "b":
        bits = np.frombuffer(data, np.uint8)[first // 8 : (first + len(array) + 7) // 8]
        return np.unpackbits(bits, bitorder="little")[first % 8 :][: len(array)]
    return np.frombuffer(data, stored, len(array), first * stored.itemsize)


def _take(array: Any, indices: Any) -> Any:
    try:
        return array.take(indices)
    except pa.ArrowNotImplementedError:  # for string views and run-end encoding, at any depth
        null = pa.nulls(1, array.type)
        rows = [null if row is None else array.slice(row, 1) for row in indices.to_pylist()]
        return pa.concat_arrays(rows or [null.slice(0, 0)])
