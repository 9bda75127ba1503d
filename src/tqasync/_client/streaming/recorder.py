"""`Recorder`, which writes a consumer's steps to its record on a thread of its own."""

import asyncio
import atexit
import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Raw, msgpack
from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._client.context import ClientContext
from tqasync._client.fetch.storage import Watchdog
from tqasync._client.records.folder import Folder, Origin
from tqasync._client.streaming.mini_steps import batch_rows
from tqasync._client.streaming.options import RecordTarget, StreamOptions
from tqasync._client.streaming.position import PositionTracker
from tqasync._codec.objects import ObjectCodec
from tqasync._codec.stored_columns import StoredColumns
from tqasync._plugins import scheme_of
from tqasync.errors import DataLost, Error
from tqasync.meta import BatchMeta

if TYPE_CHECKING:
    from tqasync._client.records.parts import RecordedStep

logger = logging.getLogger("tqasync.client.reading.consumer")

MAX_UNWRITTEN_BYTES = 256 << 20
"""No step begins while more than this waits to be written."""

_PART_BYTES = 32 << 20  # unless one step has more
_ROW_BYTES = 512  # an estimate for a row's metadata, beside its tags
_PAUSE_SECONDS = 1.0  # between two files, each of which costs as much CPU as many small steps


class _BegunStep(NamedTuple):
    """A step as it was before its first batch was yielded. The trainer can change none of it."""

    offer: wire.Offer
    number: int
    columns: StoredColumns
    metas: bytes
    nbytes: int


