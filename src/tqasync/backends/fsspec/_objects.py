"""The `Storage` for remote file systems: a blob is a series of objects in the queue's folder."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar

import fsspec

from tqasync._async.tasks import TaskSet, for_each, ignore_outcome
from tqasync.backends._common.blob_storage import PartStorage, RangeRequest, blobs_among
from tqasync.backends._common.redacted_url import RedactedUrl
from tqasync.backends._common.retry_policy import RetryPolicy, library_options
from tqasync.backends.fsspec._folder import MARKER, diagnose, folder_not_visible, folder_of
from tqasync.errors import Disconnected, Error
from tqasync.protocols import Read, Site

T = TypeVar("T")

_SLOWEST_BYTES_PER_SECOND = 1 << 20
_SLOWEST_REMOVALS_PER_SECOND = 100
_LISTING_SECONDS = 120
_LAST_UPLOADS_SECONDS = 5


class RemoteFolder(Protocol):
    """The queue's folder on a remote file system. Every method is safe to repeat."""

    concurrency: int
    """How many requests may overlap."""

    removal_batch: int
    """How many names `remove` takes."""

    async def connect(self, *, create: bool) -> None: ...

    async def write(self, name: str, views: Sequence[memoryview]) -> None: ...

    async def read(self, name: str, start: int, stop: int) -> bytes:
        """Return as much of the range as there is: nothing, if the file is missing."""

    async def remove(self, files: Sequence[str]) -> None: ...

    async def list(self, prefix: str) -> Sequence[str]: ...

    async def aclose(self, *, remove: bool) -> None: ...

    def diagnose(self, cause: Exception) -> Error: ...


class ObjectStorage(PartStorage):
    """Stores each part of a blob as an object in a `RemoteFolder`."""

    # Each part is one plain upload. A multipart upload whose writer died would be billed, yet show
    # in no listing.
    part_size = 16 << 20
    max_gap = 64 << 10  # a request costs more than this many bytes do

    def __init__(self, site: Site, folder: RemoteFolder) -> None:
        super().__init__(site)
        self._folder = folder
        self._retry = RetryPolicy(site, folder.diagnose)
        self._semaphore = asyncio.Semaphore(folder.concurrency)
        self._uploads = TaskSet()
        self._wrote_marker = False
        self._last_outage: Disconnected | None = None

    def __repr__(self) -> str:
        return f"<ObjectStorage {folder_of(str(self._url), self._site.queue)}>"

    async def start(self) -> None:
        """Connect. The owner writes the folder's marker, and every other process checks it."""
        marker = self._site.queue.encode()
        await self._request(partial(self._folder.connect, create=self._site.owner))
        if self._site.owner:
            await self._request(partial(self._folder.write, MARKER, [memoryview(marker)]))
            self._wrote_marker = True
        elif await self._request(partial(self._folder.read, MARKER, 0, len(marker))) != marker:
            raise folder_not_visible(str(self._url), self._site.queue)
        self._retry.opened()

    async def get(self, reads: Sequence[Read]) -> None:
        async def read(request: RangeRequest) -> None:
            part = f"{request.blob}.{request.part}"
            attempt = partial(self._folder.read, part, request.start, request.stop)
            data = await self._request(attempt, request.size / _SLOWEST_BYTES_PER_SECOND)
            request.fill(self._url, data)

        await for_each(self._plan(reads), read, limit=self._folder.concurrency)

    async def _write_parts(self, parts: Mapping[str, Sequence[memoryview]]) -> None:
        """Upload the parts. After an error or a cancellation, only the attempts under way go on.

        The store may complete a request that is cut off, at a time that nobody would know.
        """
        uploads: list[asyncio.Task[None]] = []
        is_abandoned = False

        async def attempt(name: str) -> None:
            if not is_abandoned:
                await self._folder.write(name, parts[name])

        async def write(name: str) -> None:
            nonlocal is_abandoned
            extra = sum(map(len, parts[name])) / _SLOWEST_BYTES_PER_SECOND
            upload = self._uploads.start(self._request(partial(attempt, name), extra))
            upload.add_done_callback(ignore_outcome)
            uploads.append(upload)
            try:
                await asyncio.shield(upload)
            except BaseException:
                is_abandoned = True
                raise

        try:
            await for_each(parts, write, limit=self._folder.concurrency)
        except Disconnected:
            raise
        except Error:
            await asyncio.wait(uploads)  # the blob is deleted next, and no part may land after that
            raise

    async def _remove_parts(self, parts: Sequence[str]) -> None:
        step = self._folder.removal_batch

        async def remove(first: int) -> None:
            batch = parts[first : first + step]
            attempt = partial(self._folder.remove, batch)
            await self._request(attempt, len(batch) / _SLOWEST_REMOVALS_PER_SECOND)

        await for_each(range(0, len(parts), step), remove, limit=self._folder.concurrency)

    async def _list(self, prefix: str) -> Sequence[str]:
        # A listing may take minutes, so a small request first shows that the store answers at all.
        await self._request(partial(self._folder.read, MARKER, 0, 1))
        return blobs_among(
            await self._request(partial(self._folder.list, prefix), _LISTING_SECONDS)
        )

    async def aclose(self) -> None:
        wrote_marker, self._wrote_marker = self._wrote_marker, False
        emptied = False
        try:
            await self._finish_uploads()
            with suppress(Error):
                if wrote_marker and not await self.list():
                    await self._request(partial(self._folder.remove, [MARKER]))
                    emptied = True
        finally:
            await self._folder.aclose(remove=emptied)

    async def _finish_uploads(self) -> None:
        """Wait briefly for the parts of cancelled puts, so that none lands after the closing."""
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._uploads.drain(), _LAST_UPLOADS_SECONDS)
        finally:
            await self._uploads.cancel()

    async def _request(self, attempt: Callable[[], Awaitable[T]], extra: float = 0.0) -> T:
        """Run `attempt` under the concurrency limit and the retry policy."""
        known_outage = self._last_outage
        # The timeout starts inside the semaphore: time spent queued here is not the store's fault.
        async with self._semaphore:
            if self._last_outage is not known_outage:  # this request was queued during an outage
                raise Disconnected(str(self._last_outage))
            try:
                return await self._retry.request(attempt, extra=extra)
            except Disconnected as error:
                self._last_outage = Disconnected(str(error))  # its traceback would keep buffers
                raise


