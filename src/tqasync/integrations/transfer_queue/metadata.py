"""TransferQueue's `BatchMeta`: rows by global index, with what is known of their fields."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise
from types import MappingProxyType
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from tensordict import TensorDictBase, is_non_tensor

from tqasync._codec.columns import OptionalColumn, StackedColumn
from tqasync._codec.inputs import is_uneven_stack

Schema: TypeAlias = dict[str, dict[str, Any]]

SHAPES = "per_sample_shapes"


@dataclass(frozen=True)
class Sample:
    """A read-only view of one row of a `BatchMeta`."""

    global_index: int
    partition_id: str
    production_status: int
    custom_meta: Mapping[str, Any]
    fields: Mapping[str, Mapping[str, Any]]


class Samples:
    """The rows of a `BatchMeta`, as a sequence of `Sample`."""

    def __init__(self, meta: "BatchMeta") -> None:
        self._meta = meta

    def __len__(self) -> int:
        return self._meta.size

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, row: int) -> Sample:
        meta, fields = self._meta, {}
        for name, field in meta.field_schema.items():
            own = {key: value for key, value in field.items() if key != SHAPES}
            if field.get(SHAPES) is not None:
                own["shape"] = field[SHAPES][row]
            fields[name] = MappingProxyType(own)
        return Sample(
            meta.global_indexes[row],
            meta.partition_ids[row],
            int(meta.production_status[row]),
            MappingProxyType(meta.custom_meta[row]),
            MappingProxyType(fields),
        )


class BatchMeta:
    """Names a batch's rows by global index, and describes their fields. Picklable.

    `custom_meta` holds each row's tags. `extra_info` is never sent to the queue.
    """

    def __init__(
        self,
        global_indexes: Iterable[int] = (),
        partition_ids: Iterable[str] = (),
        field_schema: Schema | None = None,
        production_status: Any = None,
        extra_info: Mapping[str, Any] | None = None,
        custom_meta: Sequence[Mapping[str, Any]] | None = None,
        _custom_backend_meta: Any = None,
    ) -> None:
        self.global_indexes = list(global_indexes)
        self.partition_ids = list(partition_ids)
        self.field_schema = {name: dict(field) for name, field in (field_schema or {}).items()}
        status = [0] * self.size if production_status is None else production_status
        self.production_status = np.array(status, np.int8)
        self.extra_info = dict(extra_info or {})
        self.custom_meta = [dict(tag) for tag in custom_meta or [{}] * self.size]
        for name in ("partition_ids", "production_status", "custom_meta"):
            self._check_length(name, len(getattr(self, name)))
        for name, field in self.field_schema.items():
            if field.get(SHAPES) is not None:
                self._check_length(f"{SHAPES} of {name!r}", len(field[SHAPES]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Ray hands out arrays that cannot be written to.
        vars(self).update(state, production_status=state["production_status"].copy())

    def __repr__(self) -> str:
        return (
            f"BatchMeta(size={self.size}, field_names={self.field_names}, "
            f"is_ready={self.is_ready}, global_indexes={self.global_indexes}, "
            f"extra_info={self.extra_info})"
        )

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, item: int | slice) -> Self:
        if isinstance(item, slice):
            return self.select_samples(range(self.size)[item])
        if not isinstance(item, int | np.integer):
            raise TypeError(f"a BatchMeta takes an integer or a slice, not {type(item).__name__}")
        return self.select_samples([range(self.size)[item]])

    @classmethod
    def empty(cls, extra_info: Mapping[str, Any] | None = None) -> Self:
        return cls(extra_info=extra_info)

    @property
    def size(self) -> int:
        return len(self.global_indexes)

    @property
    def field_names(self) -> list[str]:
        return sorted(self.field_schema)

    @property
    def is_ready(self) -> bool:
        return self.size > 0 and bool((self.production_status == 1).all())

    @property
    def samples(self) -> Samples:
        return Samples(self)

    def get_dtypes(self, field_name: str) -> list[Any]:
        return [self.field_schema[field_name].get("dtype")] * self.size

    def get_shapes(self, field_name: str) -> list[Any]:
        field = self.field_schema[field_name]
        return list(field.get(SHAPES) or [field.get("shape")] * self.size)

    def get_extra_info(self, key: str, default: Any = None) -> Any:
        return self.extra_info.get(key, default)

    def set_extra_info(self, key: str, value: Any) -> None:
        self.extra_info[key] = value

    def get_all_extra_info(self) -> dict[str, Any]:
        return deepcopy(self.extra_info)

    def update_extra_info(self, info_dict: Mapping[str, Any]) -> None:
        self.extra_info.update(info_dict)

    def remove_extra_info(self, key: str) -> Any:
        return self.extra_info.pop(key, None)

    def clear_extra_info(self) -> None:
        self.extra_info.clear()

    def has_extra_info(self, key: str) -> bool:
        return key in self.extra_info

    def get_all_custom_meta(self) -> list[dict[str, Any]]:
        return deepcopy(self.custom_meta)

    def update_custom_meta(self, custom_meta: Sequence[Mapping[str, Any]] | None) -> None:
        """Merge a dict into each row's tags. The client's `set_custom_meta` stores them."""
        if custom_meta is not None:
            self._check_length("custom_meta", len(custom_meta))
            for tag, update in zip(self.custom_meta, custom_meta, strict=True):
                tag.update(update)

    def clear_custom_meta(self) -> None:
        self.custom_meta = [{} for _ in range(self.size)]

    def add_fields(self, tensor_dict: TensorDictBase, set_all_ready: bool = True) -> Self:
        """Add a TensorDict's fields to the schema, in place."""
        if rows := tensor_dict.batch_size[0]:
            self._check_length("the TensorDict", rows)
            self.field_schema.update(extract_field_schema(tensor_dict))
            if set_all_ready:
                self.production_status[:] = 1
        return self

    def select_samples(self, sample_indices: Iterable[int]) -> Self:
        rows = list(sample_indices)
        if not all(0 <= row < self.size for row in rows):
            raise ValueError(f"{rows} are not all positions in a BatchMeta of {self.size} rows")
        schema = {
            name: field
            | ({SHAPES: [field[SHAPES][row] for row in rows]} if field.get(SHAPES) else {})
            for name, field in self.field_schema.items()
        }
        return type(self)(
            [self.global_indexes[row] for row in rows],
            [self.partition_ids[row] for row in rows],
            schema,
            [self.production_status[row] for row in rows],
            self.extra_info,
            [deepcopy(self.custom_meta[row]) for row in rows],
        )

    def select_fields(self, field_names: Iterable[str]) -> Self:
        """Return a copy with only these fields. Unknown names are ignored."""
        chosen = self.copy()
        schema = chosen.field_schema
        chosen.field_schema = {name: schema[name] for name in field_names if name in schema}
        return chosen

    def copy(self) -> Self:
        copied = self.select_samples(range(self.size))
        copied.extra_info = deepcopy(copied.extra_info)
        return copied

    def chunk(self, chunks: int) -> list[Self]:
        return [self[part] for part in even_slices(self.size, chunks)]

    def chunk_by_partition(self) -> list[Self]:
        return [self.select_samples(rows) for _, rows, _ in split_indexes(self)]

    def reorder(self, indices: Sequence[int]) -> None:
        if sorted(indices) != list(range(self.size)):
            raise ValueError(f"{indices} does not name each of {self.size} rows once")
        vars(self).update(vars(self.select_samples(indices)), extra_info=self.extra_info)

    def union(self, other: Self | None) -> Self:
        """Merge the fields, tags and extra info of two metas of the same rows. `other` wins."""
        if not other or not self:
            return (other or self).copy()
        if (self.global_indexes, self.partition_ids) != (other.global_indexes, other.partition_ids):
            raise ValueError("a union needs the same rows in the same order; concat joins others")
        united, other = self.copy(), other.copy()
        united.field_schema |= other.field_schema
        united.production_status &= other.production_status
        united.extra_info |= other.extra_info
        united.update_custom_meta(other.custom_meta)
        return united

    @classmethod
    def concat(cls, data: Iterable[Self | None], validate: bool = True) -> Self:
        if not (parts := [part for part in data or () if part]):
            return cls.empty()
        if validate and len({_signature(part) for part in parts}) > 1:
            shown = " and ".join(map(str, dict.fromkeys(map(_signature, parts))))
            raise ValueError(f"concat needs the same fields and dtypes throughout, not {shown}")
        return cls(
            [index for part in parts for index in part.global_indexes],
            [partition for part in parts for partition in part.partition_ids],
            {name: _concat_field(name, parts) for name in parts[0].field_schema},
            np.concatenate([part.production_status for part in parts]),
            merge_extra_info(part.extra_info for part in parts),
            [tag for part in parts for tag in part.custom_meta],
        )

    def _check_length(self, what: str, length: int) -> None:
        if length != self.size:
            raise ValueError(f"{what} has {length} entries, for a BatchMeta of {self.size} rows")


