"""Blobs stored as parts of one size: their names, splitting writes, and planning range reads.

A blob's name is `<writer>-<serial>-<size>`. It carries the size, so any process knows the blob's
parts without asking the store.
"""

import itertools
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter

from tqasync.errors import DataLost, Disconnected, Error
from tqasync.protocols import Read

_NAME = re.compile(r"[A-Za-z0-9]+-[0-9]+-([0-9]{1,12})")  # so that its parts can be listed


class BlobNamer:
    """Generates blob names that are unique across writers and calls."""

    def __init__(self, writer: str) -> None:
        self._writer = writer
        self._serials = itertools.count()

    def next(self, size: int) -> str:
        return f"{self._writer}-{next(self._serials)}-{size}"


def size_of(blob: str) -> int | None:
    """The size of a blob, or None for a string that is not a blob's name."""
    match = _NAME.fullmatch(blob)
    return int(match[1]) if match else None


def writer_prefix(writer: str | None) -> str:
    """What the names of one writer's blobs, or of all blobs, start with."""
    return "" if writer is None else f"{writer}-"


def part_name(blob: str, index: int) -> str:
    return f"{blob}.{index}"


def part_names(blobs: Iterable[str], part_size: int) -> list[str]:
    """The names of all the parts of these blobs."""
    return [
        part_name(blob, index)
        for blob in blobs
        if (size := size_of(blob)) is not None
        for index in range(max(1, -(-size // part_size)))
    ]


def listed_blobs(stored: Iterable[str]) -> list[str]:
    """The blobs that have any part in a store's listing. Other entries are ignored."""
    stems = {name.partition(".")[0] for name in stored}
    return sorted(stem for stem in stems if size_of(stem) is not None)


def flatten(buffers: Iterable[memoryview]) -> list[memoryview]:
    """The non-empty buffers, cast to bytes: redis-py frames a typed view by its item count."""
    return [buffer.cast("B") for buffer in buffers if buffer.nbytes]


def split_into_parts(views: Iterable[memoryview], part_size: int) -> list[list[memoryview]]:
    """Regroup flat views into parts, without copying. An empty blob is one empty part."""
    parts: list[list[memoryview]] = [[]]
    room = part_size
    for view in views:
        while view:
            if not room:
                parts.append([])
                room = part_size
            head, view = view[:room], view[room:]
            parts[-1].append(head)
            room -= len(head)
    return parts


@dataclass(slots=True)
class RangeRequest:
    """A request for bytes `start` to `stop` of one part, and the buffers to fill with them."""

    blob: str
    part: int
    start: int
    stop: int
    targets: list[tuple[int, memoryview]]
    """Each buffer with its offset in the range, in order and without overlap."""

    @property
    def size(self) -> int:
        return self.stop - self.start

    def fill(self, data: bytes, url: str) -> None:
        """Copy a store's reply to the targets. A short reply means that the range is lost."""
        if len(data) != self.size:
            raise blob_lost(self.blob, url)
        source = memoryview(data)
        for offset, into in self.targets:
            into[:] = source[offset : offset + len(into)]


def plan_reads(
    reads: Sequence[Read], *, part_size: int, max_gap: int, url: str
) -> list[RangeRequest]:
    """The requests that serve `reads`. Ranges at most `max_gap` bytes apart share one."""
    by_blob: dict[str, list[tuple[int, memoryview]]] = {}
    for blob, offset, into in reads:
        if into.nbytes:
            by_blob.setdefault(blob, []).append((offset, into.cast("B")))

    requests: list[RangeRequest] = []
    for blob, ranges in by_blob.items():
        size = size_of(blob)
        if size is None or any(at < 0 or at + len(into) > size for at, into in ranges):
            raise blob_lost(blob, url)
        request = None
        for part, start, into in sorted(_split_at_parts(ranges, part_size), key=itemgetter(0, 1)):
            if request is None or request.part != part or not 0 <= start - request.stop <= max_gap:
                request = RangeRequest(blob, part, start, start, [])
                requests.append(request)
            request.targets.append((start - request.start, into))
            request.stop = start + len(into)
    return requests


def blob_lost(blob: str, url: str) -> DataLost:
    return DataLost(
        f"blob {blob} is missing from {url}, or too short: it was evicted, removed or truncated"
    )


def _split_at_parts(
    ranges: Iterable[tuple[int, memoryview]], part_size: int
) -> Iterator[tuple[int, int, memoryview]]:
    for offset, into in ranges:
        part, start = divmod(offset, part_size)
        while start + len(into) > part_size:
            yield part, start, into[: part_size - start]
            part, start, into = part + 1, 0, into[part_size - start :]
        yield part, start, into


async def delete_on_failure(
    blob: str, writing: Awaitable[None], delete: Callable[[Sequence[str]], Awaitable[None]]
) -> None:
    """Await the write of a blob, and delete its stored parts if the write fails.

    The parts that did fit would otherwise keep a full store full.
    """
    try:
        await writing
    except Disconnected:
        raise  # a deletion would only wait through the same outage
    except Error:
        with suppress(Error):
            await delete([blob])
        raise
