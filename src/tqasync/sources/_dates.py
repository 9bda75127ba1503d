"""Carries a Hugging Face dataset's dates to the feed's worker, which knows `allow_pickle`.

A transform gets the dataset's own values. Those that it passes on need pickle, so a queue without
pickle stores them as it does the same column of an Arrow file. Here *dates* also stands for times,
durations and decimals.
"""

from collections.abc import Iterable
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

from tqasync._codec.columns import ObjectColumn

_DATES = (date, time, timedelta, Decimal)
_ATOMS = {bool, int, float, str, bytes}


class DateColumn(ObjectColumn):
    """Values with dates at some depth. `kind` is their Arrow type, if the dataset knows it."""

    def __init__(self, values: Iterable[Any], kind: Any) -> None:
        super().__init__(values)
        self.kind = kind


def has_dates(value: Any) -> bool:
    """Whether a value has a date at any depth of its lists and dicts."""
    if not isinstance(value, list | dict):
        return isinstance(value, _DATES)
    items = value.values() if isinstance(value, dict) else value
    return not set(map(type, items)) <= _ATOMS and any(map(has_dates, items))


def convert_dates(columns: dict[Any, Any]) -> dict[Any, Any]:
    """The columns, with the strings and integers that Arrow gives for each `DateColumn`'s dates."""
    return columns | {
        name: ObjectColumn(_convert(row, column.kind) for row in column)
        for name, column in columns.items()
        if isinstance(column, DateColumn)
    }


def _convert(value: Any, kind: Any) -> Any:
    import pyarrow as pa

    from tqasync.sources._arrow.types import decoder_of

    if not has_dates(value):
        return value
    if isinstance(value, list):
        return [_convert(item, getattr(kind, "value_type", None)) for item in value]
    if isinstance(value, dict):
        kinds = {part.name: part.type for part in kind} if isinstance(kind, pa.StructType) else {}
        return {key: _convert(item, kinds.get(key)) for key, item in value.items()}
    array = pa.array([value], kind)
    return decoder_of(pa.field("", array.type)).values(array)[0]
