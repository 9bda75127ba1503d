"""Applies backpressure: decides when a write may take up memory, and parks it until then.

    a put                waits at capacity
    a put that consumes  waits at capacity only while a task that it feeds can go on without it
    an update            never waits, and nor does a put into an entered group

The last two finish work that is under way, and may go up to twice the capacity. A wait that
nothing could end is refused as `Full`, and `overdrafts.py` ends one that only the caller's own next
step could. A write must pass `bookkeeping.py` as well.

A group that waits to reserve room *earmarks* it. Later puts and groups leave that room alone while
their own partitions have work to go on with, so that small ones cannot keep a large one out.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, takewhile
from typing import TypeAlias

from msgspec import Struct

from tqasync import _wire as wire
from tqasync._controller.scheduling import explain
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.scheduling.stages import FieldWait, ShortSteps, field_waits
from tqasync._controller.sessions import Action, Attempt, ParkedRequest, Session, WaitQueue
from tqasync._controller.state import Ledger, Partition
from tqasync._controller.state.blobs import Usage
from tqasync._controller.state.bookkeeping import write_bytes
from tqasync._controller.state.task import SETTLED
from tqasync._controller.writes.bookkeeping import BookkeepingLimiter
from tqasync._controller.writes.trimming import trim_dropped
from tqasync._schema import show_field
from tqasync._sizes import never_fits, show_size
from tqasync.errors import Error, Full, NotFound

ReserveOrWrite: TypeAlias = wire.Reserve | wire.Write
WaitKey: TypeAlias = tuple[str, wire.TaskKey | None]
"""Puts queue behind those that go to the same partition and consume from the same task."""


class RoomRequest(Struct, eq=False):
    """A put, or a group that is to be entered, which may have to wait for room."""

    session: Session
    partition: Partition
    header: wire.WriteHeader
    prompt: wire.LeaseRef | None = None  # that the group consumes
    is_reserve: bool = False
    may_overdraw: bool = False


class CapacityLimiter:
    """Keeps writes within the capacities of their partition and of the queue."""

    def __init__(self, ledger: Ledger, schedulers: Schedulers, capacity: int) -> None:
        self._ledger = ledger
        self._schedulers = schedulers
        self.capacity = capacity
        ledger.bookkeeping.resize(capacity)
        self._bookkeeping = BookkeepingLimiter(ledger, schedulers, self.is_starved)
        self._short_steps = ShortSteps()
        self._parked = WaitQueue[WaitKey](on_leave=self._note_left)
        self._awake: dict[WaitKey, None] = {}  # the keys that every `advance` tries
        self._asleep: OrderedDict[WaitKey, int] = OrderedDict()
        """The keys that only more room can help, with their bytes. Until then they cost nothing."""

        self._least_need = math.inf  # no key that is asleep needs less
        self._holder = ""  # the partition that last showed that room may yet come
        self._undeclared: set[str] = set()  # partitions with no tasks to free their rows
        self.waiting: Counter[str] = Counter()
        """The puts that wait, by partition."""

        self.short_of_bookkeeping: dict[str, int] = {}
        """The partitions whose next put has room but for its bookkeeping, with that estimate."""

        self.earmarks: dict[RoomRequest, None] = {}
        """The groups that would enter if there were room for their `reserve`, the oldest first."""

        self.changed: set[str] = set()
        """Partitions for which puts have begun or ceased to wait. The monitor empties this."""

    def resize(self, capacity: int) -> None:
        """Set the capacity, after the storage units have changed."""
        self.capacity = capacity
        self._ledger.bookkeeping.resize(capacity)
        self._awake |= dict.fromkeys(self._asleep)
        self._asleep.clear()

    def capacity_of(self, partition: Partition) -> int:
        return min(self.capacity, partition.schema.declared.capacity or self.capacity)

    def has_room(
        self,
        partition: Partition,
        header: wire.WriteHeader,
        *,
        adds_rows: bool,
        overdue: bool = False,
    ) -> bool:
        """Whether the write may go now; False if it must wait. Raises `Full` if it never may.

        `overdue` says that it has waited for long, in another queue than this limiter's.
        """
        if partition.rate_limits and adds_rows and self._is_rate_limited(partition):
            return False
        bookkeeping, nbytes, lease_ref = self._bookkeeping, write_bytes(header), header.consumes
        if bookkeeping.fits(nbytes):
            return self._has_capacity(partition, header, adds_rows)
        bookkeeping.check_size(header, under_way=lease_ref is not None or not adds_rows)
        if not self._has_capacity(partition, header, adds_rows):
            return False
        if adds_rows and (lease_ref is None or self._drains(partition, {lease_ref.task})):
            overdue = overdue or self._parked.is_overdue(_wait_key(header))
            return bookkeeping.admits_put(partition, nbytes, overdue=overdue)
        bookkeeping.check_work_under_way(partition, nbytes)
        return True

    def _is_rate_limited(self, partition: Partition) -> bool:
        """Whether a task holds back new rows, or may once it has seen the latest."""
        return partition.name in self._ledger.dirty or partition.held_back_by is not None

    def _has_capacity(
        self, partition: Partition, header: wire.WriteHeader, adds_rows: bool
    ) -> bool:
        nbytes, lease_ref = header.nbytes, header.consumes
        if not nbytes or self._short_of(partition, nbytes) is None:
            return True
        for scheduler in self._schedulers.in_partition(partition.name):
            scheduler.replay_buffer.unpin_evicted()
        if self._short_of(partition, nbytes) is None:
            return True
        under_way = lease_ref is not None or not adds_rows
        capacity = self.capacity_of(partition)
        if nbytes > capacity * (2 if under_way else 1):
            raise never_fits(partition.name, nbytes, capacity)
        if not under_way:
            if _keeps_rows(partition):  # its consumers may clear them, once they have had them
                for scheduler in self._schedulers.in_partition(partition.name):
                    scheduler.make_room()
            if self._is_stuck(partition, nbytes) and not self._make_room(partition, nbytes):
                raise Full(
                    f"{self.explain(partition, nbytes)}. No task can form a step, so no room "
                    f"will come: {self._advice_when_stuck(partition, header)}"
                )
            return False
        if adds_rows and lease_ref and self._drains(partition, {lease_ref.task}):
            return False
        if self._short_of(partition, nbytes, times=2) is not None:
            advice = "raise `capacity`"
            if wait := next(self._field_waits(partition, nbytes), None):
                advice = f"{wait}; lower the `batch_size` of the first, or {advice}"
            raise Full(
                f"{self.explain(partition, nbytes)}. Work under way may go up to twice the "
                f"capacity and no further: {advice}"
            )
        return True

    def _advice_when_stuck(self, partition: Partition, header: wire.WriteHeader) -> str:
        if header.batch_id and partition.table.rows:
            for scheduler in self._schedulers.in_partition(partition.name):
                for name in partition.unknown(scheduler.task.config.fields):
                    return (
                        f"if the source has {show_field(name)} only in later rows, let the feed's "
                        "transform add it as None to each batch that lacks it, or raise `capacity`"
                    )
        if wait := next(self._field_waits(partition, header.nbytes), None):
            return wait.advice
        return "raise `capacity`, lower `batch_size`, or set `max_wait`"

    def fits(self, partition: Partition, nbytes: int, times: int = 1) -> bool:
        return self._short_of(partition, nbytes, times) is None

    def shortfall(self, partition: Partition, nbytes: int) -> int:
        """By how much these bytes exceed the queue's capacity; 0 if they exceed the partition's."""
        return nbytes - self.room if self._short_of(partition, nbytes) is self._ledger.usage else 0

    @property
    def room(self) -> int:
        """The bytes that the queue has free. They are negative while it is over its capacity."""
        return self.capacity - self._ledger.usage.held - self._ledger.usage.reserved

    def is_earmarked(
        self, partition: Partition, header: wire.WriteHeader, group: RoomRequest | None = None
    ) -> bool:
        """Whether a put, or else this `group`, must leave its room to an earlier earmark."""
        if group is None and (header.consumes or self._parked.is_overdue(_wait_key(header))):
            return False
        own_loops = header.caller.streams if header.caller else ()
        is_at_work = any(
            each and each.members and not each.is_starved and each.task.key[:2] not in own_loops
            for each in self.unfinished_tasks(partition)
        )
        if not (is_at_work or (group and partition.groups.running)):
            return False
        for earlier in takewhile(lambda each: each is not group, self.earmarks):
            owner, wanted = earlier.partition, earlier.header.nbytes
            if owner is partition:
                is_needed = not self.fits(owner, wanted + header.nbytes)
            else:  # which cannot help with that partition's own capacity
                is_in_reach = self._short_of(owner, wanted) is not owner.usage
                is_needed = is_in_reach and wanted + header.nbytes > self.room
            if is_needed:
                return True
        return False

    def is_starved(self, partition: Partition) -> bool:
        """Whether every task that could free rows of this partition needs more rows first."""
        return all(each and each.is_starved for each in self.unfinished_tasks(partition))

    def trim_dropped(self) -> None:
        """Forget the dropped rows whose room writes have taken."""
        trim_dropped(self._ledger, self.capacity, lambda: self._bookkeeping.used)

    # Waiting

    @property
    def wait_keys(self) -> Iterable[WaitKey]:
        return self._parked.keys()

    def must_queue(self, header: wire.WriteHeader) -> bool:
        """Whether earlier puts are waiting, which this one may not overtake."""
        return bool(self._parked) and _wait_key(header) in self._parked

    def park(
        self, session: Session, request: ReserveOrWrite, attempt: Attempt, ended: Action
    ) -> ParkedRequest:
        """Park a write behind the earlier ones with its `WaitKey`, until `attempt` answers it.

        Nothing but room can help a plain put, so it is not tried while the queue is full.
        """
        ledger, header = self._ledger, request.header
        partition, key, nbytes = ledger.ensure(header.partition), _wait_key(header), header.nbytes
        is_plain = not (header.consumes or header.batch_id)

        def attempt_or_sleep() -> bool:
            if ledger.is_deleted(partition):
                raise NotFound(f"{partition} was deleted while this put waited")
            if attempt():
                return True
            self._note_cause(partition, header)
            if is_plain and self._short_of(partition, nbytes) is ledger.usage:
                self._awake.pop(key, None)
                self._asleep[key] = nbytes
                self._least_need = min(self._least_need, nbytes)
            return False

        why = partial(self.explain_write, partition, header)
        if key not in self._parked:
            if self._is_kept_out(partition, header):
                session.send(wire.Notice(f"a put is waiting: {why()}"))
            self._awake[key] = None
            self.changed.add(partition.name)
        give_up = partial(ledger.discard_write, request)
        if header.consumes:  # and so is not watched for an overdraft
            ended = self._schedulers.pause_lease(header.consumes)
        why = partial(session.with_hidden_cause, partition.name, why)
        self.waiting[partition.name] += 1
        return self._parked.park(
            key, session, request, attempt_or_sleep, why, give_up=give_up, ended=ended
        )

    def fail_waiting(self, error: Error) -> None:
        """Refuse every parked write."""
        for key in list(self._parked):
            self._parked.fail(key, error)

    def _note_cause(self, partition: Partition, header: wire.WriteHeader) -> None:
        """Note whether a write that must go on waiting does so for its bookkeeping."""
        name, causes = partition.name, self.short_of_bookkeeping
        is_cause = self._waits_for_bookkeeping(partition, header)
        if (causes.pop(name, None) is not None) != is_cause:
            self.changed.add(name)
        if is_cause:
            causes[name] = write_bytes(header)

    def note_change(self, partition: str) -> None:
        """Note that a partition has changed, so that its parked puts are tried again."""
        if self._asleep:
            self._wake((partition, None))
        changed = self._ledger.partitions.get(partition)
        if changed:
            self._bookkeeping.changed.add(partition)
        else:
            self._bookkeeping.changed.discard(partition)
        if changed and not changed.schema.declared.tasks:
            self._undeclared.add(partition)
        else:
            self._undeclared.discard(partition)

    def advance(self) -> None:
        """Answer the waiting writes that can be answered."""
        if not self._parked:
            return
        usage = self._ledger.usage
        while key := self._first_to_fit(self.room):
            self._wake(key)
            self._parked.serve(key)
        if self._asleep and self._is_deadlocked(usage):
            self._awake = dict.fromkeys(self._asleep) | self._awake
            self._asleep.clear()
        for key in list(self._awake):
            self._parked.serve(key)

    def _first_to_fit(self, room: int) -> WaitKey | None:
        """The first key that is asleep and needs no more than this room."""
        if room >= self._least_need:
            for key, nbytes in self._asleep.items():
                if nbytes <= room:
                    return key
            self._least_need = min(self._asleep.values(), default=math.inf)
        return None

    def _wake(self, key: WaitKey) -> None:
        if self._asleep.pop(key, None) is not None:
            self._awake[key] = None

    def _note_left(self, key: WaitKey) -> None:
        """Note that a write is parked no longer. The next one may need less room."""
        self._wake(key)
        self.waiting[key[0]] -= 1
        if key not in self._parked:
            del self._awake[key]
        if not self.waiting[key[0]]:
            del self.waiting[key[0]]
            self.short_of_bookkeeping.pop(key[0], None)
            self.changed.add(key[0])

    # Where the memory is, and whether it will come free

    def _short_of(self, partition: Partition, nbytes: int, times: int = 1) -> Usage | None:
        """The budget, of the partition or of the queue, that these bytes would exceed."""
        own, shared = partition.usage, self._ledger.usage
        limit = partition.schema.declared.capacity
        if limit and own.held + own.reserved + nbytes > limit * times:
            return own
        return shared if shared.held + shared.reserved + nbytes > self.capacity * times else None

    def _waits_for_bookkeeping(self, partition: Partition, header: wire.WriteHeader) -> bool:
        has_capacity = not header.nbytes or self.fits(partition, header.nbytes)
        return has_capacity and not self._bookkeeping.fits(write_bytes(header))

    def _is_kept_out(self, partition: Partition, header: wire.WriteHeader) -> bool:
        """Whether rows that no ack is about to free are enough to keep a write waiting."""
        if self._waits_for_bookkeeping(partition, header):
            return self._bookkeeping.awaits_consumers
        ledger, nbytes = self._ledger, header.nbytes
        own = self._short_of(partition, nbytes) is partition.usage
        names = [partition.name] if own else self._undeclared.union(ledger.dirty)
        holders = filter(None, map(ledger.partitions.get, names))
        kept = sum(holder.usage.held for holder in holders if _keeps_rows(holder))
        return kept + nbytes > (self.capacity_of(partition) if own else self.capacity)

    def _holders(self, partition: Partition, nbytes: int) -> list[Partition]:
        """The partitions whose rows stand in the way of these bytes."""
        if self._short_of(partition, nbytes) is partition.usage:
            return [partition]
        return [other for other in self._ledger.partitions.values() if other.usage.held]

    def unfinished_tasks(self, partition: Partition) -> Iterator[TaskScheduler | None]:
        """The declared tasks that have rows left to settle."""
        for _, scheduler in self._schedulers.declared(partition):
            if partition.table.rows > (scheduler.task.count(SETTLED) if scheduler else 0):
                yield scheduler

    def _is_stuck(self, partition: Partition, nbytes: int) -> bool:
        budget = self._short_of(partition, nbytes)
        if budget is partition.usage:
            awaits_trainer = any(task.held_prompts for task in partition.tasks.values())
            return not awaits_trainer and self._is_deadlocked(budget, [partition])
        return budget is not None and self._is_deadlocked(budget)

    def _is_deadlocked(self, budget: Usage, holders: Iterable[Partition] | None = None) -> bool:
        """Whether tasks have yet to free rows of this budget, and none of them can go on."""
        ledger, owed = self._ledger, False
        # The consumers of a dirty partition have yet to see its latest rows.
        if budget.reserved or ledger.pending_work or ledger.dirty:
            return False
        if holders is None:
            last = filter(None, [ledger.partitions.get(self._holder)])
            candidates = chain(last, ledger.partitions.values())
            holders = (holder for holder in candidates if holder.usage.held)
        for holder in holders:
            if holder.readers or holder.groups.running or not self.is_starved(holder):
                self._holder = holder.name
                return False
            owed = owed or any(self.unfinished_tasks(holder))
        return owed

    def _make_room(self, partition: Partition, nbytes: int) -> bool:
        holders = self._holders(partition, nbytes)
        schedulers = list(chain.from_iterable(map(self.unfinished_tasks, holders)))
        if any(scheduler and scheduler.make_room() for scheduler in schedulers):
            return True
        return self.form_short_step(partition, nbytes)

    def form_short_step(self, partition: Partition, nbytes: int) -> bool:
        """Give a short step to a stage whose rows are in the way. False if none takes one."""
        return self._short_steps.form(self._field_waits(partition, nbytes))

    def _field_waits(self, partition: Partition, nbytes: int) -> Iterator[FieldWait]:
        for holder in self._holders(partition, nbytes):
            yield from field_waits(self.unfinished_tasks(holder))

    def _drains(self, partition: Partition, blocked: set[wire.TaskKey]) -> bool:
        """Whether a task of this partition can take a step, given that those `blocked` cannot."""
        for scheduler in self.unfinished_tasks(partition):
            if scheduler is None:
                return True
            key = scheduler.task.key
            if key not in blocked and scheduler.can_step:
                partitions = self._ledger.partitions
                ahead = [partitions.get(name) for name, source in self._parked if source == key]
                if all(target is None or self._drains(target, blocked | {key}) for target in ahead):
                    return True
        return False

    def explain_write(self, partition: Partition, header: wire.WriteHeader) -> str:
        """Say why a write waits: for a rate limit, the capacity, or the bookkeeping."""
        if task := partition.held_back_by:
            return partition.rate_limits[task]
        if self._waits_for_bookkeeping(partition, header):
            return self._bookkeeping.explain_wait(partition, write_bytes(header))
        if self.earmarks and self.fits(partition, header.nbytes):
            first = next(iter(self.earmarks))
            reason = self.explain(first.partition, first.header.nbytes)
            return f"the room is kept for an earlier group's `reserve`, which has {reason}"
        return self.explain(partition, header.nbytes)

    def explain_earmark(self, partition: Partition) -> str:
        """Say why a group of a partition waits to reserve room. Empty if none does."""
        for each in self.earmarks:
            if each.partition is partition:
                return f"a group's `reserve` has {self.explain(partition, each.header.nbytes)}"
        return ""

    def explain_bookkeeping(self, partition: Partition) -> str:
        """Say why a partition's puts wait for bookkeeping. Empty if they do not."""
        nbytes = self.short_of_bookkeeping.get(partition.name)
        return "" if nbytes is None else self._bookkeeping.explain_wait(partition, nbytes)

    def explain(self, partition: Partition, nbytes: int) -> str:
        """Say why there is no room for these bytes, and whose rows are in the way."""
        own = self._short_of(partition, nbytes) is partition.usage
        usage = partition.usage if own else self._ledger.usage
        capacity = self.capacity_of(partition) if own else self.capacity
        reasons = [
            f"no room for {show_size(nbytes)} in {partition}: {'it' if own else 'the queue'} holds "
            f"{show_size(usage.held + usage.reserved)} of a capacity of {show_size(capacity)}"
        ]
        if for_groups := max(usage.unclaimed, 0):  # a put's claim may outlast its group
            reasons.append(f"{show_size(for_groups)} of that is the `reserve` of running groups")
        if for_puts := usage.reserved - for_groups:
            reasons.append(f"{show_size(for_puts)} of that is for puts that are under way")
        holders = sorted(self._holders(partition, nbytes), key=lambda holder: -holder.usage.held)
        for holder in holders[:4]:
            if reason := explain.describe_kept_rows(holder):
                reasons.append(reason)
            elif not holder.table.rows:
                reasons += [
                    f"{task} has unacked steps of rows that were cleared from {holder}: "
                    f"stream them, or call delete({holder.name!r})"
                    for task in holder.tasks.values()
                    if task.steps
                ]
            reasons += explain.describe_holders(self._schedulers.declared(holder))
        return "; ".join(reasons)


def _wait_key(header: wire.WriteHeader) -> WaitKey:
    return header.partition, header.consumes.task if header.consumes else None


def _keeps_rows(partition: Partition) -> bool:
    return not partition.schema.declared.tasks and partition.table.rows > 0
