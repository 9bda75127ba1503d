"""Runs one stream's protocol with the controller: begins its steps, and acks them.

It holds no reference to its `Stream`, so that dropping the stream is noticed at once.
"""

import asyncio
import copy
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._client.connection import Call, unwrap
from tqasync._client.context import ClientContext
from tqasync._client.streaming.mini_steps import MiniStepBatches, split_meta
from tqasync._client.streaming.options import StreamOptions
from tqasync._client.streaming.pace import Pace
from tqasync._client.streaming.position import PositionTracker, with_recipe
from tqasync._client.streaming.prefetcher import Prefetcher
from tqasync._client.streaming.recorder import Recorder
from tqasync._client.writes.outputs import (
    AWAITED_OUTPUTS,
    Outputs,
    Puts,
    StepSource,
    committed,
    puts_to_await,
    track_outputs,
)
from tqasync._formatting import show_error
from tqasync.errors import ConfigError, Disconnected, Error, Timeout, abandoned
from tqasync.meta import BatchMeta

logger = logging.getLogger("tqasync.client.reading.consumer")


@dataclass(slots=True)
class _UnackedStep:
    """A step that has begun, and awaits its automatic ack."""

    step: int
    metas: list[BatchMeta]
    yields: int  # how many batches have been yielded once the step's last is
    outputs: Outputs | None = None  # from its first batch on


