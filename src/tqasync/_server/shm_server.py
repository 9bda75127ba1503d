"""Lends a unit's arena to the clients on its host, over a Unix socket."""

import asyncio
import hmac
import logging
import secrets
import socket
from contextlib import suppress

from tqasync._async.tasks import TaskSet
from tqasync._net.sockets import register_socket
from tqasync.backends.memory._arena import BlobAddress, footprint
from tqasync.backends.memory._protocol import GRANT, GREETING, ORDER, Op, local_key
from tqasync.backends.memory._unit import UnitState
from tqasync.errors import Full

logger = logging.getLogger("tqasync.server.lender")

_GREETING_TIMEOUT = 60


class ShmServer:
    """A writer's ranges stay its own until its socket closes, which a pause never causes."""

    def __init__(self, unit: UnitState, token: str) -> None:
        self._unit = unit
        self._token = token
        self._tasks = TaskSet()
        self._listener: socket.socket | None = None
        self._writers: dict[str, asyncio.Event] = {}
        self.name: str | None = None

    def start(self) -> None:
        """Listen, if this system can. An abstract name leaves no file behind."""
        if self._unit.descriptor is None:
            return
        name, listener = f"\0tqasync-{secrets.token_hex(16)}", socket.socket(socket.AF_UNIX)
        try:
            listener.bind(name)
        except OSError:
            listener.close()
            return
        register_socket(listener)
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        self.name, self._listener = name, listener
        asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    async def wait_until_gone(self, writer: str) -> None:
        if gone := self._writers.get(writer):
            await gone.wait()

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
            if hmac.compare_digest(key, local_key(self._token, self.name)):
                socket.send_fds(sock, [b"."], [self._unit.descriptor])
                await self._take_orders(sock, writer.decode(errors="replace"))

    async def _take_orders(self, sock: socket.socket, writer: str) -> None:
        loop, unit = asyncio.get_running_loop(), self._unit
        gone = self._writers[writer] = asyncio.Event()
        slab = None
        try:
            while len(data := await loop.sock_recv(sock, ORDER.size)) == ORDER.size:
                order, first, second = ORDER.unpack(data)
                try:
                    if order == Op.SLAB:
                        if slab:
                            unit.take_back_slab(slab[0])
                            slab = None
                        grant = slab = unit.lend_slab(first, writer, overdraw=bool(second))
                    elif order == Op.BLOB:
                        place = unit.allocate(first, writer, overdraw=bool(second))
                        grant = (place.offset, footprint(first), place.stamp)
                    elif order == Op.VIEW:
                        grant = (first, unit.pin(BlobAddress(unit.id, first, second)), second)
                    else:
                        unit.free(BlobAddress(unit.id, first, second))
                        grant = (first, footprint(0), second)
                except Full:
                    grant = (0, 0, 0)
                sock.sendall(GRANT.pack(*grant))
        finally:
            if slab:
                unit.take_back_slab(slab[0])
            self._writers.pop(writer, None)
            gone.set()
