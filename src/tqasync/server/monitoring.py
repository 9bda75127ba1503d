"""The routes that show how the queue stands. None of them changes anything."""

from aiohttp import web
from msgspec import json

from tqasync.backends.memory.spill import SPILL
from tqasync.controller.core import Core
from tqasync.errors import Disconnected
from tqasync.server.registry import Registry
from tqasync.settings import Settings
from tqasync.status import UnitStatus

HISTORIES = 12
"""For how many partitions `/status?history` tells of the last minutes."""

_FRESH = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class Monitoring:
    def __init__(self, core: Core, *, public_metrics: bool) -> None:
        self._core = core
        self.public = {"/healthz", *(["/metrics"] if public_metrics else [])}
        """The paths that need no token."""

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/status", self._status),
            web.get("/metrics", self._metrics),
            web.get("/healthz", self._health),
        ]

    async def _status(self, request: web.Request) -> web.Response:
        status = self._core.status(HISTORIES if "history" in request.query else 0)
        return web.Response(
            body=json.encode(status), content_type="application/json", headers=_FRESH
        )

    async def _metrics(self, request: web.Request) -> web.Response:
        from tqasync.server import metrics  # a controller that nobody scrapes starts without it

        headers = _FRESH | {"Content-Type": metrics.CONTENT_TYPE}
        return web.Response(body=metrics.exposition(self._core.status()), headers=headers)

    async def _health(self, request: web.Request) -> web.Response:
        if self._core.stopped.done():
            raise Disconnected("the controller has stopped")
        return web.Response(text="ok\n", headers=_FRESH)


def list_units(registry: Registry, settings: Settings) -> dict[str, UnitStatus]:
    """The places where a queue on memory:// holds bytes. The ledger knows how many."""
    units = {unit.id: UnitStatus(unit.host, 0, unit.capacity) for unit in registry.units}
    if settings.spill:
        units[SPILL] = UnitStatus("", 0, settings.spill_capacity)
    return units
