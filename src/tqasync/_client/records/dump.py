"""Writes the rows that a partition holds now to one Parquet file."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from tqasync import _wire as wire
from tqasync._client.context import ClientContext
from tqasync._client.records.arrays import BINARY, TEXT, Arrays, to_arrow
from tqasync._client.records.folder import Folder
from tqasync._client.records.tables import build_table, open_writer, row_columns
from tqasync._codec.column_encoder import item_bytes
from tqasync._codec.stored_columns import StoredColumn
from tqasync._plugins import scheme_of
from tqasync._settings import checked_url
from tqasync.errors import NotFound
from tqasync.meta import BatchMeta

_ROW_GROUP_BYTES = 64 << 20


class Dumped(NamedTuple):
    rows: int
    freed: int
    """How many more rows there were, which their consumers freed before they could be read."""


@dataclass
class _PinnedField:
    """One field of the rows that have it. Storage keeps their values until the dump ends."""

    ids: NDArray[np.int64]
    layout: wire.Layout
    plain_type: pa.DataType | None = None  # once some values have been converted

    def __post_init__(self) -> None:
        [(self.name, self.field)] = self.layout.fields.items()
        self._cells = wire.unpack_cells(self.layout.cells, self.layout.rows, 1)
        self._indices = {id: index for index, id in enumerate(self.ids.tolist())}

    def indices_of(self, ids: tuple[int, ...]) -> list[int | None]:
        """Each row's index in the layout, or None if it lacks this field."""
        return list(map(self._indices.get, ids))

    def bytes_of(self, ids: tuple[int, ...]) -> NDArray[np.int64]:
        sizes = [*self._cells[:, 0, wire.SIZE].tolist(), 0]
        picked = [sizes[-1 if index is None else index] for index in self.indices_of(ids)]
        return np.array(picked, np.int64) * item_bytes(self.field)

    async def read(self, client: ClientContext, meta: BatchMeta) -> Arrays:
        """Its values for these rows, with null for those that lack it."""
        indices = self.indices_of(meta.ids)
        present = [index for index in indices if index is not None]
        column = StoredColumn.of(self.field, [], [])
        if present:
            layout = replace(self.layout, rows=len(present), cells=self._cells[present].tobytes())
            rows = wire.RowMetadata(self.ids[present].tobytes())
            fetching = client.reader.fetch(meta.partition, layout, rows, copy=True)
            fetched = await client.watchdog.watch(fetching, "storage to answer a read", None)
            column = (await fetched.columns(client.threads))[self.name]
        # One file has one schema, which the first rows must fix for all.
        plain, exact = to_arrow(column, self.plain_type, is_typed=True)
        self.plain_type = plain.type
        if self.field.kind == "object" and exact is None:
            exact = pa.nulls(len(plain), BINARY)
        lacking = np.array([index is None for index in indices], bool)
        order = pa.array((~lacking).cumsum() - 1, pa.int64(), mask=lacking)
        return Arrays(plain.take(order), None if exact is None else exact.take(order))


async def dump(
    client: ClientContext, meta: BatchMeta, location: object, *, dropped: bool
) -> Dumped:
    """Write these rows with all their fields, and replace the file only once that is done."""
    url, _, name = checked_url(location, "FILE").rpartition("/")
    folder = Folder(f"{url}/", client.checkpoints.default_options(scheme_of(f"{url}/")))
    async with AsyncExitStack() as stack:
        described = await client.connection.request(None, wire.Describe, meta.partition)
        freed: set[int] = set()
        fields = [
            pinned
            for field in described.schema.fields
            if (
                pinned := await stack.enter_async_context(_pin(client, meta, field, dropped, freed))
            )
        ]
        kept = meta[[row for row, id in enumerate(meta.ids) if id not in freed]]
        metadata = row_columns([kept]) | (_drop_columns(kept) if dropped else {})
        file, writer = stack.enter_context(folder.create_file(name)), None
        for rows in _row_groups(kept, fields):
            arrays = {field.name: await field.read(client, kept[rows]) for field in fields}
            table, _ = build_table(arrays, {key: array[rows] for key, array in metadata.items()})
            writer = writer or stack.enter_context(closing(open_writer(file, table.schema)))
            await client.threads.run(writer.write_table, table)
    return Dumped(len(kept), len(meta) - len(kept))


@asynccontextmanager
async def _pin(
    client: ClientContext, meta: BatchMeta, name: str, dropped: bool, freed: set[int]
) -> AsyncIterator[_PinnedField | None]:
    """Pin one field of those rows that have it, and add the rows that are gone to `freed`."""
    connection, partition = client.connection, meta.partition

    async def found_ids(fields: tuple[str] | None) -> NDArray[np.int64]:
        found = await connection.request(
            None, wire.Find, partition, None, {}, fields, False, None, dropped
        )
        return wire.unpack_ids(found.row_metadata.ids)

    ids, located = np.intersect1d(await found_ids((name,)), meta.ids).astype(np.int64), None
    if len(ids) < len(meta):  # a row that is gone must not pass for one that lacks the field
        freed.update(np.setdiff1d(meta.ids, await found_ids(None)).tolist())
    while len(ids) and not located:
        try:
            lineage = connection.lineage
            client.check_meta(meta)
            located = await connection.request(
                None, wire.Locate, partition, ids.tobytes(), (name,), lineage
            )
        except NotFound as error:
            if not error.ids:
                raise
            freed.update(error.ids)
            ids = np.setdiff1d(ids, error.ids)
    try:
        yield _PinnedField(ids, located.layout) if located else None
    finally:
        if located:
            connection.notify(wire.Cancel(located.id))


def _drop_columns(meta: BatchMeta) -> dict[str, pa.Array]:
    names = "task", "reason", "error"
    return {name: pa.array([getattr(drop, name) for drop in meta.drops], TEXT) for name in names}


def _row_groups(meta: BatchMeta, fields: list[_PinnedField]) -> Iterator[slice]:
    """Cut the rows into slices of bounded bytes. No rows give one empty slice."""
    nbytes = sum((field.bytes_of(meta.ids) for field in fields), np.zeros(len(meta), np.int64))
    starts = np.flatnonzero(np.diff(nbytes.cumsum() // _ROW_GROUP_BYTES)) + 1
    bounds = [0, *starts.tolist(), len(meta)]
    return map(slice, bounds, bounds[1:])
