"""Applies backpressure by the controller's own memory, which small rows fill before the capacity.

    a put                              waits at the bound, while acks may free rows
    a put that waiting does not help   goes on to twice the bound
    work under way                     goes on to the ceiling, and is refused beyond it

Waiting does not help if no declared task can free rows, or once a put has waited for `warn_after`
seconds: its caller may be the very one to read those rows. At twice the bound a put waits again,
or is refused as `Full` if nothing could end its wait.

A partition that holds little may go a quarter of the bound further, so that another's backlog
stops no stage that would drain it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tqasync import _wire as wire
from tqasync._controller.scheduling import explain
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.state import Ledger, Partition
from tqasync._controller.state.bookkeeping import blobs_bytes, write_bytes
from tqasync._formatting import show_count
from tqasync._sizes import show_size
from tqasync.errors import Full

_ADVICE = "raise the queue's `capacity`, or put fewer and larger rows"
_ALLOWANCE = 1 << 16  # bytes of writes between two estimates, while there is room for them


@dataclass
class BookkeepingLimiter:
    """Decides whether the controller has memory for a write. `CapacityLimiter` parks the write."""

    _ledger: Ledger
    _schedulers: Schedulers
    _is_starved: Callable[[Partition], bool]
    _overdrawn: bool = False
    """A put has waited in vain, so none waits at the bound until half of it is free again."""

    _allowance: int = 0
    changed: set[str] = field(default_factory=set)
    """The partitions whose estimates are out of date, apart from the ledger's dirty ones."""

    @property
    def used(self) -> int:
        """The queue's bookkeeping. This brings each partition's estimate up to date."""
        ledger, rows = self._ledger, self._ledger.bookkeeping
        for partition in filter(None, map(ledger.partitions.get, self.changed.union(ledger.dirty))):
            partition.estimate_bookkeeping()
        self.changed.clear()
        blobs = len(ledger.blobs.names) - len(ledger.blobs.only_dropped)
        return rows.held + rows.reserved + blobs_bytes(blobs)

    def fits(self, nbytes: int) -> bool:
        """Whether these bytes are within the bound."""
        if nbytes <= self._allowance:
            self._allowance -= nbytes
            return True
        used, bound = self.used, self._ledger.bookkeeping.bound
        if self._overdrawn and 2 * used < bound:
            self._overdrawn = False
        self._allowance = 0 if self._overdrawn else min(bound - used - nbytes, _ALLOWANCE)
        return used + nbytes <= bound

    def admits_put(self, partition: Partition, nbytes: int, *, overdue: bool) -> bool:
        """Whether a put that passes the bound may go now. Raises `Full` if it never may."""
        bookkeeping = self._ledger.bookkeeping
        self._overdrawn |= overdue
        is_futile = self._is_settled and all(map(self._is_starved, self._holders()))
        limit = bookkeeping.bound * (2 if is_futile or self._overdrawn else 1)
        if 8 * (partition.bookkeeping.held + nbytes) <= bookkeeping.bound:
            limit += bookkeeping.bound // 4
        if self.used + nbytes <= limit:
            return True
        if is_futile and not self._may_be_cleared() and not self._make_room():
            raise Full(f"{self._explain(partition, nbytes)}. No room will come: {_ADVICE}")
        return False

    def check_size(self, header: wire.WriteHeader, *, under_way: bool) -> None:
        """Raise `Full` if a write could not fit in an empty queue."""
        bookkeeping, nbytes = self._ledger.bookkeeping, write_bytes(header)
        limit = bookkeeping.ceiling if under_way else 2 * bookkeeping.bound
        if nbytes > limit:
            size = f"{show_count(header.rows, 'row')} of {show_count(len(header.fields), 'field')}"
            what = f"a write of {size} to partition {header.partition!r}"
            raise Full(bookkeeping.too_large(what, nbytes, limit, "write fewer rows at a time"))

    def check_work_under_way(self, partition: Partition, nbytes: int) -> None:
        """Raise `Full` if a write that may not wait would pass the ceiling."""
        if self.used + nbytes > (ceiling := self._ledger.bookkeeping.ceiling):
            raise Full(
                f"{self._explain(partition, nbytes)}. Work under way may go up to "
                f"{show_size(ceiling)} and no further: {_ADVICE}"
            )

    def explain_wait(self, partition: Partition, nbytes: int) -> str:
        return f"{self._explain(partition, nbytes)}; to hold more, {_ADVICE}"

    def _explain(self, partition: Partition, nbytes: int) -> str:
        """Say why the controller has no memory for a write, and whose rows are in the way."""
        holders = sorted(self._holders(), key=lambda holder: -holder.bookkeeping.held)
        rows = show_count(sum(holder.table.rows for holder in holders), "row")
        reasons = [
            f"no room for {show_size(nbytes)} of bookkeeping in {partition}: the controller takes "
            f"{show_size(self.used)} for {rows}, and the queue's capacity gives it a bound of "
            f"{show_size(self._ledger.bookkeeping.bound)}"
        ]
        for holder in holders[:4]:
            reasons += filter(None, [explain.describe_kept_rows(holder)])
            reasons += explain.describe_holders(self._schedulers.declared(holder))
        return "; ".join(reasons)

    @property
    def awaits_consumers(self) -> bool:
        """Whether declared tasks could free rows, and none of them has a consumer."""
        holders = [holder for holder in self._holders() if not self._is_starved(holder)]
        every = (each for holder in holders for each in self._schedulers.in_partition(holder.name))
        return bool(holders) and not any(scheduler.members for scheduler in every)

    # Whether memory will come free

    def _holders(self) -> Iterator[Partition]:
        return (each for each in self._ledger.partitions.values() if each.table.rows)

    @property
    def _is_settled(self) -> bool:
        """Whether consumers have seen all rows, and no write or clear is under way."""
        ledger = self._ledger
        return not (ledger.dirty or ledger.pending_work or ledger.bookkeeping.reserved)

    def _may_be_cleared(self) -> bool:
        """Whether a group may yet feed a starved task, or a consumer at work may clear rows."""
        for holder in self._holders():
            schedulers = self._schedulers.in_partition(holder.name)
            if holder.groups.running or any(
                each.members and not each.is_starved for each in schedulers
            ):
                return True
        return False

    def _make_room(self) -> bool:
        """Have some sampler that holds out for more rows form a step."""
        every = (self._schedulers.in_partition(holder.name) for holder in list(self._holders()))
        return any(scheduler.make_room() for schedulers in every for scheduler in schedulers)
