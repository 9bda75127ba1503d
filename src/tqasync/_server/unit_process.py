"""Runs a storage unit outside the controller, and keeps it attached to the queue."""

import ipaddress
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import aiohttp

from tqasync._net import http
from tqasync._net.address import Address
from tqasync._server.listener import bind, serving
from tqasync._settings import Settings
from tqasync.backends.memory._registry import UnitAttachment
from tqasync.backends.memory._unit_server import UnitServer


@asynccontextmanager
async def run_unit(controller: Address, settings: Settings) -> AsyncIterator[UnitAttachment]:
    """Serve a unit, attached to this controller, for the block's duration."""
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(http.open_session(settings.connect_timeout))
        attachment = UnitAttachment(session, controller, settings)
        await attachment.dial()
        sock, address = bind(_with_default_host(attachment.websocket, settings), controller.token)
        stack.enter_context(sock)
        server = UnitServer(address, settings)
        stack.push_async_callback(server.aclose)
        await stack.enter_async_context(serving(sock, address, server.routes(), settings))
        stack.callback(server.stop)
        # The controller is told first, so that clients stop coming before the memory goes.
        stack.push_async_callback(attachment.aclose)
        await attachment.attach(server.info)
        yield attachment


def _with_default_host(websocket: aiohttp.ClientWebSocketResponse, settings: Settings) -> Settings:
    """Default the unit's host to the local address of its connection to the controller."""
    name: tuple[str, ...] = websocket.get_extra_info("sockname") or (socket.gethostname(),)
    if "host" not in settings.model_fields_set:
        return settings.model_copy(update={"host": name[0]})
    with suppress(ValueError):
        if ipaddress.ip_address(settings.host).is_unspecified and not settings.advertise_host:
            return settings.model_copy(update={"advertise_host": name[0]})
    return settings
