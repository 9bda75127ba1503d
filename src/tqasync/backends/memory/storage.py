"""The `Storage` that clients of the memory backend hold."""

from collections.abc import Sequence

from aiohttp import ClientSession
from msgspec import msgpack

from tqasync import http
from tqasync.address import Address
from tqasync.backends.memory.local import LocalLink
from tqasync.backends.memory.protocol import UnitInfo
from tqasync.backends.memory.remote import RemoteLink
from tqasync.protocols import Read, Site


class MemoryStorage:
    checks_itself = True

    def __init__(self, session: ClientSession, home: RemoteLink, local: LocalLink | None) -> None:
        self._session = session
        self._home = home
        self._link = local or home

    async def put(self, buffers: Sequence[memoryview]) -> str:
        return await self._link.put(buffers)

    async def get(self, reads: Sequence[Read]) -> None:
        await self._link.get(reads)

    async def delete(self, blobs: Sequence[str]) -> None:
        await self._home.ask("/blobs/delete", list(blobs))

    async def list(self, writer: str | None = None) -> Sequence[str]:
        return msgpack.decode(await self._home.ask("/blobs/list", writer), type=list[str])

    async def aclose(self) -> None:
        link, self._link = self._link, self._home  # so that a closed queue maps no memory
        await link.aclose()
        await self._session.close()


async def open_memory(site: Site) -> MemoryStorage:
    """The options come from the client: `address`, `shared_memory` and `connect_timeout`."""
    address = Address.parse(site.options["address"])
    session = http.open_session(site.options["connect_timeout"])
    home, local = RemoteLink(session, address, site.writer), None
    try:
        if site.options["shared_memory"]:
            unit = msgpack.decode(await home.ask("/unit"), type=UnitInfo)
            local = await LocalLink.open(unit, address.token, site.writer)
    except BaseException:
        await session.close()
        raise
    return MemoryStorage(session, home, local)
