"""The entry points `open`, `connect` and `stream`."""

from collections.abc import Mapping
from typing import Unpack, overload

from tqasync._api.queue import Queue
from tqasync._async.tasks import LazyAwaitable, shielded
from tqasync._client.checkpoints import restore_at_start
from tqasync._client.context import ClientContext, connector
from tqasync._client.streaming.options import DatasetArguments, lists_keywords
from tqasync._client.streaming.stream import Stream, split_arguments
from tqasync._server.service import EmbeddedController, Service
from tqasync._settings import (
    ConnectSettings,
    OpenSettings,
    Settings,
    StrPath,
    warn_of_controller_settings,
)
from tqasync.protocols import SamplerFactory


class QueueContext(LazyAwaitable[Queue]):
    """Opens a `Queue`, by `async with` or by `await`. After `await`, call `aclose`.

    If opening fails or is cancelled, no connection and no controller is left behind.
    """

    async def __aenter__(self) -> Queue:
        self._queue = await self.start()
        return self._queue

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._queue.__aexit__(kind, error, traceback)


@lists_keywords
def open(
    storage: StrPath | None = None,
    *,
    samplers: Mapping[str, SamplerFactory] | None = None,
    **settings: Unpack[OpenSettings],
) -> QueueContext:
    """Start a controller in this process, on a thread of its own, and connect to it.

    Both happen when the result is entered or awaited. Cancelling that stops the controller again.

    Args:
        storage: A backend's URL, or a folder. The default is "memory://".
        samplers: Further samplers: each name, with its factory.
        **settings: Those of docs/interface.md. One that is None or left out is read from
            TQASYNC_<NAME>. Puts wait beyond `capacity`, by default a quarter of available memory.
            With `state_dir`, a later `open` of that folder resumes where this queue stopped.
            `restore` is a checkpoint to begin from.

    Raises:
        ConfigError: A setting is unknown or wrong.
        Disconnected: The storage cannot be reached.
        Unauthorized: The storage refused its password.
    """
    loaded = Settings.load(storage=storage, **settings)

    async def start() -> Queue:
        controller = EmbeddedController()
        try:
            service = await start_controller(controller, loaded, dict(samplers or {}))
            client = await ClientContext.connect(service.own_address, loaded)
        except BaseException:
            await shielded(controller.aclose())
            raise
        client.exit_stack.push_async_callback(controller.aclose)
        return Queue(client, service.address)

    return QueueContext(start)


async def start_controller(
    controller: EmbeddedController, settings: Settings, samplers: Mapping[str, SamplerFactory]
) -> Service:
    """Start a controller, and restore the checkpoint that the settings name."""
    service = await controller.start(settings, samplers)
    await restore_at_start(service.own_address, settings)
    return service


@lists_keywords
def connect(address: str | None = None, **settings: Unpack[ConnectSettings]) -> QueueContext:
    """Connect to a running controller.

    That happens when the result is entered or awaited. Cancelling it leaves no connection.

    Args:
        address: The controller's `Queue.address`. The default is TQASYNC_ADDRESS.
        **settings: A client's, of docs/interface.md. One that is None or left out is read from
            TQASYNC_<NAME>. A controller's setting has no effect here, and logs a warning.

    Raises:
        ConfigError: There is no address, or a setting is unknown or wrong.
        Disconnected: The controller or the storage cannot be reached.
        Unauthorized: The token, a password or a certificate was refused.
    """
    loaded = Settings.load(address=address, **settings)
    controller = loaded.controller()
    warn_of_controller_settings(settings)

    async def start() -> Queue:
        client = await ClientContext.connect(controller, loaded, wait=False)
        return Queue(client, client.connection.address)

    return QueueContext(start)


class _StreamKeywords(DatasetArguments, total=False):
    """The keywords of both forms of `stream`."""

    address: str | None
    partition: str | None


@overload
def stream(
    address: str | None, /, partition: str, **arguments: Unpack[DatasetArguments]
) -> Stream: ...
@overload
def stream(
    partition: str, *, address: str | None = None, **arguments: Unpack[DatasetArguments]
) -> Stream: ...
@lists_keywords
def stream(*where: str | None, **arguments: Unpack[_StreamKeywords]) -> Stream:
    """Return a `Stream` with a connection of its own: `connect` and `Queue.stream` in one call.

    It connects when it is first used, and the connection closes with it. `Stream` says what
    cancelling a wait leaves behind.

    Args:
        *where: `address, partition`, or only `partition` with `address=` or TQASYNC_ADDRESS.
        **arguments: Those of `Queue.stream`, and the settings of `connect`.

    Raises:
        ConfigError: There is no address, or an argument is wrong. The errors of `connect` and of
            a stream come when the stream is used.
    """
    settings, options = split_arguments(where, dict(arguments))
    warn_of_controller_settings(settings)
    return Stream(connector(settings), options)
