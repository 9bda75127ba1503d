"""Checks that the parts of a checkpoint's state fit together, before any of it is loaded.

A checksum shows only that a file is as it was written. Limits do not apply here: what one
controller has held, another may restore.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sized
from itertools import chain
from typing import Any

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from tqasync._controller import validation
from tqasync._controller.persistence.snapshot import SavedPartition, SavedStep, SavedTask, Snapshot
from tqasync._controller.state.epochs import ArchivedEpoch, EpochArchive
from tqasync._controller.state.groups import GroupRecord
from tqasync._controller.state.task import LEASED, SETTLED
from tqasync._wire import BLOB, CELL_WORDS, MiniStep, Watermark, decode
from tqasync.protocols import Ids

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
    """Raise ValueError for nonsense, or LookupError where one part names a missing one."""
    _check_counts(saved.next_row, saved.next_step, saved.revision, saved.last_group)
    _check_distinct("partitions", [partition.name for partition in saved.partitions])
    blobs = [name for partition in saved.partitions for name in partition.blobs.names]
    _check_distinct("blobs", blobs)
    schemas = {partition.name: partition.schema for partition in saved.partitions}
    for fed, feeds in saved.feeds.records.items():
        for name, feed in feeds.items():
            _check_counts(feed.next, feed.rows, feed.runs, feed.admitted, *feed.ahead)
            _require("the feeds", name == feed.name)
            _require("the feeds", all(field in schemas[fed].fields for field in feed.fields))
    for partition in saved.partitions:
        _check_rows(partition, saved.next_row)
        _check_schema(partition)
        _check_blobs(partition)
        _check_dropped(partition, saved.next_row)
        _check_groups(partition, saved.next_row)
        _check_distinct("tasks", [task.key for task in partition.tasks])
        for task in partition.tasks:
            _check_task(task, partition, saved)
        for name, archive in partition.archives.items():
            _check_archive(name, archive, partition, saved.next_row)


def _check_rows(partition: SavedPartition, next_row: int) -> None:
    _check_counts(partition.freed, partition.discarded, partition.placed, partition.put)
    _check_counts(*partition.missed.values())
    _require("the version", 0 <= partition.version < 2**63)
    _check_ids("rows", partition.ids, next_row, ascending=True)
    count, fields = len(partition.ids), len(partition.dense_fields)
    _require("the cells", partition.cells.shape == (count, fields, CELL_WORDS))
    _check_sparse_cells(partition)
    _check_columns(partition.columns, count)
    _check_lengths("labels", count, partition.keys, partition.tags, partition.row_groups)
    _check_distinct("keys", [key for key in partition.keys or () if key is not None])
    _check_tags(partition.tags)


def _check_sparse_cells(partition: SavedPartition) -> None:
    if (sparse := partition.sparse) is None:
        return
    _check_fields(tuple(sparse.names), partition)
    indexes = {name: index for index, name in enumerate(partition.schema.fields)}
    rows, fields, cells = sparse.rows, sparse.fields, sparse.cells
    _check_ids("cells", rows, len(partition.ids))
    _require("the cells", fields.shape == rows.shape and cells.shape == (len(rows), CELL_WORDS))
    _require("the cells", bool(np.isin(fields, [indexes[name] for name in sparse.names]).all()))
    _require("the cells", len(np.unique(rows * len(indexes) + fields)) == len(rows))
    _require("the cells", bool(cells[:, BLOB].all()))


def _check_schema(partition: SavedPartition) -> None:
    fields = partition.schema.fields
    validation.check_declared_numbers(partition.schema.declared)
    valid = all(map(validation.is_valid_field, fields, fields.values()))
    _require("the fields", valid and not validation.has_nested_values(fields))
    inferred = partition.schema.inferred
    _require(
        "the fields",
        all(validation.is_valid_inference(fields[name], inferred[name]) for name in inferred),
    )
    for types in partition.schema.widenings:
        valid = all(map(validation.is_valid_field, types, types.values()))
        _require("the fields", valid and types.keys() <= fields.keys())


def _check_blobs(partition: SavedPartition) -> None:
    blobs = partition.blobs
    for column in (blobs.numbers, blobs.counted, blobs.extents):
        _require("the blobs", column.shape == (len(blobs.names),) and _within(column, 2**60))
    known = _within(blobs.generations, partition.schema.generation + 1)
    _require("the blobs", known and blobs.generations.shape in (blobs.numbers.shape, (0,)))
    _check_distinct("blobs", [0, *blobs.numbers.tolist()])


def _check_dropped(partition: SavedPartition, next_row: int) -> None:
    rows = partition.dropped
    _require("the dropped rows", len(rows) <= (partition.schema.declared.keep_dropped or 0))
    ids = np.array([row.id for row in rows], np.int64)
    _check_ids("dropped rows", ids, next_row)
    _check_distinct("dropped rows", ids.tolist())
    _require("the dropped rows", all(0 <= row.epoch < 2**63 for row in rows))
    has_copy = np.array([row.copy is not None for row in rows], bool)
    _require("the dropped rows", bool((np.isin(ids, partition.ids) != has_copy).all()))
    if not (copies := [row.copy for row in rows if row.copy]):
        return
    parts = [copy.row_metadata for copy in copies]
    _require("the dropped rows", all(len(each.ids) == ids.itemsize for each in parts))
    _require("the dropped rows", b"".join(each.ids for each in parts) == ids[has_copy].tobytes())
    _check_lengths("dropped rows", 1, *(column for each in parts for column in astuple(each)[1:]))
    _check_tags([each.tags[0] for each in parts if each.tags])
    versions = (each.versions[0] for each in parts if each.versions)
    _require("the dropped rows", all(0 <= version < 2**63 for version in versions))
    _check_fields(tuple({name for copy in copies for name in copy.cells}), partition)
    words = set(chain.from_iterable(cell for copy in copies for cell in copy.cells.values()))
    _require("the dropped rows' cells", all(0 <= word < 2**32 for word in words))


def _check_groups(partition: SavedPartition, next_row: int) -> None:
    saved = partition.groups
    _check_counts(saved.first_id - 1, saved.last_id, saved.repeats)
    _check_distinct("groups", [group.id for group in saved.all])
    by_id = {group.id: group for group in saved.all}
    row_groups = partition.row_groups or [0] * len(partition.ids)
    group_of = dict(zip(partition.ids.tolist(), row_groups, strict=True)) if saved.all else {}
    live = Counter(row_groups)
    for group in saved.all:
        here = [group_of[id] for id in group.ids if id in group_of]
        _require("the groups", here == [group.id] * live[group.id] and len(here) == group.live)
        _require("the groups", saved.first_id <= group.id <= saved.last_id)
        _check_group(group, next_row)
    prompts = (group.prompt for group in saved.all if group.prompt)
    _require("the prompts", all(prompt.partition == partition.name for prompt in prompts))
    _require("the groups", all(by_id[id].size is None for id in saved.running))
    _require("the groups", all(by_id[id].size for id in saved.sized))
    _require("the groups", set(saved.emptied) <= {by_id[id].key for id in saved.sized})


def _check_group(group: GroupRecord, next_row: int) -> None:
    ordered = group.ids == sorted(set(group.ids)) and all(0 <= id < next_row for id in group.ids)
    aged = not group.ids if group.oldest is None else 0 <= group.oldest < 2**63
    fits = group.size is None or group.size >= len(group.ids)
    _require("the groups", ordered and aged and fits and 0 <= (group.admitted or 0) < 2**63)
    _require("the groups' reserves", 0 <= group.reserved < 2**60)
    _require("the groups' blobs", 0 <= group.pinned_blob < 2**32)
    _require("the prompts", not group.prompt or all(0 <= id < next_row for id in group.prompt.ids))


def _check_task(task: SavedTask, partition: SavedPartition, saved: Snapshot) -> None:
    _require("the tasks", task.key[0] == partition.name and 0 <= task.key[2] < 2**63)
    validation.check_config_numbers(task.config)
    _check_counts(task.done, task.redelivered, abs(task.spared), *task.dropped.values())
    _check_counts(task.acked, *task.dropped_earlier.values())
    for following, undone in task.numbers.values():
        _check_counts(following, *undone)
    _check_columns(task.columns, len(partition.ids))
    states = task.columns.get("state", np.zeros(len(partition.ids), np.uint8))
    _require("the rows' states", _within(states, SETTLED + 1))
    if task.sampler and task.sampler.fields is not None:
        _check_fields(task.sampler.fields, partition)
        _require("the samplers", task.config.balance in (None, *task.sampler.fields))

    _check_progress(task, saved)
    order = [step.id for step in task.steps]
    _require("the steps", order == sorted(set(order)))
    groups = (group for each in saved.partitions for group in each.groups.all)
    prompts = (group.prompt for group in groups if group.prompt and group.prompt.task == task.key)
    leased = [np.array([id for prompt in prompts for id in prompt.ids], np.int64)]
    for step in task.steps:
        _check_step(step, task, partition, saved)
        leased.append(step.ids[step.open if step.kept is None else step.open & ~step.kept])
    held = np.sort(np.concatenate(leased))
    held = held[np.isin(held, partition.ids)]
    _require("the leases", np.array_equal(held, partition.ids[states == LEASED]))


def _check_archive(
    name: str, archive: EpochArchive, partition: SavedPartition, next_row: int
) -> None:
    active, bounds = (
        {task.key[2] for task in partition.tasks if task.key[1] == name},
        archive.forgotten,
    )
    _require("the epochs", bool(active) and active.isdisjoint(archive.epochs))
    _require("the epochs", len(bounds) % 2 == 0 and bounds == sorted(set(bounds)))
    _check_counts(
        archive.acked, archive.redelivered, abs(archive.spared), *archive.dropped.values()
    )
    for number, epoch in archive.epochs.items():
        _require("the epochs", 0 <= number < 2**63)
        _check_archived_epoch(epoch, next_row)
    if archive.common:
        _check_archived_epoch(archive.common, next_row)


def _check_archived_epoch(epoch: ArchivedEpoch, next_row: int) -> None:
    validation.check_config_numbers(epoch.config)
    _check_counts(
        epoch.done, epoch.acked, epoch.redelivered, abs(epoch.spared), epoch.settled.start
    )
    _check_counts(*epoch.dropped.values(), *epoch.dropped_earlier.values(), *epoch.failures)
    for following, undone in epoch.numbers.values():
        _check_counts(following, *undone)
    lengths = epoch.settled.lengths
    is_runs = lengths.ndim == 1 and lengths.dtype.kind == "u" and _within(lengths, next_row + 1)
    _require("the epochs", is_runs and all(0 <= count < 2**32 for count in epoch.failures.values()))
    marks = [epoch.goal or Watermark()]
    for progress in epoch.progress.values():
        marks += [progress.finished, progress.begun]
        for entry in progress.in_flight.values():
            marks.append(entry.mark)
            if entry.returned is None:
                raise ValueError("an archived epoch has a step under way")
            _check_ids("steps", entry.returned, next_row)
    for mark in marks:
        validation.check_watermark(mark)


def _check_progress(task: SavedTask, saved: Snapshot) -> None:
    """Check that the steps in flight are exactly those that have begun and are not undone."""
    marks, standing = [task.goal or Watermark()], set()
    for cohort, progress in task.progress.items():
        marks += [progress.finished, progress.begun]
        for id, entry in progress.in_flight.items():
            marks.append(entry.mark)
            if entry.returned is None:
                standing.add((cohort, id))
            else:
                _check_ids("steps", entry.returned, saved.next_row)
                _require("the progress", id < saved.next_step)
    for mark in (*marks, *(mark for step in task.steps for mark in (step.mark, step.position))):
        validation.check_watermark(mark)
    ranked = task.config.ranked
    started = (step for step in task.steps if step.number is not None)
    begun = {(step.cohort if ranked else "", step.id) for step in started}
    _require("the progress", standing == begun)


def _check_step(
    step: SavedStep, task: SavedTask, partition: SavedPartition, saved: Snapshot
) -> None:
    _check_ids("steps", step.ids, saved.next_row)
    count, row_metadata = len(step.ids), step.row_metadata
    sizes = [size for share in step.shares for size in share]
    _require("the steps", 0 <= step.id < saved.next_step)
    _require("the steps", not task.config.lockstep or not step.cohort)
    _check_counts(step.number or 0, step.generation)
    _check_fields(step.fields, partition)
    _require("the steps' cells", step.cells.shape == (count, len(step.fields), CELL_WORDS))
    _require("the shares", len(step.shares) == task.config.shares and all(step.shares))
    _require("the shares", sum(sizes) == count and min(sizes) > 0)
    _require("the steps' rows", row_metadata.ids == step.ids.tobytes())
    _check_lengths("steps' rows", count, row_metadata.keys, row_metadata.tags)
    _check_lengths("steps' rows", count, row_metadata.groups, row_metadata.versions)
    _check_lengths("steps' rows", count, row_metadata.probabilities, step.groups)
    _check_lengths("steps' rows", count, row_metadata.group_ids)
    _check_tags(row_metadata.tags)
    for mask in (step.open, step.open if step.kept is None else step.kept):
        _require("the steps' rows", mask.shape == (count,))
    _require("the steps' rows", all(0 <= at < count for at in (*step.padding, *step.consumed)))
    _require("the padding", not step.open[step.padding].any())
    if step.mini_steps is not None:
        _check_mini_steps(step.mini_steps, step.shares)


def _check_mini_steps(by_share: list[list[MiniStep]], shares: list[list[int]]) -> None:
    """Check that every rank has as many micro-batches, which hold just the rows of its share."""
    counts = {tuple(len(each.micro_batches) for each in own) for own in by_share}
    _require("the mini-steps", len(by_share) == len(shares) and len(counts) == 1)
    _require("the mini-steps", all(counts.pop()))
    for own, sizes in zip(by_share, shares, strict=True):
        batches = [rows for each in own for rows in each.micro_batches]
        _require("the mini-steps", len(sizes) == 1 and all(batches))
        _require("the mini-steps", set().union(*batches) == set(range(sizes[0])))


def _check_fields(names: tuple[str, ...], partition: SavedPartition) -> None:
    _check_distinct("fields", names)
    _require("the fields", set(names) <= partition.schema.fields.keys())


def _check_columns(columns: Mapping[str, NDArray[Any]], count: int) -> None:
    for name, values in columns.items():
        known = name not in ("key", "tags", "group")
        typed = name not in _DTYPES or values.dtype == _DTYPES[name]
        _require(f"column {name!r:.40}", known and typed and values.shape == (count,))


def _check_tags(encoded: list[bytes | None] | None) -> None:
    for data in set(encoded or ()):
        if data is not None:
            decode(validation.TAGS, data)


def _check_ids(what: str, ids: Ids, next_row: int, *, ascending: bool = False) -> None:
    _require(f"the ids of the {what}", ids.ndim == 1 and _within(ids, next_row))
    _require(f"the ids of the {what}", not ascending or bool((ids[1:] > ids[:-1]).all()))


def _within(values: NDArray[Any], stop: int) -> bool:
    return not values.size or bool(values.min() >= 0 and values.max() < stop)


def _check_counts(*counts: int) -> None:
    _require("the counters", all(0 <= count < 2**62 for count in counts))


def _check_lengths(what: str, count: int, *columns: Sized | None) -> None:
    _require(f"the {what}", all(column is None or len(column) == count for column in columns))


def _check_distinct(what: str, values: Collection[object]) -> None:
    _require(f"the {what}", len(set(values)) == len(values))


def _require(what: str, holds: bool) -> None:
    if not holds:
        raise ValueError(f"nonsense in {what}")
