"""Converts a shard's batches to the forms that Ray Data's iterators yield. It needs no Ray."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
import torch
from tensordict import TensorDictBase

from tqasync.errors import ConfigError, SchemaError
from tqasync.meta import BatchMeta

T = TypeVar("T")

Dtypes: TypeAlias = torch.dtype | Mapping[str, torch.dtype] | None

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


class Reiterable(Generic[T]):
    """An iterable that makes a new iterator each time, and so a new pass."""

    def __init__(self, iterate: Callable[[], Iterator[T]], length: int | str) -> None:
        """`length` is that of a pass, or else the reason why it is not known."""
        self._iterate, self._length = iterate, length

    def __iter__(self) -> Iterator[T]:
        return self._iterate()

    def __len__(self) -> int:
        if isinstance(self._length, str):
            raise TypeError(f"this iterable of a shard has no len(): {self._length}")
        return self._length

    def __bool__(self) -> bool:
        return True


def to_tensors(batch: TensorDictBase, dtypes: Dtypes) -> dict[str, Any]:
    """A dict with a dense tensor for each field of numbers, and a list for any other."""
    if isinstance(dtypes, Mapping) and (unknown := dtypes.keys() - set(batch.keys())):
        raise ConfigError(f"dtypes names {min(unknown)!r}, but the fields are {list(batch.keys())}")
    tensors: dict[str, Any] = {}
    for name, column in _columns(batch).items():
        dtype = dtypes.get(name) if isinstance(dtypes, Mapping) else dtypes
        if isinstance(column, torch.Tensor):
            if (dense := _dense(column)) is None:
                raise SchemaError(
                    f"the rows of field {name!r} differ in length, so they make no tensor: "
                    "pad them in a `collate_fn` or in the transform, or give the shard `pad`"
                )
            tensors[name] = dense.to(dtype=dtype)
        elif isinstance(column, TensorDictBase):
            tensors[name] = to_tensors(column, dtype)
        elif dtype is not None and isinstance(dtypes, Mapping):
            raise SchemaError(f"dtypes names field {name!r}, which holds objects and not numbers")
        else:
            tensors[name] = column
    return tensors


def to_numpy(batch: TensorDictBase) -> dict[str, np.ndarray[Any, Any]]:
    """A dict of arrays. Rows that differ in length, and other objects, are in arrays of objects."""
    arrays = {}
    for name, column in _columns(batch).items():
        if isinstance(column, torch.Tensor) and (dense := _dense(column)) is not None:
            arrays[name] = _array(dense)
        else:
            rows = map(_array, column.unbind()) if torch.is_tensor(column) else _values(column)
            arrays[name] = np.fromiter(rows, object)
    return arrays


def to_pandas(batch: TensorDictBase) -> Any:
    import pandas as pd

    arrays = to_numpy(batch).items()
    return pd.DataFrame({name: list(array) if array.ndim > 1 else array for name, array in arrays})


def to_arrow(batch: TensorDictBase) -> Any:
    import pyarrow as pa

    def convert(array: Any) -> Any:
        if array.ndim > 1:
            return pa.FixedSizeListArray.from_arrays(convert(np.concatenate(array)), array.shape[1])
        return pa.array(list(map(_nested_rows, array)) if array.dtype == object else array)

    return pa.table({name: convert(array) for name, array in to_numpy(batch).items()})


FORMATS: dict[str | None, Callable[[TensorDictBase], Any]] = {
    None: to_numpy,
    "default": to_numpy,
    "numpy": to_numpy,
    "pandas": to_pandas,
    "pyarrow": to_arrow,
}
"""The conversion for each `batch_format`."""


def to_rows(batch: TensorDictBase, meta: BatchMeta) -> list[dict[str, Any]]:
    """A dict for each row that is not padding."""
    rows = zip(_values(batch), meta.padding, strict=True)
    return [row for row, is_padding in rows if not is_padding]


def _columns(batch: TensorDictBase) -> dict[str, Any]:
    """Each field as a tensor, as a nested batch, or as a list of its objects."""
    columns: dict[str, Any] = {name: batch[name] for name in map(str, batch.keys())}
    kept = (torch.Tensor, TensorDictBase)
    return {name: each if isinstance(each, kept) else list(each) for name, each in columns.items()}


def _values(column: Any) -> list[Any]:
    """A column's value in each row: a number, a list for a ragged vector, an array or an object."""
    if isinstance(column, TensorDictBase):
        columns = {name: _values(each) for name, each in _columns(column).items()}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if not isinstance(column, torch.Tensor):
        return list(column)
    if column.dim() == 1:
        return column.tolist()
    is_list = column.is_nested and column.dim() == 2
    return [row.tolist() if is_list else _array(row) for row in column.unbind()]


def _dense(column: torch.Tensor) -> torch.Tensor | None:
    """A column as one dense tensor, or None if its rows differ in length."""
    if not column.is_nested:
        return column
    rows = column.unbind()
    return torch.stack(rows) if len({row.shape for row in rows}) == 1 else None


def _array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """A tensor as an array. Floats that NumPy lacks become float32, which holds them exactly."""
    lacks_dtype = tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS
    return (tensor.float() if lacks_dtype else tensor).numpy()


def _nested_rows(value: Any) -> Any:
    """A value with each array of several axes as a list of its rows, as Arrow takes them."""
    if isinstance(value, dict):
        return {key: _nested_rows(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.ndim > 1:
        return list(map(_nested_rows, value))
    return value
