"""Cuts writes into parts of one size, and turns reads into few requests for those parts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

from tqasync.backends._common.names import size_of
from tqasync.errors import DataLost
from tqasync.protocols import Read


def flatten(buffers: Iterable[memoryview]) -> list[memoryview]:
    """The buffers that hold anything, as bytes: redis-py frames a typed view by its item count."""
    return [buffer.cast("B") for buffer in buffers if buffer.nbytes]


def cut(views: Iterable[memoryview], part_size: int) -> list[list[memoryview]]:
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
    """One request: bytes `start` to `stop` of one part, and the buffers that want them."""

    blob: str
    part: int
    start: int
    stop: int
    targets: list[tuple[int, memoryview]]
    """Each buffer with its offset in the span, in order and without overlap."""

    @property
    def size(self) -> int:
        return self.stop - self.start

    def fill(self, data: bytes, place: str) -> None:
        """Hand out a store's reply. Stores answer a range that they lack with fewer bytes."""
        if len(data) != self.size:
            raise lost(self.blob, place)
        source = memoryview(data)
        for offset, into in self.targets:
            into[:] = source[offset : offset + len(into)]


def plan(reads: Sequence[Read], *, part_size: int, max_gap: int, place: str) -> list[RangeRequest]:
    """The requests that serve `reads`. Ranges at most `max_gap` bytes apart share one."""
    by_blob: dict[str, list[tuple[int, memoryview]]] = {}
    for blob, offset, into in reads:
        if into.nbytes:
            by_blob.setdefault(blob, []).append((offset, into.cast("B")))

    spans: list[RangeRequest] = []
    for blob, ranges in by_blob.items():
        size = size_of(blob)
        if size is None or any(at < 0 or at + len(into) > size for at, into in ranges):
            raise lost(blob, place)
        span = None
        for part, start, into in sorted(_within_parts(ranges, part_size), key=itemgetter(0, 1)):
            if span is None or span.part != part or not 0 <= start - span.stop <= max_gap:
                span = RangeRequest(blob, part, start, start, [])
                spans.append(span)
            span.targets.append((start - span.start, into))
            span.stop = start + len(into)
    return spans


def lost(blob: str, place: str) -> DataLost:
    return DataLost(
        f"blob {blob} is missing from {place}, or too short: it was evicted, removed or truncated"
    )


def _within_parts(
    ranges: Iterable[tuple[int, memoryview]], part_size: int
) -> Iterator[tuple[int, int, memoryview]]:
    for offset, into in ranges:
        part, start = divmod(offset, part_size)
        while start + len(into) > part_size:
            yield part, start, into[: part_size - start]
            part, start, into = part + 1, 0, into[part_size - start :]
        yield part, start, into
