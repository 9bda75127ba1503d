"""Reads and writes a unit on any host over the network, with a checksum."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from aiohttp import ClientSession
from msgspec import msgpack
from xxhash import xxh3_64_digest

from tqasync._async.tasks import TaskSet
from tqasync._hosting import UnitInfo
from tqasync._net import http
from tqasync._net.address import Address
from tqasync._net.outages import OutagePolicy
from tqasync._net.pipelining import PipelineClient
from tqasync._wire import decode_as
from tqasync.backends.memory._arena import LARGE, footprint
from tqasync.backends.memory._protocol import (
    DIGEST_SIZE,
    MAX_SMALL_GET,
    MAX_SMALL_REQUEST,
    SmallGet,
    SmallPut,
    receive,
    with_digest,
)
from tqasync.backends.memory._unit import unit_full
from tqasync.errors import DataLost, Disconnected, Error
from tqasync.protocols import Read

T = TypeVar("T")


class RemoteLink:
    """A client of one unit's routes. Puts and gets are retried through an outage.

    Small ones share a socket that stays open. Large ones are streamed over HTTP, and so are
    retries: a request can limit its time to connect, and still wait for a unit that is only paused.
    """

    def __init__(
        self,
        session: ClientSession,
        address: Address,
        writer: str,
        policy: OutagePolicy,
        extra: float = 0.0,
    ) -> None:
        """`extra` is how many seconds longer than `policy` says to retry."""
        self._retry = partial(policy.run, extra=extra)
        self._request = partial(http.post, session, address)
        self._pipeline = PipelineClient(address, "/blobs", session.timeout.sock_connect or 0)
        self._address = address
        self._writer = writer
        self._tasks = TaskSet()

    async def put(self, buffers: Sequence[memoryview], overcommit: bool) -> str:
        # Only the answer tells a blob's name, so a cancelled upload goes on until it can be undone.
        attempt = partial(self._upload, buffers, overcommit, secrets.token_hex(8))
        upload = self._tasks.start(self._retry(attempt))
        try:
            await asyncio.wait([upload])
        except asyncio.CancelledError:
            self._tasks.start(self._undo(upload))
            raise
        if upload.cancelled():  # by `aclose`, which is not the caller's own cancellation
            raise Disconnected("the storage unit has gone")
        try:
            return upload.result()
        finally:
            del upload  # its error refers to this frame, and that cycle would keep the buffers

    async def _undo(self, upload: asyncio.Task[str]) -> None:
        with suppress(Error):
            await self.delete([await upload])

    async def _upload(
        self, buffers: Sequence[memoryview], overcommit: bool, key: str, within: float | None
    ) -> str:
        """Upload one blob. Idempotent: for each key the unit keeps one blob."""
        size = sum(map(len, buffers))
        if size <= LARGE and within is None:
            data = b"".join(buffers)
            put = SmallPut(self._writer, key, overcommit, memoryview(data), xxh3_64_digest(data))
            return (await self._pipeline.request(msgpack.encode(put))).decode()
        # Asking first spares a full unit the upload.
        if size > LARGE and not overcommit and footprint(size) > await self._room(within):
            raise unit_full(size)
        path = f"/blobs/put?writer={self._writer}&size={size}&overdraw={overcommit:d}&key={key}"

        async def body() -> AsyncIterator[memoryview | bytes]:
            async for piece in with_digest(buffers, http.current_transport()):
                yield piece

        async with self._request(path, body(), within, size + DIGEST_SIZE) as response:
            return await response.text()

    async def get(self, reads: Sequence[Read]) -> None:
        await self._retry(partial(self._download, reads))

    async def _download(self, reads: Sequence[Read], within: float | None) -> None:
        spans = [(blob, offset, len(into)) for blob, offset, into in reads]
        size = sum([size for _, _, size in spans])
        small = msgpack.encode(SmallGet(spans)) if size <= MAX_SMALL_GET and within is None else b""
        if 0 < len(small) < MAX_SMALL_REQUEST:
            is_intact = _scatter(await self._pipeline.request(small), reads, size)
        else:
            async with self._request("/blobs/get", msgpack.encode(spans), within) as response:
                transport = response.connection.transport if response.connection else None
                body, into = response.content, [read.into for read in reads]
                is_intact = await receive(body, response.content_length, transport, into)
        if not is_intact:
            raise DataLost(
                f"bytes from the unit at {self._address.endpoint} fail their checksum: "
                "they were freed while being read, or damaged on the way"
            )

    async def delete(self, blobs: Sequence[str]) -> None:
        await self._post("/blobs/delete", list(blobs))

    async def list(self, writer: str | None = None) -> Sequence[str]:
        return self._decode(list[str], await self._post("/blobs/list", writer))

    async def describe(self) -> UnitInfo:
        return self._decode(UnitInfo, await self._post("/unit"))

    async def _room(self, within: float | None) -> int:
        return self._decode(int, await self._post("/unit/room", within=within))

    async def _post(self, path: str, argument: object = None, within: float | None = None) -> bytes:
        async with self._request(path, msgpack.encode(argument), within) as reply:
            return await reply.read()

    def _decode(self, kind: type[T], data: bytes) -> T:
        with http.translate_errors(self._address):
            return decode_as(kind, data)

    async def aclose(self) -> None:
        await self._tasks.cancel()  # the session belongs to whoever made this link
        await self._pipeline.aclose()


def _scatter(answer: bytes, reads: Sequence[Read], size: int) -> bool:
    """Fill the reads, `size` bytes in all, from an answer. False if that fails its digest."""
    data, at = memoryview(answer), 0
    if xxh3_64_digest(data[:size]) != data[size:]:
        return False
    for _, _, into in reads:
        into[:] = data[at : (at := at + len(into))]
    return True
