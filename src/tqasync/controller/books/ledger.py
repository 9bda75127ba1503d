"""All that must outlive a connection. It changes only through `apply`."""

from typing import assert_never

import numpy as np
from msgspec.structs import replace

from tqasync._limits import Limits
from tqasync._schema import Declaration
from tqasync.controller.books import facts, feeding
from tqasync.controller.books.attendance import Attendee
from tqasync.controller.books.blobs import Blobs, Usage
from tqasync.controller.books.chores import Chores
from tqasync.controller.books.partition import Partition
from tqasync.controller.books.task import LEASED, READY, SETTLED, WAITING, Step, Task
from tqasync.protocols import Ids


class Ledger:
    def __init__(self, limits: Limits | None = None) -> None:
        self.limits = limits or Limits()
        self.partitions: dict[str, Partition] = {}
        self.blobs = Blobs()
        self.usage = Usage()
        self.chores = Chores()
        self.feeding = feeding.Feeding()
        self.next_row = 0
        self.next_step = 0
        self.revision = 0
        self.last_group = 0  # of deleted partitions, whose groups must not pass for new ones
        self.lineage = 0
        """How often a checkpoint has brought ids that this queue had already given out."""

        self.sessions: dict[str, str] = {}
        """Each client's process."""

        self.untidy: list[str] = []
        """Departed clients, whose stray blobs the core is to look for."""

        self.journaled = False
        self.reloaded = False
        """A checkpoint has changed the ledger in a way that no fact tells."""

        self.facts: list[facts.Fact] = []
        """Those applied since the rules last handed them on."""

        self.stirred: dict[str, None] = {}
        """Partitions whose consumers may be able to go on."""

    def ensure(self, name: str) -> Partition:
        """The partition of this name, which appears on first use."""
        if name not in self.partitions:
            if len(self.partitions) >= self.limits.max_partitions:
                what = f"partition {name!r} would be one too many"
                raise self.limits.too_many("max_partitions", what, "delete those no longer used")
            self.apply(facts.Declared(name, Declaration()))
        return self.partitions[name]

    def note(self, fact: facts.Sampling | facts.Resolved | facts.Told | facts.Asked) -> None:
        if self.journaled:
            self.facts.append(fact)

    def apply(self, fact: facts.Fact) -> None:
        assert not isinstance(fact, facts.SamplerFact)
        self.facts.append(fact)
        if isinstance(fact, facts.TaskFact):
            self.stirred[fact.task[0]] = None
            self._apply_to_task(self.partitions[fact.task[0]], fact)
            return
        if isinstance(fact, facts.SessionFact):
            self._apply_to_sessions(fact)
            return
        if isinstance(fact, feeding.Fact):
            self.feeding.apply(fact)
            if isinstance(fact, feeding.FeedOpened | feeding.FeedEnded):
                self.stirred[fact.partition] = None
            elif isinstance(fact, feeding.Fed):
                self._note_batch(fact)
            return
        self.stirred[fact.partition] = None
        if fact.partition not in self.partitions:
            name, usage = fact.partition, Usage(self.usage)
            self.partitions[name] = Partition(name, self.blobs, usage, self.last_group)
        partition = self.partitions[fact.partition]
        match fact:
            case facts.Written():
                if not fact.fields.keys() <= partition.schema.fields.keys():
                    partition.table.add_fields(fact.fields)
                    partition.fill.add_fields(fact.fields, partition.table.rows)
                    self.revise(partition, fields=partition.schema.fields | fact.fields)
                self.next_row += partition.write(fact, self.next_row)
            case facts.Cleared():
                if fact.ids is None:
                    self.chores.start(partition.empty())
                else:
                    partition.clear(fact.ids)
            case facts.Declared():
                if fact.declaration != partition.schema.declared:
                    self.revise(partition, declared=fact.declaration)
                    partition.free_settled(partition.table.live())
            case facts.Sealed():
                if fact.producer is not None:
                    partition.sealed_by.add(fact.producer)
                partition.sealed |= fact.final
                partition.error = partition.error or fact.error
                if fact.final:
                    partition.spoil(partition.groups.filling)
            case facts.Unsealed():
                partition.sealed, partition.error = False, None
            case facts.Entered():
                partition.groups.create(fact.key, None).entrant = fact.entrant
            case facts.Exited():
                group = partition.groups.running.pop(fact.group)
                group.entrant = None
                if fact.complete:
                    partition.groups.complete(group)
                    partition.regroup([group])
                else:
                    partition.drop(group)
            case facts.GroupDropped():
                if sized := partition.groups.drop_key(fact.key):
                    partition.drop(sized)
            case facts.Versioned():
                partition.version = fact.version
                partition.groups.started.clear()
            case facts.Deleted():
                for task in partition.tasks.values():
                    for step in task.steps.values():
                        self.blobs.unpin(step.cells)
                self.chores.start(partition.empty())
                self.last_group = max(self.last_group, partition.groups.last_id)
                self.feeding.forget(fact.partition)
                del self.partitions[fact.partition]
            case _:
                assert_never(fact)

    def _note_batch(self, fact: feeding.Fed) -> None:
        """Tell rows where their batch starts, while batch numbers and places go together."""
        table = self.partitions[fact.partition].table
        feed = self.feeding.feeds[fact.partition][fact.name]
        if feed.terms.ordered and feed.rows == table.placed:
            slots = table.live(self.next_row - fact.rows)
            table.column("batch", np.int64)[slots] = fact.number
            table.column("base", np.int64)[slots] = table.placed - fact.rows

    def _apply_to_sessions(self, fact: facts.SessionFact) -> None:
        match fact:
            case facts.Shared():
                self.blobs.kept_for[fact.blob] = fact.session
            case facts.Discarded():
                self.blobs.let_go(fact.blobs)
            case facts.Connected():
                self.sessions[fact.session] = fact.process
            case facts.Departed():
                del self.sessions[fact.session]
                self.blobs.part_with(fact.session)
                if not fact.tidy:
                    self.untidy.append(fact.session)

    def revise(self, partition: Partition, **changes: object) -> None:
        self.revision += 1
        partition.schema = replace(partition.schema, revision=self.revision, **changes)

    def _apply_to_task(self, partition: Partition, fact: facts.TaskFact) -> None:
        table = partition.table
        if isinstance(fact, facts.Planned):
            task = partition.tasks.pop(fact.task, None) or Task(fact.task, fact.plan, table)
            task.plan, task.grouped, task.tags = fact.plan, fact.grouped, fact.tags
            task.replays &= bool(task.steps)
            partition.tasks[fact.task] = task
            return
        task = partition.tasks[fact.task]
        match fact:
            case facts.Formed():
                self._form(partition, task, fact)
            case facts.Handed():
                task.attendance.present[fact.stream].begin(task.steps[fact.step])
            case facts.Relinquished():
                task.attendance.present[fact.stream].relinquish(fact.step, fact.positions)
            case facts.Started():
                step = task.steps[fact.step]
                task.start(step, partition.version)
                if task.grouped:
                    groups = partition.groups
                    start = groups.start if partition.places else groups.vacate
                    start(step.groups_at(range(len(step.ids))))
            case facts.Repeated():
                task.redelivered += int(task.steps[fact.step].open.sum())
            case facts.Finished():
                step = task.steps[fact.step]
                positions = step.close(fact.positions)
                task.acked += len(positions) if fact.reason is None else 0
                self._settle(partition, task, step.ids[step.leasing(positions)], fact.reason)
            case facts.Retired():
                step = task.steps[fact.step]
                if step.number is not None and not fact.undone:
                    task.progress[task.count_of(step)].finish(step.id)
                task.retire(step, frees_number=fact.undone and not fact.stale)
                self.blobs.unpin(step.cells)
            case facts.Acked():
                task.steps[fact.step].acked.add(fact.seat)
            case facts.Spent():
                task.steps[fact.step].spent.update(fact.positions)
            case facts.Voided():
                for step in task.steps_in(fact.lane):
                    step.acked.clear()
                task.attendance.void(fact.lane)
            case facts.Bounced():
                task.bounces[table.slots_of(fact.ids)] += 1
            case facts.Returned():
                self._return(partition, task, task.steps[fact.step], fact.positions)
            case facts.Dropped():
                self._settle(partition, task, fact.ids, fact.reason)
            case facts.Recounted():
                self._recount(partition, task, fact)
            case facts.Moved():
                task.start_again(fact.mark)
            case facts.Refed():
                feed = self.feeding.feeds[partition.name][fact.feed]
                table.placed = feed.rows = task.done = fact.place
                partition.sealed_by.discard(fact.feed)
            case facts.Passed():
                self._settle(partition, task, fact.ids, None)
                task.goal = None if fact.last else task.goal
            case facts.Joined():
                share = fact.terms.seat[0] if task.plan.lockstep else 0
                process = self.sessions[fact.session]
                joiner = Attendee(fact.stream, fact.session, process, fact.terms, fact.lane, share)
                task.attendance.admit(joiner, seated=task.plan.replicas is not None)
            case facts.Ended():
                task.attendance.present[fact.stream].ended = True
            case facts.Left():
                del task.attendance.present[fact.stream]
            case facts.Closed():
                closed = task.attendance.closed
                (closed.add if fact.closed else closed.discard)(fact.lane)

    def _recount(self, partition: Partition, task: Task, fact: facts.Recounted) -> None:
        slots = partition.table.slots_of(fact.ids)
        if task.news:
            task.news.removed.append(fact.ids[task.states[slots] == READY])
        if task.grouped:
            partition.groups.vacate(partition.groups_at(slots))
        task.recount_step(fact.lane, fact.step)
        self._settle(partition, task, fact.ids, None)

    def _form(self, partition: Partition, task: Task, fact: facts.Formed) -> None:
        table = partition.table
        slots = table.slots_of(fact.ids)
        step = Step(
            id=fact.step,
            lane=fact.lane,
            ids=fact.ids,
            padding=fact.padding,
            shares=fact.shares,
            fields=fact.fields,
            cells=table.cells_at(slots, fact.fields),
            labels=replace(partition.labels(slots), probabilities=fact.probabilities),
            groups=table.values("group", slots),
            kept=fact.kept,
            totals=fact.totals,
            fault=fact.fault,
            mark=fact.mark,
        )
        self.blobs.pin(step.cells)
        self.next_step = fact.step + 1
        if fact.padding or fact.kept is not None:
            slots = slots[step.leasing(step.open.nonzero()[0])]
        task.mark(slots, LEASED)
        task.replays |= fact.kept is not None
        task.add(step)

    def _return(self, partition: Partition, task: Task, step: Step, some: list[int] | None) -> None:
        positions = step.close(some)
        if step.number is not None:
            task.redelivered += len(positions)
        ids = step.ids[step.leasing(positions)]
        task.mark(partition.table.slots_of(ids), WAITING)
        if some is None and step.number is not None:
            task.progress[task.count_of(step)].undo(step.id, ids)
        if task.news:
            task.news.returned.append(step.ids[positions])
        if step.groups:
            groups = [step.groups[position] for position in step.leasing(positions)]
            task.spared -= sum(group.discarded for group in groups if group)
            if task.grouped:
                partition.groups.wait_again(step.groups_at(positions))

    def _settle(self, partition: Partition, task: Task, ids: Ids, reason: str | None) -> None:
        slots = partition.table.slots_of(ids)
        if reason is None:
            task.done += len(ids)
        elif len(ids):
            task.dropped[reason] += len(ids)
            if task.grouped:
                partition.groups.vacate(partition.groups_at(slots))
            elif reason in ("failed", "tail"):
                partition.abandon(slots)
        task.mark(slots, SETTLED)
        partition.free_settled(slots)
