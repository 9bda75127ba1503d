"""Archives a task's old epochs, so that they cost no time and a bounded amount of memory.

    active     a `Task`, with a column in the table and a scheduler
    archived   a small record, from which a consumer or a loaded state reopens the epoch as it was
    forgotten  only its number, and its part of the task's totals. While all such epochs have had
               the same rows, one record reopens any of them.

Snapshots store these structs.
"""

from bisect import bisect_right
from typing import Any, Self

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace
from numpy.typing import NDArray

from tqasync import _wire as wire
from tqasync._controller.state.progress import StepProgress
from tqasync._controller.state.table import Mask, Table
from tqasync._controller.state.task import SETTLED, Task
from tqasync._controller.state.task_counters import load_counters, save_counters
from tqasync.protocols import Ids

MAX_ARCHIVED = 1024
"""Epochs of one task."""

_MAX_RUN_BYTES = 16 << 20  # of one task's archived epochs. Only partly read shuffles take many.


class IdRuns(Struct, frozen=True):
    """A set of a table's rows, as runs of ids that are alternately in it and not."""

    start: int = field(name="start")
    lengths: NDArray[Any] = field(name="lengths")

    @classmethod
    def of(cls, ids: Ids, chosen: Mask) -> Self:
        """The chosen ones of these ascending ids. Other ids below the last may be in it or not."""
        flips = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
        bounds = np.append(ids, ids[-1:] + 1)[flips]
        lengths = np.diff(bounds)
        dtype = np.min_scalar_type(lengths.max(initial=0))
        return cls(int(bounds[0]) if len(bounds) else 0, lengths.astype(dtype))

    @property
    def stop(self) -> int:
        """An id above all that are in the set."""
        return self.start + int(self.lengths.sum(dtype=np.int64))

    def contains(self, ids: Ids) -> Mask:
        ends = self.start + self.lengths.cumsum(dtype=np.int64)
        runs = ends.searchsorted(ids, "right")
        return np.asarray((ids >= self.start) & (runs < len(ends)) & (runs % 2 == 0))


class ArchivedEpoch(Struct, frozen=True):
    """What an epoch with no member and no step needs in order to go on."""

    config: wire.TaskConfig = field(name="config")
    grouped: bool = field(name="grouped")
    tags: tuple[str, ...] = field(name="tags")
    replays: bool = field(name="replays")
    spared: int = field(name="spared")
    done: int = field(name="done")
    acked: int = field(name="acked")
    redelivered: int = field(name="redelivered")
    dropped: dict[str, int] = field(name="dropped")
    dropped_earlier: dict[str, int] = field(name="dropped_earlier")
    numbers: dict[str, tuple[int, list[int]]] = field(name="numbers")
    progress: dict[str, StepProgress] = field(name="progress")
    goal: wire.Watermark | None = field(name="goal")
    warning: str = field(name="warning")
    settled: IdRuns = field(name="settled")
    failures: dict[int, int] = field(name="failures")  # by id, of the rows that are not settled

    @classmethod
    def of(cls, task: Task, warning: str) -> Self:
        table, slots = task.table, task.table.live()
        settled = task.states[slots] == SETTLED
        failed = slots[~settled & (task.failures[slots] > 0)]
        failures = zip(table.ids[failed].tolist(), task.failures[failed].tolist(), strict=True)
        return cls(
            **save_counters(task),
            warning=warning,
            settled=IdRuns.of(table.ids[slots], settled),
            failures=dict(failures),
        )

    @property
    def has_begun(self) -> bool:
        """Whether a step of it was yielded, or a loaded state counts one."""
        return any(each.finished.steps or each.in_flight for each in self.progress.values())

    def merged(self, other: "ArchivedEpoch") -> "ArchivedEpoch | None":
        """One record for two epochs that have had the same rows in as many steps, or else None.

        It has no part in the task's totals.
        """
        if self._position() != other._position():
            return None
        # Shuffled epochs end at different keys, of which the highest covers the rows of both.
        latest = max(self, other, key=lambda epoch: _cursor(epoch.progress))
        return replace(latest, acked=0, redelivered=0, dropped_earlier={}, warning="")

    def _position(self) -> object:
        """What decides the rows that the epoch gives from here on, and their steps' numbers."""
        marks = {
            cohort: (replace(each.finished, cursor=0), list(each.in_flight))
            for cohort, each in self.progress.items()
        }
        rows = self.settled.start, self.settled.lengths.tolist(), self.failures
        return marks, rows, self.numbers, self.done, self.dropped, self.goal

    def counters(self, key: wire.TaskKey, table: Table) -> Task:
        """A copy of the epoch as a task, but without its rows' states."""
        task = load_counters(key, table, self)
        task.warning = self.warning
        return task

    def task(self, key: wire.TaskKey, table: Table) -> Task:
        """A copy of the epoch as a task, with new columns in the table."""
        task, slots = self.counters(key, table), table.live()
        task.set_state(slots[self.settled.contains(table.ids[slots])], SETTLED)
        if self.failures:
            slots, found = table.search(np.array(list(self.failures), np.int64))
            task.failures[slots[found]] = np.array(list(self.failures.values()))[found]
        return task


