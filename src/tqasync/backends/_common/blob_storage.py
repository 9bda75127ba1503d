"""What the file, S3 and Redis backends share: naming blobs, splitting writes, and planning reads.

A blob's name is `<writer>-<serial>-<size>`. It carries the size, so any process knows the blob's
parts without asking the store.
"""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter

from tqasync.backends._common.redacted_url import RedactedUrl
from tqasync.errors import DataLost, Disconnected, Error
from tqasync.protocols import Read, Site

_NAME = re.compile(r"[A-Za-z0-9]+-[0-9]+-([0-9]{1,12})")  # so that its parts can be listed


def size_of(blob: str) -> int | None:
    """The size of a blob, or None for a string that is not a blob's name."""
    match = _NAME.fullmatch(blob)
    return int(match[1]) if match else None


def blobs_among(entries: Iterable[str]) -> list[str]:
    """The blobs that have any part in a store's listing. Other entries are ignored."""
    stems = {name.partition(".")[0] for name in entries}
    return sorted(stem for stem in stems if size_of(stem) is not None)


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

    def fill(self, url: RedactedUrl, data: bytes) -> None:
        """Copy a store's reply to the targets. A short reply means that the range is lost."""
        if len(data) != self.size:
            raise blob_lost(self.blob, url)
        source = memoryview(data)
        for offset, into in self.targets:
            into[:] = source[offset : offset + len(into)]


class BlobStorage(ABC):
    """The base of a `Storage` that names its own blobs, and reads them by range requests."""

    shares_blobs = True  # a request costs far more than a small put has bytes

    part_size: int
    """No request crosses a multiple of this many bytes of its blob."""

    max_gap = 0
    """Ranges at most this many bytes apart share a request."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._url = RedactedUrl(site)
        self._serials = itertools.count()

    async def put(self, buffers: Sequence[memoryview]) -> str:
        # Cast to bytes, since redis-py frames a typed view by its item count.
        views = [buffer.cast("B") for buffer in buffers if buffer.nbytes]
        blob = f"{self._site.writer}-{next(self._serials)}-{sum(map(len, views))}"
        await self._write(blob, views)
        return blob

    async def list(self, writer: str | None = None) -> Sequence[str]:
        return await self._list("" if writer is None else f"{writer}-")

    @abstractmethod
    async def _write(self, blob: str, views: Sequence[memoryview]) -> None: ...

    @abstractmethod
    async def _list(self, prefix: str) -> Sequence[str]:
        """The queue's blobs whose names start with `prefix`."""

    def _plan(self, reads: Sequence[Read]) -> Sequence[RangeRequest]:
        """The requests that serve `reads`."""
        by_blob: dict[str, list[tuple[int, memoryview]]] = {}
        for blob, offset, into in reads:
            if into.nbytes:
                by_blob.setdefault(blob, []).append((offset, into.cast("B")))

        requests: list[RangeRequest] = []
        for blob, ranges in by_blob.items():
            size = size_of(blob)
            if size is None or any(at < 0 or at + len(into) > size for at, into in ranges):
                raise blob_lost(blob, self._url)
            last, pieces = None, _split_ranges(ranges, self.part_size)
            for part, start, into in sorted(pieces, key=itemgetter(0, 1)):
                if last is None or last.part != part or not 0 <= start - last.stop <= self.max_gap:
                    last = RangeRequest(blob, part, start, start, [])
                    requests.append(last)
                last.targets.append((start - last.start, into))
                last.stop = start + len(into)
        return requests


class PartStorage(BlobStorage):
    """A `BlobStorage` on a server, where each part is an entry named `<blob>.<index>`."""

    async def delete(self, blobs: Sequence[str]) -> None:
        parts = [
            f"{blob}.{index}"
            for blob in blobs
            if (size := size_of(blob)) is not None
            for index in range(max(1, -(-size // self.part_size)))
        ]
        await self._remove_parts(parts)

    async def _write(self, blob: str, views: Sequence[memoryview]) -> None:
        parts: dict[int, list[memoryview]] = {0: []}  # an empty blob is one empty part
        offsets = itertools.accumulate(map(len, views), initial=0)
        for index, _, piece in _split_ranges(zip(offsets, views, strict=False), self.part_size):
            parts.setdefault(index, []).append(piece)
        try:
            await self._write_parts({f"{blob}.{index}": part for index, part in parts.items()})
        except Disconnected:
            raise  # a deletion would only wait through the same outage
        except Error:
            with suppress(Error):  # the parts that did fit would keep a full store full
                await self.delete([blob])
            raise

    @abstractmethod
    async def _write_parts(self, parts: Mapping[str, Sequence[memoryview]]) -> None: ...

    @abstractmethod
    async def _remove_parts(self, parts: Sequence[str]) -> None: ...


def blob_lost(blob: str, url: RedactedUrl) -> DataLost:
    return DataLost(
        f"blob {blob} is missing from {url}, or too short: it was evicted, removed or truncated"
    )


def _split_ranges(
    ranges: Iterable[tuple[int, memoryview]], part_size: int
) -> Iterator[tuple[int, int, memoryview]]:
    """Cut buffers, given with their offsets in a blob, into: a part, an offset in it, a piece."""
    for offset, into in ranges:
        part, start = divmod(offset, part_size)
        while start + len(into) > part_size:
            yield part, start, into[: part_size - start]
            part, start, into = part + 1, 0, into[part_size - start :]
        yield part, start, into
