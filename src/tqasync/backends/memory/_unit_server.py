"""A storage unit's servers: shared memory for its own host, and the network for every other."""

import asyncio
import hmac
import logging
import secrets
import socket
import sys
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from aiohttp import web
from msgspec import msgpack
from xxhash import xxh3_64_digest

from tqasync._async.tasks import TaskSet
from tqasync._hosting import UnitInfo
from tqasync._net.address import Address
from tqasync._net.channel import Channel
from tqasync._net.pipelining import PipelineServer
from tqasync._net.sockets import register_socket
from tqasync._settings import Settings
from tqasync._wire import VERSION, decode, decode_as
from tqasync.backends.memory import _protocol as protocol
from tqasync.backends.memory._arena import BlobAddress, footprint
from tqasync.backends.memory._in_band import InBandServer
from tqasync.backends.memory._protocol import (
    ADDRESS,
    GREETING,
    REPLY,
    REQUEST,
    Op,
    SmallGet,
    SmallPut,
)
from tqasync.backends.memory._unit import NO_WRITER, Download, UnitState
from tqasync.errors import ConfigError, DataLost, Full

logger = logging.getLogger("tqasync.server.lender")

_GREETING_TIMEOUT = 60

_REMEMBERED_UPLOADS = 4096
_DAMAGED = "bytes were damaged on their way to the storage unit; put again"
_RANGES = msgpack.Decoder(protocol.Spans)
_SMALL_REQUESTS = msgpack.Decoder(SmallPut | SmallGet)
_WRITER = msgpack.Decoder(str | None)


class ShmServer:
    """Shares a unit's arena with the clients on its host, and allocates for them.

    They connect to a Unix socket. A writer's ranges stay its own until its socket closes, which a
    pause never causes.
    """

    def __init__(self, unit: UnitState, token: str) -> None:
        self._unit = unit
        self._token = token
        self._tasks = TaskSet()
        self._listener: socket.socket | None = None
        self._writers: dict[str, asyncio.Event] = {}
        self.name: str | None = None

    def start(self) -> None:
        """Listen, if this system can. An abstract name leaves no file behind."""
        if self._unit.memfd_error:
            _warn_of_tcp(self._unit.memfd_error)
            return
        name, listener = f"\0tqasync-{secrets.token_hex(16)}", socket.socket(socket.AF_UNIX)
        try:
            listener.bind(name)
        except OSError as error:
            listener.close()
            _warn_of_tcp(error)
            return
        register_socket(listener)
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        self.name, self._listener = name, listener
        asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    async def wait_for_disconnect(self, writer: str) -> None:
        if closed := self._writers.get(writer):
            await closed.wait()

    async def aclose(self) -> None:
        if self._listener:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
        await self._tasks.cancel()

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
        except OSError as error:
            logger.warning("a client could not be given shared memory: %s", error)
            return
        register_socket(sock)
        sock.setblocking(False)
        self._tasks.start(self._serve(sock)).add_done_callback(lambda _: sock.close())

    async def _serve(self, sock: socket.socket) -> None:
        assert self.name is not None
        assert self._unit.descriptor is not None
        with suppress(OSError):
            async with asyncio.timeout(_GREETING_TIMEOUT):
                greeting = await asyncio.get_running_loop().sock_recv(sock, GREETING.size)
            key, writer = GREETING.unpack(greeting.ljust(GREETING.size))
            if hmac.compare_digest(key, protocol.local_key(self._token, self.name)):
                socket.send_fds(sock, [b"."], [self._unit.descriptor])
                await self._handle_requests(sock, writer.decode(errors="replace"))

    async def _handle_requests(self, sock: socket.socket, writer: str) -> None:
        loop, unit = asyncio.get_running_loop(), self._unit
        closed = self._writers[writer] = asyncio.Event()
        slab = None
        try:
            while len(data := await loop.sock_recv(sock, REQUEST.size)) == REQUEST.size:
                op, first, second = REQUEST.unpack(data)
                if op == Op.LOCATE:
                    if first > protocol.MAX_LOCATED:
                        return
                    names = await protocol.receive_exactly(sock, first * ADDRESS.size)
                    sock.sendall(self._locate(names))
                    continue
                frame = 0
                try:
                    if op == Op.SLAB:
                        if slab:
                            unit.release_slab(slab[0])
                            slab = None
                        reply = slab = unit.allocate_slab(first, writer, overcommit=bool(second))
                    elif op == Op.BLOB:
                        address = unit.allocate(first, writer, overcommit=bool(second))
                        reply = (address.offset, footprint(first), address.stamp)
                        frame = unit.first_frame_to_collapse(address)
                    elif op == Op.VIEW:
                        reply = (first, unit.pin(BlobAddress(unit.id, first, second)), second)
                    else:
                        unit.free(BlobAddress(unit.id, first, second))
                        reply = (first, footprint(0), second)
                except Full:
                    reply = (0, 0, 0)
                sock.sendall(REPLY.pack(*reply, frame))
        finally:
            if slab:
                unit.release_slab(slab[0])
            self._writers.pop(writer, None)
            closed.set()

    def _locate(self, names: bytes) -> bytes:
        unit = self._unit
        addresses = (
            unit.locate(BlobAddress(unit.id, *name)) for name in ADDRESS.iter_unpack(names)
        )
        return b"".join([ADDRESS.pack(offset, stamp) for _, offset, stamp in addresses])


