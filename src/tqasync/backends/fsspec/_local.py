"""The `Storage` for local and mounted disks: one file for each blob.

It makes system calls directly, since fsspec cannot read into a buffer that it is given.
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

from tqasync._async.tasks import for_each, shielded
from tqasync._formats.common import sync_path
from tqasync.backends._common import blob_storage
from tqasync.backends._common.blob_storage import BlobStorage, RangeRequest, blob_lost, size_of
from tqasync.backends.fsspec._folder import MARKER, diagnose, folder_not_visible, folder_of
from tqasync.errors import Error
from tqasync.protocols import Read, Site

T = TypeVar("T")

_THREADS = 4
# A job is what a thread reads in one go: enough to pay for the dispatch, and little enough that
# threads share a large read and a cancellation does not wait long.
_JOB_BYTES = 8 << 20
_JOB_REQUESTS = 128
_IOV_MAX = 1024


class LocalStorage(BlobStorage):
    """Stores each blob as a file in the queue's folder, doing the I/O on its own threads."""

    part_size = _JOB_BYTES

    def __init__(self, site: Site, root: str) -> None:
        super().__init__(site)
        self._owner = site.owner
        self._folder = Path(folder_of(root, site.queue))
        # Its own threads: a slow disk must not use up the loop's, which also resolve host names.
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="tqasync-file")

    def __repr__(self) -> str:
        return f"<LocalStorage {self._folder}>"

    async def start(self) -> None:
        """Create the queue's folder if this is the owner, or else check that it is visible."""
        await self._in_thread(self._write_marker if self._owner else self._check_marker)

    async def get(self, reads: Sequence[Read]) -> None:
        jobs = (partial(self._read, job) for job in _group_into_jobs(self._plan(reads)))
        await for_each(jobs, self._in_thread, limit=_THREADS)

    async def delete(self, blobs: Sequence[str]) -> None:
        await self._in_thread(partial(self._unlink, blobs))

    async def _write(self, blob: str, views: Sequence[memoryview]) -> None:
        await self._in_thread(partial(self._write_file, blob, views))

    async def _list(self, prefix: str) -> Sequence[str]:
        return await self._in_thread(partial(self._blobs, prefix))

    async def aclose(self) -> None:
        owner, self._owner = self._owner, False
        try:
            if owner:
                with suppress(Error):
                    await self._in_thread(self._remove_folder_if_empty)
        finally:
            self._threads.shutdown(wait=False)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        """Run `work` on an I/O thread, and translate its errors.

        A cancellation waits for work that has begun, since that holds the caller's buffers.
        """
        job = self._threads.submit(work)
        result = asyncio.wrap_future(job)
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            job.cancel()
            await shielded(asyncio.gather(result, return_exceptions=True), interruptible=False)
            raise
        except Error:
            raise
        except (OSError, ValueError) as cause:
            raise diagnose(self._url, cause) from cause

    def _write_marker(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / MARKER).write_bytes(b"")
        if self._site.fsync:
            sync_path(self._folder.parent)

    def _check_marker(self) -> None:
        # Opening, unlike a stat, makes a network file system ask its server.
        try:
            (self._folder / MARKER).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            raise folder_not_visible(str(self._url), self._site.queue) from None

    def _remove_folder_if_empty(self) -> None:
        if not self._blobs(""):
            (self._folder / MARKER).unlink(missing_ok=True)
            self._folder.rmdir()

    def _write_file(self, blob: str, views: Sequence[memoryview]) -> None:
        # No staging and no rename: nobody knows the name until the file is whole.
        path = self._folder / blob
        file = path.open("xb", buffering=0)
        try:
            with file:
                _transfer(os.pwritev, file.fileno(), views, 0)
                if self._site.fsync:
                    os.fsync(file.fileno())
                    sync_path(self._folder)
        except OSError:
            path.unlink(missing_ok=True)
            raise

    def _read(self, requests: Sequence[RangeRequest]) -> None:
        for blob, blob_requests in groupby(requests, attrgetter("blob")):
            try:
                with open(f"{self._folder}/{blob}", "rb", buffering=0) as file:
                    for request in blob_requests:
                        views = [into for _, into in request.targets]
                        offset = request.part * _JOB_BYTES + request.start
                        _transfer(os.preadv, file.fileno(), views, offset)
            except (FileNotFoundError, EOFError):
                raise blob_lost(blob, self._url) from None

    def _unlink(self, blobs: Sequence[str]) -> None:
        for blob in blobs:
            if size_of(blob) is not None:
                (self._folder / blob).unlink(missing_ok=True)

    def _blobs(self, prefix: str) -> Sequence[str]:
        with suppress(FileNotFoundError):
            files = [name for name in os.listdir(self._folder) if name.startswith(prefix)]
            return blob_storage.blobs_among(files)
        return []


def _group_into_jobs(requests: Iterable[RangeRequest]) -> Iterator[list[RangeRequest]]:
    job: list[RangeRequest] = []
    size = 0
    for request in requests:
        job.append(request)
        size += request.size
        if size >= _JOB_BYTES or len(job) >= _JOB_REQUESTS:
            yield job
            job, size = [], 0
    if job:
        yield job


def _transfer(
    syscall: Callable[[int, list[memoryview], int], int],
    descriptor: int,
    views: Sequence[memoryview],
    offset: int,
) -> None:
    """Repeat `preadv` or `pwritev`, which may stop anywhere, until all the views are done."""
    for first in range(0, len(views), _IOV_MAX):
        left = list(views[first : first + _IOV_MAX])
        while left:
            moved = syscall(descriptor, left, offset)
            if not moved:
                raise EOFError
            offset += moved
            while left and moved >= len(left[0]):
                moved -= len(left.pop(0))
            if moved:
                left[0] = left[0][moved:]
