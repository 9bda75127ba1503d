"""The ledger: the state that outlives a connection, and how each fact changes it."""

from typing import assert_never

from msgspec.structs import replace

from tqasync._controller.state import facts, feeds, prompts
from tqasync._controller.state.blobs import BlobRefCounts, Usage
from tqasync._controller.state.bookkeeping import Bookkeeping
from tqasync._controller.state.fences import Fences
from tqasync._controller.state.incremental_work import IncrementalWork, SlicedWork
from tqasync._controller.state.partition import Partition
from tqasync._controller.state.restores import LastRestore
from tqasync._controller.state.task_facts import apply_to_task, finish_steps, form_steps
from tqasync._limits import Limits
from tqasync._schema import Declaration
from tqasync._wire import Message, TaskKey, Write


class Ledger:
    """Holds the partitions, blobs, feeds and sessions, and applies facts to them.

    Its attributes, and those of the objects in it, are of three kinds:

    - Durable: changed only by `apply`, or by loading a snapshot. Restoring a checkpoint is such a
      load. It also raises `lineage` and `revision`, notes what it replaces, and sets `reloaded` so
      that all is journaled.
    - Derived: rebuilt after a restart, so handlers change them directly. These are whether a row is
      WAITING or READY, `Task.changes`, `Partition.rate_limits`,
      `Partition.readers` with the readers' pins on blobs,
      writes' reservations, `bookkeeping`, `being_fed`, `keeping_dropped`, and what `BlobRefCounts`
      knows of the units.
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
        self.fences = Fences()
        self.next_row = 0
        self.next_step = 0
        self.revision = 0
        self.last_group = 0  # of deleted partitions, whose groups must not pass for new ones
        self.lineage = 0
        """How often a checkpoint has brought ids that this queue had already given out."""

        self.replaced_at = 0
        """The lineage that the last replacing restore began. Work of earlier ones is refused."""

        self.abandoned_versions: dict[str, int] = {}
        """By partition, the highest version from which such a restore has taken it back."""

        self.last_restore: LastRestore | None = None
        self.is_restored = False
        """Whether it has ever loaded a checkpoint."""

        self.sessions: dict[str, str] = {}
        """Each client's process."""

        self.evictions: dict[str, tuple[str, int]] = {}
        """By session: the partition and the version of the step that its evicted consumer held."""

        # Derived
        self.usage = Usage()
        self.bookkeeping = Bookkeeping()
        self.being_fed: dict[str, None] = {}
        """Every partition that has a running feed, and some whose feeds have ended since."""

        self.keeping_dropped: dict[str, Partition] = {}
        """The partitions that are declared with `keep_dropped`."""

        self.retrying: dict[str, Partition] = {}
        """The partitions that are declared with `on_stale="retry"`."""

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

    def index(self, partition: Partition) -> None:
        """List a partition in `keeping_dropped` and `retrying`, or not, as it is now declared."""
        for partitions, belongs in (
            (self.keeping_dropped, partition.schema.declared.keep_dropped),
            (self.retrying, partition.retries),
        ):
            if belongs:
                partitions[partition.name] = partition
            else:
                partitions.pop(partition.name, None)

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
            apply_to_task(self, self.partitions[fact.task[0]], fact)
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
        match fact:  # the most frequent first
            case facts.RowsWritten():
                if not partition.schema.has(fact.fields, fact.inferred):
                    partition.change_fields(fact.fields, fact.inferred)
                    self.revise(partition)
                self.next_row += partition.write(fact, self.next_row)
            case facts.GroupOpened():
                group = partition.groups.create(fact.key, None)
                group.owner, group.admitted = fact.owner, partition.version
                if fact.reserve:
                    partition.reserve_for(group, fact.reserve)
            case facts.GroupClosed():
                group = partition.groups.running.pop(fact.group)
                group.owner = None
                partition.release_group(group)
                if fact.complete:
                    partition.groups.complete(group)
                    partition.regroup([group])
                else:
                    partition.drop(group, fact.error)
            case facts.RowsCleared():
                work = partition.empty() if fact.ids is None else partition.clear(fact.ids)
                self.pending_work.start(self._dirty_after(work, partition.name), partition.name)
            case facts.PartitionDeclared():
                if fact.declaration != partition.schema.declared:
                    self.revise(partition, declared=fact.declaration)
                    partition.free_settled(partition.table.live())
                    self.index(partition)
            case facts.DroppedRowsForgotten():
                partition.dropped.forget(fact.ids)
            case facts.PartitionSealed():
                if fact.producer is not None:
                    partition.sealed_by.add(fact.producer)
                partition.sealed |= fact.final
                partition.error = partition.error or fact.error
                if fact.final:
                    partition.invalidate(partition.groups.filling)
            case facts.PartitionUnsealed():
                partition.sealed, partition.error = False, None
            case facts.GroupDropped():
                if sized := partition.groups.drop_key(fact.key):
                    partition.drop(sized)
            case facts.VersionSet():
                partition.set_version(fact.version)
            case facts.PromptHeld():
                prompts.hold(self, partition, fact)
            case facts.PromptSettled():
                group = partition.groups.with_prompt[fact.group]
                prompts.settle(self, partition, group, retry=fact.retry)
            case facts.PartitionDeleted():
                for group in list(partition.groups.with_prompt.values()):
                    prompts.settle(self, partition, group, retry=True)
                for task in partition.tasks.values():
                    for step in task.steps.values():
                        self.blobs.unpin(step.cells)
                for group in partition.groups.running.values():
                    partition.release_group(group)
                self.pending_work.start(partition.empty(), partition.name)
                self.last_group = max(self.last_group, partition.groups.last_id)
                self.feeds.forget(fact.partition)
                self.abandoned_versions.pop(fact.partition, None)
                partition.bookkeeping.hold(-partition.bookkeeping.held)
                self.keeping_dropped.pop(fact.partition, None)
                self.retrying.pop(fact.partition, None)
                del self.partitions[fact.partition]
            case _:
                assert_never(fact)

    def form_steps(self, formed: list[facts.StepFormed]) -> None:
        """Apply the facts of several steps of one task at once. They must have the same fields."""
        key = formed[0].task
        self.facts += formed
        self.dirty[key[0]] = None
        partition = self.partitions[key[0]]
        form_steps(self, partition, partition.tasks[key], formed)

    def finish_steps(self, key: TaskKey, steps: list[int]) -> None:
        """Count all the open rows of these steps as done, and retire them."""
        for step in steps:
            self.facts += facts.RowsFinished(key, step), facts.StepRetired(key, step)
        self.dirty[key[0]] = None
        partition = self.partitions[key[0]]
        finish_steps(self, partition, partition.tasks[key], steps)

    def discard_write(self, request: Message) -> None:
        """Free the unshared blobs of a request that will not be committed, if it is a write."""
        if isinstance(request, Write):
            unshared = [blob.name for blob in request.blobs if not blob.shared]
            self.apply(facts.BlobsDiscarded(unshared))

    def is_deleted(self, partition: Partition) -> bool:
        """Whether a partition was deleted, even if another has taken its name since."""
        return self.partitions.get(partition.name) is not partition

    def _dirty_after(self, work: SlicedWork, partition: str) -> SlicedWork:
        """Run work that frees a partition's memory, and then have that estimated anew."""
        yield from work
        self.dirty[partition] = None

    def _apply_to_sessions(self, fact: facts.SessionFact) -> None:
        match fact:
            case facts.BlobShared():
                self.blobs.kept_for[fact.blob] = fact.session
            case facts.BlobsDiscarded():
                self.blobs.discard(fact.blobs)
            case facts.SessionOpened():
                self.sessions[fact.session] = fact.process
            case facts.EvictionNoted():
                self.evictions.pop(fact.session, None)
                if fact.held:
                    self.evictions[fact.session] = fact.held
            case facts.RestoreJoined() if last := self.last_restore:
                callers = last.callers | {fact.session: self.sessions[fact.session]}
                self.last_restore = replace(last, callers=callers)
            case facts.SessionClosed():
                del self.sessions[fact.session]
                self.evictions.pop(fact.session, None)
                self.blobs.discard_shared_by(fact.session)
                if not fact.clean:
                    self.orphan_writers.append(fact.session)

    def revise(self, partition: Partition, **changes: object) -> None:
        """Change a partition's schema, and give it a new revision."""
        self.revision += 1
        partition.schema = replace(partition.schema, revision=self.revision, **changes)
