"""The desk's calls over HTTP, so that a client needs no Ray: a forked loader worker has none."""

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
    """All that a client needs. It is a config's `controller.zmq_info`, and holds a token."""

    queue: str
    desk: str
    row_limit: int | None
    reservation: int

    def __repr__(self) -> str:
        return f"ControllerInfo({Address.parse(self.queue)})"


# Programs log their config with `OmegaConf.to_yaml`, which would spell out every attribute.
Representer.add_multi_representer(ControllerInfo, lambda to, info: to.represent_str(repr(info)))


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
    """Serve a desk for the queue at this address, under the same token."""
    turn = asyncio.Lock()

    async def answer(request: web.Request) -> web.Response:
        body = await request.read()
        async with turn:
            try:
                method, arguments, keywords = pickle.loads(body)
                reply = cloudpickle.dumps((None, await method(desk, *arguments, **keywords)))
            except Exception as error:
                logger.exception("a request to the TransferQueue controller has failed")
                reply = pickle.dumps((f"{type(error).__name__}: {error}", None))
        return web.Response(body=reply)

    async def unbroken(request: web.Request) -> web.Response:
        return await shielded(answer(request))

    async with tqasync.connect(queue_address) as queue:
        desk = IndexService(Store(queue, row_limit), sampler, polling, reservation)
        sock, address = bind(settings, Address.parse(queue_address).token)
        with sock:
            async with serving(sock, address, [web.post(_PATH, unbroken)], settings):
                yield ControllerInfo(queue_address, address.reveal(), row_limit, reservation)


class IndexClient:
    """A client's way to the desk."""

    def __init__(self, info: ControllerInfo) -> None:
        self._address = Address.parse(info.desk)
        self._session = http.open_session(Settings.load().connect_timeout)

    async def ask(
        self,
        method: Callable[Concatenate[IndexService, P], Coroutine[Any, Any, R]],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> R:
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
