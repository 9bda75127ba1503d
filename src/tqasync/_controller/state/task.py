"""The ledger's record of one task: its rows' states, unfinished steps, members and leases."""

import heapq
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, count
from typing import Final, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tqasync import _wire as wire
from tqasync._controller.state.bookkeeping import mini_steps_bytes, read_bytes
from tqasync._controller.state.groups import GroupRecord, HeldPrompt
from tqasync._controller.state.progress import ResumeVotes, StepProgress
from tqasync._controller.state.table import Mask, Slots, Table
from tqasync.protocols import Ids

Positions: TypeAlias = NDArray[np.intp]

WAITING: Final = 0  # lacks a field, or the sampler has not been told of it
READY: Final = 1  # the sampler holds it
LEASED: Final = 2  # a step holds it, or it is a held prompt
SETTLED: Final = 3  # done or dropped


@dataclass(slots=True, eq=False)
class Step:
    """A step's rows, as they were when it was formed. A position is an index into `ids`."""

    id: int
    cohort: str
    ids: Ids
    padding: list[int]
    shares: list[list[int]]
    fields: tuple[str, ...]
    cells: wire.Cells
    row_metadata: wire.RowMetadata
    groups: list[GroupRecord | None] | None
    kept: Mask | None
    totals: dict[str, int | float]
    fault: wire.ErrorInfo | None
    mark: wire.Watermark
    number: int | None = None
    position: wire.Watermark = field(default_factory=wire.Watermark)
    """The step's watermark, plus those of all steps before it."""
    version: int = 0  # the partition's, when the step started
    acked: set[wire.RankId] = field(default_factory=set)
    consumed: set[int] = field(default_factory=set)
    generation: int = 0  # the schema's when the step was formed, so that all ranks get its types
    mini_steps: list[list[wire.MiniStep]] | None = None
    """Those of each share, if the task has any. `shares` then has every share in one piece."""

    open: Mask = field(init=False)
    """The positions whose rows this step has yet to finish or return. Padding is never open."""

    bounds: list[int] = field(init=False)
    bookkeeping: int = field(init=False)

    def __post_init__(self) -> None:
        self.open = np.empty(len(self.ids), bool)
        self.open.fill(True)
        if self.padding:
            self.open[self.padding] = False
        self.bounds = [0, *accumulate(map(sum, self.shares))]
        self.bookkeeping = read_bytes(len(self.ids), len(self.fields))
        if self.kept is not None:  # the capacity counts a row's tags once, and an offer each draw's
            self.bookkeeping += wire.metadata_bytes(self.row_metadata.tags or ())
        if self.mini_steps:
            batches = [
                rows for own in self.mini_steps for each in own for rows in each.micro_batches
            ]
            self.bookkeeping += mini_steps_bytes(sum(map(len, batches)), len(batches))

    @property
    def is_whole(self) -> bool:
        """Whether the step could be delivered again: no row was returned, dropped or consumed."""
        return not self.consumed and int(self.open.sum()) + len(self.padding) == len(self.ids)

    def repacked(
        self,
        order: list[int],
        padding: list[int],
        shares: list[list[int]],
        mini_steps: list[list[wire.MiniStep]] | None,
    ) -> Self:
        """A copy of a whole step, with the rows at these positions split into other shares."""
        return replace(
            self,
            ids=self.ids[order],
            padding=padding,
            shares=shares,
            mini_steps=mini_steps,
            cells=self.cells[order],
            row_metadata=self.row_metadata.take(order),
            groups=self.groups and [self.groups[position] for position in order],
            kept=None if self.kept is None else self.kept[order],
        )

    def padding_in(self, positions: range) -> list[int]:
        padding = self.padding
        return padding[bisect_left(padding, positions.start) : bisect_left(padding, positions.stop)]

    def leasing(self, positions: Positions) -> Positions:
        """Those of these positions that hold their row, and not just a draw of it."""
        return positions if self.kept is None else positions[~self.kept[positions]]

    def groups_at(self, positions: Iterable[int]) -> set[GroupRecord]:
        groups = self.groups
        return set(filter(None, (groups[position] for position in positions))) if groups else set()

    def rows_of(self, groups: set[GroupRecord]) -> set[int]:
        """The positions of these groups' rows."""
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
    """Gives out step numbers in order, reusing those of undone steps first."""

    next: int = 0
    undone: list[int] = field(default_factory=list)

    def upcoming(self) -> Iterator[int]:
        """The numbers that it will give out, in order."""
        return chain(sorted(self.undone), count(self.next))

    def take(self, reserved: int = 0) -> int:
        """Give out the first number that comes after so many."""
        if reserved:
            *passed, number = [self.take() for _ in range(reserved + 1)]
            self.undone = sorted(self.undone + passed)
            return number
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
    withdrawn: list[Ids] = field(default_factory=list)  # removed while a step held them
    regrouped: dict[GroupRecord, None] = field(default_factory=dict)


