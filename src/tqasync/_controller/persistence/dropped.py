"""Saves a partition's dropped rows in a snapshot, which has a struct for each, and loads them."""

from collections.abc import Iterator, Mapping
from itertools import chain
from operator import attrgetter
from typing import Any, Final

import numpy as np

from tqasync import _wire as wire
from tqasync._controller.persistence.snapshot import DroppedRow, RowCopy
from tqasync._controller.state import Partition
from tqasync._controller.state.cells import Entries
from tqasync._controller.state.dropped import METADATA, blank_table, metadata_of
from tqasync._controller.state.table import Table
from tqasync._formats.encoding import Deferred

_PIECE: Final = 512  # rows, whose structs take about as long as a slice of other work

_ATTRIBUTES: Final = {
    "key": "keys", "tags": "tags", "group key": "groups", "version": "versions",
    "group id": "group_ids",
}  # fmt: skip
"""The attribute of a `RowMetadata` that holds each column of a copy."""


def save_dropped(partition: Partition) -> Any:
    """A `Deferred` list of the partition's dropped rows as they are now."""
    if not partition.dropped:
        return []
    return Deferred.items(len(partition.dropped), _structs(partition.dropped.records()))


def _structs(records: Table) -> Iterator[list[DroppedRow]]:
    names, columns = list(records.fields), records.columns
    for start in range(0, records.rows, _PIECE):
        slots = np.arange(start, min(start + _PIECE, records.rows))
        cells: list[dict[str, Any]] = [{} for _ in slots]
        rows, fields, words = records.cells.entries(slots)
        tuples = zip(*words.T.tolist(), strict=True)
        for row, field, cell in zip(rows.tolist(), fields.tolist(), tuples, strict=True):
            cells[row][names[field]] = cell
        row_metadata = metadata_of(records, slots)
        copies = (
            RowCopy(row_metadata.between(row, row + 1), cells[row]) if is_copied else None
            for row, is_copied in enumerate(columns["copied"][slots].tolist())
        )
        ids, drops, epochs = records.ids[slots], columns["drop"][slots], columns["epoch"][slots]
        yield list(map(DroppedRow, ids.tolist(), drops.tolist(), epochs.tolist(), copies))


def load_dropped(partition: Partition, rows: list[DroppedRow], numbers: Mapping[int, int]) -> None:
    """Load dropped rows, whose blobs now have these numbers, once the partition has its fields."""
    ids, drops = [row.id for row in rows], [row.drop for row in rows]
    partition.dropped.load(ids, drops, [row.epoch for row in rows])
    if not (copies := [row.copy for row in rows if row.copy]):
        return
    table = blank_table(len(copies), partition.table)
    slots = table.live()
    table.ids[slots] = [row.id for row in rows if row.copy]
    words = chain.from_iterable(cell for copy in copies for cell in copy.cells.values())
    cells = np.fromiter(words, np.uint32).reshape(-1, wire.CELL_WORDS)
    cells[:, wire.BLOB] = list(map(numbers.__getitem__, cells[:, wire.BLOB].tolist()))
    fields = np.fromiter((table.fields[name] for copy in copies for name in copy.cells), np.uint32)
    owners = slots.repeat([len(copy.cells) for copy in copies])
    table.cells.write_sparse(slots, Entries(owners, fields, cells))
    parts = [copy.row_metadata for copy in copies]
    for name, attribute in _ATTRIBUTES.items():
        if any(lists := list(map(attrgetter(attribute), parts))):
            column = table.column(name, METADATA[name])
            blank = column[0]
            column[slots] = np.fromiter((each[0] if each else blank for each in lists), object)
    partition.dropped.add_copies(table, slots)
