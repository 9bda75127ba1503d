"""A storage unit as a server: shared memory for its host, and HTTP for everyone else."""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

from aiohttp import web
from msgspec import Meta, msgpack

from tqasync._net.address import Address
from tqasync._server.shm_server import ShmServer
from tqasync._settings import Settings
from tqasync._wire import VERSION, decode, decode_as
from tqasync.backends.memory._arena import BlobAddress, part_of
from tqasync.backends.memory._protocol import DIGEST_SIZE, UnitInfo, receive, with_digest
from tqasync.backends.memory._unit import UnitState
from tqasync.errors import ConfigError, DataLost

_REMEMBERED_UPLOADS = 4096
_Natural = Annotated[int, Meta(ge=0)]
_RANGES = msgpack.Decoder(list[tuple[str, _Natural, _Natural]])
_WRITER = msgpack.Decoder(str | None)


class UnitServer:
    def __init__(self, address: Address, settings: Settings) -> None:
        self._unit = UnitState(settings.capacity)
        self._lender = ShmServer(self._unit, address.token)
        self._uploads: dict[asyncio.Event, str] = {}  # the end of each, and its writer
        self._landed: OrderedDict[str, BlobAddress] = OrderedDict()  # by the key of the upload
        if settings.shared_memory:
            self._lender.start()
        self.info = UnitInfo(
            self._unit.id, self._lender.name, address.host, address.port, settings.capacity,
            VERSION, address.fingerprint,
        )  # fmt: skip

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/unit", self._describe),
            web.post("/unit/room", self._room),
            web.post("/blobs/put", self._put),
            web.post("/blobs/get", self._get),
            web.post("/blobs/delete", self._delete),
            web.post("/blobs/list", self._list),
        ]

    async def delete(self, blobs: Sequence[str]) -> None:
        self._unit.delete(blobs)

    async def list(self, writer: str | None = None) -> Sequence[str]:
        if writer is not None:
            await self._lender.wait_until_gone(writer)
            for over in [over for over, whose in self._uploads.items() if whose == writer]:
                await over.wait()
        return self._unit.names(writer)

    async def aclose(self) -> None:
        await self._lender.aclose()
        self._unit.close()

    async def _describe(self, request: web.Request) -> web.Response:
        return web.Response(body=msgpack.encode(self.info))

    async def _room(self, request: web.Request) -> web.Response:
        return web.Response(body=msgpack.encode(self._unit.room))

    async def _put(self, request: web.Request) -> web.Response:
        size, writer = request.query.get("size", ""), request.query.get("writer")
        if not size.isdecimal() or len(size) > 18 or not writer:
            raise ConfigError("a put needs a size and a writer")
        overdraw, over = request.query.get("overdraw") != "0", asyncio.Event()
        # Until it is whole the blob is nobody's, so that no sweep frees it under the upload.
        place = self._unit.allocate(int(size), writer="", overdraw=overdraw)
        self._uploads[over] = writer
        try:
            if not await receive(request.content, [self._unit.arena.payload(place)]):
                raise DataLost("bytes were damaged on their way to the storage unit; put again")
        except BaseException:
            self._unit.free(place)
            raise
        finally:
            del self._uploads[over]
            over.set()
        self._unit.credit(place, writer)
        return web.Response(text=str(self._once(request.query.get("key"), place)))

    def _once(self, key: str | None, place: BlobAddress) -> BlobAddress:
        """A writer that missed the answer uploads again, and is given the blob that it has."""
        first = self._landed.setdefault(key, place) if key else place
        if first != place:
            self._unit.free(place)
        if len(self._landed) > _REMEMBERED_UPLOADS:
            self._landed.popitem(last=False)
        return first

    async def _get(self, request: web.Request) -> web.StreamResponse:
        arena = self._unit.arena
        ranges = decode(_RANGES, await request.read())
        places = {name: BlobAddress.of(name) for name in {name for name, _, _ in ranges}}
        payloads = {name: arena.payload(place) for name, place in places.items()}
        parts = [part_of(payloads[name], name, offset, size) for name, offset, size in ranges]
        response = web.StreamResponse()
        response.content_length = left = sum(map(len, parts)) + DIGEST_SIZE
        with suppress(ConnectionError):
            await response.prepare(request)
            async for piece in with_digest(parts):
                left -= len(piece)
                # A blob that was freed meanwhile may have changed: spoil the digest.
                intact = left or all(map(arena.holds, places.values()))
                await response.write(piece if intact else bytes(byte ^ 1 for byte in piece))
        return response

    async def _delete(self, request: web.Request) -> web.Response:
        await self.delete(decode_as(list[str], await request.read()))
        return web.Response()

    async def _list(self, request: web.Request) -> web.Response:
        writer = decode(_WRITER, await request.read())
        return web.Response(body=msgpack.encode(await self.list(writer)))