def _cursor(progress: dict[str, StepProgress]) -> float:
    return max((each.finished.cursor for each in progress.values()), default=0)


class EpochArchive(Struct):
    """The epochs of one task that are no longer active, and the sums of their counters."""

    epochs: dict[int, ArchivedEpoch] = field(name="epochs", default_factory=dict)
    """The archived ones, in the order in which they were archived."""

    forgotten: list[int] = field(name="forgotten", default_factory=list)
    """The start and the stop of each range of forgotten epochs, in ascending order."""

    forgotten_rows: int = field(name="forgotten_rows", default=0)
    """An id above those of all rows that a forgotten epoch has settled."""

    acked: int = field(name="acked", default=0)
    redelivered: int = field(name="redelivered", default=0)
    dropped: dict[str, int] = field(name="dropped", default_factory=dict)
    spared: int = field(name="spared", default=0)  # the most of any one epoch
    common: ArchivedEpoch | None = field(name="common", default=None)
    """The record of every forgotten epoch, unless they differ."""

    @property
    def has_had_rows(self) -> bool:
        """Whether some epoch counts rows as done, as far as is known."""
        return bool(self.forgotten) or any(epoch.done for epoch in self.epochs.values())

    def get(self, number: int) -> ArchivedEpoch | None:
        """The record from which an epoch can be reopened, if there is one."""
        return self.epochs.get(number) or (self.common if self.is_forgotten(number) else None)

    def is_forgotten(self, epoch: int) -> bool:
        return bisect_right(self.forgotten, epoch) % 2 == 1

    def has_forgotten_since(self, epoch: int) -> bool:
        """Whether this epoch or a later one is forgotten."""
        return bool(self.forgotten) and self.forgotten[-1] > epoch

    def add(self, number: int, epoch: ArchivedEpoch) -> None:
        """Archive an epoch, and forget the oldest ones beyond the limits."""
        self.epochs[number] = epoch
        self._count(epoch, 1)
        self.spared = max(self.spared, epoch.spared)
        excess = 0
        if epoch.settled.lengths.nbytes > _MAX_RUN_BYTES // MAX_ARCHIVED:
            excess = sum(each.settled.lengths.nbytes for each in self.epochs.values())
            excess -= _MAX_RUN_BYTES
        while len(self.epochs) > MAX_ARCHIVED or (excess > 0 and len(self.epochs) > 1):
            excess -= self._forget(next(iter(self.epochs))).settled.lengths.nbytes

    def take(self, number: int) -> ArchivedEpoch:
        """Remove an epoch that becomes active again, with its part of the sums."""
        epoch = self.get(number)
        assert epoch is not None
        if self.epochs.pop(number, None) is None:
            self._toggle_forgotten(number)
        self._count(epoch, -1)
        return epoch

    def reset(self, numbers: list[int], forgotten_since: int) -> None:
        """Count these epochs, and the forgotten ones from a number on, as never begun."""
        for number in numbers:
            del self.epochs[number]
        del self.forgotten[bisect_right(self.forgotten, forgotten_since - 1) :]
        if len(self.forgotten) % 2:
            self.forgotten.append(forgotten_since)

    def _forget(self, number: int) -> ArchivedEpoch:
        epoch = self.epochs.pop(number)
        self.forgotten_rows = max(self.forgotten_rows, epoch.settled.stop)
        # One that has had no row, as after a rewind, is as good as never begun.
        if (epoch.done or epoch.dropped or epoch.has_begun) and not self.is_forgotten(number):
            common = self.common if self.forgotten else epoch
            self.common = common and common.merged(epoch)
            self._toggle_forgotten(number)
        return epoch

    def _toggle_forgotten(self, number: int) -> None:
        at = bisect_right(self.forgotten, number)
        near = slice(max(at - 1, 0), at + 1)  # a bound that it shares joins two ranges
        self.forgotten[near] = sorted({*self.forgotten[near]} ^ {number, number + 1})

    def _count(self, epoch: ArchivedEpoch, sign: int) -> None:
        self.acked += sign * epoch.acked
        self.redelivered += sign * epoch.redelivered
        for reason, rows in (*epoch.dropped.items(), *epoch.dropped_earlier.items()):
            self.dropped[reason] = self.dropped.get(reason, 0) + sign * rows
