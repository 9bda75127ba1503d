"""`WriteBuffer`: the puts that a writer has taken and not yet committed. Any thread may use it."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tqasync._async.portal import inherited_error
from tqasync._client.writes.arguments import WriteRequest
from tqasync._codec.copies import with_tensors
from tqasync._codec.tags import decode_tags
from tqasync._schema import field_key
from tqasync._wire import FixedGroups
from tqasync.errors import Error


class BufferedPut(Struct, gc=False):
    """A put whose columns are copies."""

    request: WriteRequest
    tensors: list[str]  # as in `ColumnCopier`
    nbytes: int
    position: int = 0
    """The bytes of all puts that its buffer has taken, up to and with this one."""

    def as_given(self) -> WriteRequest:
        """The write, with each column of the type that it was put as."""
        return replace(self.request, columns=with_tensors(self.request.columns, self.tensors))

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments that put its rows again."""
        request, grouping = self.as_given(), self.request.grouping
        data = {field_key(name): column for name, column in request.columns.items()}
        shared = [field_key(name) for fields in request.shared or () for name in fields.names]
        values = {key: data.pop(key)[0] for key in shared}
        return {
            "data": data,
            "keys": request.keys,
            "tags": request.tags and list(decode_tags(request.tags, request.rows)),
            "groups": grouping.keys if isinstance(grouping, FixedGroups) else None,
            "group_size": grouping.size if isinstance(grouping, FixedGroups) else None,
            "version": request.version,
            **({"shared": values} if values else {}),
        }


class WriteBuffer:
    """A queue of puts, which callers add to and one sender takes from, until it fails."""

    def __init__(self, partition: str, size: int, wake_sender: Callable[[], object]) -> None:
        """The buffer is full from `size` bytes on. `wake_sender` must be safe on any thread."""
        self.partition = partition
        self.size = size
        self.position = 0
        """That of the last put."""

        self.version = 0
        """The partition's version, as far as this process has heard."""

        self.error: Error | None = None
        """Why nothing more is written."""

        self.abandoned: list[BufferedPut] = []
        """The puts that a restore has refused, until a caller is told. The others go on."""

        self.is_closed = False
        self._wake_sender = wake_sender
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._puts: deque[BufferedPut] = deque()
        self._written = 0  # the position of the last put that was committed
        self._is_sender_idle = True
        self._waiters: dict[asyncio.Future[None], int] = {}

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, whose puts are its parent's to commit."""
        return os.getpid() != self._pid

    @property
    def is_full(self) -> bool:
        return self.position - self._written >= self.size and bool(self._puts)

    @property
    def rows(self) -> int:
        with self._lock:
            return sum(put.request.rows for put in self._puts)

    # For callers

    def add(self, put: BufferedPut) -> bool:
        """Take a put, whatever its size. False if the buffer has failed or is closed."""
        with self._lock:
            if self.error or self.is_closed:
                return False
            # In an order that Ctrl-C may cut anywhere, and leave no put without a sender.
            if self._is_sender_idle:
                self._wake_sender()
                self._is_sender_idle = False
            put.position = self.position = self.position + put.nbytes
            self._puts.append(put)
            return True

    def note_version(self, version: int, *, is_reset: bool = False) -> None:
        """Note a version that the partition has reached. Only a deletion or a restore resets it."""
        with self._lock:
            self.version = version if is_reset else max(self.version, version)

    def close(self) -> None:
        """Take no more puts."""
        with self._lock:
            self.is_closed = True

    async def room(self) -> None:
        """Wait until the buffer is not full, or has failed."""
        while self.is_full and not self.error:
            await self.wait(self._written + 1)

    async def wait(self, position: int) -> bool:
        """Wait until the puts up to this position are committed. False if they never will be."""
        if self.inherited:
            raise inherited_error()
        woken = asyncio.get_running_loop().create_future()
        with self._lock:
            if self.error or self._has_written(position):
                return self._has_written(position)
            self._waiters[woken] = position
        try:
            await woken
        finally:
            with self._lock:
                self._waiters.pop(woken, None)
        return self._has_written(position)

    async def written(self, position: int) -> None:
        """`wait`, and raise the error, for a caller to which the refused rows are of no use."""
        if not self.inherited and not await self.wait(position):
            assert self.error is not None
            raise type(self.error)(
                f"the writer of partition {self.partition!r} has failed, and its flush() raises an "
                f"error with the rows that it has not written: {self.error}"
            )

    def take_unwritten(self) -> list[BufferedPut]:
        """Once the buffer has failed, hand over its puts. Only one caller gets each."""
        with self._lock:
            puts = list(self._puts)
            self._puts.clear()
            return puts

    def take_abandoned(self) -> list[BufferedPut]:
        """Hand over the puts that a restore has refused. Only one caller gets each."""
        with self._lock:
            puts, self.abandoned = self.abandoned, []
            return puts

    def _has_written(self, position: int) -> bool:
        return self._written >= position or not (self._puts or self.error)

    # For the sender

    def oldest(self, count: int) -> list[BufferedPut]:
        """The next puts to commit. If there are none, the next `add` wakes the sender."""
        with self._lock:
            self._is_sender_idle = not self._puts
            return list(islice(self._puts, count))

    def remove(self, count: int) -> None:
        """Remove the oldest puts, which are committed."""
        with self._lock:
            for _ in range(count):
                self._written = self._puts.popleft().position
            self._wake_waiters()

    def abandon_oldest(self) -> None:
        """Remove the oldest put, which a restore has refused, with the next of its lineage."""
        with self._lock:
            lineage = self._puts[0].request.lineage
            while self._puts and self._puts[0].request.lineage == lineage:
                self.abandoned.append(put := self._puts.popleft())
                self._written = put.position
            self._wake_waiters()

    def fail(self, error: Error) -> None:
        with self._lock:
            self.error = self.error or error
            self._wake_waiters()

    def _wake_waiters(self) -> None:
        for woken, position in list(self._waiters.items()):
            if self.error or self._has_written(position):
                del self._waiters[woken]
                with suppress(RuntimeError):  # its loop has closed
                    woken.get_loop().call_soon_threadsafe(_wake, woken)


def _wake(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)
