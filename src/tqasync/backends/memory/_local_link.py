"""Reads and writes a unit on this host through shared memory: one copy in, one copy out."""

import asyncio
import os
import socket
import sys
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any, Self, TypeAlias, TypeVar, cast

from tqasync._async.tasks import TaskSet, ignore_outcome
from tqasync._hosting import MappedSpans, UnitInfo
from tqasync._net.sockets import readable, register_socket
from tqasync.backends.memory._arena import HEADER, LARGE, Arena, BlobAddress, LentSlab, slice_of
from tqasync.backends.memory._copier import Copier
from tqasync.backends.memory._pages import HUGE_PAGE, make_huge, map_aligned
from tqasync.backends.memory._protocol import (
    ADDRESS,
    GREETING,
    MAX_LOCATED,
    REPLY,
    REQUEST,
    Op,
    local_key,
    receive_exactly,
)
from tqasync.backends.memory._unit import unit_full
from tqasync.backends.memory._views import ViewMapper, ViewSpecs
from tqasync.errors import ConfigError, DataLost, Disconnected, Error
from tqasync.protocols import Read, Span, View

T = TypeVar("T")
_Reply: TypeAlias = tuple[int, int, int, int]


class LocalLink:
    """A client of a unit on this host, which maps the arena and allocates over a Unix socket.

    While the socket is open, the unit gives nobody else the ranges that it gave this writer.
    """

    def __init__(self, unit: str, sock: socket.socket, descriptor: int) -> None:
        self._unit = unit
        self._socket = sock
        self._arena = Arena(map_aligned(descriptor))
        self._copier = Copier()
        self._descriptor = os.dup(descriptor)
        self._mapper = ViewMapper(unit, self._arena, self._descriptor, self._copier)
        self._tasks = TaskSet()
        self._socket_lock = asyncio.Lock()
        self._refills: dict[bool, asyncio.Task[bool]] = {}  # by whether it may overcommit
        self._refill_lock = asyncio.Lock()
        self._slab = LentSlab(unit)

    @classmethod
    async def open(cls, unit: UnitInfo, token: str, writer: str) -> Self | None:
        """Connect and map the arena. None if the unit is on another host, or has stopped.

        Raises `OSError` if it is on this host, and cannot be mapped.
        """
        if unit.socket is None or sys.platform != "linux":
            return None
        loop, sock = asyncio.get_running_loop(), socket.socket(socket.AF_UNIX)
        register_socket(sock)
        sock.setblocking(False)
        link = None
        try:
            with suppress(ConnectionError):
                await loop.sock_connect(sock, unit.socket)
                sock.sendall(GREETING.pack(local_key(token, unit.socket), writer.encode()))
                await readable(sock)
                accepted, descriptors, _, _ = socket.recv_fds(sock, 1, 1)
                if accepted and not descriptors:
                    raise OSError("its descriptor did not arrive, as when too many files are open")
                for descriptor in descriptors:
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
        while not (name := self._slab.append(self._arena, buffers, size)):
            refill = self._refills.get(overcommit)
            if refill is None or refill.done():
                refill = self._refills[overcommit] = self._tasks.start(
                    self._new_slab(size, overcommit)
                )
                refill.add_done_callback(ignore_outcome)
            if not await asyncio.shield(refill):
                raise unit_full(size)
        return name

    def put_now(self, buffers: Sequence[memoryview]) -> str | None:
        """Store a small blob in the current slab. None if that would need a request."""
        size = sum(map(len, buffers))
        return self._slab.append(self._arena, buffers, size) if size <= LARGE else None

    async def _new_slab(self, size: int, overcommit: bool) -> bool:
        """Exchange the slab for one that fits a blob of this size. False if there is no room."""
        async with self._refill_lock:  # each request releases the slab that the last one got
            self._slab = LentSlab(self._unit)
            start, size, stamp, _ = await self._request(Op.SLAB, size, overcommit)
            if start + size > len(self._arena.bytes):
                self._remap()
            self._slab = LentSlab(self._unit, start, size, stamp)
        return size > 0

    async def _put_large(self, buffers: Sequence[memoryview], size: int, overcommit: bool) -> str:
        reply = self._tasks.start(self._request(Op.BLOB, size, overcommit))
        try:
            offset, taken, stamp, first_frame = await asyncio.shield(reply)
            if not taken:
                raise unit_full(size)
            if offset + taken > len(self._arena.bytes):
                self._remap()
            if frames := range(first_frame, (offset + size) // HUGE_PAGE):
                await self._use_huge_pages(frames)
            await self._copier.join(self._arena.bytes[offset + HEADER :][:size], buffers)
        except (asyncio.CancelledError, ConfigError):
            self._tasks.start(self._free(reply))
            raise
        return str(BlobAddress(self._unit, offset, stamp))

    def _remap(self) -> None:
        """Map the part by which the arena has grown, if it has."""
        try:
            self._arena.remap(self._descriptor)
        except OSError as error:
            raise ConfigError(
                f"a storage unit's shared memory has grown, and cannot be mapped ({error}): "
                "raise this process's `ulimit -v`, or connect with shared_memory=False"
            ) from None

    async def _use_huge_pages(self, frames: range) -> None:
        """Back these frames with huge pages, which are faster to fill at first, and to map."""

        def collapse() -> None:
            for frame in frames:
                make_huge(self._arena.bytes[frame * HUGE_PAGE : (frame + 1) * HUGE_PAGE])

        await asyncio.wrap_future(self._copier.start(collapse))

    async def _free(self, reply: asyncio.Task[_Reply]) -> None:
        """Free the blob of a put that has failed, once its allocation has been answered."""
        with suppress(Error):
            offset, taken, stamp, _ = await reply
            if taken:
                await self._request(Op.FREE, offset, stamp)

    async def _request(self, op: Op, first: int, second: int = 0) -> _Reply:
        """Send one request to the unit, and return its reply, whose size is 0 for a refusal.

        A refusal is not raised, since a task's exception would keep the caller's buffers alive.
        """
        reply = await self._exchange(REQUEST.pack(op, first, second), REPLY.size)
        return cast(_Reply, REPLY.unpack(reply))

    async def _exchange(self, request: bytes, reply_size: int) -> bytes:
        """Send bytes to the unit, and return those of its reply.

        Run it in a task of its own: a cancelled exchange would leave the socket out of step.
        """
        async with self._socket_lock:
            with suppress(OSError):
                self._socket.sendall(request)
                return await receive_exactly(self._socket, reply_size)
        raise Disconnected("the storage unit on this host has stopped")

    async def get(self, reads: Sequence[Read]) -> None:
        """Copy the reads out. If a blob is not at its address, ask whether it has been moved."""
        names = {blob: BlobAddress.parse(blob) for blob in {read.blob for read in reads}}
        addresses = names
        while True:
            tried = addresses, len(self._arena.bytes)
            try:
                return await self._copy_out(reads, addresses)
            except DataLost:
                with suppress(Disconnected):
                    addresses = await self._shielded(self._locate(names))
                if (addresses, len(self._arena.bytes)) == tried:
                    raise

    async def _copy_out(self, reads: Sequence[Read], addresses: dict[str, BlobAddress]) -> None:
        payloads = {blob: self._arena.payload(address) for blob, address in addresses.items()}
        copies = [(into, slice_of(payloads[blob], blob, at, len(into))) for blob, at, into in reads]
        await self._copier.copy(copies, sum([len(read.into) for read in reads]))
        self._arena.check(addresses.values())

    async def _locate(self, names: dict[str, BlobAddress]) -> dict[str, BlobAddress]:
        """Ask the unit for the present address of each blob, and map all of its arena."""
        packed = [ADDRESS.pack(offset, stamp) for _, offset, stamp in names.values()]
        found: list[BlobAddress] = []
        for start in range(0, len(packed), MAX_LOCATED):
            some = packed[start : start + MAX_LOCATED]
            request = REQUEST.pack(Op.LOCATE, len(some), 0) + b"".join(some)
            reply = await self._exchange(request, len(some) * ADDRESS.size)
            found += [BlobAddress(self._unit, *address) for address in ADDRESS.iter_unpack(reply)]
        self._remap()
        return dict(zip(names, found, strict=True))

    def get_now(self, targets: Sequence[tuple[memoryview, Sequence[Span]]]) -> bool:
        return self._arena.gather(self._unit, targets)

    def map_spans(self, spans: Sequence[Span]) -> MappedSpans | None:
        return self._arena.map_spans(self._unit, spans)

    async def view(self, wanted: ViewSpecs) -> list[View | None]:
        return await self._mapper.view(wanted, self._request_pins)

    async def _request_pins(self, addresses: set[BlobAddress]) -> set[BlobAddress]:
        """Ask the unit to pin these blobs, and return those that it did."""

        async def request_all() -> set[BlobAddress]:
            granted = set()
            for address in addresses:
                _, is_pinned, _, _ = await self._request(Op.VIEW, address.offset, address.stamp)
                if is_pinned:
                    granted.add(address)
            return granted

        return await self._shielded(request_all())

    async def _shielded(self, requests: Coroutine[Any, Any, T]) -> T:
        """Run requests to their end, even if the caller is cancelled."""
        task = self._tasks.start(requests)
        task.add_done_callback(ignore_outcome)
        await asyncio.wait([task])
        if task.cancelled():  # by `aclose`, which is not the caller's own cancellation
            raise Disconnected("the storage unit on this host has stopped")
        return task.result()

    async def aclose(self) -> None:
        await self._tasks.cancel()
        self._slab = LentSlab(self._unit)
        self._copier.close()  # the unit may reuse our ranges from the moment the socket closes
        self._socket.close()
        os.close(self._descriptor)
