"""`ClientContext`: the connection, storage and threads that a `Queue` and its streams share."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial
from itertools import pairwise
from typing import Any, Self

from msgspec.structs import replace

from tqasync import _checks as checks
from tqasync import _wire as wire
from tqasync._async.call_locks import CallLocks
from tqasync._async.tasks import TaskSet, shielded
from tqasync._async.threads import ThreadPool
from tqasync._client.checkpoints import CheckpointClient
from tqasync._client.connection import SLACK, Connection
from tqasync._client.fetch.buffers import BufferPool
from tqasync._client.fetch.reader import BatchReader
from tqasync._client.fetch.storage import StorageClient, Watchdog, connect_with_storage
from tqasync._client.writes.client import EncoderCache, WriteClient
from tqasync._client.writes.outputs import AWAITED_OUTPUTS, committed, outputs_of, puts_to_await
from tqasync._codec.objects import ObjectCodec
from tqasync._codec.tags import decode_tags
from tqasync._formatting import show_error
from tqasync._net.address import Address
from tqasync._schema import field_keys
from tqasync._settings import Settings
from tqasync.errors import ConfigError, Disconnected, NotFound, abandoned
from tqasync.meta import BatchMeta
from tqasync.protocols import Site, Storage

_CHUNK = 1 << 14  # ids


class ClientContext:
    """Owns a connected client's resources, and closes them in the right order."""

    def __init__(
        self, connection: Connection, site: Site, storage: Storage, settings: Settings
    ) -> None:
        objects = ObjectCodec(allow_pickle=settings.allow_pickle)
        self.connection = connection
        self.site = site
        self.settings = settings
        self.tasks = TaskSet()
        self.threads = ThreadPool()
        self.call_locks = CallLocks()
        """The locks of feeds' transforms. All feeds of one `Queue` share them."""

        self.watchdog = Watchdog(settings.warn_after)
        self._storage = storage
        self._storage_client = guarded = StorageClient(storage)
        self._buffers = BufferPool(connection.welcome.capacity)
        self.reader = BatchReader(guarded, objects, self._buffers, self.threads)
        encoders = EncoderCache(connection, objects, self.tasks)
        self.writes = WriteClient(connection, guarded, encoders, self.watchdog, self.threads)
        self.checkpoints = CheckpointClient(connection, guarded, settings, self.watchdog)
        self.exit_stack = AsyncExitStack()
        self.closers: dict[Callable[[], Awaitable[None]], None] = {}
        """The `aclose` of each open feed and manager, and of the writers: they close first."""

        self.has_queue = False
        """Whether a `Queue` uses it, and not just a stream or a feed."""

        self._closed = asyncio.Event()
        self._closing: asyncio.Task[None] | None = None

    @classmethod
    async def connect(cls, address: Address, settings: Settings, *, wait: bool = True) -> Self:
        """Connect. `wait` is as for `Connection.open`."""
        return cls(*await connect_with_storage(address, settings, wait=wait), settings)

    @property
    def local_units(self) -> tuple[str, ...]:
        """The ids of the storage units on this host."""
        return self._storage_client.local_units

    async def aclose(self, *, lost: bool) -> None:
        """Close everything. `lost` says that an exception is the cause, as a cohort must hear."""
        await shielded(self._start_closing(lost))

    def close_with_the_loop(self) -> None:
        """Close when the event loop ends, for a client that no `with` block closes.

        This relies on `asyncio.run`, which cancels every task as it ends.
        """

        async def close_on_cancel() -> None:
            try:
                await self._closed.wait()
            except asyncio.CancelledError:
                await self._close(lost=False)
                raise

        self._loop_end_task = asyncio.create_task(close_on_cancel())

    def close_soon(self) -> None:
        """Start to close, from any thread."""
        with suppress(RuntimeError):  # the loop is closed
            self.connection.loop.call_soon_threadsafe(self._start_closing, False)

    def _start_closing(self, lost: bool) -> asyncio.Task[None]:
        if self._closing is None:
            self._closing = asyncio.create_task(self._close(lost))
            self._closing.add_done_callback(self._note_closed)
        return self._closing

    def _note_closed(self, closing: asyncio.Task[None]) -> None:
        if not closing.cancelled():
            self._closed.set()

    async def _close(self, lost: bool) -> None:
        async with self.exit_stack:
            self.exit_stack.push_async_callback(self._run_closers)
            for listener in [] if lost else list(self.connection.listeners.values()):
                listener.abandon(in_order=True)
                listener.fail(Disconnected("this queue is closed"))  # which is not the data's end
            try:
                if self.connection.error:  # no controller collects orphans: let uploads delete them
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self.writes.tasks.drain(), SLACK)
                # Storage first, so that no blob lands after the controller has looked for orphans.
                await self._storage_client.aclose()
                await self.writes.tasks.drain()
            finally:
                await self._disconnect(lost)

    async def _run_closers(self) -> None:
        async with AsyncExitStack() as stack:
            for close in self.closers:
                stack.push_async_callback(close)

    async def _disconnect(self, lost: bool) -> None:
        try:
            await self.connection.aclose(lost=lost, no_orphans=not self._storage_client.unreported)
        finally:
            await self.tasks.cancel()
            self.watchdog.close()
            self._buffers.close()

    def build_meta(
        self, partition: str, row_metadata: wire.RowMetadata, fields: Any, **others: Any
    ) -> BatchMeta:
        """Describe the rows of a reply as a `BatchMeta`."""
        ids = tuple(wire.unpack_ids(row_metadata.ids).tolist())
        nones = (None,) * len(ids)
        return BatchMeta(
            partition=partition,
            ids=ids,
            keys=tuple(row_metadata.keys) if row_metadata.keys else nones,
            tags=decode_tags(row_metadata.tags, len(ids)),
            padding=others.pop("padding", None) or (False,) * len(ids),
            fields=field_keys(fields),
            groups=tuple(row_metadata.groups) if row_metadata.groups else nones,
            versions=tuple(row_metadata.versions) if row_metadata.versions else (0,) * len(ids),
            probabilities=tuple(row_metadata.probabilities) if row_metadata.probabilities else None,
            group_ids=tuple(row_metadata.group_ids) if row_metadata.group_ids else nones,
            _queue=others.pop("origin", None) or self.connection.origin,
            **others,
        )

    def check_meta(self, meta: BatchMeta) -> BatchMeta:
        """Return `meta`, unless it is of another queue, whose ids would name other rows here."""
        if not isinstance(meta, BatchMeta):
            raise ConfigError(f"expected a BatchMeta, not a {type(meta).__name__}")
        if meta._queue != self.connection.origin:
            if self.connection.is_abandoned(meta._queue):
                raise abandoned(f"the rows of {meta!r} have gone, and their lease with them")
            raise NotFound(
                f"{meta!r} names rows of another queue, or from before a restore; "
                "find them here by key"
            )
        return meta

    def lease_ref(self, meta: BatchMeta) -> wire.LeaseRef:
        """The lease under which a stream yielded these rows."""
        lease_ref = self.check_meta(meta)._lease_ref
        if lease_ref is None:
            raise ConfigError(
                f"{meta!r} did not come from a stream, so there is nothing to ack, release or "
                "consume; clear(meta) removes rows"
            )
        return replace(lease_ref, only_padding=True) if all(meta.padding) else lease_ref

    async def settle(
        self,
        meta: BatchMeta,
        *,
        release: bool,
        timeout: float | None = None,
        error: str | BaseException | None = None,
    ) -> None:
        """Ack or release streamed rows. An ack waits for the buffered puts made of them.

        It leaves out the rows that a later pass has yet to yield, whose meta there acks them.
        """
        if error is not None:
            checks.instance("error", error, str | BaseException, "an exception or a string")
            error = show_error(error)
        if release and isinstance(meta, BatchMeta) and self.connection.is_abandoned(meta._queue):
            return  # as for any rows that are no longer leased
        lease_ref = self.lease_ref(meta)
        stream = self.connection.listeners.get(lease_ref.stream)
        if stream and not release and (later := stream.positions_to_come(lease_ref.step)):
            if not (meta := meta[[position not in later for position in lease_ref.positions]]):
                return
            lease_ref = self.lease_ref(meta)
        outputs = outputs_of(*lease_ref.task[:2])
        if not release and (puts := puts_to_await([outputs], stream.opened_at if stream else 0.0)):
            seconds = checks.seconds("timeout", timeout)
            await self.watchdog.watch(committed(puts), AWAITED_OUTPUTS, seconds)
        await self.connection.request(
            timeout, wire.Settle, lease_ref, target_ids(meta), release, error
        )
        if not release:
            self.check_meta(meta)  # the ack may have crossed a restore