class Recorder:
    """Records the steps that one consumer yields.

    The event loop calls its methods, and any thread may call `note_yield` and `close`.
    """

    def __init__(
        self,
        client: ClientContext,
        options: StreamOptions,
        tracker: PositionTracker,
        *,
        resumed: bool,
    ) -> None:
        """`resumed` says that the consumer may begin at an earlier step than the last one's."""
        assert isinstance(options.record, RecordTarget)
        url, rank = options.record.url, options.record.rank
        self._rank_id = (rank.dp_rank, rank.replica) if rank else (0, 0)
        self._origin = Origin(
            client.site.queue, options.task, bool(rank), rank.dp_size if rank else None
        )
        self._client, self._options, self._tracker = client, options, tracker
        self._folder = Folder(url, client.checkpoints.default_options(scheme_of(url)))
        self._watchdog = Watchdog(client.settings.warn_after)  # the client's closes too early
        self._begun: _BegunStep | None = None  # until its first batch is yielded
        self._changed = threading.Condition()
        self._unwritten: deque[_BegunStep] = deque()
        self._unwritten_bytes = 0
        self._is_closing = False
        self._earlier_yields = tracker.yields
        self._batches = 0  # how many were yielded in all, once it is closing
        self._progress: Future[None] = Future()  # is done once the thread has done anything more
        self._is_open = self._is_closed = False
        self._error: Error | None = None
        self._thread = threading.Thread(
            target=self._run, args=[resumed], name="tqasync-record", daemon=True
        )
        client.closers[self.aclose] = None
        atexit.register(self._close_and_join)
        self._thread.start()

    @property
    def is_behind(self) -> bool:
        """Whether the next step has to wait for the record to open, or for earlier steps."""
        has_room = self._is_open and self._unwritten_bytes <= MAX_UNWRITTEN_BYTES
        return not (has_room or self._is_closed)

    async def wait_for_room(self) -> None:
        """Wait until another step may begin, or writing has failed."""
        await self._wait(lambda: not self.is_behind)

    def take_error(self) -> Error | None:
        """The failure of a write, if there is one that the caller is the first to raise."""
        if error := self._error:
            self._error = None
        return error

    def begin(self, offer: wire.Offer, columns: StoredColumns, metas: list[BatchMeta]) -> None:
        """Keep a step that has begun, for when its first batch is yielded."""
        encoded = msgpack.encode([replace(meta, tags=()) for meta in metas])
        nbytes = sum([column.data.nbytes for column in columns.values()]) + len(encoded)
        nbytes += sum(map(len, filter(None, offer.row_metadata.tags or ())))
        nbytes += offer.layout.rows * _ROW_BYTES
        self._begun = _BegunStep(offer, metas[0].step, columns, encoded, nbytes)

    def note_yield(self) -> None:
        """Have the step that has begun written, since a batch of it is being yielded."""
        with self._changed:
            if (step := self._begun) and not self._is_closing:
                self._begun = None
                self._unwritten_bytes += step.nbytes
                self._unwritten.append(step)
                if len(self._unwritten) == 1 or self._unwritten_bytes >= _PART_BYTES:
                    self._changed.notify()

    def close(self) -> None:
        """Have the remaining steps written and the record completed, without waiting for that."""
        with self._changed:
            if not self._is_closing:
                self._batches = self._tracker.yields - self._earlier_yields
            self._is_closing, self._begun = True, None
            self._changed.notify()

    async def aclose(self) -> None:
        """Complete the record, and raise a failure that nobody has taken."""
        self.close()
        await self._wait(lambda: False)
        self._forget()
        self._watchdog.close()
        if error := self.take_error():
            raise error

    def _close_and_join(self) -> None:
        if self._thread.is_alive():  # which it is not in a forked child
            self.close()
            self._thread.join(self._client.settings.warn_after)
        if self._thread.is_alive():
            logger.warning("waiting for %s to be written, before this process ends", self._folder)
            self._thread.join(self._options.timeout)

    async def _wait(self, is_ready: Callable[[], bool]) -> None:
        """Wait until a condition holds, or the thread has ended."""

        async def follow() -> None:
            # The future is taken before the condition is tested, so no change is missed.
            while (progress := self._progress) and not (self._is_closed or is_ready()):
                await asyncio.shield(asyncio.wrap_future(progress))

        if not (self._is_closed or is_ready()):
            what = f"{self._folder} to be written, for task {self._options.task!r}"
            await self._watchdog.watch(follow(), what, self._options.timeout)

    # On the thread

    def _run(self, resumed: bool) -> None:
        try:
            if self._options.writes_record:
                self._write_all(resumed)
            else:
                self._check_first_replica()
        except Exception as cause:  # noqa: BLE001 - the stream raises it
            self._fail(cause)
        finally:
            self._is_closed = True
            atexit.unregister(self._close_and_join)
            self._progress.set_result(None)
        if not self._error:  # or else the client's closing raises it, if the stream has not
            with suppress(RuntimeError):  # the loop is closed
                self._client.connection.loop.call_soon_threadsafe(self._forget)

    def _forget(self) -> None:
        self._client.closers.pop(self.aclose, None)

    def _fail(self, cause: Exception) -> None:
        kind = type(cause) if isinstance(cause, Error) else DataLost
        problem = str(cause) if isinstance(cause, Error) else f"{self._folder}: {cause!r}"
        error = kind(f"cannot record task {self._options.task!r}: {problem}")
        error.__cause__ = None if isinstance(cause, Error) else cause
        if self._is_open:  # the stream may have been dropped, or be left by another exception
            logger.error("%s", error)
        self._error = error
        self.close()
        self._unwritten.clear()

    def _write_all(self, resumed: bool) -> None:
        from tqasync._client.records.writer import RecordWriter  # pyarrow takes a while to load

        pad = b"".join(ObjectCodec(allow_pickle=False).encode(self._options.fillers))
        is_restored = self._client.connection.is_restored
        writer = RecordWriter(
            self._folder, self._origin, self._rank_id, pad, resumed=resumed, is_restored=is_restored
        )
        self._is_open = True
        self._report_progress()
        while steps := self._next_part():
            writer.write(list(map(self._complete, steps)))
            with self._changed:
                for _ in steps:
                    self._unwritten_bytes -= self._unwritten.popleft().nbytes
                del steps
            self._report_progress()
            with self._changed:
                self._changed.wait_for(self._is_urgent, _PAUSE_SECONDS)
        writer.close(self._batches)

    def _check_first_replica(self) -> None:
        """Write nothing, but warn at the end if the replica that should has not."""
        self._is_open = True
        self._report_progress()
        self._next_part()
        dp_rank, replica = self._rank_id
        if self._batches and all(stream.dp_rank != dp_rank for stream in self._folder.streams()):
            logger.warning(
                "%s has nothing of dp_rank %d, since only replica 0 writes, and this is replica "
                "%d: give `record` to replica 0 too",
                *(self._folder, dp_rank, replica),
            )

    def _is_urgent(self) -> bool:
        return self._is_closing or self._unwritten_bytes >= _PART_BYTES

    def _report_progress(self) -> None:
        progress, self._progress = self._progress, Future()
        progress.set_result(None)

    def _next_part(self) -> list[_BegunStep]:
        """Wait for steps, and return the first ones that can share a file. At the end, none."""
        steps: list[_BegunStep] = []
        with self._changed:
            self._changed.wait_for(lambda: self._unwritten or self._is_closing)
            room = _PART_BYTES
            for step in self._unwritten:
                room -= step.nbytes
                if steps and (room < 0 or step.offer.layout.fields != steps[0].offer.layout.fields):
                    break
                steps.append(step)
        return steps

    def _complete(self, step: _BegunStep) -> "RecordedStep":
        """Do the part of a step's preparation that need not hold up the trainer."""
        from tqasync._client.records.parts import RecordedStep, StepIndex

        offer, (partition, _, epoch) = step.offer, self._options.key
        metadata, rows, repeats = offer.row_metadata, offer.layout.rows, set(offer.padding)
        padding = tuple([offer.start + row in repeats for row in range(rows)])
        share = self._client.build_meta(partition, metadata, (), padding=padding, step=step.number)
        index = StepIndex(metadata.tags or [None] * rows, batch_rows(offer), Raw(step.metas))
        return RecordedStep(share, step.columns, index, epoch)
