"""Assembles and runs a controller: storage, state machine, driver and HTTP server."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, replace
from functools import partial

from aiohttp import web

from tqasync import _plugins as plugins
from tqasync import _wire as wire
from tqasync._async.portal import LoopThread
from tqasync._async.tasks import shielded
from tqasync._controller.driver import ControllerDriver
from tqasync._controller.gc import BlobCollector, BlobCollectors
from tqasync._controller.journal_writer import JournalWriter
from tqasync._controller.machine import StateMachine
from tqasync._hosting import SPILL, BlobDeleter, HostContext, Spill, UnitInfo, find_hosted
from tqasync._net.address import Address
from tqasync._net.outages import known_controllers, suggested_policy
from tqasync._net.processes import this_process
from tqasync._server.control import control_route
from tqasync._server.listener import bind, serving
from tqasync._server.monitoring import MonitoringRoutes
from tqasync._server.state_dir import StateDir
from tqasync._settings import Settings
from tqasync.errors import ConfigError, Error
from tqasync.protocols import SamplerFactory, Site
from tqasync.status import UnitStatus

_NO_LIMIT = 1 << 50


@dataclass(frozen=True)
class Service:
    """A running controller."""

    address: Address
    own_address: Address
    """The address for this process, which may not be able to resolve the advertised one."""

    stopped: asyncio.Future[str]
    """To stop the service, set this to the reason. Clients are told it."""

    driver: ControllerDriver


@asynccontextmanager
async def run_service(
    settings: Settings, samplers: Mapping[str, SamplerFactory]
) -> AsyncIterator[Service]:
    """Run a controller for the block's duration, resuming from `state_dir` if there is one."""
    settings.check_sendable()
    async with AsyncExitStack() as stack:
        state = stack.enter_context(closing(StateDir(settings)))
        state.read()
        identity = state.identity
        settings = identity.fill_in(settings)
        token = (settings.token and settings.token.get_secret_value()) or identity.token
        machine = StateMachine(
            capacity=settings.capacity + _spill_room(settings),
            find_sampler=lambda name: plugins.find_sampler(name, samplers),
            grace=settings.grace,
            warn_after=settings.warn_after,
            limits=settings.limits,
        )
        sock, address = bind(settings, token)
        stack.enter_context(sock)
        collectors = BlobCollectors()
        collectors.leaves = "all" if state.journal else "none"
        stack.push_async_callback(collectors.aclose)
        driver = ControllerDriver(machine, collectors)

        def start_collecting(unit: str, storage: BlobDeleter) -> None:
            # By default, a client that is cut off gives up when its session ends.
            seconds = settings.reconnect_policy(suggested_policy(welcome)).least
            collectors[unit] = BlobCollector(storage, driver.needs, seconds)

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
            outage_timeout=settings.outage_timeout,
            process_id=this_process(),
        )
        routes, host = [control_route(driver, welcome, settings)], None
        if backend := find_hosted(settings.storage):
            context = HostContext(
                settings=settings,
                address=address,
                run=identity.run,
                reconnect_policy=suggested_policy(welcome),
                last_units=identity.units,
                stopped=driver.stopped,
                set_units=partial(_set_units, settings, state, machine, driver),
                start_collecting=start_collecting,
                stop_collecting=collectors.forget,
                note_silence=driver.note_unit_silence,
            )
            host = backend.host(context)
            stack.push_async_callback(host.aclose)
            routes += host.routes()
            driver.on_connect = host.serve_in_band
        else:
            storage = await plugins.open_storage(site, settings.warn_after)
            start_collecting(BlobCollectors.EVERYTHING, storage)
            routes.append(web.get("/attach", _refuse_units))
        if settings.spill:
            spill = replace(site, url=settings.spill)
            start_collecting(SPILL, Spill(await plugins.open_storage(spill, settings.warn_after)))

        monitoring = MonitoringRoutes(driver, public_metrics=settings.public_metrics)
        routes += monitoring.routes()
        journal_writer = state.journal and JournalWriter(machine, state.journal, state.contents)
        moved = (identity.storage, identity.spill) != (settings.storage, settings.spill)
        if identity.run and moved:
            await _check_storage(settings, machine, collectors)
        if settings.restore and machine.ledger.next_row:
            raise ConfigError(
                f"state_dir {settings.state_dir} has a queue of its own, which `restore` would "
                "take back in time: leave out `restore` to go on, or give an empty state_dir"
            )
        state.begin(settings, token, address.port)
        if journal_writer and settings.restart_timeout is not None:
            driver.start_journaling(journal_writer, settings.restart_timeout)
        if host:
            host.start()
        await stack.enter_async_context(serving(sock, address, routes, settings, monitoring.public))
        if host:
            stack.push_async_callback(host.stop)
        stack.push_async_callback(driver.aclose)
        own_host = "127.0.0.1" if settings.host in ("0.0.0.0", "::") else settings.host
        own_address = replace(address, host=own_host)
        for each in (address, own_address):
            known_controllers.set(each, suggested_policy(welcome))
            stack.callback(known_controllers.set, each, None)
        yield Service(address, own_address, driver.stopped, driver)


def _spill_room(settings: Settings) -> int:
    """What the spill adds to the queue's capacity."""
    if settings.spill is None:
        if settings.spill_capacity:
            raise ConfigError("spill_capacity needs a place to spill to: set `spill` to a URL")
        return 0
    if not find_hosted(settings.storage):
        raise ConfigError("only storage memory:// spills: leave out `spill`, or `storage`")
    if find_hosted(settings.spill):
        raise ConfigError("`spill` must be outside memory: give a path, redis:// or s3://")
    return settings.spill_capacity or _NO_LIMIT


def _set_units(
    settings: Settings,
    state: StateDir,
    machine: StateMachine,
    driver: ControllerDriver,
    units: list[UnitInfo],
) -> None:
    """Journal a new list of units, and pass it to the monitor and the driver."""
    own, *attached = units
    if attached != state.identity.units:
        try:
            state.save_units(attached)
        except Error as error:
            driver.fail(f"it could not write its journal: {error}")
    statuses = {unit.id: UnitStatus(unit.host, 0, unit.capacity) for unit in units}
    if settings.spill:
        statuses[SPILL] = UnitStatus("", 0, settings.spill_capacity)
    machine.monitor.units = statuses.copy  # their bytes come from the ledger
    driver.set_units({unit.id: unit.capacity for unit in attached}, [own.id, SPILL])


async def _refuse_units(request: web.Request) -> web.Response:
    raise ConfigError("only a queue with storage memory:// takes units")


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
        self._service: Service | None = None

    async def start(self, settings: Settings, samplers: Mapping[str, SamplerFactory]) -> Service:
        starting = self._stack.enter_async_context(run_service(settings, samplers))
        self._service = await shielded(self._thread.run(starting))
        return self._service

    async def open_sessions(self, sessions: Collection[str], timeout: float) -> set[str]:
        """Wait up to `timeout` for these sessions to end, and return those that have not."""
        assert self._service is not None
        return await self._thread.run(self._service.driver.open_sessions(sessions, timeout))

    async def aclose(self, reason: str | None = None) -> None:
        """Stop the controller. Its clients are told `reason`, or that its queue was closed."""

        async def stop() -> None:
            if reason and self._service and not self._service.stopped.done():
                self._service.stopped.set_result(reason)
            await self._stack.aclose()

        try:
            await self._thread.run(stop())
        finally:
            self._thread.stop()
