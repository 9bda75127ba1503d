"""Opens, resumes, repositions and ends feeds, and tracks who owns each.

A feed that fails seals its partition with the error at once. One whose owner has left does so only
when a consumer runs out of rows, since the ranks of a healthy job stop at different times.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._controller.feed_interface import (
    changed_recipe,
    feed_conflict,
    feed_recipe,
    ordered_feed,
)
from tqasync._controller.feeds.sequencer import BatchSequencer
from tqasync._controller.scheduling.registry import Schedulers, producer_failed
from tqasync._controller.sessions import Action, Session, Sessions, WaitQueue
from tqasync._controller.state import Ledger, Partition, Task, facts, recipes
from tqasync._controller.state.feeds import (
    FeedAdopted,
    FeedEnded,
    FeedRecord,
    FeedReweighted,
    FeedStarted,
)
from tqasync._controller.writes import partitions
from tqasync._schema import Declaration
from tqasync.errors import ConfigError, NotFound, ProducerFailed, Sealed

_CANNOT_REWIND = (
    "a state was loaded while the feed's owner was disconnected, and a running feed over an "
    "iterator cannot rewind: open the feed again, with a new iterator"
)
_CANNOT_GO_BACK = (
    "the queue was taken back to a checkpoint, and a running feed over an iterator cannot rewind: "
    "open the feed again, with a new iterator"
)


@dataclass
class FeedSeeker:
    """Restarts an ordered feed at the batch that a saved position names.

    The feed goes back for rows that were freed, or past rows that the position counts. That
    discards the partition's rows, so it is done only for its one declared task.

    A position may also need another recipe than the feed has. Where the feed cannot go to the
    position's batch, it then starts again at its first, if no other task has had a row.
    """

    _ledger: Ledger
    _sessions: Sessions
    _schedulers: Schedulers
    _reassign: Action

    def is_possible(self, partition: Partition, task: Task, *, unread: bool = False) -> bool:
        """Whether the feed can be repositioned. With `unread`, its source is still untouched."""
        return self.can_restart(partition, task, unread=unread) and _is_alone(partition, task)

    def can_restart(self, partition: Partition, task: Task, *, unread: bool = False) -> bool:
        """Whether the feed can put all its rows again for this task, at no cost to another."""
        feed = ordered_feed(self._ledger, partition)
        others = (other for other in partition.tasks.values() if other is not task)
        return (
            feed is not None
            and feed.state != "failed"
            and feed.rows == partition.table.placed  # nobody else has put any
            and (feed.params.repeatable or unread or not self._sessions.is_connected(feed.owner))
            and not any(other.done or len(other.steps) > len(other.unstarted) for other in others)
            and not any(archive.has_had_rows for archive in partition.archives.values())
        )

    def seek(self, partition: Partition, task: Task, mark: wire.Watermark) -> None:
        """Clear the partition, and restart its feed for a task that was just moved to `mark`."""
        ledger, feed = self._ledger, ordered_feed(self._ledger, partition)
        assert feed is not None
        recipe = changed_recipe(ledger, partition, mark)
        kept = recipes.recipe_of(feed.params, max(feed.next, mark.batch + 1))
        params = replace(feed.params, recipe=recipe or kept)
        if not _is_alone(partition, task):
            mark = wire.Watermark()
        for scheduler in self._schedulers.in_partition(partition.name):
            scheduler.membership.undo(list(scheduler.task.unstarted.values()))
        partitions.clear_rows(ledger, self._schedulers, partition, None)
        if partition.sealed:
            ledger.apply(facts.PartitionUnsealed(partition.name))
        # An owner that may be dead must not fail the feed before a restarted job has opened it.
        owner = feed.owner if self._sessions.is_connected(feed.owner) else ""
        former = "" if owner else feed.owner or feed.former_owner
        position = wire.FeedOffset(f"{feed.first_run}+{feed.runs}", mark.batch)
        if recipe and (session := self._sessions.get(owner or former)):
            _warn_of_lost_reweights(session, partition, feed.recipe, recipe)
        ledger.apply(
            FeedStarted(partition.name, feed.name, owner, feed.process, params, position, former)
        )
        ledger.apply(facts.FeedRepositioned(task.key, feed.name, mark.base))
        if recipe:
            self._schedulers.expect_feed(partition)
        self._reassign()

    def resume_restored(self, before: dict[str, dict[str, FeedRecord]]) -> None:
        """Give each restored feed to the client that ran the same one `before` the restore."""
        for partition, feeds in self._ledger.feeds.records.items():
            for feed in list(feeds.values()):
                earlier = before.get(partition, {}).get(feed.name)
                if earlier and _has_same_rows(feed, earlier.params):
                    self._resume_restored(partition, feed, earlier)
        self._reassign()

    def _resume_restored(self, partition: str, feed: FeedRecord, earlier: FeedRecord) -> None:
        apply, name, client = self._ledger.apply, feed.name, earlier.owner or earlier.former_owner
        feed.first_run, feed.runs = earlier.first_run, earlier.runs  # so that no run is repeated
        owner = client if self._sessions.is_connected(client) else ""
        if feed.state != "running":
            if owner:
                apply(FeedAdopted(partition, name, owner, earlier.process))
        elif owner and not earlier.params.repeatable:
            apply(FeedEnded(partition, name, "left", _CANNOT_GO_BACK))
        elif client in self._sessions:
            position = replace(feed.position, run=f"{feed.first_run}+{feed.runs}")
            params = replace(earlier.params, recipe=feed.params.recipe)
            former = "" if owner else client
            apply(FeedStarted(partition, name, owner, earlier.process, params, position, former))

    def note_reconnect(self, session: Session) -> None:
        """Give a client back the feeds that were repositioned while it was disconnected."""
        for name, feeds in self._ledger.feeds.records.items():
            for feed in [feed for feed in feeds.values() if feed.former_owner == session.id]:
                if feed.params.repeatable:
                    self._ledger.apply(FeedAdopted(name, feed.name, session.id, session.process))
                    self._reassign()
                else:
                    self._ledger.apply(FeedEnded(name, feed.name, "left", _CANNOT_REWIND))

    def skip_ahead(self, partition: Partition, *, unread: bool = False) -> None:
        """Move a feed past the rows that its task would only skip, or restart it for that task."""
        for task in partition.tasks.values():
            if (goal := _loaded_mark(task)) and not feed_conflict(self._ledger, partition, goal):
                is_behind = partition.table.placed < goal.base and _is_alone(partition, task)
                is_due = is_behind or changed_recipe(self._ledger, partition, goal)
                if is_due and self.can_restart(partition, task, unread=unread):
                    self.seek(partition, task, goal)

    def warn_of_leak(self, session: Session, partition: Partition, batch: int) -> None:
        """Warn a client that resumes the feed at this batch, if its order there leaks rows."""
        feed = ordered_feed(self._ledger, partition)
        if feed and (legacy := feed.recipe.legacy) and legacy.leaks and batch < legacy.batches:
            session.send(_leak_warning(partition))


def _is_alone(partition: Partition, task: Task) -> bool:
    return partition.schema.declared.tasks == (task.key[1],) and len(partition.tasks) == 1


def _loaded_mark(task: Task) -> wire.Watermark | None:
    """The loaded position that a task has yet to reach, or else its start if that has reweights."""
    start = task.progress[""].finished if "" in task.progress else wire.Watermark()
    is_unread = not start.steps and len(task.steps) == len(task.unstarted)
    return task.goal or (start if is_unread and start.needs_recipe else None)


def _warn_of_lost_reweights(
    owner: Session, partition: Partition, before: wire.Recipe, after: wire.Recipe
) -> None:
    kept = {reweight.weights for reweight in after.reweights or ()}
    if before.reweights and (weights := before.reweights[-1].weights) not in kept:
        shown = ", ".join(f"{weight:.3g}" for weight in weights)
        text = f"a loaded state has undone the reweight of the feed of {partition} to [{shown}]"
        owner.send(wire.Notice(f"{text}: reweight after the load, and await an async stream's"))


def _leak_warning(partition: Partition) -> wire.Notice:
    return wire.Notice(
        f"the feed of {partition} finishes its epoch in the order of the release that began it, "
        "in which the parts of a split blend share rows: until the next epoch, rows that are held "
        "out for validation or testing may be trained on"
    )


@dataclass
class FeedHandler:
    """Handles the requests of feeds' owners, and fails a partition whose feed has stopped."""

    _ledger: Ledger
    _sessions: Sessions
    _schedulers: Schedulers
    _sequencer: BatchSequencer
    _feed_seeker: FeedSeeker
    _changed: dict[str, None] = field(default_factory=dict)
    _parked: WaitQueue[tuple[Partition, str]] = field(default_factory=WaitQueue)
    _opened_here: WeakKeyDictionary[Partition, set[str]] = field(default_factory=WeakKeyDictionary)
    """Each partition's owners of feeds without a key."""

    _inherited: set[str] = field(default_factory=set)  # processes of the last controller's clients

    # Requests

    def open(self, session: Session, request: wire.OpenFeed) -> wire.FeedOpened:
        """Start or resume a feed. The reply has no position if the caller need not run it."""
        partition = self._ledger.ensure(request.partition)
        stopped = request.resumes_stopped and self._stopped_name(partition, request.params)
        name = request.key or stopped or self._spare_name(partition)
        earlier = self._feeds_of(partition).get(name)
        params = request.params
        if earlier:
            params = replace(params, recipe=recipes.inherit(params, earlier.recipe))
            check_same_rows(f"the feed of {partition}", earlier.params, params)
        self._check_open(partition, earlier)
        if (declaration := request.params.declaration(request.tasks)) != Declaration():
            self._ledger.apply(partitions.declare(partition, declaration))
        if earlier and _has_leaking_rows(partition, earlier, params):
            session.send(_leak_warning(partition))
        if earlier and (earlier.state in ("finished", "failed") or self._is_live(earlier)):
            if not self._sessions.is_connected(earlier.owner):
                new = (
                    None
                    if earlier.params.recipe
                    else replace(params, ordered=earlier.params.ordered)
                )
                self._ledger.apply(
                    FeedAdopted(partition.name, name, session.id, session.process, new)
                )
            return wire.FeedOpened(request.id, name, None)
        if partition.sealed:
            self._ledger.apply(facts.PartitionUnsealed(partition.name))
        last = earlier.position if earlier else wire.FeedOffset(request.run)
        position = replace(last, run=request.run)
        self._ledger.apply(
            FeedStarted(partition.name, name, session.id, session.process, params, position)
        )
        if request.key is None:
            earlier_owners = self._opened_here.get(partition, set()) & self._owners(partition)
            self._opened_here[partition] = earlier_owners | {session.id}
        self._schedulers.expect_feed(partition)
        self._feed_seeker.skip_ahead(partition, unread=True)
        goals = [task.goal.batch for task in partition.tasks.values() if task.goal]
        if goals and not earlier:
            self._feed_seeker.warn_of_leak(session, partition, min(goals))
        return wire.FeedOpened(request.id, name, self._feeds_of(partition)[name].position)

    def end(self, session: Session, request: wire.EndFeed) -> None:
        feed = self._ledger.feeds.find_running(request.partition, request.run)
        if feed is None:
            return
        partition = self._ledger.partitions[request.partition]
        if request.error is None:
            self._ledger.apply(FeedEnded(partition.name, feed.name, "finished"))
            self._ledger.apply(partitions.seal(partition, wire.Seal(0, partition.name, feed.name)))
        else:
            self._ledger.apply(FeedEnded(partition.name, feed.name, "failed", request.error))
            self._fail(partition, request.error)

    def reweight(self, session: Session, request: wire.ReweightFeed) -> None:
        """Give a blend new weights, from the first batch that its feed cannot have read."""
        partition = self._ledger.partitions.get(request.partition)
        if partition is None or (feed := self._feeds_of(partition).get(request.name)) is None:
            raise NotFound(f"partition {request.partition!r} was deleted, and its feed with it")
        if feed.state == "failed":
            raise ProducerFailed(f"the feed of {partition} failed: {feed.reason}")
        earlier, legacy = feed.recipe.reweights, feed.recipe.legacy
        if earlier and earlier[-1].weights == request.weights:  # as when every rank calls
            return
        batch = self._sequencer.first_unread(partition, feed)
        if earlier is None or (legacy and batch < legacy.batches):
            raise ConfigError(
                f"the feed of {partition} cannot be reweighted while it finishes an epoch in the "
                "order of the release that began it: wait for its next epoch"
            )
        if feed.params.ahead is None:
            advice = "give the feed `ahead=`, to bound the rows that keep the old weights"
            if feed.state == "finished":
                raise ConfigError(f"the feed of {partition} has put all its rows: {advice}")
            if not earlier:
                late = f"the feed of {partition} follows new weights only from its batch {batch}"
                session.send(wire.Notice(f"{late}, as it has read that far ahead: {advice}"))
        counted = (task.goal.reach for task in partition.tasks.values() if task.goal)
        reweight = wire.Reweight(batch, request.weights, max([partition.table.placed, *counted]))
        self._ledger.apply(FeedReweighted(partition.name, feed.name, reweight))

    def current_recipe(self, session: Session, request: wire.GetRecipe) -> wire.CurrentRecipe:
        ledger, mark = self._ledger, request.mark
        partition = ledger.partitions.get(request.partition)
        if (
            partition is None
            or feed_conflict(ledger, partition, mark)
            or changed_recipe(ledger, partition, mark)
        ):
            return wire.CurrentRecipe(request.id, None)
        return wire.CurrentRecipe(request.id, feed_recipe(ledger, partition, mark))

    def wait(self, session: Session, request: wire.WaitFeed) -> None:
        partition = self._ledger.partitions.get(request.partition)
        if partition is None or request.name not in self._feeds_of(partition):
            raise NotFound(f"partition {request.partition!r} was deleted, and its feed with it")

        def attempt() -> wire.Done | None:
            feed = self._feeds_of(partition).get(request.name)
            if feed is None or self._ledger.is_deleted(partition):
                raise NotFound(f"{partition} was deleted, and its feed with it")
            if feed.state not in ("running", "finished"):
                raise ProducerFailed(f"the feed of {partition} failed: {feed.reason}")
            return wire.Done(request.id) if feed.state == "finished" else None

        why = partial(self._sequencer.describe, partition.name)
        self._parked.park((partition, request.name), session, request, attempt, why)

    # Events

    def recover(self) -> None:
        self._inherited = set(self._ledger.sessions.values())

    def note_process(self, process: str) -> None:
        """Note a client that connects after a controller's restart.

        If the job has outlived the last controller, nobody is starting its feeds again.
        """
        if process in self._inherited:
            self._inherited = set()
            for partition in self._ledger.partitions.values():
                self._opened_here[partition] = self._owners(partition)

    def note_change(self, partition: Partition) -> None:
        """Note that a partition, or one of its consumers, has changed."""
        if partition.name in self._ledger.feeds.records:
            self._changed[partition.name] = None

    def end_session(self, session: Session, lost: str | None) -> None:
        for name, feed in self._ledger.running_feeds():
            if feed.owner == session.id:
                reason = (
                    f"the feed's owner, process {wire.show_process(feed.process)}, "
                    f"{lost or 'left it'} before batch {feed.next}: keep it open until its "
                    "consumers are done, or await feed.wait()"
                )
                self._ledger.apply(FeedEnded(name, feed.name, "left", reason))

    def advance(self) -> None:
        """Advance the feeds. One whose owner has left fails once a consumer is out of rows."""
        self._sequencer.advance()
        while self._changed:
            name, _ = self._changed.popitem()
            if partition := self._ledger.partitions.get(name):
                for feed in self._feeds_of(partition).values():
                    if feed.state == "left" and self._is_out_of_rows(partition):
                        self._fail(partition, feed.reason)
        if self._parked:
            self._parked.advance()

    # Helpers

    def _feeds_of(self, partition: Partition) -> dict[str, FeedRecord]:
        return self._ledger.feeds.records.get(partition.name, {})

    def _owners(self, partition: Partition) -> set[str]:
        return {feed.owner for feed in self._feeds_of(partition).values() if feed.owner}

    def _is_live(self, feed: FeedRecord) -> bool:
        return feed.state == "running" and self._sessions.is_connected(feed.owner)

    def _spare_name(self, partition: Partition) -> str:
        """The name for a feed without a key: a new one, or that of a restored feed to resume."""
        feeds, number = self._feeds_of(partition), 0
        while (feed := feeds.get(f"#{number}")) and (
            feed.owner in self._opened_here.get(partition, ()) or self._is_live(feed)
        ):
            number += 1
        return f"#{number}"

    def _stopped_name(self, partition: Partition, params: wire.FeedParams) -> str | None:
        """The name of a feed without a key that stopped before its end, and gives the same rows.

        Where no further feed may open, any stopped one does, so that the refusal says what differs.
        """
        feeds = self._feeds_of(partition)
        stopped = [
            feed
            for name, feed in feeds.items()
            if re.fullmatch(r"#\d+", name)
            and feed.state in ("running", "left")
            and not self._is_live(feed)
        ]
        for feed in stopped:
            if _has_same_rows(feed, params):
                return feed.name
        is_full = len(feeds) >= (partition.schema.declared.producers or 1)
        return stopped[0].name if stopped and is_full else None

    def _check_open(self, partition: Partition, earlier: FeedRecord | None) -> None:
        feeds = self._feeds_of(partition)
        if earlier and (earlier.state != "left" or partition.error == earlier.reason):
            return
        if partition.sealed:
            raise Sealed(f"{partition} is sealed and cannot be fed: delete it, or feed another")
        if not earlier and len(feeds) >= (partition.schema.declared.producers or 1):
            raise ConfigError(
                f"{partition} already has a feed: give both the same `key` to share or resume it, "
                f"declare({partition.name!r}, producers={len(feeds) + 1}) for another, or delete it"
            )

    def _is_out_of_rows(self, partition: Partition) -> bool:
        if partition.name in self._ledger.feeds.passes and not partition.schema.fields:
            return True  # its ranks are waiting to learn them
        return any(scheduler.idle for scheduler in self._schedulers.in_partition(partition.name))

    def _fail(self, partition: Partition, reason: str) -> None:
        if not partition.sealed:
            self._ledger.apply(facts.PartitionSealed(partition.name, None, reason, True))
            self._schedulers.fail(partition.name, producer_failed(partition))


