"""What the ledger remembers of how far a task has come, for saved states to be held against."""

import numpy as np
from msgspec import Struct, field

from tqasync._controller.state.table import Mask, Slots, Table
from tqasync._wire import Watermark
from tqasync.protocols import Ids
from tqasync.samplers._order import Order


class InFlightStep(Struct):
    """A step that was yielded, and is not done."""

    mark: Watermark = field(name="mark")
    returned: Ids | None = field(name="returned", default=None)
    """The rows that came back, once the step is undone."""


class StepProgress(Struct):
    """Of the steps that are numbered together: those of a lane, or of all competitors."""

    finished: Watermark = field(name="finished", default=Watermark())
    begun: Watermark = field(name="begun", default=Watermark())
    """Counts the unfinished steps too, but no undone one."""

    trail: dict[int, InFlightStep] = field(name="trail", default_factory=dict)
    """By step, in order. Undone steps stay until another begins, since a state may count them."""

    undone: bool = field(name="undone", default=False)

    def begin(self, step: int, mark: Watermark) -> Watermark:
        if self.undone:
            self.trail = {id: it for id, it in self.trail.items() if it.returned is None}
            self.undone = False
        self.trail[step] = InFlightStep(mark)
        self.begun += mark
        return self.begun

    def undo(self, step: int, returned: Ids) -> None:
        self.trail[step].returned, self.undone = returned, True
        standing = (it.mark for it in self.trail.values() if it.returned is None)
        self.begun = sum(standing, self.finished)

    def finish(self, step: int) -> InFlightStep:
        tread = self.trail.pop(step)
        self.finished += tread.mark
        if tread.returned is not None:
            self.begun += tread.mark
        return tread


def mark_of(table: Table, slots: Slots, order: Order | None) -> Watermark:
    """Sums up one step. Saved states hold the result, so it is part of their format."""
    places = table.places(slots)
    digest = int(places.dot(places ^ 0x5DEECE66D)) % 2**53
    if order is None:
        return Watermark(1, len(places), digest)
    keys = order.keys(places)
    cursor = keys.item(keys.argmax())  # `max` is written in Python
    return Watermark(1, len(places), digest, cursor, order.reach(places, table.placed))


def covered(table: Table, slots: Slots, order: Order, mark: Watermark) -> Mask:
    """The rows that come no later than a mark's last.

    They include all of its rows. If they are also as many, then they are exactly its rows.
    """
    places = table.places(slots)
    return np.asarray((places < mark.reach) & (order.keys(places) <= mark.cursor))
