"""A unit as seen from its own host: one copy in, one copy out."""

import asyncio
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from tqasync._async.tasks import TaskSet, ignore_outcome
from tqasync._net.sockets import readable, register_socket
from tqasync.backends.memory._arena import (
    END,
    HEADER,
    LARGE,
    Arena,
    BlobAddress,
    footprint,
    part_of,
    total,
)
from tqasync.backends.memory._copier import Copier, Copy
from tqasync.backends.memory._pages import HUGE_PAGE, make_huge
from tqasync.backends.memory._protocol import GRANT, GREETING, ORDER, Op, UnitInfo, local_key
from tqasync.backends.memory._unit import no_room
from tqasync.backends.memory._view_mapper import ViewMapper
from tqasync.backends.memory._views import View, Wanted
from tqasync.errors import Disconnected, Error, Full
from tqasync.protocols import Read, Span


class LocalLink:
    """While its socket is open, the unit lends nobody else the ranges that it lent this writer."""

    def __init__(self, unit: str, sock: socket.socket, descriptor: int) -> None:
        self._unit = unit
        self._socket = sock
        self._arena = Arena.attach(descriptor)
        self._copier = Copier()
        self._viewer = ViewMapper(unit, self._arena, os.dup(descriptor), self._copier)
        self._tasks = TaskSet()
        self._turn = asyncio.Lock()
        self._refills: dict[bool, asyncio.Task[None]] = {}  # by whether it may overdraw
        self._refilling = asyncio.Lock()
        self._huge: set[int] = set()  # the frames that this writer has seen to
        self._next = self._end = self._stamp = 0  # the unused part of the slab

    @classmethod
    async def open(cls, unit: UnitInfo, token: str, writer: str) -> Self | None:
        """None if the unit is on another host, or its memory cannot be mapped."""
        if unit.socket is None:
            return None
        loop, sock = asyncio.get_running_loop(), socket.socket(socket.AF_UNIX)
        register_socket(sock)
        sock.setblocking(False)
        link = None
        try:
            with suppress(OSError):
                await loop.sock_connect(sock, unit.socket)
                sock.sendall(GREETING.pack(local_key(token, unit.socket), writer.encode()))
                await readable(sock)
                for descriptor in socket.recv_fds(sock, 1, 1)[1]:
                    try:
                        link = cls(unit.id, sock, descriptor)
                    finally:
                        os.close(descriptor)
        finally:
            if link is None:
                sock.close()
        return link

    async def put(self, buffers: Sequence[memoryview], overdraw: bool) -> str:
        size = sum(map(len, buffers))
        if size > LARGE:
            return await self._put_alone(buffers, size, overdraw)
        while self._next + footprint(size) + HEADER > self._end:
            refill = self._refills.get(overdraw)
            if refill is None or refill.done():
                refill = self._refills[overdraw] = self._tasks.start(self._new_slab(size, overdraw))
                refill.add_done_callback(ignore_outcome)
            await asyncio.shield(refill)
        return self._lay(buffers, size)

    def put_now(self, buffers: Sequence[memoryview]) -> str | None:
        size = sum(map(len, buffers))
        fits = size <= LARGE and self._next + footprint(size) + HEADER <= self._end
        return self._lay(buffers, size) if fits else None

    def _lay(self, buffers: Sequence[memoryview], size: int) -> str:
        arena, offset, stamp = self._arena, self._next, self._stamp
        self._next, self._stamp = offset + footprint(size), stamp + 1
        at = offset + HEADER
        for buffer in buffers:
            arena.bytes[at : (at := at + len(buffer))] = buffer
        # In this order the chain is whole at whatever instant the process is killed.
        arena.set_header(self._next, 0, END)
        arena.set_header(offset, stamp, size)
        return str(BlobAddress(self._unit, offset, stamp))

    async def _new_slab(self, size: int, overdraw: bool) -> None:
        async with self._refilling:  # each order hands back the slab that the last one brought
            self._next = self._end = 0
            self._next, size, self._stamp = await self._order(Op.SLAB, size, overdraw)
            self._end = self._next + size

    async def _put_alone(self, buffers: Sequence[memoryview], size: int, overdraw: bool) -> str:
        grant = self._tasks.start(self._order(Op.BLOB, size, overdraw))
        try:
            offset, _, stamp = await asyncio.shield(grant)
            if size >= 2 * HUGE_PAGE:
                await self._use_huge_pages(offset, offset + size)
            copies: list[Copy] = []
            at = offset + HEADER
            for buffer in buffers:
                copies.append((self._arena.bytes[at : (at := at + len(buffer))], buffer))
            await self._copier.copy(copies, size)
        except asyncio.CancelledError:
            self._tasks.start(self._free(grant))
            raise
        return str(BlobAddress(self._unit, offset, stamp))

    async def _use_huge_pages(self, start: int, stop: int) -> None:
        """They are faster to fill for the first time, and for every reader and view to map."""
        frames = set(range(start // HUGE_PAGE, stop // HUGE_PAGE)) - self._huge
        self._huge |= frames

        def join() -> None:
            for frame in frames:
                make_huge(self._arena.bytes[frame * HUGE_PAGE : (frame + 1) * HUGE_PAGE])

        if frames:
            await asyncio.wrap_future(self._copier.start(join))

    async def _free(self, grant: asyncio.Task[tuple[int, int, int]]) -> None:
        with suppress(Error):
            offset, _, stamp = await grant
            await self._order(Op.FREE, offset, stamp)

    async def _order(self, order: Op, first: int, second: int = 0) -> tuple[int, int, int]:
        """Runs in a task of its own: a cancelled exchange would leave the socket out of step."""
        grant = b""
        async with self._turn:
            with suppress(OSError):
                self._socket.sendall(ORDER.pack(order, first, second))
                grant = await asyncio.get_running_loop().sock_recv(self._socket, GRANT.size)
        if len(grant) != GRANT.size:
            raise Disconnected("the storage unit on this host has stopped")
        offset, size, stamp = GRANT.unpack(grant)
        if not size:
            raise no_room(first)
        return offset, size, stamp

    async def get(self, reads: Sequence[Read]) -> None:
        arena = self._arena
        places = {name: BlobAddress.of(name) for name in {read.blob for read in reads}}
        payloads = {name: arena.payload(place) for name, place in places.items()}
        copies = [(into, part_of(payloads[blob], blob, at, len(into))) for blob, at, into in reads]
        await self._copier.copy(copies, total(reads))
        arena.check(places.values())

    def get_now(self, targets: Sequence[tuple[memoryview, Sequence[Span]]]) -> bool:
        return self._arena.gather(self._unit, targets)

    async def view(self, wanted: Wanted) -> list[View | None]:
        return await self._viewer.view(wanted, self._ask_to_view)

    async def _ask_to_view(self, places: set[BlobAddress]) -> set[BlobAddress]:
        async def ask() -> set[BlobAddress]:
            granted = set()
            for place in places:
                with suppress(Full):
                    await self._order(Op.VIEW, place.offset, place.stamp)
                    granted.add(place)
            return granted

        asking = self._tasks.start(ask())
        asking.add_done_callback(ignore_outcome)
        return await asyncio.shield(asking)

    async def aclose(self) -> None:
        await self._tasks.cancel()
        self._next = self._end = 0
        self._copier.close()  # the unit may reuse our ranges from the moment the socket closes
        self._socket.close()
        self._viewer.close()