class ThreadedFolder:
    """A `RemoteFolder` on any fsspec file system, whose blocking methods it calls on threads."""

    removal_batch = 1

    def __init__(self, site: Site, fs_class: type[fsspec.AbstractFileSystem]) -> None:
        # A blocking file system, such as FTP, often has one connection and no lock around it.
        self.concurrency = 16 if fs_class.async_impl else 1
        self._site = site
        self._url = RedactedUrl(site)
        self._threads = ThreadPoolExecutor(self.concurrency, thread_name_prefix="tqasync-fsspec")
        self._fs: Any = None
        self._path = ""

    async def connect(self, *, create: bool) -> None:
        await self._in_thread(self._connect)
        if create:
            await self._in_thread(partial(self._fs.makedirs, self._path, exist_ok=True))

    async def write(self, name: str, views: Sequence[memoryview]) -> None:
        await self._in_thread(lambda: self._fs.pipe_file(f"{self._path}/{name}", b"".join(views)))

    async def read(self, name: str, start: int, stop: int) -> bytes:
        with suppress(FileNotFoundError):
            read = partial(self._fs.cat_file, f"{self._path}/{name}", start=start, end=stop)
            return bytes(await self._in_thread(read))
        return b""

    async def remove(self, files: Sequence[str]) -> None:
        for name in files:
            with suppress(FileNotFoundError):
                await self._in_thread(partial(self._fs.rm_file, f"{self._path}/{name}"))

    async def list(self, prefix: str) -> Sequence[str]:
        with suppress(FileNotFoundError):
            paths = await self._in_thread(partial(self._fs.ls, self._path, detail=False))
            return [name for path in paths if (name := path.rpartition("/")[2]).startswith(prefix)]
        return []

    async def aclose(self, *, remove: bool) -> None:
        try:
            if remove:
                # An object store has no folder to remove, and each says so in its own way.
                with suppress(Exception):
                    await self._in_thread(partial(self._fs.rmdir, self._path))
        finally:
            self._threads.shutdown(wait=False, cancel_futures=True)
            self._fs = None  # fsspec has no close: file systems disconnect when collected

    def diagnose(self, cause: Exception) -> Error:
        return diagnose(self._url, cause)

    def _connect(self) -> None:
        options = library_options(self._site.options)
        # A cached instance may predate a fork, and a cached listing hides others' writes. The
        # latter is not set as an option, since some file systems pass those on to their client.
        self._fs, root = fsspec.url_to_fs(self._site.url, **options | {"skip_instance_cache": True})
        self._fs.dircache.use_listings_cache = False
        self._path = folder_of(root, self._site.queue)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        """Run `work` on a thread. It may outlast a cancellation: it writes no caller's buffer."""
        return await asyncio.wrap_future(self._threads.submit(work))
