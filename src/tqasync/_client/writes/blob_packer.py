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
    members: int = 0
    sent: bool = False
    outcome: str | Exception | None = None
    over: asyncio.Event = field(default_factory=asyncio.Event)

    async def stored(self) -> str:
        await self.over.wait()
        if isinstance(self.outcome, Exception):
            raise copy.copy(self.outcome) if isinstance(self.outcome, Error) else self.outcome
        assert self.outcome is not None
        return self.outcome


class BlobPacker:
    """A bundle takes members until its upload starts, so a lone write waits for nobody."""

    def __init__(
        self,
        put: Callable[[Sequence[memoryview]], Awaitable[str]],
        let_go: Callable[[list[str], bool], None],
    ) -> None:
        self._put = put
        self._let_go = let_go
        self._filling: dict[str, SharedBlob] = {}
        self._due: deque[SharedBlob] = deque()
        self._uploaders = 0
        self._tasks = TaskSet()

    def join(self, partition: str, data: bytes, limit: int) -> tuple[SharedBlob, int]:
        """A bundle of at most `limit` bytes, and where `data` lies in it. `leave` must follow."""
        bundle = self._filling.get(partition)
        if bundle is None or bundle.nbytes + len(data) > limit:
            bundle = self._filling[partition] = SharedBlob(partition)
            self._due.append(bundle)
            if self._uploaders < _CONCURRENT_BLOBS:
                self._uploaders += 1
                self._tasks.start(self._upload())
        bundle.parts.append(memoryview(data))
        bundle.nbytes += len(data)
        bundle.members += 1
        return bundle, bundle.nbytes - len(data)

    def leave(self, bundle: SharedBlob) -> None:
        bundle.members -= 1
        self._let_go_if_unused(bundle)

    async def drain(self) -> None:
        await self._tasks.drain()

    async def _upload(self) -> None:
        while self._due:
            bundle = self._due.popleft()
            if self._filling.get(bundle.partition) is bundle:
                del self._filling[bundle.partition]
            if bundle.members:
                try:
                    bundle.outcome = await self._put(bundle.parts)
                except Exception as error:  # noqa: BLE001 - each member raises it
                    bundle.outcome = error
                bundle.parts = []
                bundle.over.set()
                self._let_go_if_unused(bundle)
        self._uploaders -= 1

    def _let_go_if_unused(self, bundle: SharedBlob) -> None:
        if not bundle.members and isinstance(bundle.outcome, str):
            self._let_go([bundle.outcome], bundle.sent)
