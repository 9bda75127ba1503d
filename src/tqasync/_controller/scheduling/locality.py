"""Without lockstep, rows go to a consumer on their own host where there is a choice.

Both rules apply only while units are attached. A consumer never waits for the sake of either.

    a step that several lanes want   goes to the one whose host holds most of its data
    the fifo order                   skips rows that another consumer has on its own host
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
    """The lane to which these rows are closest; among equals, the first."""
    held: Counter[str] = sum(_holdings(partition, config, ids), Counter())
    return max(wanting, key=lambda it: sum(held[unit] for unit in it.params.units)).cohort


def adapted(factory: SamplerFactory, partition: Partition, config: TaskConfig) -> SamplerFactory:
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
    """`sampler="fifo"` with a line for each unit. Rows of a host with no consumer wait for none."""

    def __init__(self, partition: Partition, config: TaskConfig) -> None:
        self._holdings = partial(_holdings, partition, config)
        self._lines: dict[str, OrderedDict[int, int]] = {}  # unit -> id -> place in the order
        self._unit_of: dict[int, str] = {}
        self._first = self._last = 0
        self._spoken_for: set[str] = set()

    def serve(self, member: Member, members: Iterable[Member]) -> None:
        """The next step is for this member."""
        others = {unit for it in members if not it.ended for unit in it.params.units}
        self._spoken_for = others.difference(member.params.units)

    def add(self, rows: Rows) -> None:
        pairs = list(zip(rows.ids.tolist(), self._holdings(rows.ids), strict=True))
        for id, held in reversed(pairs) if rows.returned else pairs:
            unit = self._unit_of[id] = max(held, key=held.__getitem__, default="")
            line = self._lines.setdefault(unit, OrderedDict())
            if rows.returned:
                line[id] = self._first = self._first - 1
                line.move_to_end(id, last=False)
            else:
                line[id] = self._last = self._last + 1

    def retag(self, rows: Rows) -> None:
        pass

    def remove(self, ids: Ids) -> None:
        self._strike(ids.tolist())

    def select(self, request: Request) -> Selection | None:
        if not request.is_met_by(len(self._unit_of)):
            return None
        far = self._lines.keys() & self._spoken_for
        order = chain(self._oldest_first(self._lines.keys() - far), self._oldest_first(far))
        ids = [id for id, _ in islice(order, request.size)]
        self._strike(ids)
        return Selection(ids)

    def _oldest_first(self, units: Iterable[str]) -> Iterable[tuple[int, int]]:
        return heapq.merge(*(self._lines[unit].items() for unit in units), key=itemgetter(1))

    def _strike(self, ids: list[int]) -> None:
        for id in ids:
            if (unit := self._unit_of.pop(id, None)) is not None:
                del self._lines[unit][id]
