"""The read-only HTTP routes: status, metrics, health, and the live page."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

from aiohttp import web
from anyio import to_thread
from msgspec import json

from tqasync._controller.driver import ControllerDriver
from tqasync.errors import Disconnected

if TYPE_CHECKING:
    from tqasync._server.metrics import StatusCollector

MAX_HISTORIES = 12
"""For how many partitions `/status?history` includes the last minutes, unless it names some."""

_NO_CACHE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_PAGE = Path(__file__).with_name("page")
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
# The browser itself then refuses any outside request, and any script that is not the page's own.
_CSP = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


class MonitoringRoutes:
    """Serves `/status`, `/metrics`, `/healthz` and the files of the live page."""

    def __init__(self, driver: ControllerDriver, *, public_metrics: bool) -> None:
        self._driver = driver
        self._collector: StatusCollector | None = None
        self._scrape_lock = asyncio.Lock()
        self._files = {f"/page/{f.name}": f for f in _PAGE.iterdir() if f.suffix in _TYPES}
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
        names = request.query.getall("history", [])[:MAX_HISTORIES]
        status = await self._driver.status(MAX_HISTORIES if names == [""] else names)
        return web.Response(
            body=json.encode(status), content_type="application/json", headers=_NO_CACHE
        )

    async def _metrics(self, request: web.Request) -> web.Response:
        from tqasync._server import metrics

        self._collector = self._collector or metrics.StatusCollector()
        headers = _NO_CACHE | {"Content-Type": metrics.CONTENT_TYPE}
        async with self._scrape_lock:  # counters must not go back
            return web.Response(
                body=self._collector.render(await self._driver.status()), headers=headers
            )

    async def _file(self, request: web.Request) -> web.Response:
        file, headers = self._files[request.path], _NO_CACHE | {"Content-Security-Policy": _CSP}
        text = await to_thread.run_sync(file.read_text, "utf-8")
        return web.Response(text=text, content_type=_TYPES[file.suffix], headers=headers)

    async def _health(self, request: web.Request) -> web.Response:
        if self._driver.stopped.done():
            raise Disconnected("the controller has stopped")
        return web.Response(text="ok\n", headers=_NO_CACHE)