class Task:
    """One epoch of one task: the state of each row, the unfinished steps, and the counters.

    A row goes from WAITING to READY, LEASED and SETTLED. A returned row is WAITING again.
    """

    def __init__(self, key: wire.TaskKey, config: wire.TaskConfig, table: Table) -> None:
        self.key = key
        self.config = config
        self.table = table
        self.grouped = False
        self.tags: tuple[str, ...] = ()
        self.replays = False  # whether the sampler has drawn a row and kept it
        self.spared = 0  # of the partition's discarded rows, those that this task had first
        self.steps: dict[int, Step] = {}
        self.unstarted: dict[int, Step] = {}
        self.held_prompts: dict[int, HeldPrompt] = {}  # by row. Their groups' records store them.
        self.step_bytes = 0  # the bookkeeping of its steps
        self.cohorts: dict[str, dict[int, Step]] = {}
        self.member_records: dict[str, MemberRecord] = {}  # of the present members, by stream
        self.rank_holders: dict[str, dict[wire.RankId, MemberRecord]] = {}
        """By cohort: the member that has each rank id, or had it last."""

        self.consenting: dict[str, MemberRecord] = {}  # the members that have consent, by stream
        self.departed: dict[str, set[wire.RankId]] = {}
        """By cohort: the ranks of which a member has taken part and left, since their reset."""

        self.votes: dict[str, ResumeVotes] = {}
        """By cohort: the loaded state from which it is starting."""

        self.just_loaded = False  # a state was loaded, and no step has begun since
        self.closed: set[str] = set()  # cohorts of which a member was told of the end
        self.done = 0
        self.acked = 0  # as `done`, with every draw of a row, and unmoved by a loaded state
        self.redelivered = 0  # rows that were yielded, and came back to be yielded again
        self.dropped: Counter[str] = Counter()
        self.dropped_earlier: Counter[str] = Counter()  # which a loaded state has taken back
        self.progress: defaultdict[str, StepProgress] = defaultdict(StepProgress)
        self.goal: wire.Watermark | None = None  # whose rows are still being skipped
        self.warning = ""  # about those rows, until its consumers have been told
        self.changes: RowChanges | None = None  # collected only while a sampler listens
        self._counts = [0] * (SETTLED + 1)  # but for WAITING, which is the rest
        self.numbers: defaultdict[str, StepCounter] = defaultdict(StepCounter)

    def __str__(self) -> str:
        _, name, epoch = self.key
        return f"task {name!r}" + (f" (epoch {epoch})" if epoch else "")

    @property
    def states(self) -> NDArray[np.uint8]:
        return self.table.column((self.key, "state"), np.uint8)

    @property
    def failures(self) -> NDArray[np.uint32]:
        """How often each row has come back. Kept only under `max_deliveries`."""
        return self.table.column((self.key, "bounces"), np.uint32)

    def count(self, state: int) -> int:
        """How many live rows are in this state."""
        if state == WAITING:
            return self.table.rows - sum(self._counts[READY:])
        return self._counts[state]

    def set_state(self, slots: Slots, state: int) -> None:
        states = self.states
        self._tally(states[slots], -1)
        self._counts[state] += len(slots)
        states[slots] = state

    def recount(self) -> None:
        """Recompute the number of rows in each state from the table."""
        self._counts = [0] * len(self._counts)
        self._tally(self.states[self.table.live()], 1)

    def _tally(self, states: NDArray[np.uint8], sign: int) -> None:
        rows_in = states.tobytes().count  # for a step's few rows, far quicker than `np.bincount`
        for state in (READY, LEASED, SETTLED):
            self._counts[state] += sign * rows_in(state)

    def reset_ready(self) -> None:
        """Return all READY rows to WAITING, so that the next sampler is told of them."""
        if self._counts[READY]:
            slots = self.table.live()
            self.set_state(slots[self.states[slots] == READY], WAITING)

    def forget(self, slots: Slots) -> None:
        """Stop counting these rows, which are about to leave the table."""
        states, (_, ready, leased, _) = self.states[slots], self._counts
        self._tally(states, -1)
        if self.changes and self._counts[READY] < ready:
            self.changes.removed.append(self.table.ids[slots[states == READY]])
        if self._counts[LEASED] < leased:
            ids = self.table.ids[slots[states == LEASED]]
            self._stop_holding(ids.tolist())
            if self.changes:
                self.changes.withdrawn.append(ids)

    def _stop_holding(self, ids: list[int]) -> None:
        """Take those of these rows that are held prompts from their groups."""
        for id in ids if self.held_prompts else ():
            if prompt := self.held_prompts.pop(id, None):
                prompt.ids.remove(id)

    def forget_all(self) -> None:
        """Stop counting all rows. `ReadinessTracker.forget_all` tells the sampler."""
        if self.changes:
            self.changes.withdrawn += (step.ids for step in self.unstarted.values())
        self._stop_holding(list(self.held_prompts))
        self._counts = [0] * len(self._counts)

    def drop_columns(self) -> None:
        """Remove the task's columns from the table."""
        self.table.drop_column((self.key, "state"))
        self.table.drop_column((self.key, "bounces"))

    def all_member_records(self) -> list["MemberRecord"]:
        """The present members, and those that have left but still hold a rank id."""
        holders = (record for cohort in self.rank_holders.values() for record in cohort.values())
        return list(dict.fromkeys([*self.member_records.values(), *holders]))

    def add_member(self, record: "MemberRecord") -> None:
        self.member_records[record.stream] = record
        self.set_consent(record, record.consented)
        if self.config.replicas is not None:
            self.rank_holders.setdefault(record.cohort, {})[record.params.rank_id] = record

    def remove_member(self, stream: str) -> None:
        record = self.member_records.pop(stream)
        self.set_consent(record, 0)
        if record.has_taken_part and self.config.replicas is not None:
            self.departed.setdefault(record.cohort, set()).add(record.params.rank_id)

    def set_consent(self, record: "MemberRecord", steps: int) -> None:
        record.consented = steps
        if steps:
            self.consenting[record.stream] = record
        else:
            self.consenting.pop(record.stream, None)

    def steps_in(self, cohort: str) -> list[Step]:
        return list(self.cohorts.get(cohort, {}).values())

    def add(self, step: Step) -> None:
        if old := self.steps.get(step.id):
            self.step_bytes -= old.bookkeeping
        self.step_bytes += step.bookkeeping
        self.steps[step.id] = step
        if step.number is None:
            self.unstarted[step.id] = step
        self.cohorts.setdefault(step.cohort, {})[step.id] = step

    def start(self, step: Step, version: int) -> None:
        """Give a step its number, its version and its saved position."""
        del self.unstarted[step.id]
        key, reserved = self.counter_key(step), 0
        if self.consenting and not self.config.ranked:  # a competitor was told the next numbers
            others = (each for each in self.consenting.values() if each.cohort != step.cohort)
            reserved = sum(each.consented for each in others)
        step.number, step.version = self.numbers[key].take(reserved), version
        step.position = self.progress[key].begin(step.id, step.mark, version)

    def retire(self, step: Step, *, frees_number: bool) -> None:
        self.step_bytes -= step.bookkeeping
        del self.steps[step.id], self.cohorts[step.cohort][step.id]
        if not self.cohorts[step.cohort]:
            del self.cohorts[step.cohort]
        if step.number is None:
            del self.unstarted[step.id]
        elif frees_number:
            self.numbers[self.counter_key(step)].give_back(step.number)

    def start_again(self, goal: wire.Watermark) -> None:
        """Reset every row to WAITING, to skip those that `goal` covers."""
        self.done += self.dropped.total() - self.count(SETTLED)  # leaves the rows that are gone
        self.dropped_earlier += self.dropped
        self.dropped.clear()
        self._stop_holding(list(self.held_prompts))
        self.set_state(self.table.live(), WAITING)
        self.table.drop_column((self.key, "bounces"))
        self.progress = defaultdict(StepProgress, {"": StepProgress(goal, goal)})
        self.numbers = defaultdict(StepCounter, {"": StepCounter(goal.steps)})
        self.goal, self.warning = goal if goal.rows else None, ""

    def counter_key(self, step: Step) -> str:
        """The key of the counter that numbers this step.

        Competitors count together, so that a replacement resumes where a dead one stopped.
        """
        return step.cohort if self.config.ranked else ""


