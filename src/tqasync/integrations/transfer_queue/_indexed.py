"""The client's calls on rows by global index. They run on the link's thread."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from tensordict import TensorDict

import tqasync
from tqasync._async.retry import exponential_backoff
from tqasync._formatting import abbreviate
from tqasync.integrations.transfer_queue import _columns as columns
from tqasync.integrations.transfer_queue import _objects as objects
from tqasync.integrations.transfer_queue._columns import Column
from tqasync.integrations.transfer_queue._connection import ShimConnection
from tqasync.integrations.transfer_queue._index_service import IndexedRows, IndexService
from tqasync.integrations.transfer_queue.metadata import BatchMeta, Schema, rows_by_partition
from tqasync.integrations.transfer_queue.store import StorageKeyNotFoundError, native_keys

logger = logging.getLogger("tqasync.integrations.transfer_queue.indexed")

FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.25


class TooFewRows(RuntimeError):
    """Without `polling_mode`, a fetch has waited as long as it may."""


async def insert(
    link: ShimConnection, partition: str, fields: Sequence[str], size: int
) -> BatchMeta:
    indexes = (await link.ask(IndexService.insert, partition, size)).indexes if size else []
    return BatchMeta(indexes, [partition] * len(indexes), {it: _unknown() for it in fields})


def _unknown() -> dict[str, Any]:
    """The schema of a field that none of a meta's rows has."""
    return {"dtype": None, "shape": None, "is_nested": False, "is_non_tensor": False}


async def fetch(
    link: ShimConnection,
    partition: str,
    fields: list[str],
    size: int,
    task: str,
    config: dict[str, Any],
) -> BatchMeta:
    # TransferQueue gives up at its first check that comes after its timeout.
    patience = max(
        float(os.environ.get("TQ_CONTROLLER_GET_METADATA_TIMEOUT", 1)),
        float(os.environ.get("TQ_CONTROLLER_GET_METADATA_CHECK_INTERVAL", 5)),
    )
    clock, waits = asyncio.get_running_loop().time, exponential_backoff(FIRST_PAUSE, _LONGEST_PAUSE)
    deadline = clock() + patience
    while True:
        answer = await link.ask(IndexService.fetch, partition, fields, size, task, config)
        if isinstance(answer, IndexedRows):
            meta = await describe(link, answer, fields)
            meta.production_status[:] = 1
            for field in fields:  # with no field, a batch that was cleared would read as empty
                meta.field_schema.setdefault(field, _unknown())
            return meta
        if answer.polling:
            return BatchMeta.empty()
        if clock() >= deadline:
            raise TooFewRows(
                f"Timeout: task {task!r} needs {size} rows of partition {partition!r} with the "
                f"fields {fields}, and {answer.ready} are ready after {patience:.3g} s. Set "
                "controller.polling_mode, or raise TQ_CONTROLLER_GET_METADATA_TIMEOUT"
            )
        # Keyed puts pass the actor by, so it has no news to wake this call with.
        await asyncio.sleep(next(waits))


async def describe(
    link: ShimConnection, selection: IndexedRows, fields: Sequence[str] | None
) -> BatchMeta:
    """A row is ready if it has each of `fields` that any has; by default, those that all have."""
    indexes, positions, rows = selection
    fields = columns.fields_among(rows.fields) if fields is None else fields
    tags: list[dict[Any, Any]] = [{}] * len(indexes)
    for position, tag in zip(positions, objects.from_native(rows.tags), strict=True):
        tags[position] = tag
    schema: Schema = {}
    held = np.zeros(len(indexes), np.int64)
    async for field, places, forms in _forms(link, selection, fields):
        spread = np.zeros((len(indexes), forms.shape[1]), np.int64)
        spread[places] = forms
        schema[field] = columns.schema_of(spread)
        held[places] += 1
    ready = (held == len(schema)) & bool(schema)
    return BatchMeta(indexes, [rows.partition] * len(indexes), schema, ready, custom_meta=tags)


async def _forms(
    link: ShimConnection, selection: IndexedRows, fields: Sequence[str]
) -> AsyncIterator[tuple[str, list[int], columns.Forms]]:
    """Each field that some rows have, their positions, and its forms there."""
    _, positions, rows = selection
    if not rows:
        return
    wanted, store = list(dict.fromkeys(fields)), link.store
    common = [field for field in wanted if columns.form_name(field) in rows.fields]
    with suppress(tqasync.NotFound):  # some have just been cleared
        for field, forms in zip(common, await store.forms(rows, common), strict=True):
            wanted.remove(field)
            yield field, positions, forms
    position_of = dict(zip(rows.keys, positions, strict=True))
    for field in wanted:
        while having := await store.find(
            rows.partition, native_keys(rows), [columns.form_name(field)]
        ):
            with suppress(tqasync.NotFound):
                [forms] = await store.forms(having, [field])
                yield field, [position_of[key] for key in having.keys], forms
                break


async def add(
    link: ShimConnection, partition: str, data: dict[str, Column], size: int
) -> BatchMeta:
    indexes, _, rows = await link.ask(IndexService.insert, partition, size)
    try:
        await link.store.update(rows, data, [{}] * len(rows))
    except BaseException:
        # Rows that never get their fields would keep the partition from ever being consumed.
        with suppress(RuntimeError):
            await link.ask(IndexService.clear, partition, indexes)
        raise
    return BatchMeta(indexes, [partition] * size)


async def update(link: ShimConnection, meta: BatchMeta, data: dict[str, Column]) -> None:
    """Add these fields, and store the meta's tags."""
    async for places, rows, gone in _locate(link, meta, claim=True):
        if gone:
            logger.warning("%s, so nothing is written to them", gone)
        if rows:
            whole = len(places) == meta.size
            part = data if whole else {field: it.take(places) for field, it in data.items()}
            await link.store.update(rows, part, [meta.custom_meta[row] for row in places])


async def read(link: ShimConnection, meta: BatchMeta) -> TensorDict:
    fields = meta.field_names
    if not meta or not fields:
        return TensorDict({}, batch_size=[0])
    parts = [part async for part in _locate(link, meta, claim=False)]
    if gone := next((gone for _, _, gone in parts if gone), None):
        raise StorageKeyNotFoundError(gone)
    if len(parts) == 1:
        return await link.store.read(parts[0][1], fields)
    table: dict[str, list[Any]] = {field: [None] * meta.size for field in fields}
    for places, rows, _ in parts:
        for field, values in (await link.store.read_rows(rows, fields)).items():
            for place, value in zip(places, values, strict=True):
                table[field][place] = value
    batch = {field: columns.stack(field, values) for field, values in table.items()}
    return TensorDict(batch, batch_size=[meta.size])


async def clear(link: ShimConnection, meta: BatchMeta) -> None:
    for partition, places in rows_by_partition(meta).items():
        await link.ask(
            IndexService.clear, partition, [int(meta.global_indexes[row]) for row in places]
        )


async def _locate(
    link: ShimConnection, meta: BatchMeta, *, claim: bool
) -> AsyncIterator[tuple[list[int], tqasync.BatchMeta, str | None]]:
    """For each partition: where in the meta its rows are, those rows, and word of any missing."""
    for partition, places in rows_by_partition(meta).items():
        indexes = [int(meta.global_indexes[row]) for row in places]
        _, found, rows = await link.ask(IndexService.locate, partition, indexes, claim)
        gone = sorted(set(indexes) - {indexes[position] for position in found})
        shown = abbreviate(map(str, gone), len(gone))
        word = f"partition {partition!r} has no rows at the indexes {shown}"
        yield [places[position] for position in found], rows, word if gone else None
