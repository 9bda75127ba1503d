"""Runs one stream's protocol with the controller: prefetches offers, begins steps, sends acks.

It holds no reference to its `Stream`, so that dropping the stream is noticed at once.
"""

import asyncio
import copy
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._async.tasks import ignore_outcome
from tqasync._client.connection import Call, unwrap
from tqasync._client.context import ClientContext
from tqasync._client.fetch.device import DeviceMover
from tqasync._client.streaming.options import StreamOptions
from tqasync._client.streaming.position import PositionTracker, with_recipe
from tqasync.errors import ConfigError, Disconnected, Error, Timeout
from tqasync.meta import BatchMeta

logger = logging.getLogger("tqasync.client.reading.consumer")

Fetch: TypeAlias = Callable[[ClientContext, StreamOptions, wire.Offer], Awaitable[list[Any]]]
"""Reads an offer's micro-batches in another way: through a loader's workers."""


class Prefetcher:
    """Holds a consumer's offers, and the read of each.

    A read that needs a task starts when its offer comes, and so runs beside the loop's body. An
    inline read would only hold up the current step. It is put off until `start_deferred`, when the
    consumer is waiting for the controller anyway.
    """

    def __init__(
        self, client: ClientContext, options: StreamOptions, mover: DeviceMover, fetch: Fetch | None
    ) -> None:
        self._client = client
        self._options = options
        self._mover = mover
        self._fetch = fetch
        self._reads: dict[int, asyncio.Future[list[Any]]] = {}
        self._reads_inline = False  # whether the last read needed no task
        self.offers: dict[int, wire.Offer] = {}

    def add(self, offer: wire.Offer) -> None:
        self._reads.pop(offer.step, None)  # a restarted controller may offer a step again
        self.offers[offer.step] = offer
        if not self._reads_inline:
            self.read(offer.step)

    def start_deferred(self) -> None:
        for step in self.offers:
            self.read(step)

    def read(self, step: int) -> asyncio.Future[list[Any]]:
        """Return the future micro-batches of an offered step, and start their read if need be."""
        if step not in self._reads:
            self._reads[step] = self._start(self.offers[step])
        return self._reads[step]

    def drop(self, step: int) -> None:
        self.offers.pop(step, None)
        if reading := self._reads.pop(step, None):
            reading.cancel()

    def clear(self, *, keep: int | None = None) -> None:
        for step in self.offers.keys() - {keep}:
            self.drop(step)

    def _start(self, offer: wire.Offer) -> asyncio.Future[list[Any]]:
        client, options, batches = self._client, self._options, None
        if not (self._fetch or self._mover.moves):
            batches = client.reader.read_now(
                offer.layout, offer.micro_batches, pad=options.fillers, copy=options.copy
            )
        self._reads_inline = bool(batches)
        reading: asyncio.Future[list[Any]]
        if batches:
            reading = client.connection.loop.create_future()
            reading.set_result(batches)
        else:
            reading = client.tasks.start(self._read(offer))
            reading.add_done_callback(ignore_outcome)
        return reading

    async def _read(self, offer: wire.Offer) -> list[Any]:
        client, options, mover = self._client, self._options, self._mover
        if self._fetch:
            batches = await self._fetch(client, options, offer)
        else:
            pad, pinned = options.fillers, mover.pinned
            batches = await client.reader.read(
                options.key[0],
                offer.layout,
                offer.row_metadata,
                offer.micro_batches,
                pad=pad,
                pinned=pinned,
                copy=options.copy,
            )
        if mover.moves:
            batches = await client.threads.run(mover.move, batches)
        return batches


class _UnackedStep(NamedTuple):
    """A step that has begun, and awaits its automatic ack."""

    step: int
    metas: list[BatchMeta]
    yields: int  # how many batches have been yielded once the step's last is


