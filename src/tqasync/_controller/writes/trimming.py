"""Forgets the oldest dropped rows once writes have taken their room.

Writes are admitted as if no dropped row were kept, so this runs after them, and before their
answers go out. The partition whose dropped rows take the most gives way first. A group's `reserve`
takes no room from them until a put claims it.
"""

from collections.abc import Callable

from tqasync._controller.state import Ledger, Partition, facts
from tqasync._controller.state.blobs import Usage
from tqasync._controller.state.bookkeeping import blobs_bytes


def trim_dropped(ledger: Ledger, capacity: int, bookkeeping_used: Callable[[], int]) -> None:
    """Bring dropped rows within every capacity, and within the bound on bookkeeping."""
    keeping = list(ledger.keeping_dropped.values())

    def forget(partition: Partition, ids: list[int]) -> None:
        if ids:
            ledger.apply(facts.DroppedRowsForgotten(partition.name, ids))
            partition.dropped.trimmed += len(ids)

    def largest_first(size: Callable[[Partition], int]) -> list[Partition]:
        return sorted(keeping, key=size, reverse=True)

    def bookkeeping_excess() -> int:
        dropped = ledger.bookkeeping.dropped + blobs_bytes(len(ledger.blobs.only_dropped))
        return min(max(bookkeeping_used() + dropped - ledger.bookkeeping.bound, 0), dropped)

    def is_over_a_limit() -> bool:
        limits = ((each.usage, each.schema.declared.capacity) for each in keeping)
        is_over = any(limit and _excess(usage, limit) for usage, limit in limits)
        return bool(is_over or _excess(ledger.usage, capacity) or bookkeeping_excess())

    if not is_over_a_limit():
        return
    while ledger.pending_work and is_over_a_limit():
        ledger.pending_work.run_slice()  # rows that were cleared give way before any that are kept
    for partition in keeping:
        limit = partition.schema.declared.capacity
        if limit and (excess := _excess(partition.usage, limit)):
            forget(partition, partition.dropped.oldest_taking(excess))
    if _excess(ledger.usage, capacity):
        for partition in largest_first(lambda each: each.usage.dropped):
            forget(partition, partition.dropped.oldest_taking(_excess(ledger.usage, capacity)))
    if bookkeeping_excess():
        for partition in largest_first(lambda each: each.bookkeeping.dropped):
            forget(partition, partition.dropped.oldest_taking_bookkeeping(bookkeeping_excess()))


def forget_lost(ledger: Ledger) -> None:
    """Forget the dropped rows whose unit is gone, so that they fail no checkpoint."""
    lost = ledger.blobs.lost() if ledger.keeping_dropped else []
    for partition in ledger.keeping_dropped.values() if lost else ():
        if ids := partition.dropped.using(lost):
            ledger.apply(facts.DroppedRowsForgotten(partition.name, ids))


def _excess(usage: Usage, limit: int) -> int:
    """How many bytes of dropped rows lie beyond a limit."""
    return min(max(usage.stored + usage.reserved - usage.unclaimed - limit, 0), usage.dropped)
