"""The `Storage` for local and mounted disks: one file for each blob.

It goes to the operating system, since fsspec cannot read into a buffer that it is given.
"""

import asyncio
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

from tqasync._async.concurrency import for_each, wait_shielded
from tqasync._formats.journal import sync_folder
from tqasync.backends._common import names, ranges
from tqasync.backends._common.redacted_url import RedactedUrl
from tqasync.backends.fsspec import _layout as layout
from tqasync.backends.fsspec._errors import diagnose
from tqasync.errors import Error
from tqasync.protocols import Read, Site

T = TypeVar("T")

_THREADS = 4
# A job is what a thread reads in one go: enough to pay for the hand-over, and little enough that
# threads share a large read and a cancellation does not wait long.
_JOB_BYTES = 8 << 20
_JOB_SPANS = 128
_IOV_MAX = 1024


class LocalStorage:
    shares_blobs = True

    def __init__(self, site: Site, root: str) -> None:
        self._queue = site.queue
        self._owner = site.owner
        self._fsync = site.fsync
        self._place = RedactedUrl(site)
        self._folder = Path(layout.folder_of(root, site.queue))
        self._namer = names.BlobNamer(site.writer)
        # Its own threads: a slow disk must not use up the loop's, which also resolve host names.
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="tqasync-file")

    def __repr__(self) -> str:
        return f"<LocalStorage {self._folder}>"

    async def start(self) -> None:
        await self._in_thread(self._mark if self._owner else self._find_marker)

    async def put(self, buffers: Sequence[memoryview]) -> str:
        views = ranges.flatten(buffers)
        blob = self._namer.next(sum(map(len, views)))
        await self._in_thread(partial(self._write, blob, views))
        return blob

    async def get(self, reads: Sequence[Read]) -> None:
        spans = ranges.plan(reads, part_size=_JOB_BYTES, max_gap=0, place=str(self._place))
        jobs = (partial(self._read, job) for job in _jobs(spans))
        await for_each(jobs, self._in_thread, limit=_THREADS)

    async def delete(self, blobs: Sequence[str]) -> None:
        await self._in_thread(partial(self._unlink, blobs))

    async def list(self, writer: str | None = None) -> Sequence[str]:
        return await self._in_thread(partial(self._list, names.writer_prefix(writer)))

    async def aclose(self) -> None:
        owner, self._owner = self._owner, False
        try:
            if owner:
                with suppress(Error):
                    await self._in_thread(self._unmark)
        finally:
            self._threads.shutdown(wait=False)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        """A cancellation waits for work that has begun, since it holds the caller's buffers."""
        job = self._threads.submit(work)
        result = asyncio.wrap_future(job)
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            job.cancel()
            await wait_shielded([result])
            raise
        except Error:
            raise
        except (OSError, ValueError) as cause:
            raise diagnose(self._place, cause) from cause

    def _mark(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / layout.MARKER).write_bytes(b"")
        if self._fsync:
            sync_folder(self._folder.parent)

    def _find_marker(self) -> None:
        # Opening, unlike a stat, makes a network file system ask its server.
        try:
            (self._folder / layout.MARKER).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            raise layout.unseen(str(self._place), self._queue) from None

    def _unmark(self) -> None:
        if not self._list(""):
            (self._folder / layout.MARKER).unlink(missing_ok=True)
            self._folder.rmdir()

    def _write(self, blob: str, views: Sequence[memoryview]) -> None:
        # No staging and no rename: nobody knows the name until the file is whole.
        path = self._folder / blob
        file = path.open("xb", buffering=0)
        try:
            with file:
                _transfer(os.pwritev, file.fileno(), views, 0)
                if self._fsync:
                    os.fsync(file.fileno())
                    sync_folder(self._folder)
        except OSError:
            path.unlink(missing_ok=True)
            raise

    def _read(self, spans: Sequence[ranges.RangeRequest]) -> None:
        for blob, spans_of_blob in groupby(spans, attrgetter("blob")):
            try:
                with open(f"{self._folder}/{blob}", "rb", buffering=0) as file:
                    for span in spans_of_blob:
                        views = [into for _, into in span.targets]
                        offset = span.part * _JOB_BYTES + span.start
                        _transfer(os.preadv, file.fileno(), views, offset)
            except (FileNotFoundError, EOFError):
                raise ranges.lost(blob, str(self._place)) from None

    def _unlink(self, blobs: Sequence[str]) -> None:
        for blob in blobs:
            if names.size_of(blob) is not None:
                (self._folder / blob).unlink(missing_ok=True)

    def _list(self, prefix: str) -> Sequence[str]:
        try:
            entries = os.listdir(self._folder)
        except FileNotFoundError:
            return []
        return names.blobs_among(entry for entry in entries if entry.startswith(prefix))


def _jobs(spans: Iterable[ranges.RangeRequest]) -> Iterator[list[ranges.RangeRequest]]:
    job: list[ranges.RangeRequest] = []
    size = 0
    for span in spans:
        job.append(span)
        size += span.size
        if size >= _JOB_BYTES or len(job) >= _JOB_SPANS:
            yield job
            job, size = [], 0
    if job:
        yield job


def _transfer(
    move: Callable[[int, list[memoryview], int], int],
    descriptor: int,
    views: Sequence[memoryview],
    offset: int,
) -> None:
    """Drive `preadv` or `pwritev`, which may stop anywhere, through all the views."""
    for first in range(0, len(views), _IOV_MAX):
        left = list(views[first : first + _IOV_MAX])
        while left:
            moved = move(descriptor, left, offset)
            if not moved:
                raise EOFError
            offset += moved
            while left and moved >= len(left[0]):
                moved -= len(left.pop(0))
            if moved:
                left[0] = left[0][moved:]
