"""Calls the index service over HTTP: the client, the server, and the addresses that join them.

The calls avoid Ray because a loader's forked worker cannot use it.
"""

import asyncio
import logging
import pickle
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar

import cloudpickle
from aiohttp import web
from msgspec import Struct
from yaml.representer import Representer

import tqasync
from tqasync._async.tasks import shielded
from tqasync._net import http
from tqasync._net.address import Address
from tqasync._server.listener import bind, serving
from tqasync._settings import Settings
from tqasync.integrations.transfer_queue._index_service import IndexService
from tqasync.integrations.transfer_queue.samplers import BaseSampler
from tqasync.integrations.transfer_queue.store import Store

logger = logging.getLogger("tqasync.integrations.transfer_queue.counter")

P = ParamSpec("P")
R = TypeVar("R")

_PATH = "/desk"


class ControllerInfo(Struct, frozen=True):
    """The addresses and limits that a client needs: a config's `controller.zmq_info`.

    The addresses hold a token, which `repr` hides.
    """

    queue: str
    index_service: str
    row_limit: int | None
    reservation: int

    def __repr__(self) -> str:
        return f"ControllerInfo({Address.parse(self.queue)})"


# Programs log their config with `OmegaConf.to_yaml`, which would spell out every attribute.
Representer.add_multi_representer(ControllerInfo, lambda out, info: out.represent_str(repr(info)))


@asynccontextmanager
async def serve_index(
    queue_address: str,
    settings: Settings,
    sampler: BaseSampler,
    *,
    polling: bool,
    row_limit: int | None,
    reservation: int,
) -> AsyncIterator[ControllerInfo]:
    """Serve an `IndexService` for the queue at this address, under the queue's token."""
    lock = asyncio.Lock()

    async def handle(request: web.Request) -> web.Response:
        body = await request.read()
        async with lock:
            try:
                method, arguments, keywords = pickle.loads(body)
                reply = cloudpickle.dumps((None, await method(service, *arguments, **keywords)))
            except Exception as error:
                logger.exception("a request to the TransferQueue controller has failed")
                reply = pickle.dumps((f"{type(error).__name__}: {error}", None))
        return web.Response(body=reply)

    async def handle_shielded(request: web.Request) -> web.Response:
        return await shielded(handle(request))

    async with tqasync.connect(queue_address) as queue:
        service = IndexService(Store(queue, row_limit), sampler, polling, reservation)
        sock, address = bind(settings, Address.parse(queue_address).token)
        with sock:
            async with serving(sock, address, [web.post(_PATH, handle_shielded)], settings):
                yield ControllerInfo(queue_address, address.reveal(), row_limit, reservation)


class IndexClient:
    """Calls the methods of a remote `IndexService`."""

    def __init__(self, info: ControllerInfo) -> None:
        self._address = Address.parse(info.index_service)
        self._session = http.open_session(Settings.load().connect_timeout)

    async def call(
        self,
        method: Callable[Concatenate[IndexService, P], Coroutine[Any, Any, R]],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> R:
        """Run `method` on the service, and return its result."""
        request = cloudpickle.dumps((method, arguments, keywords))
        try:
            async with http.post(self._session, self._address, _PATH, request) as response:
                reply = await response.read()
        except tqasync.Disconnected as error:
            raise RuntimeError(
                f"the TransferQueue controller at {self._address.endpoint} cannot be reached: "
                "it was closed, or the process that called init() has ended"
            ) from error
        result: R
        failure, result = pickle.loads(reply)
        if failure:
            raise RuntimeError(f"the TransferQueue controller refused this call: {failure}")
        return result

    async def aclose(self) -> None:
        await self._session.close()
