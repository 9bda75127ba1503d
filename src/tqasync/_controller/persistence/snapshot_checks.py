"""Checks that the parts of a checkpoint's state fit together, before any of it is loaded.

A checksum shows only that a file is as it was written. Limits do not apply here: what one
controller has held, another may restore.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sized
from typing import Any

import numpy as np
from msgspec import msgpack
from numpy.typing import NDArray

from tqasync._controller.persistence.snapshot import SavedPartition, SavedStep, SavedTask, Snapshot
from tqasync._controller.state.groups import GroupRecord
from tqasync._controller.state.task import LEASED, SETTLED
from tqasync._controller.validation import rows, streams
from tqasync._schema import parents_of
from tqasync._wire import Watermark, decode
from tqasync.protocols import Ids

_TAGS = msgpack.Decoder(dict[str, Any])
_DTYPES = {
    "version": np.int64,
    "gap": np.int64,
    "batch": np.int64,
    "base": np.int64,
    "abandoned": np.bool_,
    "state": np.uint8,
    "bounces": np.uint32,
}


def check(saved: Snapshot) -> None:
    """Raises ValueError, or LookupError where one part names another that is not there."""
    _counts(saved.next_row, saved.next_step, saved.revision, saved.last_group)
    _distinct("partitions", [it.name for it in saved.partitions])
    _distinct("blobs", [name for it in saved.partitions for name in it.blobs.names])
    for feed in (it for feeds in saved.feeding.feeds.values() for it in feeds.values()):
        _counts(feed.next, feed.rows, feed.runs, *feed.ahead)
    for feeds in saved.feeding.feeds.values():
        _require("the feeds", all(name == it.name for name, it in feeds.items()))
    for partition in saved.partitions:
        _rows(partition, saved.next_row)
        _schema(partition)
        _blobs(partition)
        _groups(partition, saved.next_row)
        _distinct("tasks", [task.key for task in partition.tasks])
        for task in partition.tasks:
            _task(task, partition, saved)


def _rows(it: SavedPartition, next_row: int) -> None:
    _counts(it.freed, it.discarded, it.placed, it.put, *it.missed.values())
    _require("the version", 0 <= it.version < 2**63)
    _ids("rows", it.ids, next_row, ascending=True)
    count = len(it.ids)
    _require("the cells", it.cells.shape == (count, len(it.schema.fields), 4))
    _columns(it.columns, count)
    _each("labels", count, it.keys, it.tags, it.row_groups)
    _distinct("keys", [key for key in it.keys or () if key is not None])
    _tags(it.tags)


def _schema(it: SavedPartition) -> None:
    fields = it.schema.fields
    rows.sensible(it.schema.declared)
    for name, field in fields.items():
        nested = any(parent in fields for parent in parents_of(name))
        _require("the fields", rows.is_a_field(name, field) and not nested)


def _blobs(it: SavedPartition) -> None:
    blobs = it.blobs
    for column in (blobs.numbers, blobs.counted, blobs.extents):
        _require("the blobs", column.shape == (len(blobs.names),) and _within(column, 2**60))
    _distinct("blobs", [0, *blobs.numbers.tolist()])


def _groups(it: SavedPartition, next_row: int) -> None:
    saved = it.groups
    _counts(saved.first_id - 1, saved.last_id)
    _distinct("groups", [group.id for group in saved.all])
    by_id = {group.id: group for group in saved.all}
    row_groups = it.row_groups or [0] * len(it.ids)
    group_of = dict(zip(it.ids.tolist(), row_groups, strict=True)) if saved.all else {}
    live = Counter(row_groups)
    for group in saved.all:
        here = [group_of[id] for id in group.ids if id in group_of]
        _require("the groups", here == [group.id] * live[group.id] and len(here) == group.live)
        _require("the groups", saved.first_id <= group.id <= saved.last_id)
        _group(group, next_row)
    _require("the groups", all(by_id[id].size is None for id in saved.running))
    _require("the groups", all(by_id[id].size for id in saved.sized))
    _require("the groups", set(saved.hollow) <= {by_id[id].key for id in saved.sized})


def _group(it: GroupRecord, next_row: int) -> None:
    ordered = it.ids == sorted(set(it.ids)) and all(0 <= id < next_row for id in it.ids)
    aged = not it.ids if it.oldest is None else 0 <= it.oldest < 2**63
    _require("the groups", ordered and aged and (it.size is None or it.size >= len(it.ids)))


def _task(it: SavedTask, partition: SavedPartition, saved: Snapshot) -> None:
    _require("the tasks", it.key[0] == partition.name and 0 <= it.key[2] < 2**63)
    streams.sensible(it.config)
    _counts(it.done, it.redelivered, abs(it.spared), *it.dropped.values())
    _counts(it.acked, *it.dropped_earlier.values())
    for following, undone in it.numbers.values():
        _counts(following, *undone)
    _columns(it.columns, len(partition.ids))
    states = it.columns.get("state", np.zeros(len(partition.ids), np.uint8))
    _require("the rows' states", _within(states, SETTLED + 1))
    if it.sampler and it.sampler.fields is not None:
        _fields(it.sampler.fields, partition)
        _require("the samplers", it.config.balance in (None, *it.sampler.fields))

    _progress(it, saved)
    order = [step.id for step in it.steps]
    _require("the steps", order == sorted(set(order)))
    leased = [np.empty(0, np.int64)]
    for step in it.steps:
        _step(step, it, partition, saved)
        leased.append(step.ids[step.open if step.kept is None else step.open & ~step.kept])
    held = np.sort(np.concatenate(leased))
    held = held[np.isin(held, partition.ids)]
    _require("the leases", np.array_equal(held, partition.ids[states == LEASED]))


def _progress(task: SavedTask, saved: Snapshot) -> None:
    """The steps that have begun and are not undone are exactly those that stand in a trail."""
    marks, standing = [task.goal or Watermark()], set()
    for cohort, progress in task.progress.items():
        marks += [progress.finished, progress.begun]
        for id, tread in progress.trail.items():
            marks.append(tread.mark)
            if tread.returned is None:
                standing.add((cohort, id))
            else:
                _ids("steps", tread.returned, saved.next_row)
                _require("the progress", id < saved.next_step)
    for mark in (*marks, *(mark for it in task.steps for mark in (it.mark, it.position))):
        streams.mark(mark)
    ranked = task.config.ranked
    begun = {(it.cohort if ranked else "", it.id) for it in task.steps if it.number is not None}
    _require("the progress", standing == begun)


def _step(it: SavedStep, task: SavedTask, partition: SavedPartition, saved: Snapshot) -> None:
    _ids("steps", it.ids, saved.next_row)
    count, row_metadata, sizes = (
        len(it.ids),
        it.row_metadata,
        [size for one in it.shares for size in one],
    )
    _require(
        "the steps", 0 <= it.id < saved.next_step and (not task.config.lockstep or not it.cohort)
    )
    _counts(it.number or 0)
    _fields(it.fields, partition)
    _require("the steps' cells", it.cells.shape == (count, len(it.fields), 4))
    _require("the shares", len(it.shares) == task.config.shares and all(it.shares))
    _require("the shares", sum(sizes) == count and min(sizes) > 0)
    _require("the steps' rows", row_metadata.ids == it.ids.tobytes())
    _each(
        "steps' rows",
        count,
        row_metadata.keys,
        row_metadata.tags,
        row_metadata.groups,
        row_metadata.versions,
    )
    _each("steps' rows", count, row_metadata.probabilities, it.groups)
    _tags(row_metadata.tags)
    for mask in (it.open, it.open if it.kept is None else it.kept):
        _require("the steps' rows", mask.shape == (count,))
    _require("the steps' rows", all(0 <= at < count for at in (*it.padding, *it.spent)))
    _require("the padding", not it.open[it.padding].any())


def _fields(names: tuple[str, ...], partition: SavedPartition) -> None:
    _distinct("fields", names)
    _require("the fields", set(names) <= partition.schema.fields.keys())


def _columns(columns: Mapping[str, NDArray[Any]], count: int) -> None:
    for name, values in columns.items():
        known = name not in ("key", "tags", "group")
        typed = name not in _DTYPES or values.dtype == _DTYPES[name]
        _require(f"column {name!r:.40}", known and typed and values.shape == (count,))


def _tags(encoded: list[bytes | None] | None) -> None:
    for data in set(encoded or ()):
        if data is not None:
            decode(_TAGS, data)


def _ids(what: str, ids: Ids, next_row: int, *, ascending: bool = False) -> None:
    _require(f"the ids of the {what}", ids.ndim == 1 and _within(ids, next_row))
    _require(f"the ids of the {what}", not ascending or bool((ids[1:] > ids[:-1]).all()))


def _within(values: NDArray[Any], stop: int) -> bool:
    return not values.size or bool(values.min() >= 0 and values.max() < stop)


def _counts(*counts: int) -> None:
    _require("the counters", all(0 <= count < 2**62 for count in counts))


def _each(what: str, count: int, *columns: Sized | None) -> None:
    _require(f"the {what}", all(column is None or len(column) == count for column in columns))


def _distinct(what: str, values: Collection[object]) -> None:
    _require(f"the {what}", len(set(values)) == len(values))


def _require(what: str, holds: bool) -> None:
    if not holds:
        raise ValueError(f"nonsense in {what}")
