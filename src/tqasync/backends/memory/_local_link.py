"""Reads and writes a unit on this host through shared memory: one copy in, one copy out."""

import asyncio
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from tqasync._async.tasks import TaskSet, ignore_outcome
from tqasync._hosting import UnitInfo
from tqasync._net.sockets import readable, register_socket
from tqasync.backends.memory._arena import (
    END,
    HEADER,
    LARGE,
    Arena,
    BlobAddress,
    footprint,
    slice_of,
)
from tqasync.backends.memory._copier import Copier, Copy
from tqasync.backends.memory._pages import HUGE_PAGE, make_huge, map_aligned
from tqasync.backends.memory._protocol import GREETING, REPLY, REQUEST, Op, local_key
from tqasync.backends.memory._unit import unit_full
from tqasync.backends.memory._views import ViewMapper, ViewSpecs
from tqasync.errors import Disconnected, Error, Full
from tqasync.protocols import Read, Span, View


class LocalLink:
    """A client of a unit on this host, which maps the arena and allocates over a Unix socket.

    While the socket is open, the unit gives nobody else the ranges that it gave this writer.
    """

    def __init__(self, unit: str, sock: socket.socket, descriptor: int) -> None:
        self._unit = unit
        self._socket = sock
        self._arena = Arena(map_aligned(descriptor))
        self._copier = Copier()
        self._mapper = ViewMapper(unit, self._arena, os.dup(descriptor), self._copier)
        self._tasks = TaskSet()
        self._socket_lock = asyncio.Lock()
        self._refills: dict[bool, asyncio.Task[None]] = {}  # by whether it may overcommit
        self._refill_lock = asyncio.Lock()
        self._huge_frames: set[int] = set()  # the frames that this writer has collapsed
        self._next = self._end = self._stamp = 0  # the unused part of the slab

    @classmethod
    async def open(cls, unit: UnitInfo, token: str, writer: str) -> Self | None:
        """Connect and map the arena. None if the unit is on another host, or cannot be mapped."""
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

    async def put(self, buffers: Sequence[memoryview], overcommit: bool) -> str:
        size = sum(map(len, buffers))
        if size > LARGE:
            return await self._put_large(buffers, size, overcommit)
        while self._next + footprint(size) + HEADER > self._end:
            refill = self._refills.get(overcommit)
            if refill is None or refill.done():
                refill = self._refills[overcommit] = self._tasks.start(
                    self._new_slab(size, overcommit)
                )
                refill.add_done_callback(ignore_outcome)
            await asyncio.shield(refill)
        return self._append_to_slab(buffers, size)

    def put_now(self, buffers: Sequence[memoryview]) -> str | None:
        """Store a small blob in the current slab. None if that would need a request."""
        size = sum(map(len, buffers))
        fits = size <= LARGE and self._next + footprint(size) + HEADER <= self._end
        return self._append_to_slab(buffers, size) if fits else None

    def _append_to_slab(self, buffers: Sequence[memoryview], size: int) -> str:
        arena, offset, stamp = self._arena, self._next, self._stamp
        self._next, self._stamp = offset + footprint(size), stamp + 1
        at = offset + HEADER
        for buffer in buffers:
            arena.bytes[at : (at := at + len(buffer))] = buffer
        # In this order the chain is whole at whatever instant the process is killed.
        arena.set_header(self._next, 0, END)
        arena.set_header(offset, stamp, size)
        return str(BlobAddress(self._unit, offset, stamp))

    async def _new_slab(self, size: int, overcommit: bool) -> None:
        async with self._refill_lock:  # each request releases the slab that the last one got
            self._next = self._end = 0
            self._next, size, self._stamp = await self._request(Op.SLAB, size, overcommit)
            self._end = self._next + size

    async def _put_large(self, buffers: Sequence[memoryview], size: int, overcommit: bool) -> str:
        reply = self._tasks.start(self._request(Op.BLOB, size, overcommit))
        try:
            offset, _, stamp = await asyncio.shield(reply)
            if size >= 2 * HUGE_PAGE:
                await self._use_huge_pages(offset, offset + size)
            copies: list[Copy] = []
            at = offset + HEADER
            for buffer in buffers:
                copies.append((self._arena.bytes[at : (at := at + len(buffer))], buffer))
            await self._copier.copy(copies, size)
        except asyncio.CancelledError:
            self._tasks.start(self._free(reply))
            raise
        return str(BlobAddress(self._unit, offset, stamp))

    async def _use_huge_pages(self, start: int, stop: int) -> None:
        """Back a range with huge pages, which are faster to fill at first, and to map."""
        frames = set(range(start // HUGE_PAGE, stop // HUGE_PAGE)) - self._huge_frames
        self._huge_frames |= frames

        def collapse() -> None:
            for frame in frames:
                make_huge(self._arena.bytes[frame * HUGE_PAGE : (frame + 1) * HUGE_PAGE])

        if frames:
            await asyncio.wrap_future(self._copier.start(collapse))

    async def _free(self, reply: asyncio.Task[tuple[int, int, int]]) -> None:
        """Free the blob of a cancelled put, once its allocation has been answered."""
        with suppress(Error):
            offset, _, stamp = await reply
            await self._request(Op.FREE, offset, stamp)

    async def _request(self, op: Op, first: int, second: int = 0) -> tuple[int, int, int]:
        """Send one request to the unit, and return the offset, size and stamp of its reply.

        Run it in a task of its own: a cancelled exchange would leave the socket out of step.
        """
        reply = b""
        async with self._socket_lock:
            with suppress(OSError):
                self._socket.sendall(REQUEST.pack(op, first, second))
                reply = await asyncio.get_running_loop().sock_recv(self._socket, REPLY.size)
        if len(reply) != REPLY.size:
            raise Disconnected("the storage unit on this host has stopped")
        offset, size, stamp = REPLY.unpack(reply)
        if not size:
            raise unit_full(first)
        return offset, size, stamp

    async def get(self, reads: Sequence[Read]) -> None:
        payloads, addresses = self._arena.payloads({read.blob for read in reads})
        copies = [(into, slice_of(payloads[blob], blob, at, len(into))) for blob, at, into in reads]
        await self._copier.copy(copies, sum([len(read.into) for read in reads]))
        self._arena.check(addresses)

    def get_now(self, targets: Sequence[tuple[memoryview, Sequence[Span]]]) -> bool:
        return self._arena.gather(self._unit, targets)

    async def view(self, wanted: ViewSpecs) -> list[View | None]:
        return await self._mapper.view(wanted, self._request_pins)

    async def _request_pins(self, addresses: set[BlobAddress]) -> set[BlobAddress]:
        """Ask the unit to pin these blobs, and return those that it did."""

        async def request_all() -> set[BlobAddress]:
            granted = set()
            for address in addresses:
                with suppress(Full):
                    await self._request(Op.VIEW, address.offset, address.stamp)
                    granted.add(address)
            return granted

        task = self._tasks.start(request_all())
        task.add_done_callback(ignore_outcome)
        return await asyncio.shield(task)

    async def aclose(self) -> None:
        await self._tasks.cancel()
        self._next = self._end = 0
        self._copier.close()  # the unit may reuse our ranges from the moment the socket closes
        self._socket.close()
        self._mapper.close()
