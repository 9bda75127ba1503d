"""When a write may take up memory.

    a put                waits at capacity
    a put that consumes  waits at capacity only while a task that it feeds can go on without it
    an update            never waits, and nor does a put into an entered group

The last two finish work that is under way, and may go up to twice the capacity. A wait that
nothing could end is refused as `Full`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tqasync import wire
from tqasync.controller import diagnosis
from tqasync.controller.books.blobs import Usage
from tqasync.controller.books.ledger import Ledger
from tqasync.controller.books.partition import Partition
from tqasync.controller.books.task import SETTLED
from tqasync.controller.dealing.consumers import Consumers
from tqasync.controller.dealing.dealer import Dealer
from tqasync.controller.sessions import Session, Wait
from tqasync.errors import Error, Full, NotFound
from tqasync.sizes import show_size

LineKey: TypeAlias = tuple[str, wire.TaskKey | None]
"""Puts wait in turn with those that go to the same partition and consume from the same task."""


@dataclass(slots=True, eq=False)
class Applicant:
    partition: Partition
    intent: wire.Intent
    attempt: Callable[[], bool]
    """Answers the request, or returns False while it must wait. It may raise an `Error`."""

    give_up: Callable[[], None]


class Admission:
    def __init__(self, ledger: Ledger, consumers: Consumers, capacity: int) -> None:
        self._ledger = ledger
        self._consumers = consumers
        self.capacity = capacity
        self._lines: dict[LineKey, dict[Applicant, Wait]] = {}

    def capacity_of(self, partition: Partition) -> int:
        return min(self.capacity, partition.schema.declared.capacity or self.capacity)

    def has_room(self, partition: Partition, intent: wire.Intent, *, adds_rows: bool) -> bool:
        """Whether the write may go now; False if it must wait. Raises `Full` if it never may."""
        nbytes, claim = intent.nbytes, intent.consumes
        if self._short_of(partition, nbytes, times=1) is None:
            return True
        under_way = claim is not None or not adds_rows
        capacity = self.capacity_of(partition)
        if nbytes > capacity * (2 if under_way else 1):
            raise Full(
                f"a write of {show_size(nbytes)} can never fit in {partition}, whose capacity is "
                f"{show_size(capacity)}: put fewer rows at a time, or raise `capacity`"
            )
        if not under_way:
            if _keeps_rows(partition):  # its consumers may clear them, once they have had them
                for dealer in self._consumers.dealers(partition.name):
                    dealer.make_room()
            if self._is_stuck(partition, nbytes) and not self._make_room(partition, nbytes):
                raise Full(
                    f"{self.explain(partition, nbytes)}. No task can form a step, so no room "
                    "will come: raise `capacity`, lower `batch_size`, or set `max_wait`"
                )
            return False
        if adds_rows and claim and self._drains(partition, {claim.task}):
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
        return all(dealer and dealer.is_starved for dealer in self._owing(partition))

    # Waiting

    def must_queue(self, intent: wire.Intent) -> bool:
        """Whether earlier puts are waiting, which this one may not overtake."""
        return bool(self._lines) and _line_of(intent) in self._lines

    def blocked(self) -> list[tuple[str, int]]:
        """The partition of each line, and its length."""
        return [(key[0], len(line)) for key, line in self._lines.items()]

    def queue(self, session: Session, id: int, timeout: float | None, applicant: Applicant) -> None:
        partition, key = applicant.partition, _line_of(applicant.intent)

        def withdraw() -> None:
            self._dismiss(key, applicant)
            applicant.give_up()

        explain = partial(self.explain, partition, applicant.intent.nbytes)
        if key not in self._lines and self._is_kept_out(partition, applicant.intent.nbytes):
            session.send(wire.Notice(f"a put is waiting: {explain()}"))
        self._lines.setdefault(key, {})[applicant] = Wait(session, id, timeout, explain, withdraw)

    def advance(self) -> None:
        """Answer the waiting writes that can be answered."""
        for key, line in list(self._lines.items()):
            while line:
                applicant, wait = next(iter(line.items()))
                try:
                    if self._ledger.partitions.get(key[0]) is not applicant.partition:
                        raise NotFound(f"{applicant.partition} was deleted while this put waited")
                    if not applicant.attempt():
                        break
                    wait.end()
                except Error as error:
                    applicant.give_up()
                    wait.fail(error)
                self._dismiss(key, applicant)

    def _dismiss(self, key: LineKey, applicant: Applicant) -> None:
        del self._lines[key][applicant]
        if not self._lines[key]:
            del self._lines[key]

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
        holders = self._sharing(partition, nbytes)
        kept = sum(it.usage.held for it in holders if _keeps_rows(it))
        own = holders == [partition]
        return kept + nbytes > (self.capacity_of(partition) if own else self.capacity)

    def _sharing(self, partition: Partition, nbytes: int) -> list[Partition]:
        """The partitions whose rows stand in the way of these bytes."""
        if self._short_of(partition, nbytes, times=1) is partition.usage:
            return [partition]
        return [it for it in self._ledger.partitions.values() if it.usage.held]

    def _owing(self, partition: Partition) -> Iterator[Dealer | None]:
        """The declared tasks that have rows left to settle."""
        for _, dealer in self._consumers.declared(partition):
            if partition.table.rows > (dealer.task.count(SETTLED) if dealer else 0):
                yield dealer

    def _is_stuck(self, partition: Partition, nbytes: int) -> bool:
        budget = self._short_of(partition, nbytes, times=1)
        if budget is None or budget.reserved:
            return False
        holders = self._sharing(partition, nbytes)
        if any(it.readers or it.groups.running for it in holders):
            return False
        owing = [dealer for it in holders for dealer in self._owing(it)]
        return bool(owing) and all(dealer and dealer.is_starved for dealer in owing)

    def _make_room(self, partition: Partition, nbytes: int) -> bool:
        dealers = [dealer for it in self._sharing(partition, nbytes) for dealer in self._owing(it)]
        return any(dealer and dealer.make_room() for dealer in dealers)

    def _drains(self, partition: Partition, blocked: set[wire.TaskKey]) -> bool:
        """Whether a task of this partition can go on, given that those `blocked` cannot."""
        for dealer in self._owing(partition):
            if dealer is None:
                return True
            key = dealer.task.key
            if key not in blocked and dealer.can_step:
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
            for name, dealer in self._consumers.declared(holder):
                if reason := diagnosis.of_holder(holder, name, dealer.roster if dealer else None):
                    reasons.append(reason)
        return "; ".join(reasons)


def _line_of(intent: wire.Intent) -> LineKey:
    return intent.partition, intent.consumes.task if intent.consumes else None


def _keeps_rows(partition: Partition) -> bool:
    return not partition.schema.declared.tasks and partition.table.rows > 0
