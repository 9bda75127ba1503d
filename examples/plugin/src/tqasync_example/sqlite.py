"""`sqlite:///path/to/file.db`: blobs as the rows of one table."""

import asyncio
import sqlite3
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqasync import ConfigError, DataLost, Disconnected, Full
from tqasync.protocols import Read, Site, Storage

T = TypeVar("T")

_TABLE = """CREATE TABLE IF NOT EXISTS blobs (
    queue TEXT, name TEXT, writer TEXT, data BLOB, PRIMARY KEY (queue, name))"""


async def open_sqlite(site: Site) -> Storage:
    path = site.url.removeprefix("sqlite://")
    try:
        return SqliteStorage(site, await asyncio.to_thread(_connect, path, site.owner))
    except sqlite3.Error as error:
        raise ConfigError(f"cannot open {path} ({error}): check that its folder exists") from error


def _connect(path: str, owner: bool) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
    try:
        database.execute("PRAGMA synchronous = OFF")
        database.execute(_TABLE if owner else "SELECT 1 FROM blobs LIMIT 1")
    except sqlite3.Error:
        database.close()
        raise
    return database


class SqliteStorage:
    """Stores one queue's blobs in an SQLite database, through a single worker thread."""

    def __init__(self, site: Site, database: sqlite3.Connection) -> None:
        self._queue = site.queue
        self._writer = site.writer
        self._database = database
        # SQLite blocks. One thread keeps it off the loop, and keeps the statements in order.
        self._thread = ThreadPoolExecutor(1)

    async def put(self, buffers: Sequence[memoryview]) -> str:
        name = uuid.uuid4().hex
        row = (self._queue, name, self._writer, b"".join(buffers))
        await self._run(lambda: self._database.execute("INSERT INTO blobs VALUES (?,?,?,?)", row))
        return name

    async def get(self, reads: Sequence[Read]) -> None:
        ranges = [(read.blob, read.offset, len(read.into)) for read in reads]
        found = await self._run(lambda: [self._read(*wanted) for wanted in ranges])
        # The copy happens here and not in the thread, so a cancelled call writes nothing.
        for read, data in zip(reads, found, strict=True):
            if len(data) != len(read.into):
                raise DataLost(f"blob {read.blob} is missing from the database, or too short")
            read.into[:] = data

    async def delete(self, blobs: Sequence[str]) -> None:
        statement = "DELETE FROM blobs WHERE queue = ? AND name = ?"
        keys = [(self._queue, blob) for blob in blobs]
        await self._run(lambda: self._database.executemany(statement, keys))

    async def list(self, writer: str | None = None) -> Sequence[str]:
        query = "SELECT name FROM blobs WHERE queue = ? AND writer = coalesce(?, writer)"
        rows = await self._run(
            lambda: self._database.execute(query, (self._queue, writer)).fetchall()
        )
        return [name for (name,) in rows]

    async def aclose(self) -> None:
        await self._run(self._database.close)
        self._thread.shutdown()

    def _read(self, blob: str, offset: int, size: int) -> bytes:
        query = "SELECT rowid FROM blobs WHERE queue = ? AND name = ?"
        for (row,) in self._database.execute(query, (self._queue, blob)):
            with self._database.blobopen("blobs", "data", row, readonly=True) as stored:
                stored.seek(min(offset, len(stored)))
                return stored.read(size)
        return b""

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(work))
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                raise Full("the database's disk is full: free some space") from error
            raise Disconnected(f"the database cannot be used: {error}") from error