def describe_field(
    dtype: Any = None, shape: Any = None, *, nested: bool = False, non_tensor: bool = False
) -> dict[str, Any]:
    """One field's entry in a schema. The defaults describe a field that no row has."""
    return {"dtype": dtype, "shape": shape, "is_nested": nested, "is_non_tensor": non_tensor}


def top_level_columns(data: Any) -> dict[str, Any]:
    """The columns of a TensorDict, with None where a row of a lazy stack lacks a key."""
    if not is_uneven_stack(data):
        return dict(data.items())
    rows = [dict(row.items()) for row in data.unbind(0)]
    columns: dict[str, Any] = {}
    for key in {key: None for row in rows for key in row}:
        values: list[Any] = [row.get(key) for row in rows]
        if not all(map(torch.is_tensor, values)):
            columns[key] = OptionalColumn(
                (each.tolist() if is_non_tensor(each) else each for each in values),
                absent=(index for index, row in enumerate(rows) if key not in row),
            )
        elif len({(value.shape, value.dtype) for value in values}) > 1:
            columns[key] = StackedColumn(values)
        else:
            columns[key] = torch.stack(values)
    return columns


def extract_field_schema(data: TensorDictBase) -> Schema:
    schema: Schema = {}
    columns: dict[str, Any] = top_level_columns(data) if data.batch_size[0] else {}
    for name, column in columns.items():
        if not isinstance(column, torch.Tensor | StackedColumn):
            schema[name] = describe_field(non_tensor=True)
        elif isinstance(column, StackedColumn) or column.is_nested:
            rows = column if isinstance(column, StackedColumn) else column.unbind()
            shapes = [row.shape for row in rows]
            schema[name] = describe_field(rows[0].dtype, shapes[0], nested=True)
            schema[name][SHAPES] = list(map(tuple, shapes))
        else:
            schema[name] = describe_field(column.dtype, column.shape[1:] or torch.Size([1]))
    return schema


