"""The routes that show how the queue stands. None of them changes anything."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

from aiohttp import web
from anyio import to_thread
from msgspec import json

from tqasync._controller.driver import ControllerDriver
from tqasync._server.unit_registry import UnitRegistry
from tqasync._settings import Settings
from tqasync.backends.memory._spill import SPILL
from tqasync.errors import Disconnected
from tqasync.status import UnitStatus

if TYPE_CHECKING:
    from tqasync._server.metrics import StatusCollector

HISTORIES = 12
"""For how many partitions `/status?history` tells of the last minutes."""

_FRESH = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_PAGE = Path(__file__).with_name("page")
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
# The browser itself then refuses any outside request, and any script that is not the page's own.
_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


class MonitoringRoutes:
    def __init__(self, core: ControllerDriver, *, public_metrics: bool) -> None:
        self._core = core
        self._exposition: StatusCollector | None = None
        self._scraping = asyncio.Lock()
        self._files = {f"/page/{it.name}": it for it in _PAGE.iterdir() if it.suffix in _TYPES}
        self._files["/"] = self._files.pop("/page/index.html")
        self.public = {"/healthz", *self._files, *(["/metrics"] if public_metrics else [])}
        """The paths that need no token. The page's files hold nothing of the queue."""

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/status", self._status),
            web.get("/metrics", self._metrics),
            web.get("/healthz", self._health),
            *(web.get(path, self._file) for path in self._files),
        ]

    async def _status(self, request: web.Request) -> web.Response:
        status = await self._core.status(HISTORIES if "history" in request.query else 0)
        return web.Response(
            body=json.encode(status), content_type="application/json", headers=_FRESH
        )

    async def _metrics(self, request: web.Request) -> web.Response:
        from tqasync._server import metrics

        self._exposition = self._exposition or metrics.StatusCollector()
        headers = _FRESH | {"Content-Type": metrics.CONTENT_TYPE}
        async with self._scraping:  # counters must not go back
            return web.Response(
                body=self._exposition.of(await self._core.status()), headers=headers
            )

    async def _file(self, request: web.Request) -> web.Response:
        file, headers = self._files[request.path], _FRESH | {"Content-Security-Policy": _POLICY}
        text = await to_thread.run_sync(file.read_text, "utf-8")
        return web.Response(text=text, content_type=_TYPES[file.suffix], headers=headers)

    async def _health(self, request: web.Request) -> web.Response:
        if self._core.stopped.done():
            raise Disconnected("the controller has stopped")
        return web.Response(text="ok\n", headers=_FRESH)


def list_units(registry: UnitRegistry, settings: Settings) -> dict[str, UnitStatus]:
    """The places where a queue on memory:// holds bytes. The ledger knows how many."""
    units = {unit.id: UnitStatus(unit.host, 0, unit.capacity) for unit in registry.units}
    if settings.spill:
        units[SPILL] = UnitStatus("", 0, settings.spill_capacity)
    return units
