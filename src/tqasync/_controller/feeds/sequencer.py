"""Orders and deduplicates a feed's batches, and bounds how far the feed runs ahead.

1. A batch commits once. A repeat, by the successor of a worker that died, changes nothing.
2. In an ordered feed, batches commit in order. They may reserve room earlier, but only in order
   too, so the next batch never waits behind later ones.
3. A feed waits once it is a buffer ahead of its consumers, unless they cannot go on without more.
   With `ahead`, it also waits to read a batch that would take it more rows ahead than that.
4. A field that only some batches have is None in the others. No single worker could tell.

A batch that waits here gives no warning, since being ahead is normal. Those who wait for it do.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial

from tqasync import _wire as wire
from tqasync._controller.scheduling.explain import describe_holders
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.sessions import Action, Session, WaitQueue
from tqasync._controller.state import Ledger, Partition, feeds
from tqasync._controller.state.feeds import FeedRecord
from tqasync._controller.state.task import SETTLED
from tqasync._controller.writes.capacity import CapacityLimiter, ReserveOrWrite
from tqasync._formatting import show_count
from tqasync._schema import show_field
from tqasync._sizes import show_size
from tqasync.errors import NotFound, SchemaError

_WITHDRAWN = "the batch was withdrawn"
_ADMITTED_AT_ONCE = 64  # batches, of a feed that has no `ahead`


@dataclass(slots=True, eq=False)
class Batch:
    """A feed's reservation or write."""

    session: Session
    request: ReserveOrWrite
    batch_id: wire.BatchId


@dataclass(slots=True)
class _RunBatches:
    """The uncommitted batches of one run of a feed."""

    waiting: WaitQueue[Batch] = field(default_factory=lambda: WaitQueue(withdrawn=_WITHDRAWN))
    asked: dict[int, Batch] = field(default_factory=dict)
    """By number, the batch last let through without committing at once."""

    unread: WaitQueue[int] = field(default_factory=lambda: WaitQueue(withdrawn=_WITHDRAWN))
    """By number, the batch that `ahead` keeps from being read."""

    def has_room_for(self, number: int) -> bool:
        batch = self.asked.get(number)
        return batch is not None and batch.request.id in batch.session.holds


