"""Reads pandas' Series, indexes and arrays as columns, without ever importing pandas."""

import sys
from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np

from tqasync._codec.columns import ObjectColumn
from tqasync._codec.tensors import ARRAYS
from tqasync._schema import show_field
from tqasync.errors import SchemaError


def is_series(value: Any) -> bool:
    """Whether a value is one of pandas' columns: a Series, an index or an array."""
    if (pandas := sys.modules.get("pandas")) is None:
        return False
    return isinstance(value, (pandas.Series, pandas.Index, pandas.api.extensions.ExtensionArray))


def column_of_series(series: Any) -> Any:
    """The values by position. Whatever pandas counts as missing is None, but for a float's NaN."""
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biufc":
        return series.to_numpy()
    series = sys.modules["pandas"].Series(series)
    missing = series.isna().tolist()
    if series.dtype.kind in "biufc" and not any(missing):
        return list(series.to_numpy())  # which is not strict, since a later one may have a None
    values = [None if each else value for value, each in zip(series.tolist(), missing, strict=True)]
    has_sequences = all(isinstance(value, (list, *ARRAYS)) for value in values)
    return values if has_sequences or series.dtype != object else ObjectColumn(values)


def check_aligned(columns: Mapping[str, Any]) -> None:
    """Refuse Series with the same labels in two orders, which pandas would pair by label."""
    indexes: dict[str, Any] = {}
    for name, column in columns.items():
        is_labelled = isinstance(column, sys.modules["pandas"].Series)
        if is_labelled and not any(map(column.index.equals, indexes.values())):
            indexes[name] = column.index
    for (first, one), (second, other) in combinations(indexes.items(), 2):
        if one.isin(other).all() and other.isin(one).all():
            raise SchemaError(
                f"fields {show_field(first)} and {show_field(second)} are Series with the same "
                "labels in different orders: pair them by label with `reindex_like`, or by "
                "position with `reset_index(drop=True)` on each"
            )