def connector(arguments: Mapping[str, Any]) -> Callable[[], Coroutine[Any, Any, ClientContext]]:
    """Check these settings, `address` among them, and return a function that connects with them."""
    settings = Settings.load(**arguments)
    return partial(ClientContext.connect, settings.controller(), settings)


def is_failure(error: BaseException | None) -> bool:
    """Whether a block that is left with this error makes its consumers count as lost."""
    if isinstance(error, SystemExit):
        return bool(error.code)
    return error is not None and not isinstance(error, GeneratorExit)


def target_ids(meta: BatchMeta) -> bytes:
    """Pack a meta's ids, with -1 for each row that is padding or comes again later."""
    ids = meta.ids
    if not any(meta.padding) and _are_distinct(ids):
        # In chunks, so that a thread that does this lets others run.
        return b"".join([wire.pack_ids(ids[at : at + _CHUNK]) for at in range(0, len(ids), _CHUNK)])
    last = {id: row for row, id in enumerate(meta.ids) if not meta.padding[row]}
    return wire.pack_ids([id if last.get(id) == row else -1 for row, id in enumerate(meta.ids)])


def _are_distinct(ids: tuple[int, ...]) -> bool:
    rising = len(ids) > _CHUNK and all(a < b for a, b in pairwise(ids))
    return rising or len(set(ids)) == len(ids)
