"""Prefers a consumer on the rows' own host, where a task without lockstep has a choice.

Both rules apply only while units are attached. A consumer never waits for the sake of either.

    a step that several cohorts want   goes to the one whose host holds most of its data
    the fifo order                     skips rows that another consumer has on its own host
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from math import prod
from operator import itemgetter

from tqasync._controller.scheduling.members import Cohort, Member
from tqasync._controller.state.partition import Partition
from tqasync._wire import BLOB, SIZE, TaskConfig, unit_of
from tqasync.protocols import Ids, Request, Rows, SamplerFactory, Selection
from tqasync.samplers.fifo import Fifo


def nearest(
    partition: Partition, config: TaskConfig, ids: Ids, wanting: Iterable[Member]
) -> Cohort:
    """The cohort to which these rows are closest; among equals, the first."""
    held: Counter[str] = sum(_holdings(partition, config, ids), Counter())
    return max(wanting, key=lambda member: sum(held[unit] for unit in member.params.units)).cohort


def adapted(factory: SamplerFactory, partition: Partition, config: TaskConfig) -> SamplerFactory:
    """`FifoByHost` in place of `Fifo` where locality applies, or else the factory itself."""
    applies = factory is Fifo and partition.blobs.has_units and not config.lockstep
    return partial(FifoByHost, partition, config) if applies else factory


def _holdings(partition: Partition, config: TaskConfig, ids: Ids) -> Iterator[Counter[str]]:
    """For each row, how many of the items that the task reads lie in each unit."""
    fields = partition.resolve(config.fields) or ()
    cells = partition.table.cells_at(partition.table.slots_of(ids), fields)
    units = {number: unit_of(name) for number, name in partition.blobs.named_in(cells).items()}
    widths = [abs(prod(partition.schema.fields[name].shape)) for name in fields]
    for row in cells.tolist():
        held: Counter[str] = Counter()
        for cell, width in zip(row, widths, strict=True):
            if cell[BLOB] in units:  # a row may lack a field that came under its prefix later
                held[units[cell[BLOB]]] += cell[SIZE] * width
        yield held


class FifoByHost:
    """`sampler="fifo"` with a queue per unit. Rows of a host with no consumer wait for none."""

    def __init__(self, partition: Partition, config: TaskConfig) -> None:
        self._holdings = partial(_holdings, partition, config)
        self._queues: dict[str, OrderedDict[int, int]] = {}  # unit -> id -> index in the order
        self._unit_of: dict[int, str] = {}
        self._first = self._last = 0
        self._units_of_others: set[str] = set()

    def serve(self, member: Member, members: Iterable[Member]) -> None:
        """Set the member for which the next step is selected."""
        others = {unit for other in members if not other.ended for unit in other.params.units}
        self._units_of_others = others.difference(member.params.units)

    def add(self, rows: Rows) -> None:
        pairs = list(zip(rows.ids.tolist(), self._holdings(rows.ids), strict=True))
        for id, held in reversed(pairs) if rows.returned else pairs:
            unit = self._unit_of[id] = max(held, key=held.__getitem__, default="")
            queue = self._queues.setdefault(unit, OrderedDict())
            if rows.returned:
                queue[id] = self._first = self._first - 1
                queue.move_to_end(id, last=False)
            else:
                queue[id] = self._last = self._last + 1

    def retag(self, rows: Rows) -> None:
        pass

    def remove(self, ids: Ids) -> None:
        self._remove(ids.tolist())

    def select(self, request: Request) -> Selection | None:
        if not request.is_met_by(len(self._unit_of)):
            return None
        far = self._queues.keys() & self._units_of_others
        order = chain(self._oldest_first(self._queues.keys() - far), self._oldest_first(far))
        ids = [id for id, _ in islice(order, request.size)]
        self._remove(ids)
        return Selection(ids)

    def _oldest_first(self, units: Iterable[str]) -> Iterable[tuple[int, int]]:
        return heapq.merge(*(self._queues[unit].items() for unit in units), key=itemgetter(1))

    def _remove(self, ids: list[int]) -> None:
        for id in ids:
            if (unit := self._unit_of.pop(id, None)) is not None:
                del self._queues[unit][id]
