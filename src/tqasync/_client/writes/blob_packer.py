"""Joins concurrent small writes into one blob, for storage on which a blob is costly.

Only the bytes travel together. Each write is then committed, refused or withdrawn by itself, and
the controller keeps the blob at least until the last of them has left it.
"""

import asyncio
import copy
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from tqasync._async.tasks import TaskSet
from tqasync.errors import Error

_CONCURRENT_BLOBS = 4


@dataclass(slots=True, eq=False)
class SharedBlob:
    """The bytes of some writes to one partition, so that its rows alone keep the blob alive."""

    partition: str
    parts: list[memoryview] = field(default_factory=list)
    nbytes: int = 0
    writes: int = 0
    sent: bool = False
    outcome: str | Exception | None = None
    finished: asyncio.Event = field(default_factory=asyncio.Event)

    async def stored(self) -> str:
        """Wait for the upload, and return the blob's name."""
        await self.finished.wait()
        if isinstance(self.outcome, Exception):
            raise copy.copy(self.outcome) if isinstance(self.outcome, Error) else self.outcome
        assert self.outcome is not None
        return self.outcome


class BlobPacker:
    """Packs concurrent small writes into one blob, for storage on which a blob is costly.

    A blob takes writes until its upload starts, so a lone write waits for nobody. Only the bytes
    are stored together. Each write is then committed, refused or withdrawn by itself, and the
    controller keeps the blob at least until the last write has left it.
    """

    def __init__(
        self,
        put: Callable[[Sequence[memoryview]], Awaitable[str]],
        discard: Callable[[list[str], bool], None],
    ) -> None:
        self._put = put
        self._discard = discard
        self._filling: dict[str, SharedBlob] = {}
        self._queued: deque[SharedBlob] = deque()
        self._uploaders = 0
        self._tasks = TaskSet()

    def join(self, partition: str, data: bytes, limit: int) -> tuple[SharedBlob, int]:
        """Add `data` to a blob of at most `limit` bytes, and return the blob and the offset.

        `leave` must follow.
        """
        blob = self._filling.get(partition)
        if blob is None or blob.nbytes + len(data) > limit:
            blob = self._filling[partition] = SharedBlob(partition)
            self._queued.append(blob)
            if self._uploaders < _CONCURRENT_BLOBS:
                self._uploaders += 1
                self._tasks.start(self._upload())
        blob.parts.append(memoryview(data))
        blob.nbytes += len(data)
        blob.writes += 1
        return blob, blob.nbytes - len(data)

    def leave(self, blob: SharedBlob) -> None:
        blob.writes -= 1
        self._discard_if_unused(blob)

    async def drain(self) -> None:
        await self._tasks.drain()

    async def _upload(self) -> None:
        while self._queued:
            blob = self._queued.popleft()
            if self._filling.get(blob.partition) is blob:
                del self._filling[blob.partition]
            if blob.writes:
                try:
                    blob.outcome = await self._put(blob.parts)
                except Exception as error:  # noqa: BLE001 - each write raises it
                    blob.outcome = error
                blob.parts = []
                blob.finished.set()
                self._discard_if_unused(blob)
        self._uploaders -= 1

    def _discard_if_unused(self, blob: SharedBlob) -> None:
        if not blob.writes and isinstance(blob.outcome, str):
            self._discard([blob.outcome], blob.sent)