@dataclass
class BatchSequencer:
    """Decides when a batch of a feed may ask for room, and when it may commit.

    Apart from `admit`, `first_unread`, `advance` and `is_overrun`, it implements `Feeds`.
    """

    _ledger: Ledger
    _schedulers: Schedulers
    _limiter: CapacityLimiter
    _runs: dict[tuple[str, str], _RunBatches] = field(default_factory=dict)

    def holds_back(self, session: Session, request: ReserveOrWrite, retry: Action) -> bool:
        assert request.header.batch_id is not None
        batch = Batch(session, request, request.header.batch_id)
        key = request.header.partition, batch.batch_id.run
        self._running_feed(*key)
        batches = self._runs.get(key) or self._runs.setdefault(key, _RunBatches())
        if self._may_go(batches, batch):
            batches.asked[batch.batch_id.number] = batch
            return False

        def attempt() -> bool:
            if may_go := self._may_go(batches, batch):
                retry()
            return may_go

        give_up = partial(self._ledger.discard_write, request)
        batches.waiting.park(batch, session, request, attempt, give_up=give_up)
        return True

    def admit(self, session: Session, request: wire.AdmitBatch) -> None:
        """Park a feed's request to read a batch, until that is within `ahead` of its consumers."""
        key = request.partition, request.run
        self._running_feed(*key)

        def attempt() -> wire.BatchAdmitted | None:
            feed, partition = self._running_feed(*key), self._ledger.partitions[key[0]]
            if not self._may_read(partition, feed, request.number):
                return None
            stop = min(request.number, 2**62) + (1 if feed.params.ahead else _ADMITTED_AT_ONCE)
            if (reweights := feed.recipe.reweights) is not None and stop > feed.admitted:
                self._ledger.apply(feeds.FeedBatchesAdmitted(partition.name, feed.name, stop))
            return wire.BatchAdmitted(
                request.id, stop, (reweights or ())[request.known_reweights :]
            )

        batches = self._runs.get(key) or self._runs.setdefault(key, _RunBatches())
        batches.unread.park(request.number, session, request, attempt)

    def first_unread(self, partition: Partition, feed: FeedRecord) -> int:
        """The first batch that a feed cannot have read yet, and that no loaded state counts.

        Batches within `ahead` count as read, so that the feed's speed does not decide the result.
        """
        size = feed.recipe.batch_size
        room = max((feed.params.ahead or 0) - self._lead(partition), 0)
        goals = (task.goal for task in partition.tasks.values() if task.goal)
        return max(
            feed.admitted,
            feed.next + room // size,
            *(number + 1 for number in feed.ahead),
            *(goal.batch + -(-(goal.reach - goal.base) // size) for goal in goals),
        )

    def is_repeat(self, partition: str, batch_id: wire.BatchId) -> bool:
        return self._running_feed(partition, batch_id.run).has(batch_id.number)

    def is_urgent(self, partition: Partition, batch_id: wire.BatchId, nbytes: int) -> bool:
        feed = self._running_feed(partition.name, batch_id.run)
        batches = self._batches_of(partition, batch_id.run)
        if feed.params.ordered and batch_id.number == feed.next:
            later = (number for number in batches.asked if number > batch_id.number)
            if any(map(batches.has_room_for, later)):
                return True  # it lost its own room with its worker
        is_next = batch_id.number == feed.next or not feed.params.ordered
        if is_next and partition.name in self._ledger.feeds.passes:  # with a capacity of its own
            return self._fits(partition, feed, nbytes) and self._is_wanted(partition)
        return False

    def check_fields(
        self, partition: Partition, batch_id: wire.BatchId, fields: Collection[str]
    ) -> None:
        feed, declared = self._running_feed(partition.name, batch_id.run), partition.schema.declared
        for name in sorted(feed.uneven_fields(fields) if fields else ()):
            if name in declared.ragged or declared.dtypes.get(name, "object") != "object":
                raise SchemaError(
                    f"only some batches of this feed have field {show_field(name)}, which is "
                    "declared to hold numbers and so cannot be None: give it to every row in the "
                    "transform, or leave it out of `dtypes` and `ragged`"
                )

    def record_commit(
        self, partition: Partition, batch_id: wire.BatchId, rows: int, fields: Collection[str]
    ) -> None:
        feed, apply = self._running_feed(partition.name, batch_id.run), self._ledger.apply
        number, checksum = batch_id.number, batch_id.checksum % 2**53
        apply(feeds.FeedBatchCommitted(partition.name, feed.name, number, rows, checksum))
        self._batches_of(partition, batch_id.run).asked.pop(batch_id.number, None)
        if rows and fields:
            optional = tuple(sorted(feed.uneven_fields(fields) - partition.table.optional))
            if optional or not set(feed.fields).issuperset(fields):
                apply(feeds.FeedFieldsChanged(partition.name, feed.name, tuple(fields), optional))

    def advance(self) -> None:
        for key, batches in list(self._runs.items()):
            for batch in sorted(batches.waiting, key=lambda batch: batch.batch_id.number):
                batches.waiting.serve(batch)  # which refuses it if the feed is over
            if batches.unread:
                batches.unread.advance()
            if self._ledger.feeds.find_running(*key) is None:
                del self._runs[key]

    def is_overrun(self, partition: Partition) -> bool:
        """Whether a pass's consumers need more rows than its feed has room for in its buffer."""
        feed = self._ledger.feeds.records[partition.name][""]
        if not self._fits(partition, feed, 0):
            return True
        is_idle = any(each.idle for each in self._schedulers.in_partition(partition.name))
        return is_idle and self._waiting_for_room(partition, feed) is not None

    def blocked(self) -> list[tuple[str, int]]:
        found = []
        for (name, run), batches in self._runs.items():
            is_waiting = batches.waiting or batches.unread
            if is_waiting and (feed := self._ledger.feeds.find_running(name, run)):
                numbers = [*(batch.batch_id.number for batch in batches.waiting), *batches.unread]
                if not feed.params.ordered or feed.next in numbers:
                    found.append((name, 1))
        return found

    def describe(self, partition: str) -> str:
        if not (records := self._ledger.feeds.records.get(partition)):
            return ""
        fed = self._ledger.partitions[partition]
        running = (feed for feed in records.values() if feed.state == "running")
        reasons = (self._describe(fed, feed) for feed in running)
        return "; ".join(reasons) or f"{fed} is not sealed, and no feed is running"

    def _describe(self, partition: Partition, feed: FeedRecord) -> str:
        if not feed.owner:
            return f"the feed of {partition} has no owner, and goes on once `feed` is called again"
        subject = f"the feed of {partition}, in process {wire.show_process(feed.process)},"
        holders = describe_holders(self._schedulers.declared(partition))
        if feed.next in self._batches_of(partition, feed.run).unread:
            lead = show_count(self._lead(partition), "row")
            return "; ".join(
                [f"{subject} has ahead={feed.params.ahead}, and leads by {lead}", *holders]
            )
        nbytes = self._waiting_for_room(partition, feed)
        if nbytes is None:
            return f"{subject} waits for its source or its transform to give batch {feed.next}"
        if reason := self._limiter.explain_bookkeeping(partition):
            return f"{subject} has {reason}"
        if not self._limiter.fits(partition, nbytes):
            return f"{subject} has {self._limiter.explain(partition, nbytes)}"
        full = f"{subject} has filled its buffer of {show_size(self._buffer_of(partition, feed))}"
        return "; ".join([full, *holders])

    def _waiting_for_room(self, partition: Partition, feed: FeedRecord) -> int | None:
        """The bytes of a batch that is ready and next in order, if there is one."""
        batches = self._batches_of(partition, feed.run)
        asked = batches.asked.values()
        queued = [batch for batch in asked if self._limiter.must_queue(batch.request.header)]
        for batch in (*batches.waiting, *queued):
            if batch.batch_id.number == feed.next or not feed.params.ordered:
                return batch.request.header.nbytes
        return None

    def _buffer_of(self, partition: Partition, feed: FeedRecord) -> int:
        """The bytes that a feed may run ahead, which leave most of a small queue to others."""
        own = partition.schema.declared.capacity
        return min(feed.params.buffer, own or self._limiter.capacity // 4)

    def _batches_of(self, partition: Partition, run: str) -> _RunBatches:
        return self._runs.get((partition.name, run)) or _RunBatches()

    def _running_feed(self, partition: str, run: str) -> FeedRecord:
        feed = self._ledger.feeds.find_running(partition, run)
        if feed is None:
            raise NotFound(f"the feed of partition {partition!r} is over, or it was deleted")
        return feed

    def _may_read(self, partition: Partition, feed: FeedRecord, number: int) -> bool:
        """Whether a batch is within `ahead`, or else the only one that can let consumers go on."""
        if feed.params.ahead is None or feed.has(number) or partition.sealed:
            return True
        under_way = number - feed.next - sum(done < number for done in feed.ahead)
        lead, size = self._lead(partition), feed.recipe.batch_size
        if lead + (under_way + 1) * size <= feed.params.ahead:
            return True
        if under_way or partition.name in self._ledger.dirty:
            return False
        behind = [each for each in self._readers(partition) if _unsettled(partition, each)]
        return all(each and each.is_starved for each in behind)

    def _lead(self, partition: Partition) -> int:
        """The rows that are in the partition, and that its slowest task has not settled."""
        return max(_unsettled(partition, each) for each in self._readers(partition))

    def _readers(self, partition: Partition) -> list[TaskScheduler | None]:
        """The declared tasks, or else those that have a consumer. None is one that is to come."""
        if partition.schema.declared.tasks:
            return [scheduler for _, scheduler in self._schedulers.declared(partition)]
        every = self._schedulers.in_partition(partition.name)
        return [*(each for each in every if each.members)] or [*every[-1:]] or [None]

    def _may_go(self, batches: _RunBatches, batch: Batch) -> bool:
        request, header, number = batch.request, batch.request.header, batch.batch_id.number
        feed = self._running_feed(header.partition, batch.batch_id.run)
        partition = self._ledger.partitions[header.partition]
        if feed.has(number) or partition.sealed:
            return True  # to be answered
        ordered, usage = feed.params.ordered, partition.usage
        if ordered and number != feed.next:
            return (
                isinstance(request, wire.Reserve)
                and all(map(batches.has_room_for, range(feed.next, number)))
                and self._fits(partition, feed, usage.reserved + header.nbytes)
                and self._limiter.fits(partition, header.nbytes)
                and not self._limiter.must_queue(header)
            )
        if not header.nbytes or (isinstance(request, wire.Write) and request.reservation):
            return True
        reserved = 0 if ordered else usage.reserved
        if self._fits(partition, feed, reserved + header.nbytes):
            return True
        return not reserved and (not usage.held or self._is_wanted(partition))

    def _fits(self, partition: Partition, feed: FeedRecord, nbytes: int) -> bool:
        """Whether these bytes fit in the feed's buffer.

        Rows that no ack frees are not a buffer: only the capacity bounds them.
        """
        is_buffer = bool(partition.schema.declared.tasks)
        return not is_buffer or partition.usage.held + nbytes <= self._buffer_of(partition, feed)

    def _is_wanted(self, partition: Partition) -> bool:
        """Whether consumers wait, and none that is there can make room."""
        if partition.name in self._ledger.dirty:  # they have yet to hear of the last change
            return False
        dataset_pass = self._ledger.feeds.passes.get(partition.name)
        if dataset_pass is None:
            return self._limiter.is_starved(partition)
        # Ranks may come in any order, so a pass keeps the share of one that has not come yet.
        early = len(dataset_pass.entered) + len(dataset_pass.left) < dataset_pass.size
        return any(
            scheduler.idle and (early or len(scheduler.idle) == len(dataset_pass.entered))
            for scheduler in self._schedulers.in_partition(partition.name)
        )


def _unsettled(partition: Partition, scheduler: TaskScheduler | None) -> int:
    """The rows that a task has yet to finish. It has done its part of a held prompt."""
    if scheduler is None:
        return partition.table.rows
    return partition.table.rows - scheduler.task.count(SETTLED) - len(scheduler.task.held_prompts)