class Consumer:
    """The client's side of one member of a task, from joining to leaving."""

    def __init__(
        self,
        client: ClientContext,
        options: StreamOptions,
        prefetcher: Prefetcher,
        tracker: PositionTracker,
        earlier: "Consumer | None" = None,
    ) -> None:
        """`earlier` is the stream's consumer that a restore has ended."""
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
        self._next: Call[wire.Begin | wire.End] | None = None  # until its answer is taken
        self._consent: deque[wire.Begin] = deque()  # the next steps, which need no `Next`
        self._begun: wire.Begin | None = None  # until its batches are queued
        self._is_unsent = False  # whether an `Ack` may not have left this process yet
        self._pace = Pace(lockstep=options.config.lockstep)
        self._batches: deque[tuple[Any, BatchMeta]] = deque()
        self._mini_steps: MiniStepBatches | None = None  # while the step has more than `_batches`
        self._metas: list[BatchMeta] = []
        self._unacked: deque[_UnackedStep] = deque()
        self._begun_batches = self._begun_steps = 0
        self._steps = 0  # that have been delivered, in whole or in part
        self.error: BaseException | None = None  # which every further call raises
        self._left = False
        self.ended = False
        self.is_replaced = False
        """Whether a restore has ended it, and its stream may go on with a new consumer."""

        self._steps_before: int = earlier._steps_before + earlier._steps if earlier else 0
        queue, lineage = self._connection.welcome.queue, self._connection.lineage
        self.source: StepSource = StepSource(queue, lineage, earlier.source if earlier else None)
        self.opened_at = monotonic()
        self.recorder: Recorder | None = None
        if options.record is not None:
            resumed = tracker.loaded or earlier is not None
            self.recorder = Recorder(client, options, tracker, resumed=resumed)
        self._bar = None
        if options.progress:  # only then is rich imported
            from tqasync._client.streaming.progress_bar import ProgressBar

            self._bar = ProgressBar(options.task)

    async def join(self) -> None:
        """Join the task, and learn its position. Calling this again is harmless."""
        if self._joined is None and self.recorder:  # so that its refusal costs the others nothing
            await self._await_recorder(self.recorder)
        if self._joined is None:
            client, connection, options = self._client, self._connection, self._options
            params = replace(
                options.params, units=client.local_units, standalone=not client.has_queue
            )
            if self._steps_before and params.max_steps is not None:
                params = replace(params, max_steps=params.max_steps - self._steps_before)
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
        if self._mini_steps and not self._batches and not await self._queue_mini_step():
            return False
        self._pace.stop(ends_step=not self._batches)
        due = self._due(self._options.ack_lag)
        if due or self._consent:
            await asyncio.sleep(0)  # lets a write begin whose task the loop body has just created
        if self._consent and not self._batches:
            await asyncio.sleep(0)  # by now an eviction or a recall in the socket has been read
        ack = await self._pop(due) if due else ()
        if self.recorder and not self._batches:
            if ack and self.recorder.is_behind:
                self._send_ack(ack)
                ack = ()
            await self._await_recorder(self.recorder)
        if ack and (self._batches or self._next or self._begun):
            self._send_ack(ack)
            ack = ()
        while not self._batches and await self._begin_step(ack):
            ack = ()
            if self._skips:
                await self._skip_step()
        if self._is_unsent:
            await self._drain()
        if self.ended and self._skips:
            await self._start_at(wire.Watermark())
        self._pace.start()
        return bool(self._batches)

    async def _await_recorder(self, recorder: Recorder) -> None:
        """Wait until the record has room for a step. If it cannot be written, leave and raise."""
        await recorder.wait_for_room()
        if error := recorder.take_error():
            self.error = self.error or error  # already, since leaving may be cancelled
            await self._leave_and_raise(error)

    async def _skip_step(self) -> None:
        lease_ref, self._batches = self._metas[0]._lease_ref, deque()
        self._drop_mini_steps()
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
            if not item[1].micro_step:
                outputs = track_outputs(*self._options.key[:2], self.opened_at, self.source)
                if self._unacked:
                    self._unacked[-1].outputs = outputs
                if self.recorder:
                    self.recorder.note_yield()
            self._tracker.record_yield()
        except BaseException:
            self._batches.appendleft(item)
            raise
        return batch, item[1]

    def _due(self, lag: int) -> list[_UnackedStep]:
        """The steps that are due an ack."""
        last = self._tracker.yields - lag
        return [unacked for unacked in self._unacked if unacked.yields <= last]

    async def _pop(self, due: list[_UnackedStep]) -> tuple[int, ...]:
        """Return these steps once the writes of their rows are over. Send the ack at once."""
        watch, timeout = self._client.watchdog.watch, self._options.timeout
        metas = [meta for step in due for meta in step.metas]
        for write in self._client.writes.active_writes_on(metas):
            what = "a write on the last batch, before acking it"
            await watch(write.finished.wait(), what, timeout)
            if write.error:  # an ack now would lose what the write was to make of these rows
                await self._leave_and_raise(write.error)
        puts = puts_to_await([step.outputs for step in due], self.opened_at)
        if puts and (error := await watch(_refusal_of(puts), AWAITED_OUTPUTS, timeout)):
            await self._leave_and_raise(error)
        for _ in due[: len(self._unacked)]:
            self._unacked.popleft()
        return tuple([unacked.step for unacked in due])

    def _send_ack(self, steps: tuple[int, ...], begun: int | None = None) -> None:
        """Write an `Ack` to the socket now, since the loop's body may block, or be killed."""
        ack = wire.Ack(self._options.key, self._id, steps, begun, self._ahead)
        self._connection.notify(ack)
        self._is_unsent = not self._connection.flush()

    async def _drain(self) -> None:
        """Wait until the last `Ack` has left this process."""
        await self._connection.drain(self._options.timeout)
        self._is_unsent = False
        if self.error:
            raise self.error

    @property
    def _ahead(self) -> int:
        return self._pace.ahead if self._prefetcher.reads_many else 0

    async def _begin_step(self, ack: tuple[int, ...]) -> bool:
        """Begin the next step, and queue its batches once they are read. False at the end."""
        if self._consent and self._pace.ahead and not (self._begun or self._next or self._left):
            self._begun = self._consent.popleft()
            self._send_ack(ack, self._begun.step)
        reply = self._begun or await self._request_next(ack)
        if self.error:
            raise self.error
        if self._bar and not self._left:
            self._bar.follow(reply)
        self._next = None
        if not isinstance(reply, wire.Begin) or self._left:
            self.ended, self._tracker.ended = True, not self._left
            return False
        self._begun = reply
        is_read = reply.step in self._prefetcher and not self._prefetcher.pending(reply.step)
        if not (is_read or await self._await_read(reply)):
            if self._left:
                return False
            # Its lease timed out before it was yielded, as in a frozen process: ask for another.
            self._begun = None
            self._steps = self._begun_steps = self._begun_steps + 1
            return True
        self._begun = None
        columns = self._prefetcher.columns(reply.step) if self.recorder else None
        offer, index, batches = self._prefetcher.take(reply.step)
        if self._resumed and not self._steps and reply.mark.steps != self._tracker.start.steps + 1:
            await self._leave_and_raise(self._moved_error())
        self._mark = with_recipe(reply.mark, self._mark)
        self._metas = self._build_metas(offer, index, reply)
        self._begun_steps += 1
        if not self._skips:
            self._begun_batches += len(self._metas)
            self._tracker.add_step(self._begun_batches, self._mark)
            if self.recorder and columns is not None:
                self.recorder.begin(offer, columns, self._metas)
            if not self._options.params.manual:
                self._unacked.append(_UnackedStep(reply.step, self._metas, self._begun_batches))
        if offer.mini_steps:
            self._batches += batches[0].begin(self._metas)
            self._mini_steps = batches[0] if batches[0].making else None
        else:
            self._batches.extend(zip(batches, self._metas, strict=True))
        return True

    async def _queue_mini_step(self) -> bool:
        """Queue the next mini-step's batches. False if another task has closed the stream."""
        while (mini_steps := self._mini_steps) and (making := mini_steps.making):
            if making.done() and not making.cancelled() and not making.exception():
                self._batches += mini_steps.give_out(making.result())
                self._mini_steps = mini_steps if mini_steps.making else None
                return True
            meta = mini_steps.metas[0]
            await self._wait_for(making, f"mini-step {meta.mini_step} of step {meta.step}")
        if self.error:
            raise self.error
        return False

    def _drop_mini_steps(self) -> None:
        if self._mini_steps:
            self._mini_steps.cancel()
            self._mini_steps = None

    async def _await_read(self, begun: wire.Begin) -> bool:
        """Wait until a begun step has been read. False if it was revoked, or the stream closed."""
        prefetcher = self._prefetcher
        while begun.step in prefetcher and (reading := prefetcher.pending(begun.step)):
            await self._wait_for(reading, f"step {begun.number}")
        if self.error:  # the controller closed the stream in mid-call, and not another task
            raise self.error
        return begun.step in prefetcher

    async def _wait_for(self, reading: asyncio.Future[list[Any]], name: str) -> None:
        """Wait for the read of a step or a mini-step. If it has already failed, leave and raise."""
        what = f"{name} of task {self._options.task!r}"
        if reading.cancelled():  # and not by this stream, which drops the read first
            text = f"the read of {what} was cancelled: open a new stream"
            await self._leave_and_raise(Disconnected(text))
        if error := reading.done() and reading.exception():
            await self._leave_and_raise(error)
        waiting = asyncio.wait([reading])
        await self._client.watchdog.watch(waiting, f"{what} to be read", self._options.timeout)

    async def _request_next(self, ack: tuple[int, ...]) -> wire.Begin | wire.End:
        """Ask the controller for the next step. A cancelled call's reply serves the next call."""
        if call := self._next:
            if not call.reply.done():
                await call.arrival()
            if not isinstance(reply := call.reply.result(), wire.Failed):
                return reply
        key, timeout = self._options.key, self._options.timeout
        send, ahead = self._connection.send, self._ahead
        self._next = call = send(timeout, wire.Next, key, self._id, ack, timeout, ahead)
        self._consent.clear()
        self._connection.flush()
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
            await self.leave(lost=True, blame=True, error=error)
        self.error = self.error or error
        raise self.error

    def _build_metas(self, offer: wire.Offer, index: int, begun: wire.Begin) -> list[BatchMeta]:
        """One meta for each micro-batch of the step that has this index in an offer."""
        key, rank_id = self._options.key, self._options.params.rank_id
        rows = offer.layout.rows // (len(offer.later) + 1)
        positions = tuple(range(offer.start, offer.start + rows))
        padding = set(offer.padding)
        meta = self._client.build_meta(
            key[0],
            offer.row_metadata.between(index * rows, (index + 1) * rows),
            offer.layout.fields,
            padding=padding and tuple(position in padding for position in positions),
            step=begun.number,
            totals=offer.totals,
            _lease_ref=wire.LeaseRef(key, self._id, rank_id, begun.step, positions),
        )
        if offer.mini_steps:
            return split_meta(meta, offer.mini_steps)
        return meta._split(offer.micro_batches)

    def positions_to_come(self, step: int) -> set[int]:
        """The positions of a step that this stream has yet to yield, if it makes several passes."""
        if self._options.config.passes == 1:
            return set()
        later = self._mini_steps.metas if self._mini_steps else ()
        refs = [meta._lease_ref for meta in (*(item[1] for item in self._batches.copy()), *later)]
        return {at for ref in refs if ref and ref.step == step for at in ref.positions}

    # Called by the connection

    def receive(self, message: wire.ToStream) -> None:
        match message:
            case wire.Offer() if not self._left:
                self._prefetcher.add(message)
            case wire.Consent() if not (self._left or (self._next and not self._next.reply.done())):
                self._consent += message.steps
            case wire.Recall():
                self._consent.clear()
                self._connection.notify(wire.Recalled(self._options.key, self._id, message.time))
            case wire.Revoke():
                self._prefetcher.drop(message.step)
            case wire.Rejoined():
                self._tracker.start = self._rejoined_at = message.mark

    def restarted(self) -> None:
        """Drop the offers, which a restarted controller makes anew. A begun step is kept."""
        reply = self._next.reply.result() if self._next and self._next.reply.done() else None
        begun = self._begun or reply
        self._consent.clear()
        self._prefetcher.clear(keep=begun.step if isinstance(begun, wire.Begin) else None)

    def replaced(self) -> None:
        """End, since the queue was taken back to a checkpoint. A step in hand is yielded whole.

        A rank that has had a step together with others raises, since all must resume as one. So
        does a consumer with mini-steps to come, which would only train on abandoned rows.
        """
        options, config = self._options, self._options.config
        is_alone = not config.lockstep and config.replicas == 1
        has_step_in_hand = self._steps == self._begun_steps
        may_go_on = (is_alone and not (has_step_in_hand and self._mini_steps)) or not self._steps
        self.is_replaced = may_go_on and not (self.error or self.ended)
        # Its `Join` may have crossed the restore.
        self._connection.notify(wire.Leave(0, options.key, self._id, yielded=self._steps))
        error = abandoned(
            f"task {options.task!r} in partition {options.partition!r} has lost its steps: "
            "open a new stream on every rank, and load the state that was saved with it"
        )
        if self.is_replaced and has_step_in_hand:  # whose batches another thread may be taking
            self.error = error
            self._stop_receiving()
        else:
            self.fail(error)

    @property
    def has_batches(self) -> bool:
        return bool(self._batches)

    def reset_position(self) -> None:
        """Have the next consumer take the task's position, or else check a state just loaded."""
        self._tracker.reset(loaded=self._tracker.loaded or (self._resumed and not self._steps))

    def fail(self, error: Error) -> None:
        if not self.ended or (self._unacked and self._options.lease_timeout):
            self.error = self.error or error
        self._detach()

    # Leaving

    async def leave(
        self,
        *,
        lost: bool = False,
        ack: bool = False,
        blame: bool = False,
        loading: bool = False,
        error: BaseException | None = None,
    ) -> None:
        """Detach, and give back whatever is not acked.

        With `blame`, a step that was begun and never yielded counts against `max_deliveries`.
        `loading` says that the stream leaves in order to load a state, and `error` is the exception
        by which it is `lost`.
        """
        self.source.close()
        if self._left or self._joined is None:
            self._left = True
            return
        connection = self._connection
        try:
            # Short of the end, the batches within `ack_lag` may only have been read ahead.
            if due := self._due(0 if self.ended else self._options.ack_lag) if ack else []:
                await asyncio.sleep(0)  # as in `prepare`
            steps = await self._pop(due) if due else ()
        except Timeout as timeout:
            await self.leave(lost=True, error=timeout)
            raise
        self._left = True
        if ack and self.ended:
            self._tracker.clear_lag()
        try:
            if not connection.error:
                key, yielded = self._options.key, None if blame else self._steps
                cause = None if error is None else show_error(error)
                arguments = key, self._id, steps, lost, yielded, loading, cause
                await connection.request(self._options.timeout, wire.Leave, *arguments)
        finally:
            self._detach()
        if steps and self.error:
            raise self.error  # the last step was not acked, and will be delivered again

    def abandon(self, *, in_order: bool = False) -> None:
        """Leave without waiting, from any thread: nothing will iterate this stream again.

        `in_order` says that no exception can be the cause, which a dropped stream cannot tell.
        """
        self.source.close()
        if self.recorder:
            self.recorder.close()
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
        self._batches.clear()
        self._stop_receiving()

    def _stop_receiving(self) -> None:
        self._connection.listeners.pop(self._id, None)
        self._prefetcher.clear()
        self._consent.clear()
        self._drop_mini_steps()
        if self._bar:
            self._bar.close()


async def _refusal_of(puts: Puts) -> Error | None:
    """Wait until buffered puts are committed. Returns the error if one was refused."""
    try:
        await committed(puts)
    except Error as error:
        return error
    return None
