"""Writes and reads one part of a record: a Parquet file of whole steps.

The fields lie in its columns. All else that a replay needs is its index, in the footer.
"""

import base64
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import Struct, field, msgpack
from xxhash import xxh3_64, xxh32_hexdigest

from tqasync._client.records.arrays import TEXT, Arrays, from_arrow, to_arrow
from tqasync._client.records.folder import FORMAT, Folder, Part, StreamId
from tqasync._client.records.tables import build_table, open_writer, row_columns
from tqasync._codec.stored_columns import StoredColumn, StoredColumns
from tqasync._formats.common import check_format
from tqasync._schema import Field
from tqasync.meta import BatchMeta

_KEY = b"tqasync"
_SEAL = b" tqasync-record-"
_BLANK = b"0" * 16
_VERSION_AND_CHECKSUM = re.compile(rb"(\d{1,9}):([0-9a-f]{16})")


class StepIndex(Struct, frozen=True):
    """How the rows of one step, which lie together, make its batches."""

    tags: list[bytes | None] = field(name="tags")
    """Each row's, as MessagePack."""

    rows: list[list[int]] = field(name="rows")
    """For each batch, its rows' indices in the step."""

    metas: msgspec.Raw = field(name="metas")
    """Each batch's `BatchMeta`, without the tags."""


class FieldIndex(Struct, frozen=True):
    """Where one field lies, and what its columns do not tell."""

    type: Field = field(name="type")
    sizes: list[int] = field(name="sizes")
    column: str = field(name="column")
    exact: str | None = field(name="exact")
    text: str | None = field(name="text", default=None)
    """The column of its own name, if that has been rewritten as text."""


class PartIndex(Struct, frozen=True):
    name: str = field(name="name")
    pad: bytes = field(name="pad")
    """The stream's `pad`, as an object of a field is stored."""

    fields: dict[str, FieldIndex] = field(name="fields")
    steps: list[StepIndex] = field(name="steps")


class RecordedStep(NamedTuple):
    """A step that is to be written."""

    share: BatchMeta
    columns: StoredColumns
    step_index: StepIndex
    epoch: int


def write_steps(
    folder: Folder, stream: StreamId, number: int, steps: Sequence[RecordedStep], pad: bytes
) -> Part:
    """Write steps whose fields have the same types as a stream's part of this number."""
    names = steps[0].columns
    columns = {name: StoredColumn.joined([step.columns[name] for step in steps]) for name in names}
    arrays = {name: to_arrow(column) for name, column in columns.items()}
    table, places = build_table(arrays, _metadata(stream, steps))
    part = stream.part(number, xxh32_hexdigest(table.schema.serialize()))
    fields = {
        name: FieldIndex(column.field, column.sizes, *places[name])
        for name, column in columns.items()
    }
    write_part(
        folder, table, PartIndex(part.name, pad, fields, [step.step_index for step in steps])
    )
    return part


def _metadata(stream: StreamId, steps: Sequence[RecordedStep]) -> dict[str, pa.Array]:
    shares = [step.share for step in steps]

    def per_step(values: list[Any], kind: pa.DataType) -> pa.Array:
        return pa.array(np.repeat(values, list(map(len, shares))), kind)

    chances = [chance for meta in shares for chance in meta.probabilities or [None] * len(meta)]
    return row_columns(shares) | {
        "step": per_step([meta.step for meta in shares], pa.int64()),
        "padding": pa.array([flag for meta in shares for flag in meta.padding], pa.bool_()),
        "probability": pa.array(chances, pa.float64()),
        "partition": pa.array([meta.partition for meta in shares for _ in meta.ids], TEXT),
        "epoch": per_step([step.epoch for step in steps], pa.int64()),
        "dp_rank": per_step([stream.dp_rank] * len(steps), pa.int64()),
        "stream": pa.repeat(pa.scalar(str(stream), TEXT), len(chances)),
    }


def write_part(folder: Folder, table: pa.Table, index: PartIndex) -> None:
    """Write a table with its index, which ends in a checksum of all the file's other bytes."""
    sink, seal = pa.BufferOutputStream(), b"%s%d:" % (_SEAL, FORMAT)
    value = base64.b64encode(msgpack.encode(index)) + seal + _BLANK
    with open_writer(sink, table.schema) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({_KEY: value})
    data = memoryview(sink.getvalue())
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    start = footer + bytes(data[footer:]).rindex(seal) + len(seal)
    before, after = data[:start], data[start + len(_BLANK) :]
    folder.write(index.name, before, _checksum(before, after), after)


def _checksum(before: memoryview, after: memoryview) -> bytes:
    digest = xxh3_64()
    digest.update(before)
    digest.update(after)
    return digest.hexdigest().encode()


class PartReader:
    """One part, whose checksum has been verified before anything is parsed."""

    def __init__(self, folder: Folder, part: Part) -> None:
        data, name = folder.read(part.name), part.name
        found = _SEAL in data and _VERSION_AND_CHECKSUM.match(data, data.rfind(_SEAL) + len(_SEAL))
        if not found:
            raise folder.damaged(f"{name} is cut short, or another program has rewritten it")
        check_format(f"{name} of {folder}", int(found[1]), FORMAT)
        view = memoryview(data)
        if _checksum(view[: found.start(2)], view[found.end(2) :]) != found[2]:
            raise folder.damaged(f"{name} fails its checksum")
        self._file = pq.ParquetFile(pa.BufferReader(data), thrift_string_size_limit=2**31 - 1)
        encoded = self._file.metadata.metadata[_KEY].partition(_SEAL)[0]
        self.index = msgpack.decode(base64.b64decode(encoded), type=PartIndex)
        if self.index.name != name:
            raise folder.damaged(f"{name} holds {self.index.name}")

    @property
    def schema(self) -> pa.Schema:
        return self._file.schema_arrow.remove_metadata()

    def table(self) -> pa.Table:
        return self._file.read(use_threads=False).replace_schema_metadata()

    def columns(self) -> StoredColumns:
        """The fields of all its rows."""
        table, columns = self.table(), {}
        for name, place in self.index.fields.items():
            plain = table.column(place.column).combine_chunks()
            exact = table.column(place.exact).combine_chunks() if place.exact else None
            columns[name] = from_arrow(place.type, place.sizes, Arrays(plain, exact))
        return columns

    def steps(self) -> Iterator[tuple[int, StepIndex, list[BatchMeta]]]:
        """Each step's first row, its index, and its batches' metas without their tags."""
        steps = self.index.steps
        for start, step in zip(accumulate([0, *(len(s.tags) for s in steps)]), steps, strict=False):
            yield start, step, msgpack.decode(step.metas, type=list[BatchMeta])
