"""Summarises a task's finished steps, so that a loaded state can be checked against them."""

import numpy as np
from msgspec import Struct, field

from tqasync._controller.state.table import Mask, Slots, Table
from tqasync._wire import RankId, Watermark
from tqasync.protocols import Ids, PlaceOrder


class InFlightStep(Struct):
    """A step that was yielded, and is not done."""

    mark: Watermark = field(name="mark")
    returned: Ids | None = field(name="returned", default=None)
    """The rows that came back, once the step is undone."""

    version: int = field(name="version", default=-1)
    """The partition's, when the step started."""

    stale: bool = field(name="stale", default=False)
    """It was undone as stale, and so has kept its number."""

    dropped: dict[str, int] = field(name="dropped", default_factory=dict)
    """How many of the rows that came back have been dropped since, by reason."""


class StepProgress(Struct):
    """The progress of steps that are numbered together: a cohort's, or all competitors'."""

    finished: Watermark = field(name="finished", default=Watermark())
    begun: Watermark = field(name="begun", default=Watermark())
    """Counts the unfinished steps too, but no undone one."""

    in_flight: dict[int, InFlightStep] = field(name="trail", default_factory=dict)
    """By step, in order. Undone steps stay until another begins, since a state may count them."""

    undone: bool = field(name="undone", default=False)

    def begin(self, step: int, mark: Watermark, version: int) -> Watermark:
        if self.undone:
            entries = self.in_flight.items()
            self.in_flight = {id: entry for id, entry in entries if entry.returned is None}
            self.undone = False
        self.in_flight[step] = InFlightStep(mark, version=version)
        self.begun += mark
        return self.begun

    def undo(self, step: int, returned: Ids) -> None:
        self.in_flight[step].returned, self.undone = returned, True
        standing = (entry.mark for entry in self.in_flight.values() if entry.returned is None)
        self.begun = sum(standing, self.finished)

    def note_dropped(self, ids: Ids, reason: str) -> None:
        """Count the dropped rows that came back from undone steps."""
        for entry in self.in_flight.values() if self.undone else ():
            if entry.returned is not None and (rows := int(np.isin(entry.returned, ids).sum())):
                entry.dropped[reason] = entry.dropped.get(reason, 0) + rows

    def finish(self, step: int) -> None:
        """Count a step as finished, even one that was undone."""
        entry = self.in_flight.pop(step)
        self.finished += entry.mark
        if entry.returned is not None:
            self.begun += entry.mark


class ResumeVote(Struct, frozen=True):
    """One rank's load of a state."""

    session: str = field(name="session")
    process: str = field(name="process")
    departed: frozenset[RankId] = field(name="departed")  # the cohort's, at the time


class ResumeVotes(Struct):
    """The saved position from which a cohort is starting, and the ranks that have loaded it."""

    mark: Watermark = field(name="mark")
    by_rank_id: dict[RankId, ResumeVote] = field(name="by_rank_id", default_factory=dict)


def mark_of(table: Table, slots: Slots, order: PlaceOrder | None) -> Watermark:
    """The watermark of one step. Saved states hold the result, so it is part of their format."""
    places = table.places(slots)
    digest = int(places.dot(places ^ 0x5DEECE66D)) % 2**53
    if order is None:
        return Watermark(1, len(places), digest)
    keys = order.keys(places)
    cursor = keys.item(keys.argmax())  # `max` is written in Python
    return Watermark(1, len(places), digest, cursor, order.reach(places, table.placed))


def covered(table: Table, slots: Slots, order: PlaceOrder, mark: Watermark) -> Mask:
    """The rows that come no later than a watermark's last.

    They include all of its rows. If they are also as many, then they are exactly its rows.
    """
    places = table.places(slots)
    return np.asarray((places < mark.reach) & (order.keys(places) <= mark.cursor))