@dataclass(slots=True, eq=False)
class Lease:
    """A share that a member has begun, and the positions that it has yet to settle."""

    step: Step
    pending: set[int]
    waiting: frozenset[int] = frozenset()
    """The positions whose group was never admitted. If they come back, no delivery has failed."""

    prompts: frozenset[int] = frozenset()
    """The positions that an admitted group consumes. A restart derives them from the groups."""

    def covers(self, positions: tuple[int, ...]) -> bool:
        """Whether these rows are still the member's. A replica may have released them."""
        rows = set(positions).difference(self.step.padding)
        return rows <= self.pending and bool(self.step.open[list(rows)].all())


@dataclass(slots=True, eq=False)
class MemberRecord:
    """The durable part of a member, from which it resumes after a controller's restart."""

    stream: str
    session: str
    process: str
    params: wire.ConsumerParams
    cohort: str
    share: int
    begun: int = 0
    latest: int = -1  # the id of the step that it began last
    leases: dict[int, Lease] = field(default_factory=dict)
    unacked: int = 0
    ended: bool = False
    loaded: wire.Watermark | None = None  # the saved position from which it resumes
    consented: int = 0  # how many of its next steps it may begin without asking

    @property
    def has_taken_part(self) -> bool:
        """Whether it has begun a step, or been told that none will come."""
        return bool(self.begun) or self.ended

    def positions(self, step: Step) -> range:
        return range(step.bounds[self.share], step.bounds[self.share + 1])

    def begin(self, step: Step) -> None:
        lease = self.leases[step.id] = Lease(step, set(self.positions(step)))
        self.unacked += len(lease.pending)
        self.begun += 1
        self.latest = step.id

    def end_lease(self, step: int, positions: list[int] | None) -> None:
        lease = self.leases[step]
        left = set() if positions is None else lease.pending.difference(positions)
        self.unacked -= len(lease.pending) - len(left)
        lease.pending = left
        if not left:
            del self.leases[step]
