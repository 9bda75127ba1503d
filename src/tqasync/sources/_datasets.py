"""Hugging Face datasets as sources, read through their Arrow tables wherever that is possible."""

from collections.abc import Iterator
from typing import Any

from pyarrow import types

from tqasync._codec.columns import ObjectColumn
from tqasync._schema import OBJECTS, Field
from tqasync.sources._arrow import columns
from tqasync.sources._arrow.arrays import is_list
from tqasync.sources._arrow.decoders import Cast, Nested
from tqasync.sources._arrow.types import decoder_of
from tqasync.sources._base import Chunk, IndexedSource, Indices, SequentialSource
from tqasync.sources._dates import DateColumn, has_dates
from tqasync.sources._fields import column_of, infer_field
from tqasync.sources._records import IterableSource, SequenceSource

_NAME = "the Hugging Face dataset"
_SCAN_ROWS = 1024
_TABLE_FORMATS = (None, "arrow", "pandas", "polars")


def hugging_face(dataset: Any) -> IndexedSource:
    """A source for a dataset. With a transform or a format of tensors, it is read row by row."""
    from datasets.features.features import require_decoding

    style = dataset.format
    if style["type"] not in _TABLE_FORMATS:
        return SequenceSource(dataset)
    is_whole = style["output_all_columns"] or not style["columns"]
    names = dataset.column_names if is_whole else style["columns"]
    if style["output_all_columns"] or any(require_decoding(dataset.features[n]) for n in names):
        return DecodedHuggingFace(dataset, names)
    return HuggingFace(dataset, names)


class HuggingFace(IndexedSource):
    """A Hugging Face dataset, read as Arrow."""

    def __init__(self, dataset: Any, names: list[str]) -> None:
        self._dataset = dataset.with_format("arrow", columns=names)
        table = dataset.data.table.select(names)
        columns.warn_of_unknown_types(table.schema, _NAME, set())
        self._fields = {
            column.name: columns.field_of(_infer_pattern(dataset, column, array))
            for column, array in zip(table.schema, table.columns, strict=True)
        }

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, rows: Indices) -> Chunk:
        return Chunk(self._read_arrow(rows, self._fields), None, len(rows))

    def _read_arrow(self, rows: Indices, fields: dict[str, Field]) -> dict[str, Any]:
        table = self._dataset[rows.tolist()]
        return columns.Converter(table.schema, fields, _NAME)(table)

    def __repr__(self) -> str:
        return _NAME


class DecodedHuggingFace(HuggingFace):
    """A dataset with media or JSON, whose columns come as the Python values that it gives.

    Only arrays and JSON are read as Arrow: the dataset would give arrays as nested lists, and its
    JSON parser rounds floats.
    """

    def __init__(self, dataset: Any, names: list[str]) -> None:
        super().__init__(dataset, names)
        self._schema = dataset.data.schema
        self._as_arrow = {
            name: field
            for name, field in self._fields.items()
            if _needs_arrow(self._schema.field(name))
            and not any(map(_needs_dataset, _leaves(dataset.features[name])))
        }
        self._values = dataset.with_format(columns=[n for n in names if n not in self._as_arrow])

    def read(self, rows: Indices) -> Chunk:
        found = self._read_arrow(rows, self._as_arrow) if self._as_arrow else {}
        if len(found) < len(self._fields):
            for name, values in self._values[rows.tolist()].items():
                found[name] = self._column(values, self._schema.field(name))
        return Chunk(
            {name: found[name] for name in self._fields}, None, len(rows), provisional=True
        )

    def _column(self, values: list[Any], column: Any) -> list[Any]:
        has_nulls = self._fields[column.name] == OBJECTS != columns.pattern_of(column)
        return ObjectColumn(values) if has_nulls else _typed(values, column.type)


class IterableHuggingFace(IterableSource):
    """A streaming dataset, whose columns come as the Python values that it gives."""

    def __init__(self, dataset: Any, seed: int | None = None) -> None:
        super().__init__(dataset, seed)
        schema = dataset.features.arrow_schema if dataset.features else ()
        self._kinds = {column.name: column.type for column in schema}

    def column(self, name: str, values: list[Any]) -> list[Any]:
        return _typed(values, self._kinds.get(name))

    def shuffled(self, seed: int) -> SequentialSource:
        return IterableHuggingFace(self._rows, seed)


def _typed(values: list[Any], kind: Any) -> list[Any]:
    """Python's values as a column that keeps float64 and dates. `kind` is their Arrow type."""
    if kind is not None and _holds_float64(kind) and (field := infer_field(values)):
        is_floats = field != OBJECTS
        return column_of(values, Field(field.kind, "float64", field.shape) if is_floats else field)
    return DateColumn(values, kind) if has_dates(values) else values


def _holds_float64(kind: Any) -> bool:
    """Whether an Arrow type is float64, or lists or arrays of that."""
    kind = getattr(kind, "storage_type", kind)
    return _holds_float64(kind.value_type) if is_list(kind) else bool(types.is_float64(kind))


def _needs_arrow(column: Any) -> bool:
    """Whether an Arrow field has an extension type, such as an array or JSON, at any depth."""
    leaves = (decoder for decoder in decoder_of(column).walk() if not isinstance(decoder, Nested))
    return not all(decoder.is_plain or isinstance(decoder, Cast) for decoder in leaves)


def _infer_pattern(dataset: Any, column: Any, array: Any) -> Field:
    """The pattern of an Arrow field in the rows that a dataset has.

    `filter` and `select` keep the whole `array`. That is quick to scan, and the dataset's own rows
    matter only if it has a null.
    """

    def own_rows() -> Iterator[Any]:
        view = dataset.select_columns(column.name).with_format("arrow")
        return (table.column(0) for table in view.iter(_SCAN_ROWS))

    pattern = columns.infer_pattern(column, lambda: array.chunks, _NAME)
    if pattern == columns.pattern_of(column):
        return pattern
    return columns.infer_pattern(column, own_rows, _NAME)


def _leaves(feature: Any) -> Iterator[Any]:
    """The features within a feature's lists and dicts."""
    if isinstance(feature, dict | list):
        for part in feature.values() if isinstance(feature, dict) else feature:
            yield from _leaves(part)
    elif hasattr(feature, "feature"):
        yield from _leaves(feature.feature)
    else:
        yield feature


def _needs_dataset(leaf: Any) -> bool:
    """Whether only the dataset gives a feature's values: media, and JSON that is to stay text."""
    decodes = hasattr(leaf, "decode_example") and getattr(leaf, "decode", True)
    return decodes != (type(leaf).__name__ == "Json")
