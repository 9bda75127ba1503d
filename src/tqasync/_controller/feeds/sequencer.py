"""When a batch of a feed may go on to ask for room, and to commit.

1. A batch commits once. A repeat, by the successor of a worker that died, changes nothing.
2. In an ordered feed, batches commit in turn. They may reserve room ahead of their turn, but only
   in order, so the next batch never waits behind later ones.
3. A feed waits once it is a buffer ahead of its consumers, unless they cannot go on without more.

A batch that waits here says nothing, since being ahead is normal. Those who wait for it are told.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from tqasync import _wire as wire
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.sessions import Session
from tqasync._controller.state import feeds
from tqasync._controller.state.feeds import FeedRecord
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.partition import Partition
from tqasync._controller.writes.capacity import CapacityLimiter
from tqasync.errors import Disconnected, Error, NotFound


@dataclass(slots=True, eq=False)
class Batch:
    session: Session
    request: wire.Reserve | wire.Write
    batch_id: wire.BatchId
    retry: Callable[[], None]
    give_up: Callable[[], None]


@dataclass(slots=True)
class _Gate:
    waiting: dict[Batch, None] = field(default_factory=dict)
    asked: dict[int, Batch] = field(default_factory=dict)
    """By number, the batch last let through without committing at once."""

    def has_room_for(self, number: int) -> bool:
        batch = self.asked.get(number)
        return batch is not None and batch.request.id in batch.session.holds


class BatchSequencer:
    def __init__(self, ledger: Ledger, consumers: Schedulers, admission: CapacityLimiter) -> None:
        self._ledger = ledger
        self._consumers = consumers
        self._admission = admission
        self._gates: dict[tuple[str, str], _Gate] = {}

    def holds_back(self, batch: Batch) -> bool:
        """Whether the batch must wait. If so, it is retried when it may go on."""
        key = batch.request.header.partition, batch.batch_id.run
        self._progress(*key)
        gate = self._gates.get(key) or self._gates.setdefault(key, _Gate())
        if self._may_go(gate, batch):
            gate.asked[batch.batch_id.number] = batch
            return False
        gate.waiting[batch] = None
        batch.session.holds[batch.request.id] = partial(self._withdraw, gate, batch)
        return True

    def is_repeat(self, partition: str, batch_id: wire.BatchId) -> bool:
        return self._progress(partition, batch_id.run).has(batch_id.number)

    def is_urgent(self, partition: Partition, batch_id: wire.BatchId, nbytes: int) -> bool:
        """Whether the batch may exceed the capacity, as work under way does."""
        progress, gate = (
            self._progress(partition.name, batch_id.run),
            self._gate(partition, batch_id.run),
        )
        if progress.params.ordered and batch_id.number == progress.next:
            if any(number > batch_id.number and gate.has_room_for(number) for number in gate.asked):
                return True  # it lost its own room with its worker
            if partition.name in self._ledger.feeding.passes:  # which has a capacity of its own
                return self._fits(partition, progress, nbytes) and self._is_wanted(partition)
        return False

    def passed(self, partition: Partition, batch_id: wire.BatchId, rows: int) -> None:
        name = self._progress(partition.name, batch_id.run).name
        self._ledger.apply(feeds.FeedBatchCommitted(partition.name, name, batch_id.number, rows))
        self._gate(partition, batch_id.run).asked.pop(batch_id.number, None)

    def advance(self) -> None:
        for key, gate in list(self._gates.items()):
            progress = self._ledger.feeding.find(*key)
            over = progress is None or progress.state != "running"
            for batch in sorted(gate.waiting, key=lambda it: it.batch_id.number):
                if over or self._may_go(gate, batch):
                    del gate.waiting[batch], batch.session.holds[batch.request.id]
                    try:
                        batch.retry()
                    except Error as error:
                        batch.session.refuse(batch.request.id, error)
            if over:
                del self._gates[key]

    def blocked(self) -> list[tuple[str, int]]:
        """The partition of each feed that has filled its buffer, which counts as one put."""
        found = []
        for (name, run), gate in self._gates.items():
            if gate.waiting and (feed := self._ledger.feeding.find(name, run)):
                numbers = (batch.batch_id.number for batch in gate.waiting)
                if not feed.params.ordered or feed.next in numbers:
                    found.append((name, 1))
        return found

    def waiting_for_room(self, partition: Partition, progress: FeedRecord) -> int | None:
        """The bytes of a batch that is ready and has its turn, if there is one."""
        gate = self._gate(partition, progress.run)
        queued = [it for it in gate.asked.values() if self._admission.must_queue(it.request.header)]
        for batch in (*gate.waiting, *queued):
            if batch.batch_id.number == progress.next or not progress.params.ordered:
                return batch.request.header.nbytes
        return None

    def buffer_of(self, partition: Partition, progress: FeedRecord) -> int:
        """Reading ahead leaves most of a small queue to the other partitions."""
        own = partition.schema.declared.capacity
        return min(progress.params.buffer, own or self._admission.capacity // 4)

    def _gate(self, partition: Partition, run: str) -> _Gate:
        return self._gates.get((partition.name, run)) or _Gate()

    def _progress(self, partition: str, run: str) -> FeedRecord:
        progress = self._ledger.feeding.find(partition, run)
        if progress is None or progress.state != "running":
            raise NotFound(f"the feed of partition {partition!r} is over, or it was deleted")
        return progress

    def _withdraw(self, gate: _Gate, batch: Batch) -> None:
        del gate.waiting[batch]
        batch.give_up()
        batch.session.refuse(batch.request.id, Disconnected("the batch was withdrawn"))

    def _may_go(self, gate: _Gate, batch: Batch) -> bool:
        request, header, number = batch.request, batch.request.header, batch.batch_id.number
        progress = self._progress(header.partition, batch.batch_id.run)
        partition = self._ledger.partitions[header.partition]
        if progress.has(number) or partition.sealed:
            return True  # to be answered
        ordered, usage = progress.params.ordered, partition.usage
        if ordered and number != progress.next:
            return (
                isinstance(request, wire.Reserve)
                and all(map(gate.has_room_for, range(progress.next, number)))
                and self._fits(partition, progress, usage.reserved + header.nbytes)
                and self._admission.fits(partition, header.nbytes)
                and not self._admission.must_queue(header)
            )
        if not header.nbytes or (isinstance(request, wire.Write) and request.reservation):
            return True
        reserved = 0 if ordered else usage.reserved
        if self._fits(partition, progress, reserved + header.nbytes):
            return True
        return not reserved and (not usage.held or self._is_wanted(partition))

    def _fits(self, partition: Partition, progress: FeedRecord, nbytes: int) -> bool:
        """Rows that no ack frees are not a buffer: only the capacity bounds them."""
        if not partition.schema.declared.tasks:
            return True
        return partition.usage.held + nbytes <= self.buffer_of(partition, progress)

    def _is_wanted(self, partition: Partition) -> bool:
        """Whether consumers wait, and none that is there can make room."""
        if partition.name in self._ledger.dirty:  # they have yet to hear of the last change
            return False
        it = self._ledger.feeding.passes.get(partition.name)
        if it is None:
            return self._admission.is_starved(partition)
        # Ranks may come in any order, so a pass keeps the share of one that has not come yet.
        early = len(it.seated) + len(it.left) < it.seats
        return any(
            scheduler.idle and (early or len(scheduler.idle) == len(it.seated))
            for scheduler in self._consumers.schedulers(partition.name)
        )
