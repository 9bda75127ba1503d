"""A storage unit in a process of its own, which adds its host's memory to a running queue."""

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
    """Why the unit leaves, for the controller's log; or else why the controller stopped."""

    said: str = "it was closed"
    heard: str = ""


@dataclass(frozen=True)
class RunningUnit:
    unit: UnitInfo
    ended: asyncio.Task[bool]
    """Done once the controller is gone: True if it said so, False if it died or was cut off."""

    close_reason: CloseReason


@asynccontextmanager
async def run_unit(controller: Address, settings: Settings) -> AsyncIterator[RunningUnit]:
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(http.open_session(settings.connect_timeout))
        websocket = await _dial(session, controller, "/attach", settings.connect_timeout)
        sock, address = bind(_facing(websocket, settings), controller.token)
        stack.enter_context(sock)
        server = UnitServer(address, settings)
        stack.push_async_callback(server.aclose)
        await stack.enter_async_context(serving(sock, address, server.routes(), settings))
        tasks, tie = TaskSet(), _ControllerLink(session, controller, websocket, server.info)
        stack.push_async_callback(tasks.cancel)
        # The controller hears first, so that clients stop coming before the memory goes.
        stack.push_async_callback(tie.aclose)
        await tie.introduce()
        yield RunningUnit(
            server.info,
            tasks.start(tie.hold(settings.redial_for(tie.restart_timeout))),
            tie.close_reason,
        )


@dataclass
class _ControllerLink:
    """A unit's socket to its controller, which is replaced when it is cut."""

    session: aiohttp.ClientSession
    controller: Address
    websocket: aiohttp.ClientWebSocketResponse
    unit: UnitInfo
    leaving: bool = False
    restart_timeout: float | None = None  # as in `wire.Welcome`
    close_reason: CloseReason = field(default_factory=CloseReason)

    async def introduce(self) -> None:
        if refusal := await self._greet():
            raise refusal.error()

    async def hold(self, restart_timeout: float) -> bool:
        """Until the controller is gone; True if it said so."""
        while (last := await self.websocket.receive()).type is not aiohttp.WSMsgType.CLOSE:
            if self.leaving or not await self._resume(restart_timeout):
                return False
        self.close_reason.heard = last.extra or "it gave no reason"
        return True

    async def aclose(self) -> None:
        self.leaving = True
        await self.websocket.close(message=self.close_reason.said.encode())

    async def _greet(self) -> wire.ErrorInfo | None:
        with suppress(ConnectionError):  # the answer will say so
            await self.websocket.send_bytes(msgpack.encode(self.unit))
        answer = await self.websocket.receive()
        if answer.type is not aiohttp.WSMsgType.BINARY:
            raise Disconnected(f"the controller at {self.controller} has stopped")
        verdict = msgpack.decode(answer.data, type=wire.ErrorInfo | float | None)
        if isinstance(verdict, wire.ErrorInfo):
            return verdict
        self.restart_timeout = verdict
        return None

    async def _resume(self, restart_timeout: float) -> bool:
        with suppress(TimeoutError, Unauthorized, ConfigError):
            async with asyncio.timeout(restart_timeout):
                for pause in exponential_backoff():
                    await self.websocket.close()
                    with suppress(Disconnected):
                        path = "/attach?resume=1"
                        self.websocket = await _dial(
                            self.session, self.controller, path, restart_timeout
                        )
                        return await self._greet() is None
                    await asyncio.sleep(pause)
        return False


async def _dial(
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


def _facing(websocket: aiohttp.ClientWebSocketResponse, settings: Settings) -> Settings:
    """Unless told otherwise, a unit is where the controller sees it."""
    name: tuple[str, ...] = websocket.get_extra_info("sockname") or (socket.gethostname(),)
    if "host" not in settings.model_fields_set:
        return settings.model_copy(update={"host": name[0]})
    with suppress(ValueError):
        if ipaddress.ip_address(settings.host).is_unspecified and not settings.advertise_host:
            return settings.model_copy(update={"advertise_host": name[0]})
    return settings
