"""A unit as seen from anywhere: bytes streamed over HTTP, with a checksum."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from aiohttp import ClientSession
from msgspec import msgpack

from tqasync import http
from tqasync.address import Address
from tqasync.backends.memory.arena import footprint
from tqasync.backends.memory.protocol import UnitInfo, receive, with_digest
from tqasync.backends.memory.unit import no_room
from tqasync.background import Tasks
from tqasync.errors import DataLost, Error
from tqasync.protocols import Read

_ONE_WRITE = 256 << 10


class RemoteLink:
    def __init__(self, session: ClientSession, address: Address, writer: str) -> None:
        self._session = session
        self._address = address
        self._writer = writer
        self._tasks = Tasks()

    async def put(self, buffers: Sequence[memoryview], overdraw: bool) -> str:
        # Only the answer tells a blob's name, so a cancelled upload goes on until it can be undone.
        upload = self._tasks.start(self._upload(buffers, overdraw))
        try:
            return await asyncio.shield(upload)
        except asyncio.CancelledError:
            self._tasks.start(self._undo(upload))
            raise

    async def _undo(self, upload: asyncio.Task[str]) -> None:
        with suppress(Error):
            await self.delete([await upload])

    async def _upload(self, buffers: Sequence[memoryview], overdraw: bool) -> str:
        size = sum(map(len, buffers))
        # Asking first spares a full unit the upload.
        if size > _ONE_WRITE and not overdraw and footprint(size) > await self._room():
            raise no_room(size)
        body: Any = with_digest(buffers)
        if size <= _ONE_WRITE:
            body = b"".join([piece async for piece in body])
        path = f"/blobs/put?writer={self._writer}&size={size}&overdraw={overdraw:d}"
        async with http.post(self._session, self._address, path, body) as response:
            return await response.text()

    async def get(self, reads: Sequence[Read]) -> None:
        ranges = msgpack.encode([(blob, offset, len(into)) for blob, offset, into in reads])
        async with http.post(self._session, self._address, "/blobs/get", ranges) as response:
            if not await receive(response.content, [read.into for read in reads]):
                raise DataLost(
                    f"bytes from the unit at {self._address.endpoint} fail their checksum: "
                    "they were freed while being read, or damaged on the way"
                )

    async def delete(self, blobs: Sequence[str]) -> None:
        await self._ask("/blobs/delete", list(blobs))

    async def list(self, writer: str | None = None) -> Sequence[str]:
        return msgpack.decode(await self._ask("/blobs/list", writer), type=list[str])

    async def describe(self) -> UnitInfo:
        return msgpack.decode(await self._ask("/unit"), type=UnitInfo)

    async def _room(self) -> int:
        return msgpack.decode(await self._ask("/unit/room"), type=int)

    async def _ask(self, path: str, argument: object = None) -> bytes:
        async with http.post(self._session, self._address, path, msgpack.encode(argument)) as reply:
            return await reply.read()

    async def aclose(self) -> None:
        await self._tasks.cancel()  # the session belongs to whoever made this link
