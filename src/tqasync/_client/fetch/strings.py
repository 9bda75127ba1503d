"""Decodes large columns of strings early: in shared memory, or while the other columns arrive."""

import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from tqasync._async.tasks import for_each
from tqasync._async.threads import ThreadPool
from tqasync._client.fetch.repeats import get_once
from tqasync._client.fetch.storage import StorageClient
from tqasync._codec.decode import ColumnRead
from tqasync._codec.objects import are_strings, strings_of
from tqasync._hosting import MappedSpans
from tqasync.errors import DataLost

_MIN_BYTES = 4 << 20  # less is not worth a call on a thread
_MIN_VALUE_BYTES = 1 << 10  # on average: the copy of a shorter value is nothing beside its decoding
_BYTES_PER_TURN = 2 << 20  # that are decoded while a socket's buffer fills


async def decode_in_place(
    storage: StorageClient, threads: ThreadPool, column_reads: list[ColumnRead]
) -> list[ColumnRead]:
    """Give `strings` to each column that needs no copy for that, and return the other columns."""
    mapped = [
        (column, spans)
        for column in column_reads
        if _is_worth_a_try(column) and (spans := storage.map_spans(column.spans))
    ]
    if mapped:
        await threads.run(_decode_mapped, mapped)
    return [column for column in column_reads if column.strings is None]


async def fill_strings_first(
    storage: StorageClient,
    threads: ThreadPool,
    column_reads: list[ColumnRead],
    fill: Callable[[list[ColumnRead]], Awaitable[None]],
) -> None:
    """Read the columns that may be strings, and decode them while `fill` reads the others."""
    first = list(filter(_is_worth_a_try, column_reads))
    others = [column for column in column_reads if not _is_worth_a_try(column)] if first else []
    if sum(column.nbytes for column in others) >= _MIN_BYTES:
        try:
            await get_once(storage, threads, [read for column in first for read in column.reads()])
        except DataLost:
            pass  # `fill` names the lost rows of all columns
        else:
            jobs: list[Callable[[], Awaitable[None]]]
            jobs = [partial(threads.run, _decode_filled, first), partial(fill, others)]
            await for_each(jobs, lambda job: job(), limit=2)
            return
    await fill(column_reads)


def _is_worth_a_try(column: ColumnRead) -> bool:
    if column.field.kind != "object" or column.part or column.is_checked:
        return False
    return column.nbytes >= max(_MIN_BYTES, _MIN_VALUE_BYTES * len(column.sizes))


def _decode_mapped(mapped: list[tuple[ColumnRead, MappedSpans]]) -> None:
    """Decode the columns that hold only strings, and whose blobs stay in place meanwhile.

    No other value is decoded here: its bytes may be another blob's by now, and could be unpickled.
    """
    for column, spans in mapped:
        if are_strings(values := list(_values(column, spans))):
            strings = strings_of(values)
            column.strings = strings if spans.is_intact() else None


def _values(column: ColumnRead, spans: MappedSpans) -> Iterator[memoryview]:
    """The bytes of each value. None lies in two spans."""
    parts, part, at = iter(spans.parts), memoryview(b""), 0
    for size in column.sizes:
        if size and at == len(part):
            part, at = next(parts), 0
        yield part[at : (at := at + size)]


def _decode_filled(column_reads: list[ColumnRead]) -> None:
    """Decode the columns that hold only strings, and often let the event loop have the GIL."""
    for column in column_reads:
        if are_strings(values := list(column.values())):
            column.strings = strings_of(_in_turns(values))


def _in_turns(values: list[memoryview]) -> Iterator[memoryview]:
    nbytes = 0
    for value in values:
        yield value
        if (nbytes := nbytes + len(value)) >= _BYTES_PER_TURN:
            nbytes = 0
            time.sleep(0)
