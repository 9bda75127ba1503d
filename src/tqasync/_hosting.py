"""Defines the interface of a hosted backend: one that has a part inside the controller.

Such a backend may have a spill, and each unit adds to the queue's capacity. The contract is
private, and `memory://` is the one backend that meets it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Annotated, Any, NamedTuple, Protocol

import msgspec
from aiohttp import web

from tqasync._net.address import FINGERPRINT, Address
from tqasync._net.channel import Channel
from tqasync._net.outages import OutagePolicy
from tqasync._plugins import BACKENDS, built_in, scheme_of
from tqasync._settings import Settings
from tqasync._wire import Welcome
from tqasync.protocols import Read, Span, Storage

SPILL = "spill"
"""The unit id in the name of a spilled blob."""

_PREFIX = f"{SPILL}-"


class UnitInfo(msgspec.Struct, frozen=True):
    """A unit's identity, capacity and addresses."""

    id: str = msgspec.field(name="id")
    socket: str | None = msgspec.field(name="socket")
    """A name in Linux's abstract namespace, which only the unit's own host can reach."""

    host: str = msgspec.field(name="host")
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] = msgspec.field(name="port")
    capacity: int = msgspec.field(name="capacity")
    version: int = msgspec.field(name="version")
    fingerprint: Annotated[str, msgspec.Meta(pattern=rf"^{FINGERPRINT.pattern}\Z")] | None = (
        msgspec.field(name="fingerprint", default=None)
    )
    """The SHA-256 of its certificate, if it serves with TLS."""

    def address(self, token: str) -> Address:
        return Address(self.host, self.port, token, self.fingerprint is not None, self.fingerprint)


class BlobDeleter(Protocol):
    """The part of `Storage` that the controller uses. It never touches a payload."""

    async def delete(self, blobs: Sequence[str]) -> None: ...

    async def list(self, writer: str | None = None) -> Sequence[str]: ...

    async def aclose(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class HostContext:
    """What a controller gives the backend that it hosts."""

    settings: Settings
    address: Address
    run: int
    """How often the controller has been started before."""

    reconnect_policy: OutagePolicy
    """How long a unit that sets no `reconnect_timeout` should reconnect."""

    last_units: list[UnitInfo]
    """The units that were attached when the last run ended."""

    stopped: asyncio.Future[str]
    set_units: Callable[[list[UnitInfo]], None]
    """Tells the controller its units, its own first. A blob on any other unit is lost."""

    start_collecting: Callable[[str, BlobDeleter], None]
    """Has the controller delete a unit's unused blobs, and close the deleter when it stops."""

    stop_collecting: Callable[[str], Awaitable[None]]
    note_silence: Callable[[str, float], None]
    """Tells the diagnosis for how many seconds a unit's host has been silent."""


class Host(Protocol):
    """The part of a hosted backend that runs inside the controller."""

    def routes(self) -> list[web.RouteDef]: ...

    def serve_in_band(self, session: str, channel: Channel[Any]) -> None:
        """Take the payloads of a session's channel. It is called for each socket of the session."""

    def start(self) -> None:
        """Begin background work. The controller is now certain to run, and may write its state."""

    async def stop(self) -> None:
        """End background work and open sockets, so that the HTTP server can stop."""

    async def aclose(self) -> None: ...


class SupportsInBand(Protocol):
    """A client's `Storage` that can send and receive payloads on the channel to its controller."""

    def use_channel(self, channel: Channel[Any], /) -> None:
        """Let `put_now` store a blob by this channel, ahead of the channel's next message."""


class MappedSpans(NamedTuple):
    """Spans where they lie in shared memory. Their bytes may change at any moment."""

    parts: list[memoryview]
    is_intact: Callable[[], bool]
    """Whether none has changed so far. Any thread may call this."""


class SupportsMappedSpans(Protocol):
    """A client's `Storage` whose blobs can be read in place."""

    def map_spans(self, spans: Sequence[Span], /) -> MappedSpans | None:
        """Return the spans, or None unless all are in memory that this process has mapped."""


@dataclass(frozen=True)
class HostedBackend:
    """What a hosted backend adds to its `StorageFactory`, as `HOSTED` in the same module."""

    host: Callable[[HostContext], Host]
    """The controller calls this in place of the factory."""

    client_options: Callable[[Address, Welcome, Settings, dict[str, Any]], dict[str, Any]]
    """Makes the options of a client's `Site`, from its controller's address and the user's."""


def find_hosted(url: str) -> HostedBackend | None:
    """The hosted backend that a storage URL names, or None if the URL names another."""
    for entry in built_in(BACKENDS).select(name=scheme_of(url)):
        with suppress(ImportError):  # opening the backend reports that
            return vars(import_module(entry.module)).get("HOSTED")
    return None


def is_hosted(url: str) -> bool:
    return find_hosted(url) is not None


class Spill:
    """Another backend that acts as one more unit, for blobs that do not fit in memory."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    async def put(self, buffers: Sequence[memoryview]) -> str:
        return _PREFIX + await self._storage.put(buffers)

    async def get(self, reads: Sequence[Read]) -> None:
        await self._storage.get([Read(blob[len(_PREFIX) :], at, into) for blob, at, into in reads])

    async def delete(self, blobs: Sequence[str]) -> None:
        await self._storage.delete([blob[len(_PREFIX) :] for blob in blobs])

    async def list(self, writer: str | None = None) -> Sequence[str]:
        return [_PREFIX + blob for blob in await self._storage.list(writer)]

    async def aclose(self) -> None:
        await self._storage.aclose()
