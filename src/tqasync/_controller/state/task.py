"""What the ledger remembers of one task: the state of each row, and its unfinished steps."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tqasync._controller.state.groups import GroupRecord
from tqasync._controller.state.members import MemberRecords
from tqasync._controller.state.progress import StepProgress
from tqasync._controller.state.table import Mask, Slots, Table
from tqasync._wire import Cells, ErrorInfo, RankId, RowMetadata, TaskConfig, TaskKey, Watermark
from tqasync.protocols import Ids

Positions: TypeAlias = NDArray[np.intp]

WAITING: Final = 0  # lacks a field, or the sampler has not been told of it
READY: Final = 1  # the sampler holds it
LEASED: Final = 2  # a step holds it
SETTLED: Final = 3  # done or dropped


@dataclass(slots=True, eq=False)
class Step:
    """Rows as they were when the step was formed. A position is an index into `ids`."""

    id: int
    cohort: str
    ids: Ids
    padding: list[int]
    shares: list[list[int]]
    fields: tuple[str, ...]
    cells: Cells
    row_metadata: RowMetadata
    groups: list[GroupRecord | None] | None
    kept: Mask | None
    totals: dict[str, int | float]
    fault: ErrorInfo | None
    mark: Watermark
    number: int | None = None
    position: Watermark = field(
        default_factory=Watermark
    )  # its mark, and those of all steps before it
    version: int = 0  # the partition's, when the step started
    acked: set[RankId] = field(default_factory=set)
    spent: set[int] = field(default_factory=set)
    open: Mask = field(init=False)
    """The positions whose rows this step has yet to finish or return. Padding is never open."""

    bounds: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.open = np.empty(len(self.ids), bool)
        self.open.fill(True)
        if self.padding:
            self.open[self.padding] = False
        self.bounds = [0, *accumulate(map(sum, self.shares))]

    @property
    def is_whole(self) -> bool:
        """Whether it could be delivered again: none of its rows was returned, dropped or spent."""
        return not self.spent and int(self.open.sum()) + len(self.padding) == len(self.ids)

    def leasing(self, positions: Positions) -> Positions:
        """Those of these positions that hold their row, and not just a draw of it."""
        return positions if self.kept is None else positions[~self.kept[positions]]

    def groups_at(self, positions: Iterable[int]) -> set[GroupRecord]:
        groups = self.groups
        return set(filter(None, (groups[position] for position in positions))) if groups else set()

    def rows_of(self, groups: set[GroupRecord]) -> set[int]:
        return {position for position, group in enumerate(self.groups or ()) if group in groups}

    def close(self, positions: list[int] | None) -> Positions:
        """Close these positions, or all, and return those that were open."""
        if positions is None:
            chosen = self.open.nonzero()[0]
        else:
            chosen = np.array(positions, np.intp)
            chosen = chosen[self.open[chosen]]
        self.open[chosen] = False
        return chosen


@dataclass(slots=True)
class StepCounter:
    """Step numbers in order, those of undone steps first."""

    next: int = 0
    undone: list[int] = field(default_factory=list)

    def take(self) -> int:
        if self.undone:
            return heapq.heappop(self.undone)
        self.next += 1
        return self.next - 1

    def give_back(self, number: int) -> None:
        heapq.heappush(self.undone, number)


@dataclass(slots=True)
class RowChanges:
    """What has happened to rows since the task's sampler was last told."""

    updated: list[Ids] = field(default_factory=list)
    retagged: list[Ids] = field(default_factory=list)
    returned: list[Ids] = field(default_factory=list)
    removed: list[Ids] = field(default_factory=list)
    cleared: list[Ids] = field(default_factory=list)
    regrouped: dict[GroupRecord, None] = field(default_factory=dict)


