"""Assembles a running controller: storage, rules, core and server."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from aiohttp import web

from tqasync import plugins, wire
from tqasync.address import Address
from tqasync.controller.core import Core
from tqasync.controller.rules import Controller
from tqasync.controller.sweeper import Sweepable, Sweeper
from tqasync.protocols import SamplerFactory, Site
from tqasync.server.control import control_route
from tqasync.server.listener import bind, serving
from tqasync.server.unit import UnitServer
from tqasync.settings import Settings


@dataclass(frozen=True)
class Service:
    address: Address
    own_address: Address
    """The address for this process, which may not be able to resolve the advertised one."""

    stopped: asyncio.Future[str]
    """Whoever wants the service to stop gives this the reason, which clients are told."""


@asynccontextmanager
async def run_service(
    settings: Settings, samplers: Mapping[str, SamplerFactory]
) -> AsyncIterator[Service]:
    token = settings.token.get_secret_value() if settings.token else secrets.token_urlsafe(24)
    queue = secrets.token_hex(8)
    rules = Controller(
        capacity=settings.capacity,
        find_sampler=lambda name: plugins.find_sampler(name, samplers),
        grace=settings.grace,
        warn_after=settings.warn_after,
    )
    async with AsyncExitStack() as stack:
        sock, address = bind(settings, token)
        stack.enter_context(sock)
        storage, routes = await _open_storage(settings, queue, token)
        sweeper = Sweeper(storage, rules.ledger.blobs.names.__contains__)
        stack.push_async_callback(sweeper.aclose)

        core = Core(rules, sweeper)
        welcome = wire.Welcome(queue, settings.capacity, settings.storage, settings.storage_options)
        await stack.enter_async_context(
            serving(sock, address, [control_route(core, welcome), *routes])
        )
        stack.push_async_callback(core.aclose)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        yield Service(address, Address(host, address.port, token), core.stopped)


async def _open_storage(
    settings: Settings, queue: str, token: str
) -> tuple[Sweepable, list[web.RouteDef]]:
    if plugins.scheme_of(settings.storage) == "memory":
        # Twice the capacity may be in use. The rest absorbs holes, slabs and waiting puts, and
        # costs nothing while untouched.
        size = 3 * settings.capacity + (1 << 30)
        unit = UnitServer(size, token, shared_memory=settings.shared_memory)
        return unit, unit.routes()
    site = Site(
        url=settings.storage,
        queue=queue,
        writer=secrets.token_hex(8),
        owner=True,
        options=settings.storage_options,
    )
    return await plugins.open_storage(site), []
