"""Another backend in the place of one more unit, for what does not fit in memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from tqasync._plugins import open_storage
from tqasync.protocols import Read, Site, Storage

SPILL = "spill"
"""What the name of a spilled blob has where that of another has its unit's id."""

_PREFIX = f"{SPILL}-"


class Spill:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    @classmethod
    async def open(cls, site: Site, url: str, options: dict[str, Any]) -> Self:
        return cls(await open_storage(replace(site, url=url, options=options)))

    async def put(self, buffers: Sequence[memoryview]) -> str:
        return _PREFIX + await self._storage.put(buffers)

    async def get(self, reads: Sequence[Read]) -> None:
        await self._storage.get([Read(blob[len(_PREFIX) :], at, into) for blob, at, into in reads])

    async def delete(self, blobs: Sequence[str]) -> None:
        await self._storage.delete([blob[len(_PREFIX) :] for blob in blobs])

    async def list(self, writer: str | None = None) -> Sequence[str]:
        return [_PREFIX + blob for blob in await self._storage.list(writer)]

    async def aclose(self) -> None:
        await self._storage.aclose()
