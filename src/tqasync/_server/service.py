"""Assembles and runs a controller: storage, state machine, driver and HTTP server."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

from aiohttp import web

from tqasync import _plugins as plugins
from tqasync import _wire as wire
from tqasync._async.tasks import LoopThread, shielded
from tqasync._controller.driver import ControllerDriver
from tqasync._controller.gc import BlobCollectors
from tqasync._controller.journal_writer import JournalWriter
from tqasync._controller.machine import StateMachine
from tqasync._net import http
from tqasync._net.address import Address
from tqasync._server.control import control_route
from tqasync._server.listener import bind, serving
from tqasync._server.monitoring import MonitoringRoutes, list_units
from tqasync._server.state_dir import StateDir
from tqasync._server.unit_registry import UnitRegistry, refuse_units
from tqasync._server.unit_server import UnitServer
from tqasync._settings import Settings
from tqasync.backends.memory._storage import SPILL, Spill
from tqasync.errors import ConfigError
from tqasync.protocols import SamplerFactory, Site


@dataclass(frozen=True)
class Service:
    """A running controller."""

    address: Address
    own_address: Address
    """The address for this process, which may not be able to resolve the advertised one."""

    stopped: asyncio.Future[str]
    """To stop the service, set this to the reason. Clients are told it."""


@asynccontextmanager
async def run_service(
    settings: Settings, samplers: Mapping[str, SamplerFactory]
) -> AsyncIterator[Service]:
    """Run a controller for the block's duration, resuming from `state_dir` if there is one."""
    settings.check_sendable()
    with StateDir(settings) as state:
        state.read()
        async with _run(state.identity.fill_in(settings), samplers, state) as service:
            yield service


@asynccontextmanager
async def _run(
    settings: Settings, samplers: Mapping[str, SamplerFactory], state: StateDir
) -> AsyncIterator[Service]:
    identity = state.identity
    token = (settings.token and settings.token.get_secret_value()) or identity.token
    machine = StateMachine(
        capacity=settings.capacity + settings.spill_room,
        find_sampler=lambda name: plugins.find_sampler(name, samplers),
        grace=settings.grace,
        warn_after=settings.warn_after,
        limits=settings.limits,
    )
    async with AsyncExitStack() as stack:
        sock, address = bind(settings, token)
        stack.enter_context(sock)
        collectors = BlobCollectors(
            lambda blob: driver.needs(blob), settings.reconnect_seconds(settings.restart_timeout)
        )
        collectors.leaves = "all" if state.journal else "none"
        stack.push_async_callback(collectors.aclose)
        driver: ControllerDriver = ControllerDriver(machine, collectors)
        site = Site(
            url=settings.storage,
            queue=identity.queue,
            writer=secrets.token_hex(8),
            owner=True,
            options=settings.storage_options,
            fsync=settings.fsync,
        )
        welcome = wire.Welcome(
            identity.queue,
            settings.capacity,
            settings.storage,
            settings.storage_options,
            settings.spill,
            limits=settings.limits,
            run=identity.run,
            restart_timeout=settings.restart_timeout,
            fsync=settings.fsync,
        )
        routes, registry = [control_route(driver, welcome)], None
        if plugins.scheme_of(settings.storage) == "memory":
            unit = UnitServer(address, settings)
            collectors.add(unit.info.id, unit)
            session = await stack.enter_async_context(http.open_session(settings.connect_timeout))
            registry = UnitRegistry(
                unit.info, driver, collectors, session, token, settings.grace, state
            )
            stack.push_async_callback(registry.aclose)
            registry.restore_units()
            routes += [*unit.routes(), *registry.routes()]
            machine.monitor.units = partial(list_units, registry, settings)
        else:
            collectors.add(
                BlobCollectors.EVERYTHING, await plugins.open_storage(site, settings.warn_after)
            )
            routes.append(web.get("/attach", refuse_units))
        if settings.spill:
            spill = replace(site, url=settings.spill)
            collectors.add(SPILL, Spill(await plugins.open_storage(spill, settings.warn_after)))

        monitoring = MonitoringRoutes(driver, public_metrics=settings.public_metrics)
        routes += monitoring.routes()
        journal_writer = state.journal and JournalWriter(machine, state.journal, state.contents)
        if identity.run and (identity.storage, identity.spill) != (
            settings.storage,
            settings.spill,
        ):
            await _check_storage(settings, machine, collectors)
        if settings.restore and machine.ledger.next_row:
            raise ConfigError(
                f"state_dir {settings.state_dir} has a queue of its own, which `restore` would "
                "take back in time: leave out `restore` to go on, or give an empty state_dir"
            )
        state.begin(settings, token, address.port)
        if journal_writer and settings.restart_timeout is not None:
            driver.start_journaling(journal_writer, settings.restart_timeout)
        if registry:
            registry.start_return_timers(settings.restart_timeout)
        await stack.enter_async_context(serving(sock, address, routes, settings, monitoring.public))
        if registry:
            stack.push_async_callback(registry.aclose)
        stack.push_async_callback(driver.aclose)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        yield Service(address, replace(address, host=host), driver.stopped)


async def _check_storage(
    settings: Settings, machine: StateMachine, collectors: BlobCollectors
) -> None:
    """Refuse a changed storage URL that holds none of the blobs: a typo must not lose every row."""
    if (blobs := machine.ledger.blobs.names) and blobs.isdisjoint(await collectors.stored()):
        raise ConfigError(
            f"this storage does not hold the rows of state_dir {settings.state_dir}: leave out "
            "`storage` and `spill` to use those of the last run, or choose another state_dir"
        )


class EmbeddedController:
    """A controller on its own thread, so that a blocked caller holds up no other process."""

    def __init__(self) -> None:
        self._thread = LoopThread("tqasync-controller")
        self._stack = AsyncExitStack()

    async def start(self, settings: Settings, samplers: Mapping[str, SamplerFactory]) -> Service:
        starting = self._stack.enter_async_context(run_service(settings, samplers))
        return await shielded(asyncio.wrap_future(self._thread.submit(starting)))

    async def aclose(self) -> None:
        try:
            await asyncio.wrap_future(self._thread.submit(self._stack.aclose()))
        finally:
            self._thread.stop()
