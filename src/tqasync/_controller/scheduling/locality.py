"""Prefers a consumer on the rows' own host, where a task without lockstep has a choice.

Both rules apply only while units are attached. A consumer never waits for the sake of either.

    a step that several cohorts want   goes to the one whose host holds most of its data
    a sampler that `SupportsLocality`  learns which rows another consumer has on its own host
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod

from tqasync._controller.scheduling.membership import Cohort, Member
from tqasync._controller.state import Partition
from tqasync._controller.state.incremental_work import slices
from tqasync._wire import BLOB, SIZE, TaskConfig
from tqasync.protocols import Ids, unit_of


@dataclass(slots=True)
class TaskLocality:
    """Where one task's rows lie. This is the `Locality` that its sampler gets."""

    partition: Partition
    config: TaskConfig
    far_units: frozenset[str] = frozenset()

    def units_of(self, ids: Ids) -> list[str]:
        return [max(held, key=held.__getitem__, default="") for held in self._holdings(ids)]

    def serve(self, member: Member, members: Iterable[Member]) -> None:
        """Set the member for which the next step is selected."""
        others = {unit for other in members if not other.ended for unit in other.params.units}
        self.far_units = frozenset(others.difference(member.params.units))

    def nearest(self, ids: Ids, wanting: Iterable[Member]) -> Cohort:
        """The cohort to which these rows are closest; among equals, the first."""
        held: Counter[str] = sum(self._holdings(ids), Counter())
        return max(wanting, key=lambda each: sum(held[unit] for unit in each.params.units)).cohort

    def _holdings(self, ids: Ids) -> Iterator[Counter[str]]:
        """For each row, how many of the items that the task reads lie in each unit."""
        for part in slices(len(ids)):  # since every cell becomes a list
            yield from self._holdings_of_few(ids[part])

    def _holdings_of_few(self, ids: Ids) -> Iterator[Counter[str]]:
        partition = self.partition
        fields = partition.resolve(self.config.fields) or ()
        cells = partition.table.cells_at(partition.table.slots_of(ids), fields)
        units = {number: unit_of(name) for number, name in partition.blobs.named_in(cells).items()}
        widths = [abs(prod(partition.schema.fields[name].shape)) for name in fields]
        for row in cells.tolist():
            held: Counter[str] = Counter()
            for cell, width in zip(row, widths, strict=True):
                if cell[BLOB] in units:  # a row may lack a field that came under its prefix later
                    held[units[cell[BLOB]]] += cell[SIZE] * width
            yield held