def _warn_of_tcp(cause: OSError) -> None:
    if sys.platform == "linux":  # elsewhere there is no other way
        logger.warning(
            "this storage unit cannot share its memory (%s), so clients on its host use TCP, "
            "which is slower; set shared_memory=False if that is intended",
            cause,
        )


class UnitServer:
    """Serves one unit's blobs over the network, and through a `ShmServer` if the system allows."""

    def __init__(self, address: Address, settings: Settings) -> None:
        self._unit = UnitState(settings.capacity)
        self._limits = settings.limits
        self._shm = ShmServer(self._unit, address.token)
        self._pipelines = PipelineServer(self._answer, protocol.MAX_SMALL_REQUEST)
        self._uploads: dict[asyncio.Event, str] = {}  # the end of each, and its writer
        self._completed: OrderedDict[str, BlobAddress] = OrderedDict()  # by the key of the upload
        self._tasks = TaskSet()
        self._tasks.start(self._unit.reclaim_forever())
        if settings.shared_memory:
            self._shm.start()
        unit, capacity = self._unit.id, settings.capacity
        self.info = UnitInfo(
            unit, self._shm.name, address.host, address.port, capacity, VERSION, address.fingerprint
        )

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/unit", self._describe),
            web.post("/unit/room", self._room),
            web.get("/blobs", self._pipelines.serve),
            web.post("/blobs/put", self._put),
            web.post("/blobs/get", self._get),
            web.post("/blobs/delete", self._delete),
            web.post("/blobs/list", self._list),
        ]

    def serve_in_band(self, session: str, channel: Channel[Any]) -> None:
        """Serve a client on its channel to the controller too, if this is the controller's unit."""
        if not channel.on_payload:
            InBandServer(self._unit, session, channel, self._limits)

    def stop(self) -> None:
        """Cut the sockets that stay open, so that the HTTP server can stop."""
        self._pipelines.disconnect_all()

    async def delete(self, blobs: Sequence[str]) -> None:
        self._unit.delete(blobs)

    async def list(self, writer: str | None = None) -> Sequence[str]:
        """The names of the blobs. For one writer, first wait until it can store no more."""
        if writer is not None:
            await self._shm.wait_for_disconnect(writer)
            for done in [done for done, owner in self._uploads.items() if owner == writer]:
                await done.wait()
        return self._unit.names(writer)

    async def aclose(self) -> None:
        await self._shm.aclose()
        await self._tasks.cancel()
        self._unit.close()

    async def _describe(self, request: web.Request) -> web.Response:
        return web.Response(body=msgpack.encode(self.info))

    async def _room(self, request: web.Request) -> web.Response:
        return web.Response(body=msgpack.encode(self._unit.room))

    def _answer(self, data: bytes) -> bytes | bytearray:
        request: SmallPut | SmallGet = decode(_SMALL_REQUESTS, data)
        if isinstance(request, SmallPut):
            return str(self._put_small(request)).encode()
        download = Download(self._unit, request.spans)
        if download.nbytes > protocol.MAX_SMALL_GET:
            raise ConfigError(f"a small get asks for {download.nbytes} bytes")
        answer = download.joined()
        answer += xxh3_64_digest(answer)
        return answer

    def _put_small(self, put: SmallPut) -> BlobAddress:
        if xxh3_64_digest(put.data) != put.digest:
            raise DataLost(_DAMAGED)
        address = self._unit.allocate(len(put.data), put.writer, overcommit=put.overcommit)
        self._unit.arena.payload(address)[:] = put.data
        return self._deduplicate(put.key, address)

    async def _put(self, request: web.Request) -> web.Response:
        size, writer = request.query.get("size", ""), request.query.get("writer")
        if not size.isdecimal() or len(size) > 18 or not writer:
            raise ConfigError("a put needs a size and a writer")
        overcommit, done = request.query.get("overdraw") != "0", asyncio.Event()
        # Until it is whole the blob is nobody's, so that it is neither swept nor moved.
        address = self._unit.allocate(int(size), NO_WRITER, overcommit=overcommit)
        self._uploads[done] = writer
        try:
            body, into = request.content, [self._unit.arena.payload(address)]
            if not await protocol.receive(body, request.content_length, request.transport, into):
                raise DataLost(_DAMAGED)
        except BaseException:
            self._unit.free(address)
            raise
        finally:
            del self._uploads[done]
            done.set()
        self._unit.set_writer(address, writer)
        return web.Response(text=str(self._deduplicate(request.query.get("key"), address)))

    def _deduplicate(self, key: str | None, address: BlobAddress) -> BlobAddress:
        """Keep the first blob uploaded under a key, since a writer that got no answer retries."""
        first = self._completed.setdefault(key, address) if key else address
        if first != address:
            self._unit.free(address)
        if len(self._completed) > _REMEMBERED_UPLOADS:
            self._completed.popitem(last=False)
        return first

    async def _get(self, request: web.Request) -> web.StreamResponse:
        download = Download(self._unit, decode(_RANGES, await request.read()))
        response = web.StreamResponse()
        response.content_length = download.nbytes + protocol.DIGEST_SIZE
        with suppress(ConnectionError):
            await response.prepare(request)
            # A blob that was freed meanwhile may have changed.
            pieces = protocol.with_digest(download, request.transport, download.is_intact)
            async for piece in pieces:
                await response.write(piece)
        return response

    async def _delete(self, request: web.Request) -> web.Response:
        await self.delete(decode_as(list[str], await request.read()))
        return web.Response()

    async def _list(self, request: web.Request) -> web.Response:
        writer = decode(_WRITER, await request.read())
        return web.Response(body=msgpack.encode(await self.list(writer)))
