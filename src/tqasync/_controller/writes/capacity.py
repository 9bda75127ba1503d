"""When a write may take up memory.

    a put                waits at capacity
    a put that consumes  waits at capacity only while a task that it feeds can go on without it
    an update            never waits, and nor does a put into an entered group

The last two finish work that is under way, and may go up to twice the capacity. A wait that
nothing could end is refused as `Full`.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TypeAlias

from tqasync import _wire as wire
from tqasync._controller.scheduling import explain as diagnosis
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.sessions import ParkedRequest, Session
from tqasync._controller.state.blobs import Usage
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.partition import Partition
from tqasync._controller.state.task import SETTLED
from tqasync._controller.writes.capacity_waiters import CapacityWaiters
from tqasync._sizes import show_size
from tqasync.errors import Error, Full, NotFound

LineKey: TypeAlias = tuple[str, wire.TaskKey | None]
"""Puts wait in turn with those that go to the same partition and consume from the same task."""


@dataclass(slots=True, eq=False)
class PendingWrite:
    partition: Partition
    header: wire.WriteHeader
    attempt: Callable[[], bool]
    """Answers the request, or returns False while it must wait. It may raise an `Error`."""

    give_up: Callable[[], None]


class CapacityLimiter:
    def __init__(self, ledger: Ledger, consumers: Schedulers, capacity: int) -> None:
        self._ledger = ledger
        self._consumers = consumers
        self.capacity = capacity
        self._lines: dict[LineKey, OrderedDict[PendingWrite, ParkedRequest]] = {}
        self._awake: dict[LineKey, None] = {}  # lines that are tried in every turn
        self._asleep = CapacityWaiters[LineKey]()  # those that need only room in the queue
        self._holder = ""  # the partition that last showed that room may yet come
        self._undeclared: set[str] = set()  # partitions with no tasks to free their rows
        self.waiting: Counter[str] = Counter()
        """The puts that wait, by partition."""

        self.turned: set[str] = set()
        """Partitions for which puts have begun or ceased to wait. The monitor empties it."""

    def resize(self, capacity: int) -> None:
        """The storage units have changed."""
        self.capacity = capacity
        self._awake |= dict.fromkeys(self._asleep.wake_all())

    def capacity_of(self, partition: Partition) -> int:
        return min(self.capacity, partition.schema.declared.capacity or self.capacity)

    def has_room(self, partition: Partition, header: wire.WriteHeader, *, adds_rows: bool) -> bool:
        """Whether the write may go now; False if it must wait. Raises `Full` if it never may."""
        nbytes, lease_ref = header.nbytes, header.consumes
        if self._short_of(partition, nbytes, times=1) is None:
            return True
        under_way = lease_ref is not None or not adds_rows
        capacity = self.capacity_of(partition)
        if nbytes > capacity * (2 if under_way else 1):
            raise Full(
                f"a write of {show_size(nbytes)} can never fit in {partition}, whose capacity is "
                f"{show_size(capacity)}: put fewer rows at a time, or raise `capacity`"
            )
        if not under_way:
            if _keeps_rows(partition):  # its consumers may clear them, once they have had them
                for scheduler in self._consumers.schedulers(partition.name):
                    scheduler.make_room()
            if self._is_stuck(partition, nbytes) and not self._make_room(partition, nbytes):
                raise Full(
                    f"{self.explain(partition, nbytes)}. No task can form a step, so no room "
                    "will come: raise `capacity`, lower `batch_size`, or set `max_wait`"
                )
            return False
        if adds_rows and lease_ref and self._drains(partition, {lease_ref.task}):
            return False
        if self._short_of(partition, nbytes, times=2) is not None:
            raise Full(
                f"{self.explain(partition, nbytes)}. Work under way may go up to twice the "
                "capacity and no further: raise `capacity`"
            )
        return True

    def fits(self, partition: Partition, nbytes: int) -> bool:
        return self._short_of(partition, nbytes, times=1) is None

    def is_starved(self, partition: Partition) -> bool:
        """Whether every task that could free rows of this partition needs more rows first."""
        return all(scheduler and scheduler.is_starved for scheduler in self._owing(partition))

    # Waiting

    def must_queue(self, header: wire.WriteHeader) -> bool:
        """Whether earlier puts are waiting, which this one may not overtake."""
        return bool(self._lines) and _line_of(header) in self._lines

    def queue(
        self, session: Session, id: int, timeout: float | None, applicant: PendingWrite
    ) -> None:
        partition, key = applicant.partition, _line_of(applicant.header)

        def withdraw() -> None:
            self._dismiss(key, applicant)
            applicant.give_up()

        explain = partial(self.explain, partition, applicant.header.nbytes)
        if key not in self._lines and self._is_kept_out(partition, applicant.header.nbytes):
            session.send(wire.Notice(f"a put is waiting: {explain()}"))
        if key not in self._lines:
            self._lines[key], self._awake[key] = OrderedDict(), None
            self.turned.add(partition.name)
        self._lines[key][applicant] = ParkedRequest(session, id, timeout, explain, withdraw)
        self.waiting[partition.name] += 1

    def notice(self, partition: str) -> None:
        """The partition has changed."""
        if self._asleep:
            self._wake((partition, None))
        if (it := self._ledger.partitions.get(partition)) and not it.schema.declared.tasks:
            self._undeclared.add(partition)
        else:
            self._undeclared.discard(partition)

    def advance(self) -> None:
        """Answer the waiting writes that can be answered."""
        if not self._lines:
            return
        usage = self._ledger.usage
        while key := self._asleep.first_to_fit(self.capacity - usage.held - usage.reserved):
            self._wake(key)
            self._serve(key)
        if self._asleep and self._is_hopeless(usage):
            self._awake = dict.fromkeys(self._asleep.wake_all()) | self._awake
        for key in list(self._awake):
            self._serve(key)

    def _serve(self, key: LineKey) -> None:
        while line := self._lines.get(key):
            applicant, wait = next(iter(line.items()))
            partition, header = applicant.partition, applicant.header
            try:
                if self._ledger.partitions.get(key[0]) is not partition:
                    raise NotFound(f"{partition} was deleted while this put waited")
                if not applicant.attempt():
                    short_of = self._short_of(partition, header.nbytes, times=1)
                    if short_of is self._ledger.usage and not (header.consumes or header.batch_id):
                        del self._awake[key]
                        self._asleep.add(key, header.nbytes)
                    return
                wait.end()
            except Error as error:
                applicant.give_up()
                wait.fail(error)
            self._dismiss(key, applicant)

    def _wake(self, key: LineKey) -> None:
        if self._asleep.wake(key):
            self._awake[key] = None

    def _dismiss(self, key: LineKey, applicant: PendingWrite) -> None:
        self._wake(key)
        del self._lines[key][applicant]
        self.waiting[key[0]] -= 1
        if not self._lines[key]:
            del self._lines[key], self._awake[key]
        if not self.waiting[key[0]]:
            del self.waiting[key[0]]
            self.turned.add(key[0])

    # Where the memory is, and whether it will come free

    def _short_of(self, partition: Partition, nbytes: int, times: int) -> Usage | None:
        """The budget, of the partition or of the queue, that these bytes would exceed."""
        own, shared = partition.usage, self._ledger.usage
        limit = partition.schema.declared.capacity
        if limit and own.held + own.reserved + nbytes > limit * times:
            return own
        return shared if shared.held + shared.reserved + nbytes > self.capacity * times else None

    def _is_kept_out(self, partition: Partition, nbytes: int) -> bool:
        """Whether rows that no ack will free are enough to keep these bytes waiting."""
        ledger = self._ledger
        own = self._short_of(partition, nbytes, times=1) is partition.usage
        names = [partition.name] if own else self._undeclared.union(ledger.dirty)
        holders = filter(None, map(ledger.partitions.get, names))
        kept = sum(it.usage.held for it in holders if _keeps_rows(it))
        return kept + nbytes > (self.capacity_of(partition) if own else self.capacity)

    def _sharing(self, partition: Partition, nbytes: int) -> list[Partition]:
        """The partitions whose rows stand in the way of these bytes."""
        if self._short_of(partition, nbytes, times=1) is partition.usage:
            return [partition]
        return [it for it in self._ledger.partitions.values() if it.usage.held]

    def _owing(self, partition: Partition) -> Iterator[TaskScheduler | None]:
        """The declared tasks that have rows left to settle."""
        for _, scheduler in self._consumers.declared(partition):
            if partition.table.rows > (scheduler.task.count(SETTLED) if scheduler else 0):
                yield scheduler

    def _is_stuck(self, partition: Partition, nbytes: int) -> bool:
        budget = self._short_of(partition, nbytes, times=1)
        if budget is partition.usage:
            return self._is_hopeless(budget, [partition])
        return budget is not None and self._is_hopeless(budget)

    def _is_hopeless(self, budget: Usage, holders: Iterable[Partition] | None = None) -> bool:
        """Whether tasks have yet to free rows of this budget, and none of them can go on."""
        ledger, owed = self._ledger, False
        # The consumers of a stirred partition have yet to see its latest rows.
        if budget.reserved or ledger.chores or ledger.dirty:
            return False
        if holders is None:
            last = filter(None, [ledger.partitions.get(self._holder)])
            holders = (it for it in chain(last, ledger.partitions.values()) if it.usage.held)
        for it in holders:
            if it.readers or it.groups.running or not self.is_starved(it):
                self._holder = it.name
                return False
            owed = owed or any(self._owing(it))
        return owed

    def _make_room(self, partition: Partition, nbytes: int) -> bool:
        schedulers = [
            scheduler for it in self._sharing(partition, nbytes) for scheduler in self._owing(it)
        ]
        return any(scheduler and scheduler.make_room() for scheduler in schedulers)

    def _drains(self, partition: Partition, blocked: set[wire.TaskKey]) -> bool:
        """Whether a task of this partition can go on, given that those `blocked` cannot."""
        for scheduler in self._owing(partition):
            if scheduler is None:
                return True
            key = scheduler.task.key
            if key not in blocked and scheduler.can_step:
                partitions = self._ledger.partitions
                ahead = [partitions.get(name) for name, source in self._lines if source == key]
                if all(it is None or self._drains(it, blocked | {key}) for it in ahead):
                    return True
        return False

    def explain(self, partition: Partition, nbytes: int) -> str:
        own = self._short_of(partition, nbytes, times=1) is partition.usage
        usage = partition.usage if own else self._ledger.usage
        capacity = self.capacity_of(partition) if own else self.capacity
        reasons = [
            f"no room for {show_size(nbytes)} in {partition}: {'it' if own else 'the queue'} holds "
            f"{show_size(usage.held + usage.reserved)} of a capacity of {show_size(capacity)}"
        ]
        if usage.reserved:
            reasons.append(f"{show_size(usage.reserved)} of that is for puts that are under way")
        holders = sorted(self._sharing(partition, nbytes), key=lambda it: -it.usage.held)
        for holder in holders[:4]:
            if reason := diagnosis.of_keeping(holder):
                reasons.append(reason)
            elif not holder.table.rows:
                reasons += [
                    f"{task} has unacked steps of rows that were cleared from {holder}: "
                    f"stream them, or call delete({holder.name!r})"
                    for task in holder.tasks.values()
                    if task.steps
                ]
            for name, scheduler in self._consumers.declared(holder):
                if reason := diagnosis.of_holder(
                    holder, name, scheduler.membership if scheduler else None
                ):
                    reasons.append(reason)
        return "; ".join(reasons)


def _line_of(header: wire.WriteHeader) -> LineKey:
    return header.partition, header.consumes.task if header.consumes else None


def _keeps_rows(partition: Partition) -> bool:
    return not partition.schema.declared.tasks and partition.table.rows > 0
