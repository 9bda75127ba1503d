"""Decodes large columns of strings straight from shared memory, which spares them one copy."""

from collections.abc import Iterator

from tqasync._async.threads import ThreadPool
from tqasync._client.fetch.storage import StorageClient
from tqasync._codec.decode import ColumnRead
from tqasync._codec.objects import strings_of
from tqasync._hosting import MappedSpans

_MIN_BYTES = 4 << 20  # of a column: less is not worth a call on a thread
_MIN_VALUE_BYTES = 1 << 10  # on average: the copy of a shorter value is nothing beside its decoding


async def read_strings(
    storage: StorageClient, threads: ThreadPool, column_reads: list[ColumnRead]
) -> list[ColumnRead]:
    """Give `strings` to each column that can be decoded in place, and return the other columns."""
    mapped = [
        (column, spans)
        for column in column_reads
        if _is_worth_a_try(column) and (spans := storage.map_spans(column.spans))
    ]
    if mapped:
        await threads.run(_decode, mapped)
    return [column for column in column_reads if column.strings is None]


def _is_worth_a_try(column: ColumnRead) -> bool:
    if column.field.kind != "object" or column.part or column.is_checked:
        return False
    return column.nbytes >= max(_MIN_BYTES, _MIN_VALUE_BYTES * len(column.sizes))


def _decode(mapped: list[tuple[ColumnRead, MappedSpans]]) -> None:
    """Decode the columns that hold only strings, and whose blobs stay in place meanwhile.

    No other value is decoded here: its bytes may be another blob's by now, and could be unpickled.
    """
    for column, spans in mapped:
        strings = strings_of(list(_values(column, spans)))
        if spans.is_intact():
            column.strings = strings


def _values(column: ColumnRead, spans: MappedSpans) -> Iterator[memoryview]:
    """The bytes of each value. None lies in two spans."""
    parts, part, at = iter(spans.parts), memoryview(b""), 0
    for size in column.sizes:
        if size and at == len(part):
            part, at = next(parts), 0
        yield part[at : (at := at + size)]
