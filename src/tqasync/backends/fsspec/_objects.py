"""The `Storage` for remote file systems: a blob is a run of objects in the queue's folder."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol, TypeVar

from tqasync._async.concurrency import for_each
from tqasync.backends._common import names, ranges
from tqasync.backends._common.redacted_url import RedactedUrl
from tqasync.backends._common.retry_policy import RetryPolicy
from tqasync.backends._common.rollback import whole_or_deleted
from tqasync.backends.fsspec import _layout as layout
from tqasync.errors import Disconnected, Error
from tqasync.protocols import Read, Site

T = TypeVar("T")

# Each part is one plain upload. A multipart upload whose writer died would be billed, yet show in
# no listing.
PART_BYTES = 16 << 20
# A request costs more than this many bytes do.
_MAX_GAP = 64 << 10
_SLOWEST_BYTES_PER_SECOND = 1 << 20
_SLOWEST_REMOVALS_PER_SECOND = 100
_LISTING_SECONDS = 120


class RemoteFolder(Protocol):
    """The queue's folder on a remote file system. Every method is safe to repeat."""

    @property
    def concurrency(self) -> int:
        """How many requests may overlap."""

    @property
    def removal_batch(self) -> int:
        """How many names `remove` takes."""

    async def connect(self, *, create: bool) -> None: ...

    async def write(self, name: str, views: Sequence[memoryview]) -> None: ...

    async def read(self, name: str, start: int, stop: int) -> bytes:
        """Return as much of the range as there is: nothing, if the file is missing."""

    async def remove(self, files: Sequence[str]) -> None: ...

    async def list(self, prefix: str) -> Sequence[str]: ...

    async def aclose(self, *, remove: bool) -> None: ...

    def diagnose(self, cause: Exception) -> Error: ...


class ObjectStorage:
    shares_blobs = True

    def __init__(self, site: Site, folder: RemoteFolder) -> None:
        self._site = site
        self._place = str(RedactedUrl(site))
        self._folder = folder
        self._namer = names.BlobNamer(site.writer)
        self._patience = RetryPolicy(site.options, folder.diagnose)
        self._slots = asyncio.Semaphore(folder.concurrency)
        self._marked = False
        self._outages = 0
        self._last_outage = ""

    def __repr__(self) -> str:
        return f"<ObjectStorage {layout.folder_of(self._place, self._site.queue)}>"

    async def start(self) -> None:
        stamp = self._site.queue.encode()
        await self._request(partial(self._folder.connect, create=self._site.owner))
        if self._site.owner:
            await self._request(partial(self._folder.write, layout.MARKER, [memoryview(stamp)]))
            self._marked = True
        elif await self._request(partial(self._folder.read, layout.MARKER, 0, len(stamp))) != stamp:
            raise layout.unseen(self._place, self._site.queue)

    async def put(self, buffers: Sequence[memoryview]) -> str:
        views = ranges.flatten(buffers)
        blob = self._namer.next(sum(map(len, views)))
        parts = ranges.cut(views, PART_BYTES)

        async def write(index: int) -> None:
            attempt = partial(self._folder.write, names.part_name(blob, index), parts[index])
            await self._request(attempt, sum(map(len, parts[index])) / _SLOWEST_BYTES_PER_SECOND)

        writing = for_each(range(len(parts)), write, limit=self._folder.concurrency)
        await whole_or_deleted(blob, writing, self.delete)
        return blob

    async def get(self, reads: Sequence[Read]) -> None:
        async def read(span: ranges.RangeRequest) -> None:
            part = names.part_name(span.blob, span.part)
            attempt = partial(self._folder.read, part, span.start, span.stop)
            data = await self._request(attempt, span.size / _SLOWEST_BYTES_PER_SECOND)
            span.fill(data, self._place)

        spans = ranges.plan(reads, part_size=PART_BYTES, max_gap=_MAX_GAP, place=self._place)
        await for_each(spans, read, limit=self._folder.concurrency)

    async def delete(self, blobs: Sequence[str]) -> None:
        parts, step = names.parts_of(blobs, PART_BYTES), self._folder.removal_batch

        async def remove(first: int) -> None:
            batch = parts[first : first + step]
            attempt = partial(self._folder.remove, batch)
            await self._request(attempt, len(batch) / _SLOWEST_REMOVALS_PER_SECOND)

        await for_each(range(0, len(parts), step), remove, limit=self._folder.concurrency)

    async def list(self, writer: str | None = None) -> Sequence[str]:
        # A listing may take minutes, so a small request first shows that the store answers at all.
        await self._request(partial(self._folder.read, layout.MARKER, 0, 1))
        attempt = partial(self._folder.list, names.writer_prefix(writer))
        return names.blobs_among(await self._request(attempt, _LISTING_SECONDS))

    async def aclose(self) -> None:
        marked, self._marked = self._marked, False
        emptied = False
        try:
            with suppress(Error):
                if marked and not await self.list():
                    await self._request(partial(self._folder.remove, [layout.MARKER]))
                    emptied = True
        finally:
            await self._folder.aclose(remove=emptied)

    async def _request(self, attempt: Callable[[], Awaitable[T]], extra: float = 0.0) -> T:
        outages = self._outages
        # The clock starts once a slot is free: waiting in line is not the store's silence.
        async with self._slots:
            if self._outages != outages:  # this request has sat through that outage too
                raise Disconnected(self._last_outage)
            try:
                return await self._patience.request(attempt, extra=extra)
            except Disconnected as error:
                self._outages += 1
                self._last_outage = str(error)
                raise