def split_indexes(meta: BatchMeta) -> Iterator[tuple[str, list[int], list[int]]]:
    """Yield each partition of a meta, with its rows' positions there and their global indexes."""
    by_partition: dict[str, list[int]] = {}
    for position, partition in enumerate(meta.partition_ids):
        by_partition.setdefault(partition, []).append(position)
    for partition, positions in by_partition.items():
        yield partition, positions, [int(meta.global_indexes[row]) for row in positions]


def even_slices(size: int, count: int) -> list[slice]:
    """Split `size` rows into `count` slices of nearly equal length, the longer ones first."""
    least, extra = divmod(size, count)
    bounds = [part * least + min(part, extra) for part in range(count + 1)]
    return [slice(start, stop) for start, stop in pairwise(bounds)]


def merge_extra_info(infos: Iterable[Mapping[str, Any] | None]) -> dict[str, Any]:
    """Merge `extra_info` dicts, and raise if two of them disagree on a key."""
    merged: dict[str, Any] = {}
    for info in infos:
        for key, value in (info or {}).items():
            if not _equal(merged.setdefault(key, value), value):
                raise ValueError(f"extra_info {key!r} is both {merged[key]!r} and {value!r}")
    return merged


def _equal(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, torch.Tensor):
        return torch.equal(one, other)
    return np.array_equal(one, other) if isinstance(one, np.ndarray) else bool(one == other)


def _signature(meta: BatchMeta) -> tuple[tuple[str, Any], ...]:
    return tuple((name, meta.field_schema[name].get("dtype")) for name in meta.field_names)


def _concat_field(name: str, parts: Sequence[BatchMeta]) -> dict[str, Any]:
    """The schema entry of one field over the rows of all parts."""
    fields = [part.field_schema.get(name, {}) for part in parts]
    shapes = [
        shape
        for part, field in zip(parts, fields, strict=True)
        for shape in field.get(SHAPES) or [field.get("shape")] * part.size
    ]
    # A schema describes only its own rows, so parts that are each uniform may still differ.
    uneven = len({tuple(shape) for shape in shapes if shape is not None}) > 1
    nested = uneven or any(field.get("is_nested") for field in fields)
    dtype, shape = fields[0].get("dtype"), None if nested else fields[0].get("shape")
    non_tensor = fields[0].get("is_non_tensor", False)
    merged = describe_field(dtype, shape, nested=nested, non_tensor=non_tensor)
    per_row = nested or any(field.get(SHAPES) for field in fields)
    return merged | {SHAPES: shapes} if per_row else merged
