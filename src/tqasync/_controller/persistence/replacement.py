"""Takes a running queue back to a checkpoint: ends the work under way, and empties the ledger.

    What                               After `restore(replace=True)`
    ---------------------------------  -----------------------------------------------------------
    a running or waiting group         ends with `LeaseLost`
    a waiting or reserved put          ends with `LeaseLost`
    `wait_version`                     ends with `LeaseLost` if the version falls, or else goes on
    a member                           is evicted. Its client joins again, under a new stream id.
    a partition that is not restored   is deleted, as is every pass
    a feed with a live owner           starts again at the checkpoint's batch

Stream ids, group ids, feeds' runs and blob names are never reused, so a late message that has one
names nothing. Any other says of which lineage it is, and `validation.py` refuses it.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tqasync import _wire as wire
from tqasync._controller.feeds.lifecycle import FeedSeeker
from tqasync._controller.persistence.snapshot import Snapshot
from tqasync._controller.sessions import Session, Sessions
from tqasync._controller.state import Ledger, Task, facts
from tqasync._controller.state.restores import LastRestore
from tqasync._controller.writes.capacity import CapacityLimiter
from tqasync._controller.writes.groups import GroupHandler
from tqasync._controller.writes.partitions import PartitionHandler
from tqasync.errors import abandoned


@dataclass
class QueueReplacer:
    """Replaces all that the queue holds by a checkpoint, once for all the ranks of a job."""

    _ledger: Ledger
    _sessions: Sessions
    _partitions: PartitionHandler
    _groups: GroupHandler
    _limiter: CapacityLimiter
    _feed_seeker: FeedSeeker

    def replace(
        self, caller: Session, digest: str, saved: Snapshot, load: Callable[[Snapshot], None]
    ) -> None:
        """Empty the queue, and have `load` load a checkpoint that has been checked."""
        ledger = self._ledger
        ledger.lineage = ledger.replaced_at = ledger.lineage + 1
        for session in self._sessions.values():  # ahead of the errors, which it explains
            session.send(wire.Restored(ledger.lineage, ledger.replaced_at))
        versions = {each.name: each.version for each in saved.partitions}
        self._end_work(versions)
        feeds = dict(ledger.feeds.records)
        self._empty(versions)
        load(saved)
        self._feed_seeker.resume_restored(feeds)
        steps = [(task.key, task.progress[""].begun.steps) for task in self._tasks_with_ranks()]
        ledger.last_restore = LastRestore(digest, {caller.id: caller.process}, steps)

    def joins_last(self, caller: Session, digest: str, *, overlaps: bool = False) -> bool:
        """Count a call as a part of the last restore, if it is one. Returns whether it is.

        It is if it names the same checkpoint, and either `overlaps` that restore or comes from a
        late rank. Restoring again would undo what its peers have loaded and put since.
        """
        last = self._ledger.last_restore
        if last is None or last.digest != digest:
            return False
        if not overlaps and (caller.id in last.callers or not self._is_late(caller, last)):
            return False
        if not overlaps:
            first = wire.show_process(next(iter(last.callers.values())))
            text = (
                f"restore changes nothing, since process {first} has restored this checkpoint and "
                "its ranks have had no step since: to go back once more, call it again"
            )
            caller.send(wire.Notice(text))
        self._ledger.apply(facts.RestoreJoined(caller.id))
        return True

    def absent_peer(self, caller: Session, digest: str) -> Session | None:
        """A disconnected client whose return or end decides whether a call is a late rank's."""
        last = self._ledger.last_restore
        if last is None or last.digest != digest or caller.id in last.callers:
            return None
        sessions = self._sessions.values() if self._has_not_moved(last) else ()
        processes = set(last.callers.values())
        return next((each for each in sessions if each.expiry and each.process in processes), None)

    def _is_late(self, caller: Session, last: LastRestore) -> bool:
        """Whether the earlier callers live, and a task of theirs still waits for a rank."""
        alive = {session.process for session in self._sessions.values()}
        ended = {process for id, process in last.callers.items() if id not in self._sessions}
        return (
            alive >= ended
            and caller.process not in ended  # or else it is starting again
            and any(_ranks(task) > len(last.callers) for task in self._tasks_with_ranks())
            and self._has_not_moved(last)
        )

    def _has_not_moved(self, last: LastRestore) -> bool:
        """Whether there are lockstep ranks, and they have had no step together since then."""
        steps, tasks = dict(last.steps), self._tasks_with_ranks()
        return bool(tasks) and all(
            task.progress[""].finished.steps <= steps.get(task.key, 0)
            and sum(each.has_taken_part for each in task.member_records.values()) < _ranks(task)
            for task in tasks
        )

    def _tasks_with_ranks(self) -> list[Task]:
        partitions = self._ledger.partitions.values()
        return [task for each in partitions for task in each.tasks.values() if _ranks(task) > 1]

    def _end_work(self, versions: dict[str, int]) -> None:
        """End the groups and the waits that cannot go on at these restored versions."""
        self._limiter.fail_waiting(abandoned("this put has written nothing"))
        parked = self._groups.parked
        for key in list(parked):
            partition, awaited, _ = key
            if awaited != "version":
                parked.fail(key, abandoned(f"this group of {partition} was not admitted"))
            elif (version := versions.get(partition.name)) is None:
                parked.fail(key, abandoned(f"{partition} has gone"))
            elif version < partition.version:
                parked.fail(key, abandoned(f"{partition} is at version {version} again"))
        self._groups.end_all(abandoned("this group is dropped"))

    def _empty(self, versions: dict[str, int]) -> None:
        """Delete every partition. Those to restore keep their objects, on which requests wait."""
        ledger, partitions = self._ledger, dict(self._ledger.partitions)
        highest = {
            name: max(partition.version, ledger.abandoned_versions.get(name, 0))
            for name, partition in partitions.items()
        }
        error = abandoned("this stream has lost its rows")
        for name in partitions:
            self._partitions.remove(name, error)
        while ledger.pending_work:  # the journal's snapshot would miss the blobs that it frees
            ledger.pending_work.run_slice()
        for name in partitions.keys() & versions.keys():
            ledger.partitions[name] = partitions[name]
            if highest[name] > versions[name]:
                ledger.abandoned_versions[name] = highest[name]
        ledger.evictions.clear()


def _ranks(task: Task) -> int:
    """How many ranks must settle each of a task's steps in lockstep. 0 if it is not in lockstep."""
    config = task.config
    return config.shares * (config.replicas or 0) if config.lockstep else 0