def _has_leaking_rows(partition: Partition, earlier: FeedRecord, params: wire.FeedParams) -> bool:
    """Whether a feed that is opened again has rows left of an epoch whose order leaks."""
    legacy = recipes.recipe_of(params).legacy
    if legacy is None or not legacy.leaks:
        return False
    table = partition.table
    held = table.columns["batch"][table.live()] if "batch" in table.columns else ()
    return bool(min(held, default=earlier.next) < legacy.batches)


def _has_same_rows(feed: FeedRecord, params: wire.FeedParams) -> bool:
    """Whether a caller with these parameters could resume a feed."""
    with suppress(ConfigError):
        recipe = recipes.inherit(params, feed.recipe)
        check_same_rows(feed.name, feed.params, replace(params, recipe=recipe))
        return True
    return False


def check_same_rows(what: str, before: wire.FeedParams, after: wire.FeedParams) -> None:
    """Check that callers who share or resume a feed mean the same rows by a batch's number."""
    first, second = recipes.recipe_of(before), recipes.recipe_of(after)
    orders = before.order | first.order, after.order | second.order
    if differences := recipes.show_differences(*orders, first.source, second.source):
        raise ConfigError(
            f"{what} was opened with {differences}: "
            "give the same source and arguments, or another `key`"
        )