class Consumer:
    """The client's side of one member of a task, from joining to leaving."""

    def __init__(
        self,
        client: ClientContext,
        options: StreamOptions,
        prefetcher: Prefetcher,
        tracker: PositionTracker,
    ) -> None:
        self._client = client
        self._options = options
        self._prefetcher = prefetcher
        self._tracker = tracker
        self._connection = self._client.connection
        self._resumed = tracker.loaded and options.config.ranked and bool(options.config.replicas)
        self._mark: wire.Watermark | None = None  # as of the step that was begun last
        self._id = f"{self._connection.session}/{self._connection.new_id()}"
        self._joined: asyncio.Future[wire.Joined | wire.Failed] | None = None
        self._rejoined_at: wire.Watermark | None = None
        self._next: Call[wire.Begin | wire.End] | None = None  # until its step is queued
        self._batches: deque[tuple[Any, BatchMeta]] = deque()
        self._metas: list[BatchMeta] = []
        self._unacked: deque[_UnackedStep] = deque()
        self._begun_batches = self._begun_steps = 0
        self._steps = 0  # that have been delivered, in whole or in part
        self.error: BaseException | None = None  # which every further call raises
        self._left = False
        self.ended = False
        self._bar = None
        if options.progress:  # only then is rich imported
            from tqasync._client.streaming.progress_bar import ProgressBar

            self._bar = ProgressBar(options.task)

    async def join(self) -> None:
        """Join the task, and learn its position. Calling this again is harmless."""
        if self._joined is None:
            connection, options = self._connection, self._options
            params = replace(options.params, units=self._client.local_units)
            loaded = self._tracker.start if self._tracker.loaded else None
            self._joined = connection.send(
                options.timeout, wire.Join, self._id, options.key, options.config, params, loaded
            ).reply
            connection.listeners[self._id] = self
        joined = self._joined
        reply = unwrap(joined.result() if joined.done() else await asyncio.shield(joined))
        if self._mark is None:
            self._mark = mark = with_recipe(self._rejoined_at or reply.mark, self._tracker.start)
            if self._tracker.start.steps <= mark.steps or not self._skips:
                await self._start_at(mark)

    @property
    def _skips(self) -> bool:
        """Whether steps must be skipped to reach a loaded position.

        Readers under `replicas=None` each start at the first step.
        """
        return self._tracker.loaded and self._options.config.replicas is None

    async def _start_at(self, mark: wire.Watermark) -> None:
        """Take `mark` as the start. A rank raises if that is not the position that it loaded."""
        tracker = self._tracker
        if tracker.loaded and self._options.config.ranked and not mark.matches(tracker.start):
            await self._leave_and_raise(self._moved_error())
        tracker.start, tracker.loaded = mark, False

    def _moved_error(self) -> ConfigError:
        return ConfigError(
            f"task {self._options.task!r} in partition {self._options.partition!r} is not where "
            f"the loaded state left it, at step {self._tracker.start.steps}: load the same state "
            "on every rank, and restore a checkpoint of the queue first, not afterwards"
        )

    async def prepare(self) -> bool:
        """Have a batch ready to `take`, or say that none will come. Cancelling loses nothing."""
        if self.error:
            raise copy.copy(self.error) if isinstance(self.error, Error) else self.error
        if self.ended or self._left:
            return False
        if self._mark is None:
            await self.join()
        due = await self._pop_due(self._options.ack_lag)
        if self._batches or self._next:
            if due:
                self._connection.notify(wire.Ack(self._options.key, self._id, due))
            due = ()
        while not self._batches and await self._begin_step(due):
            due = ()
            if self._skips:
                await self._skip_step()
        if self.ended and self._skips:
            await self._start_at(wire.Watermark())
        return bool(self._batches)

    async def _skip_step(self) -> None:
        lease_ref, self._batches = self._metas[0]._lease_ref, deque()
        assert lease_ref is not None
        assert self._mark is not None
        self._steps += 1
        self._connection.notify(wire.Ack(self._options.key, self._id, (lease_ref.step,)))
        if self._mark.steps >= self._tracker.start.steps:
            await self._start_at(self._mark)

    def take(self, convert: Callable[[Any], Any]) -> tuple[Any, BatchMeta] | None:
        """Return the prepared batch, converted, or None if the stream has failed or closed since.

        Only this counts as yielding, so it runs on the consumer's own thread. If it raises, the
        batch is still the next one.

        Python raises `KeyboardInterrupt` only as a function starts, as a loop turns, or after a
        call to a builtin. So counting the batch comes last, and none of those may follow it on the
        way to the user's loop.
        """
        try:
            [item] = map(deque.popleft, [self._batches])  # Ctrl-C could follow a plain `popleft()`
        except IndexError:
            return None
        try:
            self._steps = self._begun_steps
            batch = convert(item[0])
            self._tracker.record_yield()
        except BaseException:
            self._batches.appendleft(item)
            raise
        return batch, item[1]

    async def _pop_due(self, lag: int) -> tuple[int, ...]:
        """Return the steps that are due an ack, once the writes on their rows are over.

        The caller must send the ack at once.
        """
        yields = self._tracker.yields
        due = [unacked for unacked in self._unacked if yields - unacked.yields >= lag]
        if not due:
            return ()
        await asyncio.sleep(0)  # lets a write begin whose task the loop body has only just created
        client = self._client
        for write in client.writer.active_writes_on([meta for step in due for meta in step.metas]):
            what = "a write on the last batch, before acking it"
            await client.watchdog.watch(write.finished.wait(), what, self._options.timeout)
            if write.error:  # an ack now would lose what the write was to make of these rows
                await self._leave_and_raise(write.error)
        for _ in due[: len(self._unacked)]:
            self._unacked.popleft()
        return tuple(unacked.step for unacked in due)

    async def _begin_step(self, ack: tuple[int, ...]) -> bool:
        """Begin the next step, and queue its batches once they are read. False at the end."""
        reply = await self._request_next(ack)
        if self.error:
            raise self.error
        if self._bar and not self._left:
            self._bar.follow(reply)
        if not isinstance(reply, wire.Begin) or self._left:
            self._next, self.ended = None, True
            self._tracker.ended = not self._left
            return False
        offer, fetching = self._prefetcher.offers[reply.step], self._prefetcher.read(reply.step)
        if not fetching.done():
            what = f"step {reply.number} of task {self._options.task!r} to be read"
            await self._client.watchdog.watch(asyncio.wait([fetching]), what, self._options.timeout)
        if reply.step not in self._prefetcher.offers:  # though it may have been read
            if self.error:  # the controller closed the stream in mid-call, and not another task
                raise self.error
            return False
        if fetching.cancelled():  # and not by this stream, which drops the offer first
            what = f"the read of step {reply.number} of task {self._options.task!r}"
            await self._leave_and_raise(Disconnected(f"{what} was cancelled: open a new stream"))
        if error := fetching.exception():
            await self._leave_and_raise(error)
        self._next = None
        self._prefetcher.drop(reply.step)
        if self._resumed and not self._steps and reply.mark.steps != self._tracker.start.steps + 1:
            await self._leave_and_raise(self._moved_error())
        self._mark = with_recipe(reply.mark, self._mark)
        self._metas = self._build_metas(offer, reply.number)
        self._begun_steps += 1
        if not self._skips:
            self._begun_batches += len(self._metas)
            self._tracker.add_step(self._begun_batches, self._mark)
            if not self._options.params.manual:
                self._unacked.append(_UnackedStep(reply.step, self._metas, self._begun_batches))
        self._batches.extend(zip(fetching.result(), self._metas, strict=True))
        return True

    async def _request_next(self, ack: tuple[int, ...]) -> wire.Begin | wire.End:
        """Ask the controller for the next step. A cancelled call's reply serves the next call."""
        if call := self._next:
            if not call.reply.done():
                await call.arrival()
            if not isinstance(reply := call.reply.result(), wire.Failed):
                return reply
        key, timeout = self._options.key, self._options.timeout
        self._next = call = self._connection.send(timeout, wire.Next, key, self._id, ack, timeout)
        self._prefetcher.start_deferred()
        try:
            await call.arrival()
        except asyncio.CancelledError:
            call.cancel()
            raise
        reply = call.reply.result()
        if isinstance(reply, wire.Failed):
            self._next = None
            if isinstance(error := reply.failure.error(), Disconnected) and not self.error:
                # The controller may yet begin a step that this end would never hear of.
                self.error = error
                self.abandon()
            raise self.error or error  # an eviction may have crossed the request, and says more
        return reply

    async def _leave_and_raise(self, error: BaseException) -> None:
        # If the lease was taken first, that is the cause, and it arrives before this answer.
        with suppress(Error):
            await self.leave(lost=True, blame=True)
        self.error = self.error or error
        raise self.error

    def _build_metas(self, offer: wire.Offer, number: int) -> list[BatchMeta]:
        """One meta for each micro-batch of an offer."""
        key, rank_id = self._options.key, self._options.params.rank_id
        positions = tuple(range(offer.start, offer.start + offer.layout.rows))
        padding = set(offer.padding)
        meta = self._client.build_meta(
            key[0],
            offer.row_metadata,
            offer.layout.fields,
            padding=padding and tuple(position in padding for position in positions),
            step=number,
            totals=offer.totals,
            _lease_ref=wire.LeaseRef(key, self._id, rank_id, offer.step, positions),
        )
        return meta._split(offer.micro_batches)

    # Called by the connection

    def receive(self, message: wire.Offer | wire.Revoke | wire.Rejoined) -> None:
        if isinstance(message, wire.Revoke):
            self._prefetcher.drop(message.step)
        elif isinstance(message, wire.Rejoined):
            self._tracker.start = self._rejoined_at = message.mark
        elif not self._left:
            self._prefetcher.add(message)

    def restarted(self) -> None:
        """Drop the offers, which a restarted controller makes anew. A begun step is kept."""
        reply = self._next.reply.result() if self._next and self._next.reply.done() else None
        self._prefetcher.clear(keep=reply.step if isinstance(reply, wire.Begin) else None)

    def fail(self, error: Error) -> None:
        if not self.ended:
            self.error = self.error or error
        self._detach()

    # Leaving

    async def leave(
        self, *, lost: bool = False, ack: bool = False, blame: bool = False, loading: bool = False
    ) -> None:
        """Detach, and give back whatever is not acked.

        With `blame`, a step that was begun and never yielded counts against `max_deliveries`.
        `loading` says that the stream leaves in order to load a state.
        """
        if self._left or self._joined is None:
            self._left = True
            return
        connection = self._connection
        try:
            # Short of the end, the batches within `ack_lag` may only have been read ahead.
            steps = await self._pop_due(0 if self.ended else self._options.ack_lag) if ack else ()
        except Timeout:
            await self.leave(lost=True)
            raise
        self._left = True
        if ack and self.ended:
            self._tracker.clear_lag()
        try:
            if not connection.error:
                key, yielded = self._options.key, None if blame else self._steps
                await connection.request(
                    self._options.timeout, wire.Leave, key, self._id, steps, lost, yielded, loading
                )
        finally:
            self._detach()
        if steps and self.error:
            raise self.error  # the last step was not acked, and will be delivered again

    def abandon(self, *, in_order: bool = False) -> None:
        """Leave without waiting, from any thread: nothing will iterate this stream again.

        `in_order` says that no exception can be the cause, which a dropped stream cannot tell.
        """
        if self._left or self._joined is None:
            return
        self._left = True
        connection, key = self._connection, self._options.key
        lagging = tuple(unacked.step for unacked in self._unacked) if self.ended else ()
        if lagging and not in_order and not connection.error:
            text = "task %r gets its last step again: with ack_lag, iterate inside `with`"
            logger.warning(text, key[1])
        if lagging or not self.ended:  # manual leases of an ended stream stay with their metas
            ack = lagging if in_order else ()
            connection.notify_threadsafe(wire.Leave(0, key, self._id, ack, yielded=self._steps))
        with suppress(RuntimeError):  # the loop is closed
            connection.loop.call_soon_threadsafe(self._detach)

    def _detach(self) -> None:
        self._connection.listeners.pop(self._id, None)
        self._prefetcher.clear()
        self._batches.clear()
        if self._bar:
            self._bar.close()
