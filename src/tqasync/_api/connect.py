"""The entry points `open`, `connect` and `stream`."""

import os
from collections.abc import Callable, Coroutine, Generator, Mapping
from functools import partial
from types import TracebackType
from typing import Any

from tqasync._api.queue import Queue
from tqasync._async.tasks import shielded
from tqasync._client.checkpoints import restore_at_start
from tqasync._client.context import ClientContext
from tqasync._client.streaming.options import StreamOptions
from tqasync._client.streaming.stream import Stream
from tqasync._server.service import EmbeddedController
from tqasync._settings import Settings
from tqasync.protocols import SamplerFactory


class QueueContext:
    """Opens a `Queue`, by `async with` or by `await`. After `await`, call `aclose`."""

    def __init__(self, start: Callable[[], Coroutine[Any, Any, Queue]]) -> None:
        self.start = start

    def __await__(self) -> Generator[Any, None, Queue]:
        return self.start().__await__()

    async def __aenter__(self) -> Queue:
        self._queue = await self.start()
        return self._queue

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._queue.__aexit__(kind, error, traceback)


def open(
    storage: str | os.PathLike[str] | None = None,
    *,
    capacity: int | str | None = None,
    state_dir: str | os.PathLike[str] | None = None,
    restore: str | os.PathLike[str] | None = None,
    samplers: Mapping[str, SamplerFactory] | None = None,
    **settings: Any,
) -> QueueContext:
    """Start a controller in this process, on a thread of its own, and connect to it.

    `storage` is a URL, "memory://" by default. Puts wait beyond `capacity`, by default a quarter
    of available memory. With `state_dir`, a later `open` of that folder resumes where this queue
    stopped. `restore` is a checkpoint to begin from. `samplers` maps further names to factories.
    For the other `settings`, see docs/interface.md.
    """
    loaded = Settings.load(
        storage=storage, capacity=capacity, state_dir=state_dir, restore=restore, **settings
    )

    async def start() -> Queue:
        controller = EmbeddedController()
        try:
            service = await controller.start(loaded, dict(samplers or {}))
            await restore_at_start(service.own_address, loaded)
            client = await ClientContext.connect(service.own_address, loaded)
        except BaseException:
            await shielded(controller.aclose())
            raise
        client.exit_stack.push_async_callback(controller.aclose)
        return Queue(client, service.address)

    return QueueContext(start)


def connect(address: str | None = None, **settings: Any) -> QueueContext:
    """Connect to a running controller, by default the one in TQASYNC_ADDRESS."""
    dial = connector(address, settings)

    async def start() -> Queue:
        client = await dial()
        return Queue(client, client.connection.address)

    return QueueContext(start)


def stream(*where: str | None, **arguments: Any) -> Stream:
    """`connect` and `Queue.stream` in one call, with the arguments of both.

    Write `stream(address, partition, ...)`, or `stream(partition, ...)` with `address=` or
    TQASYNC_ADDRESS. The connection closes with the stream.
    """
    settings, options = split_arguments(where, arguments)
    return Stream(connector(settings.pop("address", None), settings), options)


def split_arguments(
    positional: tuple[Any, ...], arguments: dict[str, Any]
) -> tuple[dict[str, Any], StreamOptions]:
    """Separate the settings of a connection from the options of a stream."""
    settings = {name: arguments.pop(name) for name in Settings.model_fields if name in arguments}
    if len(positional) + ("partition" in arguments) == 2:
        settings["address"], positional = positional[0], positional[1:]
    return settings, StreamOptions(*positional, **arguments)


def connector(
    address: str | None, arguments: Mapping[str, Any]
) -> Callable[[], Coroutine[Any, Any, ClientContext]]:
    """Check the settings now, and return a function that connects with them."""
    settings = Settings.load(address=address, **arguments)
    return partial(ClientContext.connect, settings.controller(), settings)
