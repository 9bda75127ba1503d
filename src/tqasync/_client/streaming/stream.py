"""`Stream`: the async iterator of batches that users hold."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, Self, TypeAlias

from tensordict import TensorDict

from tqasync import _wire as wire
from tqasync._async.tasks import LazyAwaitable
from tqasync._client.context import ClientContext, is_failure
from tqasync._client.fetch.device import DeviceMover
from tqasync._client.streaming.consumer import Consumer
from tqasync._client.streaming.options import StreamOptions
from tqasync._client.streaming.position import PositionTracker, StreamState, seek
from tqasync._client.streaming.prefetcher import Fetch, Prefetcher
from tqasync._client.streaming.reweights import may_lack_reweights, with_latest_reweights
from tqasync._settings import Settings
from tqasync.errors import ConfigError, Error, LeaseLost
from tqasync.meta import BatchMeta

Locate: TypeAlias = Callable[[ClientContext, StreamOptions], Awaitable[StreamOptions]]
"""Completes a stream's options once it is connected: a shard learns its partition only then."""


class Stream:
    """Yields `(batch, meta)` for one task. Get one from `Queue.stream` or `tqasync.stream`.

    With `ack="auto"`, a step is acked when the batch after it is asked for, or when `async with`
    is left without an exception. After a bare `break` the step is delivered again, unless this
    same object is iterated further. Cancelling a wait, or a `Timeout`, leaves the stream usable.
    """

    # The blocking stream drives this one through `_prepare`, `_take`, `_load`, `_abandon` and
    # `_has_failed`, so that a batch counts as yielded only on the thread that uses it.

    def __init__(
        self,
        source: ClientContext | Callable[[], Awaitable[ClientContext]],
        options: StreamOptions,
        fetch: Fetch | None = None,
        locate: Locate | None = None,
        tracker: PositionTracker | None = None,
    ) -> None:
        self._source = source
        self._own_client: ClientContext | None = None
        self._options = options
        self._fetch = fetch
        self._locate = locate
        self._mover = DeviceMover(options.device, options.pin_memory)
        self._tracker = tracker or PositionTracker(options.ack_lag)
        self._to_load: StreamState | None = None
        self._lock = asyncio.Lock()
        self._consumer: Consumer | None = None
        self._closed = self._lost = False

    def __repr__(self) -> str:
        return f"<Stream of task {self._options.task!r} in partition {self._options.partition!r}>"

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[TensorDict, BatchMeta]:
        """Ack the steps that are due, and wait for the next batch and its meta.

        Cancelling loses nothing: a step that had begun is yielded by the next call.

        Raises:
            Timeout: No batch came within `timeout`. The stream stays usable.
            ConfigError: The arguments disagree with those of the task's other consumers, or the
                task is not where a loaded state left it.
            LeaseLost: A peer rank was lost, this stream was left by an exception, or it has ranks
                in lockstep and the queue was taken back to a checkpoint.
            ProducerFailed: The partition was sealed with an error.
            NotFound: The partition was deleted.
            DataLost: Storage has lost rows of the step. The error names them.
            Disconnected: The controller or the storage is gone, or the queue is closed.
            Error: The `record` cannot be written. Its kind tells why, such as `Full`.
        """
        while await self._prepare():
            if item := self._take():
                return item
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        """Join the task now, and not at the first batch. If that fails or is cancelled, close.

        Raises:
            ConfigError: The stream is closed, or disagrees with the task's other consumers.
            Disconnected: The controller cannot be reached.
        """
        self._check_open()
        try:
            await self._load()
            async with self._lock:
                await (await self._attach()).join()
        except BaseException:
            await self._close(lost=False, ack=False)
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Leave the task. Without an exception, the steps that were yielded whole are acked.

        An exception or a cancellation gives back every row that is not acked, and the other ranks
        then raise `LeaseLost`.
        """
        if kind is None:
            await self._close(lost=False, ack=True)
        else:
            with suppress(Error):  # the exception that is on its way out says more
                await self._close(lost=is_failure(error), ack=False, error=error)

    async def aclose(self) -> None:
        """Leave the task, and give back every row that is not acked, those of the last batch too.

        After the stream's end, the steps that `ack_lag` held back are acked instead. Closing twice
        is harmless, and a cancelled call still leaves the task.
        """
        await self._close(lost=False, ack=bool(self._consumer and self._consumer.ended))

    async def ack(self, meta: BatchMeta) -> None:
        """Be done with streamed rows: as `Queue.ack`, with this stream's `timeout`.

        A cancelled call has acked all of the rows or none. Acking twice is harmless.

        Args:
            meta: A meta that a stream yielded, or a part of one.

        Raises:
            ConfigError: `meta` did not come from a stream.
            NotFound: `meta` is of another queue, or from before a restore.
            LeaseLost: The rows are no longer this consumer's.
        """
        await (await self._connect()).settle(meta, release=False, timeout=self._options.timeout)

    async def release(self, meta: BatchMeta, *, error: str | BaseException | None = None) -> None:
        """Give rows back, to be delivered again: as `Queue.release`, with this stream's `timeout`.

        A cancelled call has released all of the rows or none. Rows that are no longer leased are
        passed over. `meta` and what it raises are as for `ack`, and `error` as for `Queue.release`.
        """
        client = await self._connect()
        await client.settle(meta, release=True, timeout=self._options.timeout, error=error)

    def state_dict(self) -> dict[str, Any]:
        """The position after every step whose last micro-batch was yielded, as plain values.

        With `ack_lag=n` it leaves out the last n batches, which may only have been read ahead.
        Over a blend's feed, and before any step, it blocks to ask the controller for the weights.
        """
        if self._to_load:
            return self._to_load.as_dict()
        options, mark = self._options, self._tracker.mark
        client = self._source if isinstance(self._source, ClientContext) else self._own_client
        if client and may_lack_reweights(mark):
            address = client.connection.address
            mark = with_latest_reweights(mark, options.partition, address, client.settings)
        return StreamState.of(options, options.epoch, mark).as_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> Awaitable[None]:
        """Resume from a saved position. The current step is given back.

        Await the result to move the task now. Otherwise, or if that wait is cancelled, it moves
        when the stream is next used.

        Args:
            state_dict: What `state_dict` returned, on any rank.

        Raises:
            ConfigError: The stream is closed, or the state is damaged, or was saved with another
                partition, task, epoch, step size or sampler. The move raises it too, if the task
                cannot go to that position.
        """
        self._check_open()
        state = StreamState.read(state_dict, self)
        state.check(self._options, self)
        self._to_load = state
        return LazyAwaitable(self._load)

    def _check_open(self) -> None:
        if self._closed:
            raise ConfigError(f"{self!r} is closed: call `stream` again for another")

    async def _load(self) -> None:
        """Move the task to the state that `load_state_dict` was given, if one is waiting."""
        async with self._lock:
            while (state := self._to_load) and not self._closed:
                if self._consumer:
                    await self._consumer.leave(loading=True)
                    await self._close_record()
                    self._consumer = None
                connection, options = (await self._connect()).connection, self._options
                try:
                    await seek(connection, options, state.mark)
                except Error:
                    self._to_load = None
                    raise
                self._tracker = PositionTracker(options.ack_lag, state.mark, loaded=True)
                if self._to_load is state:
                    self._to_load = None

    async def _prepare(self) -> bool:
        """Wait until `_take` has a batch. False at the end."""
        if self._to_load:
            await self._load()
        async with self._lock:
            if self._lost:  # which is not the end of the data
                raise LeaseLost(f"{self!r} was left by an exception: open another to resume")
            if self._closed:
                return False
            consumer = self._consumer or await self._attach()
            while True:
                try:
                    ready = await consumer.prepare()
                    break
                except Error:
                    if not self._goes_on(consumer):
                        raise
                if consumer.has_batches:
                    return True
                await self._close_record()
                consumer.reset_position()
                consumer = self._add_consumer(await self._connect())
        if not ready:
            consumer.source.close()
            await self._close_record()
        options = self._options
        if not ready and self._own_client and options.ack == "auto" and not options.ack_lag:
            await self.aclose()
        return ready

    def _goes_on(self, consumer: Consumer) -> bool:
        """Whether a consumer's error only says that a restore has ended it. A pass is over then."""
        if consumer.is_replaced and not (self._locate or self._closed):
            return True
        if consumer.error:
            consumer.source.close()
        return False

    def _take(self, convert: Callable[[Any], Any] | None = None) -> tuple[Any, BatchMeta] | None:
        """Yield the prepared batch, on the thread that will use it. None if it has gone since.

        With `convert`, the stream must have no device: that function places the batch.
        """
        consumer = self._consumer
        return consumer.take(convert or self._mover.record_stream) if consumer else None

    async def _connect(self) -> ClientContext:
        if isinstance(self._source, ClientContext):
            return self._source
        if self._own_client is None:
            self._own_client = await self._source()
            self._own_client.close_with_the_loop()
            weakref.finalize(self, self._own_client.close_soon).atexit = False
        return self._own_client

    async def _attach(self) -> Consumer:
        """Return the consumer, which is created on first use."""
        if self._consumer:
            return self._consumer
        client = await self._connect()
        if self._locate:
            self._options = await self._locate(client, self._options)
        if self._options.record is not None:  # which must know of a restore by another client
            await client.connection.request(self._options.timeout, wire.Ping)
        consumer = self._add_consumer(client)
        if self._closed:  # by another task, meanwhile
            await consumer.leave()
            await self._close_record()
        return consumer

    def _add_consumer(self, client: ClientContext) -> Consumer:
        """Create a consumer, in place of any that a restore has ended."""
        prefetcher = Prefetcher(client, self._options, self._mover, self._fetch)
        self._consumer = Consumer(client, self._options, prefetcher, self._tracker, self._consumer)
        # Finalizers run newest first, so the rows go back before the stream's client closes.
        weakref.finalize(self, self._consumer.abandon).atexit = False
        return self._consumer

    @property
    def _has_failed(self) -> bool:
        """Whether every further call raises, unlike after a `Timeout`."""
        consumer = self._consumer
        if consumer is None or consumer.error is None:
            return False
        return not consumer.is_replaced or self._locate is not None

    def _abandon(self) -> None:
        """Leave without waiting, from any thread."""
        if self._consumer:
            self._consumer.abandon()

    async def _close(self, *, lost: bool, ack: bool, error: BaseException | None = None) -> None:
        self._closed, self._lost = True, self._lost or lost
        try:
            if self._consumer:
                await self._consumer.leave(lost=lost, ack=ack, error=error if lost else None)
        finally:
            self._abandon()  # if leaving was cancelled before it was sent
            try:
                await self._close_record()
            finally:
                if self._own_client:
                    await self._own_client.aclose(lost=lost)

    async def _close_record(self) -> None:
        """Complete the record of the consumer, which yields no more."""
        if self._consumer and self._consumer.recorder:
            await self._consumer.recorder.aclose()


def split_arguments(
    positional: tuple[Any, ...], arguments: dict[str, Any]
) -> tuple[dict[str, Any], StreamOptions]:
    """Separate the settings of a connection from the options of a stream."""
    settings = {name: arguments.pop(name) for name in Settings.model_fields if name in arguments}
    if len(positional) + ("partition" in arguments) == 2:
        settings["address"], positional = positional[0], positional[1:]
    return settings, StreamOptions(*positional, **arguments)
