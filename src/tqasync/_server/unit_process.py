"""Runs a storage unit outside the controller, and keeps it attached to the queue."""

import asyncio
import ipaddress
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field

import aiohttp
from msgspec import msgpack

from tqasync import _wire as wire
from tqasync._async.retry import exponential_backoff
from tqasync._async.tasks import TaskSet
from tqasync._net import http
from tqasync._net.address import Address
from tqasync._server.listener import bind, serving
from tqasync._server.unit_server import UnitServer
from tqasync._settings import Settings
from tqasync.backends.memory._protocol import UnitInfo
from tqasync.errors import ConfigError, Disconnected, Unauthorized


@dataclass
class CloseReason:
    """The reason that the unit sends when it leaves, or receives when the controller stops."""

    sent: str = "it was closed"
    received: str = ""


@dataclass(frozen=True)
class RunningUnit:
    unit: UnitInfo
    ended: asyncio.Task[bool]
    """Done once the controller is gone: True if it said so, False if it died or was cut off."""

    close_reason: CloseReason


@asynccontextmanager
async def run_unit(controller: Address, settings: Settings) -> AsyncIterator[RunningUnit]:
    """Serve a unit, attached to this controller, for the block's duration."""
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(http.open_session(settings.connect_timeout))
        websocket = await _connect(session, controller, "/attach", settings.connect_timeout)
        sock, address = bind(_with_default_host(websocket, settings), controller.token)
        stack.enter_context(sock)
        server = UnitServer(address, settings)
        stack.push_async_callback(server.aclose)
        await stack.enter_async_context(serving(sock, address, server.routes(), settings))
        tasks = TaskSet()
        connection = _ControllerConnection(session, controller, websocket, server.info)
        stack.push_async_callback(tasks.cancel)
        # The controller is told first, so that clients stop coming before the memory goes.
        stack.push_async_callback(connection.aclose)
        await connection.attach()
        yield RunningUnit(
            server.info,
            tasks.start(
                connection.stay_attached(settings.reconnect_seconds(connection.restart_timeout))
            ),
            connection.close_reason,
        )


@dataclass
class _ControllerConnection:
    """A unit's socket to its controller, which is replaced when it is cut."""

    session: aiohttp.ClientSession
    controller: Address
    websocket: aiohttp.ClientWebSocketResponse
    unit: UnitInfo
    leaving: bool = False
    restart_timeout: float | None = None  # as in `wire.Welcome`
    close_reason: CloseReason = field(default_factory=CloseReason)

    async def attach(self) -> None:
        if refusal := await self._handshake():
            raise refusal.error()

    async def stay_attached(self, restart_timeout: float) -> bool:
        """Reconnect after each cut until the controller is gone. True if it said that it stops."""
        while (last := await self.websocket.receive()).type is not aiohttp.WSMsgType.CLOSE:
            if self.leaving or not await self._reconnect(restart_timeout):
                return False
        self.close_reason.received = last.extra or "it gave no reason"
        return True

    async def aclose(self) -> None:
        self.leaving = True
        await self.websocket.close(message=self.close_reason.sent.encode())

    async def _handshake(self) -> wire.ErrorInfo | None:
        """Send the unit's info, and return the controller's refusal, if any."""
        with suppress(ConnectionError):  # the answer will say so
            await self.websocket.send_bytes(msgpack.encode(self.unit))
        answer = await self.websocket.receive()
        if answer.type is not aiohttp.WSMsgType.BINARY:
            raise Disconnected(f"the controller at {self.controller} has stopped")
        reply = msgpack.decode(answer.data, type=wire.ErrorInfo | float | None)
        if isinstance(reply, wire.ErrorInfo):
            return reply
        self.restart_timeout = reply
        return None

    async def _reconnect(self, restart_timeout: float) -> bool:
        with suppress(TimeoutError, Unauthorized, ConfigError):
            async with asyncio.timeout(restart_timeout):
                for delay in exponential_backoff():
                    await self.websocket.close()
                    with suppress(Disconnected):
                        path = "/attach?resume=1"
                        self.websocket = await _connect(
                            self.session, self.controller, path, restart_timeout
                        )
                        return await self._handshake() is None
                    await asyncio.sleep(delay)
        return False


async def _connect(
    session: aiohttp.ClientSession, controller: Address, path: str, timeout: float
) -> aiohttp.ClientWebSocketResponse:
    try:
        async with asyncio.timeout(timeout):
            return await session.ws_connect(
                controller.url(path),
                **http.credentials(controller),
                timeout=aiohttp.ClientWSTimeout(ws_close=timeout),
            )
    except http.CERTIFICATE_ERRORS:
        raise http.certificate_error(controller) from None
    except (aiohttp.ClientError, OSError) as error:
        status = getattr(error, "status", None)
    if status == http.STATUSES[Unauthorized]:
        raise Unauthorized(
            f"the controller at {controller} refused the token: use its whole address"
        )
    if status == http.STATUSES[ConfigError]:
        raise ConfigError(f"the queue at {controller} takes no units: its storage is not memory://")
    raise Disconnected(
        f"no controller answers at {controller}: "
        "check that it is running and that the address is its current one"
    )


def _with_default_host(websocket: aiohttp.ClientWebSocketResponse, settings: Settings) -> Settings:
    """Default the unit's host to the local address of its connection to the controller."""
    name: tuple[str, ...] = websocket.get_extra_info("sockname") or (socket.gethostname(),)
    if "host" not in settings.model_fields_set:
        return settings.model_copy(update={"host": name[0]})
    with suppress(ValueError):
        if ipaddress.ip_address(settings.host).is_unspecified and not settings.advertise_host:
            return settings.model_copy(update={"advertise_host": name[0]})
    return settings