class Task:
    def __init__(self, key: TaskKey, config: TaskConfig, table: Table) -> None:
        self.key = key
        self.config = config
        self.table = table
        self.grouped = False
        self.tags: tuple[str, ...] = ()
        self.replays = False  # whether the sampler has drawn a row and kept it
        self.spared = 0  # of the partition's discarded rows, those that this task had first
        self.steps: dict[int, Step] = {}
        self.unstarted: dict[int, Step] = {}
        self.cohorts: dict[str, dict[int, Step]] = {}
        self.attendance = MemberRecords()
        self.done = 0
        self.acked = 0  # as `done`, with every draw of a row, and unmoved by a loaded state
        self.redelivered = 0  # rows that were yielded, and came back to be yielded again
        self.dropped: Counter[str] = Counter()
        self.dropped_earlier: Counter[str] = Counter()  # before it last started again
        self.progress: defaultdict[str, StepProgress] = defaultdict(StepProgress)
        self.goal: Watermark | None = None  # whose rows are still being passed over
        self.news: RowChanges | None = None  # collected only while a sampler listens
        self._counts = [0] * (SETTLED + 1)  # but for WAITING, which is the rest
        self.numbers: defaultdict[str, StepCounter] = defaultdict(StepCounter)

    def __str__(self) -> str:
        _, name, epoch = self.key
        return f"task {name!r}" + (f" (epoch {epoch})" if epoch else "")

    @property
    def states(self) -> NDArray[np.uint8]:
        return self.table.column((self.key, "state"), np.uint8)

    @property
    def bounces(self) -> NDArray[np.uint32]:
        """How often each row has come back. Kept only under `max_deliveries`."""
        return self.table.column((self.key, "bounces"), np.uint32)

    def count(self, state: int) -> int:
        """How many live rows are in this state."""
        if state == WAITING:
            return self.table.rows - sum(self._counts[READY:])
        return self._counts[state]

    def mark(self, slots: Slots, state: int) -> None:
        states = self.states
        self._tally(states[slots], -1)
        self._counts[state] += len(slots)
        states[slots] = state

    def recount(self) -> None:
        self._counts = [0] * len(self._counts)
        self._tally(self.states[self.table.live()], 1)

    def _tally(self, states: NDArray[np.uint8], sign: int) -> None:
        count = states.tobytes().count  # for a step's few rows, far quicker than `np.bincount`
        for state in (READY, LEASED, SETTLED):
            self._counts[state] += sign * count(state)

    def unready(self) -> None:
        """No sampler holds any row. The next one is told of them all."""
        if self._counts[READY]:
            slots = self.table.live()
            self.mark(slots[self.states[slots] == READY], WAITING)

    def forget(self, slots: Slots) -> None:
        """These rows are about to leave the table."""
        states, ready = self.states[slots], self._counts[READY]
        self._tally(states, -1)
        if self.news and self._counts[READY] < ready:
            self.news.removed.append(self.table.ids[slots[states == READY]])

    def forget_all(self) -> None:
        """All rows have left the table. `Pool.forget_all` tells the sampler."""
        self._counts = [0] * len(self._counts)

    def steps_in(self, cohort: str) -> list[Step]:
        return list(self.cohorts.get(cohort, {}).values())

    def add(self, step: Step) -> None:
        self.steps[step.id] = step
        if step.number is None:
            self.unstarted[step.id] = step
        self.cohorts.setdefault(step.cohort, {})[step.id] = step

    def start(self, step: Step, version: int) -> None:
        del self.unstarted[step.id]
        step.number, step.version = self._numbers_of(step).take(), version
        step.position = self.progress[self.count_of(step)].begin(step.id, step.mark)

    def retire(self, step: Step, *, frees_number: bool) -> None:
        del self.steps[step.id], self.cohorts[step.cohort][step.id]
        if not self.cohorts[step.cohort]:
            del self.cohorts[step.cohort]
        if step.number is None:
            del self.unstarted[step.id]
        elif frees_number:
            self._numbers_of(step).give_back(step.number)

    def recount_step(self, cohort: str, step: int) -> None:
        self.progress[cohort].finish(step)
        self.numbers[cohort].take()

    def start_again(self, goal: Watermark) -> None:
        self.done += self.dropped.total() - self.count(SETTLED)  # leaves the rows that are gone
        self.dropped_earlier += self.dropped
        self.dropped.clear()
        self.mark(self.table.live(), WAITING)
        self.table.columns.pop((self.key, "bounces"), None)
        self.progress = defaultdict(StepProgress, {"": StepProgress(goal, goal)})
        self.numbers = defaultdict(StepCounter, {"": StepCounter(goal.steps)})
        self.goal = goal if goal.rows else None

    def count_of(self, step: Step) -> str:
        """Competitors count together, so that a replacement goes on where the dead one stopped."""
        return step.cohort if self.config.ranked else ""

    def _numbers_of(self, step: Step) -> StepCounter:
        return self.numbers[self.count_of(step)]
