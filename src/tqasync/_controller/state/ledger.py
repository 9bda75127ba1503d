"""The ledger: the state that outlives a connection, and how each fact changes it."""

from collections import Counter
from typing import assert_never

from msgspec.structs import replace

from tqasync._controller.state import facts, feeds
from tqasync._controller.state.blobs import BlobRefCounts, Usage
from tqasync._controller.state.bookkeeping import Bookkeeping
from tqasync._controller.state.incremental_work import IncrementalWork
from tqasync._controller.state.partition import Partition
from tqasync._controller.state.progress import ResumeVote, ResumeVotes
from tqasync._controller.state.task import LEASED, READY, SETTLED, WAITING, MemberRecord, Step, Task
from tqasync._limits import Limits
from tqasync._schema import Declaration
from tqasync._wire import Message, TaskKey, Write
from tqasync.protocols import Ids

_OF_EPOCHS = facts.TaskConfigured, facts.EpochFact


class Ledger:
    """Holds the partitions, blobs, feeds and sessions, and applies facts to them.

    Its attributes, and those of the objects in it, are of three kinds:

    - Durable: changed only by `apply`, or by loading a snapshot. Restoring a checkpoint is such a
      load. It also raises `lineage` and `revision`, and sets `reloaded` so that all is journaled.
    - Derived: rebuilt after a restart, so handlers change them directly. These are whether a row is
      WAITING or READY, `Task.changes`, `Partition.readers` with the readers' pins on blobs,
      `Usage.reserved`, `bookkeeping`, `being_fed`, and what `BlobRefCounts` knows of the units.
    - Work lists: filled here or by handlers, and emptied by the state machine. `blobs.garbage` is
      one too.
    """

    def __init__(self, limits: Limits | None = None) -> None:
        # Configuration
        self.limits = limits or Limits()
        self.journaled = False

        # Durable
        self.partitions: dict[str, Partition] = {}
        self.blobs = BlobRefCounts()
        self.feeds = feeds.FeedRegistry()
        self.next_row = 0
        self.next_step = 0
        self.revision = 0
        self.last_group = 0  # of deleted partitions, whose groups must not pass for new ones
        self.lineage = 0
        """How often a checkpoint has brought ids that this queue had already given out."""

        self.sessions: dict[str, str] = {}
        """Each client's process."""

        # Derived
        self.usage = Usage()
        self.bookkeeping = Bookkeeping()
        self.being_fed: dict[str, None] = {}
        """Every partition that has a running feed, and some whose feeds have ended since."""

        # Work lists
        self.pending_work = IncrementalWork()
        self.orphan_writers: list[str] = []
        """Departed clients, whose orphan blobs the driver is to look for."""

        self.reloaded = False
        """A restored checkpoint has changed the ledger in a way that no fact records."""

        self.facts: list[facts.Fact] = []
        """The facts applied since the state machine last returned its effects."""

        self.dirty: dict[str, None] = {}
        """Partitions whose consumers may be able to advance."""

    def ensure(self, name: str) -> Partition:
        """The partition of this name, which appears on first use."""
        if name not in self.partitions:
            if len(self.partitions) >= self.limits.max_partitions:
                what = f"partition {name!r} would be one too many"
                raise self.limits.too_many("max_partitions", what, "delete those no longer used")
            self.apply(facts.PartitionDeclared(name, Declaration()))
        return self.partitions[name]

    def running_feeds(self) -> list[tuple[str, feeds.FeedRecord]]:
        """Each running feed with its partition, at a cost that finished feeds do not add to."""
        running = [
            (partition, feed)
            for partition in self.being_fed
            for feed in self.feeds.records.get(partition, {}).values()
            if feed.state == "running"
        ]
        self.being_fed = {partition: None for partition, _ in running}
        return running

    def note(self, fact: facts.SamplerCall) -> None:
        """Record a call to a sampler, if there is a journal."""
        if self.journaled:
            self.facts.append(fact)

    def apply(self, fact: facts.Fact) -> None:
        """Change the ledger by one fact, which must already have been checked."""
        assert not isinstance(fact, facts.SamplerFact)
        self.facts.append(fact)
        if isinstance(fact, facts.TaskFact):
            self.dirty[fact.task[0]] = None
            self._apply_to_task(self.partitions[fact.task[0]], fact)
            return
        if isinstance(fact, facts.SessionFact):
            self._apply_to_sessions(fact)
            return
        if isinstance(fact, feeds.FeedFact):
            self.feeds.apply(fact)
            if isinstance(fact, feeds.FeedStarted | feeds.FeedEnded):
                self.dirty[fact.partition] = self.being_fed[fact.partition] = None
            elif isinstance(fact, feeds.FeedBatchCommitted):
                self.feeds.label_batch(fact, self.partitions[fact.partition].table, self.next_row)
            elif isinstance(fact, feeds.FeedFieldsChanged) and fact.optional:
                self.partitions[fact.partition].make_optional(fact.optional)
                self.revise(self.partitions[fact.partition])
            return
        self.dirty[fact.partition] = None
        if fact.partition not in self.partitions:
            name, usages = fact.partition, (Usage(self.usage), Usage(self.bookkeeping))
            self.partitions[name] = Partition(name, self.blobs, *usages, self.last_group)
        partition = self.partitions[fact.partition]
        match fact:
            case facts.RowsWritten():
                if not partition.schema.has(fact.fields, fact.inferred):
                    partition.change_fields(fact.fields, fact.inferred)
                    self.revise(partition)
                self.next_row += partition.write(fact, self.next_row)
            case facts.RowsCleared():
                if fact.ids is None:
                    self.pending_work.start(partition.empty(), partition.name)
                else:
                    partition.clear(fact.ids)
            case facts.PartitionDeclared():
                if fact.declaration != partition.schema.declared:
                    self.revise(partition, declared=fact.declaration)
                    partition.free_settled(partition.table.live())
            case facts.PartitionSealed():
                if fact.producer is not None:
                    partition.sealed_by.add(fact.producer)
                partition.sealed |= fact.final
                partition.error = partition.error or fact.error
                if fact.final:
                    partition.invalidate(partition.groups.filling)
            case facts.PartitionUnsealed():
                partition.sealed, partition.error = False, None
            case facts.GroupOpened():
                partition.groups.create(fact.key, None).owner = fact.owner
            case facts.GroupClosed():
                group = partition.groups.running.pop(fact.group)
                group.owner = None
                if fact.complete:
                    partition.groups.complete(group)
                    partition.regroup([group])
                else:
                    partition.drop(group)
            case facts.GroupDropped():
                if sized := partition.groups.drop_key(fact.key):
                    partition.drop(sized)
            case facts.VersionSet():
                partition.version = fact.version
                partition.groups.started.clear()
            case facts.PartitionDeleted():
                for task in partition.tasks.values():
                    for step in task.steps.values():
                        self.blobs.unpin(step.cells)
                self.pending_work.start(partition.empty(), partition.name)
                self.last_group = max(self.last_group, partition.groups.last_id)
                self.feeds.forget(fact.partition)
                partition.bookkeeping.hold(-partition.bookkeeping.held)
                del self.partitions[fact.partition]
            case _:
                assert_never(fact)

    def finish_step(self, task: TaskKey, step: int) -> None:
        """Count all the open rows of a step as done, and retire it."""
        self.apply(facts.RowsFinished(task, step))
        self.apply(facts.StepRetired(task, step))

    def discard_write(self, request: Message) -> None:
        """Free the unshared blobs of a request that will not be committed, if it is a write."""
        if isinstance(request, Write):
            unshared = [blob.name for blob in request.blobs if not blob.shared]
            self.apply(facts.BlobsDiscarded(unshared))

    def is_deleted(self, partition: Partition) -> bool:
        """Whether a partition was deleted, even if another has taken its name since."""
        return self.partitions.get(partition.name) is not partition

    def _apply_to_sessions(self, fact: facts.SessionFact) -> None:
        match fact:
            case facts.BlobShared():
                self.blobs.kept_for[fact.blob] = fact.session
            case facts.BlobsDiscarded():
                self.blobs.discard(fact.blobs)
            case facts.SessionOpened():
                self.sessions[fact.session] = fact.process
            case facts.SessionClosed():
                del self.sessions[fact.session]
                self.blobs.discard_shared_by(fact.session)
                if not fact.clean:
                    self.orphan_writers.append(fact.session)

    def revise(self, partition: Partition, **changes: object) -> None:
        """Change a partition's schema, and give it a new revision."""
        self.revision += 1
        partition.schema = replace(partition.schema, revision=self.revision, **changes)

    def _apply_to_task(self, partition: Partition, fact: facts.TaskFact) -> None:
        table = partition.table
        if isinstance(fact, _OF_EPOCHS):
            self._apply_to_epochs(partition, fact)
            return
        task = partition.tasks[fact.task]
        match fact:
            case facts.StepFormed():
                self._form_step(partition, task, fact)
            case facts.StepRepacked():
                step = task.steps[fact.step]
                task.add(repacked := step.repacked(fact.order, fact.padding, fact.shares))
                self.blobs.pin(repacked.cells)
                self.blobs.unpin(step.cells)
            case facts.LeaseGranted():
                task.member_records[fact.stream].begin(task.steps[fact.step])
                task.just_loaded = False
            case facts.LeaseEnded():
                task.member_records[fact.stream].end_lease(fact.step, fact.positions)
            case facts.StepStarted():
                step = task.steps[fact.step]
                task.start(step, partition.version)
                if task.grouped:
                    groups = partition.groups
                    start = groups.start if partition.admission_slots else groups.free_slots
                    start(step.groups_at(range(len(step.ids))))
            case facts.StepRepeated():
                task.redelivered += int(task.steps[fact.step].open.sum())
            case facts.RowsFinished():
                step = task.steps[fact.step]
                positions = step.close(fact.positions)
                task.acked += len(positions) if fact.reason is None else 0
                self._settle_rows(partition, task, step.ids[step.leasing(positions)], fact.reason)
            case facts.StepRetired():
                step = task.steps[fact.step]
                if step.number is not None and not fact.undone:
                    task.progress[task.counter_key(step)].finish(step.id)
                elif fact.stale:
                    task.progress[task.counter_key(step)].in_flight[step.id].stale = True
                task.retire(step, frees_number=fact.undone and not fact.stale)
                self.blobs.unpin(step.cells)
            case facts.ShareAcked():
                task.steps[fact.step].acked.add(fact.rank_id)
            case facts.RowsConsumed():
                task.steps[fact.step].consumed.update(fact.positions)
            case facts.AcksReset():
                for step in task.steps_in(fact.cohort):
                    step.acked.clear()
                task.rank_holders.pop(fact.cohort, None)
                task.departed.pop(fact.cohort, None)
                task.closed.discard(fact.cohort)
            case facts.RankVacated():
                for step in task.steps_in(fact.cohort):
                    step.acked.discard(fact.rank_id)
                del task.rank_holders[fact.cohort][fact.rank_id]
                task.departed.get(fact.cohort, set()).discard(fact.rank_id)
            case facts.DeliveryFailed():
                task.failures[table.slots_of(fact.ids)] += 1
            case facts.RowsReturned():
                self._return_rows(partition, task, task.steps[fact.step], fact.positions)
            case facts.RowsDropped():
                for progress in task.progress.values():
                    progress.note_dropped(fact.ids, fact.reason)
                self._settle_rows(partition, task, fact.ids, fact.reason)
            case facts.UndoneStepCounted():
                self._count_undone_step(partition, task, fact)
            case facts.StateLoaded():
                self._count_vote(task, fact)
            case facts.VotesCleared():
                del task.votes[fact.cohort]
            case facts.TaskRepositioned():
                task.start_again(fact.mark)
                partition.keep_archived_rows(task.key[1])
            case facts.FeedRepositioned():
                self.feeds.reposition(partition.name, fact.feed, fact.place)
                table.placed = task.done = fact.place
                partition.sealed_by.discard(fact.feed)
            case facts.RowsSkipped():
                self._settle_rows(partition, task, fact.ids, None)
                task.goal = None if fact.last else task.goal
            case facts.MemberJoined():
                share = fact.params.rank_id[0] if task.config.lockstep else 0
                process = self.sessions[fact.session]
                record = MemberRecord(
                    fact.stream, fact.session, process, fact.params, fact.cohort, share
                )
                record.loaded = fact.loaded
                task.add_member(record)
            case facts.StreamEnded():
                task.member_records[fact.stream].ended = True
            case facts.MemberLeft():
                task.remove_member(fact.stream)
            case facts.CohortClosed():
                (task.closed.add if fact.closed else task.closed.discard)(fact.cohort)

    def _count_vote(self, task: Task, fact: facts.StateLoaded) -> None:
        votes = task.votes.get(fact.cohort)
        if votes is None or not votes.mark.matches(fact.mark):
            votes = task.votes[fact.cohort] = ResumeVotes(fact.mark)
            task.just_loaded = True
        elif fact.peers is not None:
            votes.by_rank_id = {peer: votes.by_rank_id[peer] for peer in fact.peers}
        if fact.rank_id:
            process, departed = self.sessions[fact.session], task.departed.get(fact.cohort, ())
            votes.by_rank_id[fact.rank_id] = ResumeVote(fact.session, process, frozenset(departed))

    def _apply_to_epochs(self, partition: Partition, fact: facts.TaskFact) -> None:
        """Apply a fact whose epoch need not be active."""
        _, name, epoch = fact.task
        match fact:
            case facts.TaskConfigured():
                old = partition.tasks.pop(fact.task, None)
                task = old or Task(fact.task, fact.config, partition.table)
                task.config, task.grouped, task.tags = fact.config, fact.grouped, fact.tags
                task.replays &= bool(task.steps)
                partition.tasks[fact.task] = task
            case facts.EpochArchived():
                partition.archive_epoch(fact.task, fact.warning)
            case facts.EpochReopened():
                partition.reopen_epoch(fact.task)
            case facts.ArchivedEpochsReset():
                partition.archives[name].reset(fact.epochs, forgotten_since=epoch)
                partition.keep_archived_rows(name)

    def _count_undone_step(
        self, partition: Partition, task: Task, fact: facts.UndoneStepCounted
    ) -> None:
        """Count an undone step as finished after all, with those of its rows that were dropped."""
        slots, progress = partition.table.slots_of(fact.ids), task.progress[fact.cohort]
        entry = progress.in_flight[fact.step]
        if task.changes:
            task.changes.removed.append(fact.ids[task.states[slots] == READY])
        if task.grouped:
            groups = partition.groups
            awaits_version = partition.admission_slots and entry.version == partition.version
            (groups.start if awaits_version else groups.free_slots)(partition.groups_at(slots))
        progress.finish(fact.step)
        if not fact.stale:
            task.numbers[fact.cohort].take()
        task.done += sum(entry.dropped.values())
        task.dropped -= Counter(entry.dropped)
        task.dropped_earlier += Counter(entry.dropped)
        self._settle_rows(partition, task, fact.ids, None)

    def _form_step(self, partition: Partition, task: Task, fact: facts.StepFormed) -> None:
        table = partition.table
        slots = table.slots_of(fact.ids)
        step = Step(
            id=fact.step,
            cohort=fact.cohort,
            ids=fact.ids,
            padding=fact.padding,
            shares=fact.shares,
            fields=fact.fields,
            cells=table.cells_at(slots, fact.fields),
            row_metadata=replace(partition.row_metadata(slots), probabilities=fact.probabilities),
            groups=table.values("group", slots),
            kept=fact.kept,
            totals=fact.totals,
            fault=fact.fault,
            mark=fact.mark,
            generation=partition.schema.generation,
        )
        self.blobs.pin(step.cells)
        self.next_step = fact.step + 1
        if fact.padding or fact.kept is not None:
            slots = slots[step.leasing(step.open.nonzero()[0])]
        task.set_state(slots, LEASED)
        task.replays |= fact.kept is not None
        task.add(step)

    def _return_rows(
        self, partition: Partition, task: Task, step: Step, chosen: list[int] | None
    ) -> None:
        """Make rows of a step (None: all that are open) available to the sampler again."""
        positions = step.close(chosen)
        if step.number is not None:
            task.redelivered += len(positions)
        ids = step.ids[step.leasing(positions)]
        task.set_state(partition.table.slots_of(ids), WAITING)
        if chosen is None and step.number is not None:
            task.progress[task.counter_key(step)].undo(step.id, ids)
        if task.changes:
            task.changes.returned.append(step.ids[positions])
        if step.groups:
            groups = [step.groups[position] for position in step.leasing(positions)]
            task.spared -= sum(group.discarded for group in groups if group)
            if task.grouped:
                partition.groups.wait_again(step.groups_at(positions))

    def _settle_rows(self, partition: Partition, task: Task, ids: Ids, reason: str | None) -> None:
        """Mark rows as done, or as dropped for `reason`, and free those that no task needs."""
        slots = partition.table.slots_of(ids)
        if reason is None:
            task.done += len(ids)
        elif len(ids):
            task.dropped[reason] += len(ids)
            if task.grouped:
                partition.groups.free_slots(partition.groups_at(slots))
            elif reason in ("failed", "tail"):
                partition.abandon(slots)
        task.set_state(slots, SETTLED)
        partition.free_settled(slots)
