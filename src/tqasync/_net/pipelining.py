"""Pipelines small requests to a storage unit on one WebSocket, which stays open.

Each request is a binary frame, and the answers come in the same order. A text frame is an error.
"""

import asyncio
import copy
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

import aiohttp
from aiohttp import WSMsgType, web
from msgspec import DecodeError, json

from tqasync._async.tasks import TaskSet, eager_task
from tqasync._net import http
from tqasync._net.address import Address
from tqasync._wire import ErrorInfo
from tqasync.errors import ConfigError, Disconnected, Error

_Answer: TypeAlias = asyncio.Future[bytes | Error]


class PipelineClient:
    """Makes requests on a socket that it opens for the first, and again after a failure.

    A failure raises `Unreachable` from every request that is under way. None is sent again.
    """

    def __init__(self, address: Address, path: str, connect_timeout: float) -> None:
        self._address = address
        self._path = path
        self._connect_timeout = connect_timeout
        self._tasks = TaskSet()
        self._is_running = False
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._writer: asyncio.Task[None] | None = None  # only while the socket is full
        self._unsent: dict[_Answer, bytes] = {}
        self._unanswered: deque[_Answer] = deque()

    async def request(self, data: bytes) -> bytes:
        """Return the answer to a request, or raise its error. Cancelling leaves the socket open."""
        answer: _Answer = asyncio.get_running_loop().create_future()
        self._unsent[answer] = data
        if self._is_running:
            self._write()
        else:
            self._is_running = True
            self._tasks.start(self._run())
        try:
            outcome = await answer
        finally:
            self._unsent.pop(answer, None)
        if isinstance(outcome, Error):
            raise copy.copy(outcome)
        return outcome

    async def aclose(self) -> None:
        await self._tasks.cancel()
        self._fail(Disconnected("the storage unit has gone"))

    async def _run(self) -> None:
        address, timeout = self._address, self._connect_timeout
        try:
            with http.translate_errors(address, timeout):
                # In a shared session, each open socket would use up one of its connections.
                async with (
                    http.open_session(timeout) as session,
                    session.ws_connect(
                        address.url(self._path),
                        **http.credentials(address),
                        max_msg_size=0,
                        timeout=aiohttp.ClientWSTimeout(ws_close=0),
                    ) as socket,
                ):
                    await self._read_answers(socket)
        except Error as error:
            self._fail(error)

    async def _read_answers(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket
        try:
            self._write()
            while True:
                frame = await socket.receive()
                if frame.type not in (WSMsgType.BINARY, WSMsgType.TEXT) or not self._unanswered:
                    raise ConnectionResetError
                outcome = frame.data
                if frame.type is WSMsgType.TEXT:
                    outcome = json.decode(outcome, type=ErrorInfo).error()
                if not (answer := self._unanswered.popleft()).done():
                    answer.set_result(outcome)
                del frame, outcome, answer  # a large one must not stay while the socket is quiet
        finally:
            self._socket = None
            if self._writer:
                self._writer.cancel()
                await asyncio.wait([self._writer])

    def _write(self) -> None:
        # One writer at a time: aiohttp fails all concurrent senders when one is cancelled.
        if self._socket is not None and (self._writer is None or self._writer.done()):
            self._writer = eager_task(self._write_requests(self._socket))

    async def _write_requests(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        with suppress(ConnectionError):  # `_read_answers` notices too
            while self._unsent:
                self._unanswered.append(answer := next(iter(self._unsent)))
                await socket.send_bytes(self._unsent.pop(answer))

    def _fail(self, error: Error) -> None:
        for answer in (*self._unanswered, *self._unsent):
            if not answer.done():
                answer.set_result(error)
        self._unanswered.clear()
        self._unsent.clear()
        self._is_running = False


class PipelineServer:
    """Answers the requests of each socket one by one, and no faster than its client reads."""

    def __init__(self, answer: Callable[[bytes], bytes | bytearray], max_request_size: int) -> None:
        """`answer` may raise an `Error`, or `DecodeError`."""
        self._answer = answer
        self._max_request_size = max_request_size
        self._transports: set[asyncio.Transport | None] = set()

    async def serve(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(
            max_msg_size=self._max_request_size, compress=False, timeout=0
        )
        await socket.prepare(request)
        self._transports.add(transport := request.transport)
        try:
            with suppress(ConnectionError):
                while await self._answer_next(socket):
                    pass
        finally:
            self._transports.discard(transport)
        return socket

    async def _answer_next(self, socket: web.WebSocketResponse) -> bool:
        """Answer one request. False if the socket has closed."""
        if (frame := await socket.receive()).type is not WSMsgType.BINARY:
            return False
        try:
            answer = self._answer(frame.data)
        except DecodeError as error:
            refusal = ErrorInfo.of(ConfigError(f"a request is malformed: {error}"))
        except Error as error:
            refusal = ErrorInfo.of(error)
        else:
            await socket.send_bytes(answer)  # type: ignore[arg-type]
            return True
        await socket.send_str(json.encode(refusal).decode())
        return True

    def disconnect_all(self) -> None:
        """Cut every socket, so that the HTTP server can stop."""
        for transport in self._transports:
            if transport and not transport.is_closing():
                transport.abort()
