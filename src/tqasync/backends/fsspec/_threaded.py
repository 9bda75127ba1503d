"""A `Folder` on any fsspec file system, through the blocking methods that all of them have."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import fsspec

from tqasync.backends._common import retry_policy
from tqasync.backends._common.redacted_url import RedactedUrl
from tqasync.backends.fsspec import _errors as errors
from tqasync.backends.fsspec import _layout as layout
from tqasync.errors import Error
from tqasync.protocols import Site

T = TypeVar("T")


class ThreadedFolder:
    removal_batch = 1

    def __init__(self, site: Site, kind: type[fsspec.AbstractFileSystem]) -> None:
        # A blocking file system, such as FTP, often has one connection and no lock around it.
        self.concurrency = 16 if kind.async_impl else 1
        self._site = site
        self._place = RedactedUrl(site)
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
        return errors.diagnose(self._place, cause)

    def _connect(self) -> None:
        options = {k: v for k, v in self._site.options.items() if k != retry_policy.OPTION}
        # A cached instance may predate a fork, and a cached listing hides others' writes. The
        # latter is not set as an option, since some file systems pass those on to their client.
        self._fs, root = fsspec.url_to_fs(self._site.url, **options | {"skip_instance_cache": True})
        self._fs.dircache.use_listings_cache = False
        self._path = layout.folder_of(root, self._site.queue)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        """A cancellation leaves the thread to finish, since it writes into no caller's buffer."""
        return await asyncio.wrap_future(self._threads.submit(work))
