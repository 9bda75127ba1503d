"""The rules for a feed's life: who owns it, how it ends, and what its consumers are told.

A feed that fails seals its partition with the error at once. One whose owner has left does so only
when a consumer runs out of rows, since the ranks of a healthy job stop at different times.
"""

from collections.abc import Mapping
from functools import partial

from tqasync import _wire as wire
from tqasync._controller.feeds.seek import FeedSeeker
from tqasync._controller.feeds.sequencer import BatchSequencer
from tqasync._controller.scheduling import explain as diagnosis
from tqasync._controller.scheduling.registry import Schedulers, producer_failed
from tqasync._controller.sessions import ParkedRequest, Session
from tqasync._controller.state import facts
from tqasync._controller.state import feeds as feeding
from tqasync._controller.state.feeds import FeedPhase, FeedRecord
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.partition import Partition
from tqasync._controller.writes import partitions
from tqasync._controller.writes.capacity import CapacityLimiter
from tqasync._schema import Declaration
from tqasync._sizes import show_size
from tqasync.errors import ConfigError, NotFound, ProducerFailed, Sealed


class FeedHandler:
    def __init__(
        self,
        ledger: Ledger,
        sessions: Mapping[str, Session],
        consumers: Schedulers,
        admission: CapacityLimiter,
        sequencer: BatchSequencer,
        feed_seeker: FeedSeeker,
    ) -> None:
        self._ledger = ledger
        self._sessions = sessions
        self._consumers = consumers
        self._admission = admission
        self._sequencer = sequencer
        self._feed_seeker = feed_seeker
        self._changed: dict[str, None] = {}
        self._waits: dict[tuple[Session, int], tuple[ParkedRequest, Partition, str]] = {}
        self._opened_here: set[str] = set()  # owners of feeds without a key
        self._inherited: set[str] = set()  # the processes of the last controller's clients

    # Requests

    def open(self, session: Session, request: wire.OpenFeed) -> wire.FeedOpened:
        partition = self._ledger.ensure(request.partition)
        name = request.key or self._spare_name(partition)
        earlier = self._of(partition).get(name)
        if earlier:
            check_order(f"the feed of {partition}", earlier.params, request.params)
        self._check_open(partition, earlier)
        if request.tasks:
            self._ledger.apply(partitions.declare(partition, Declaration(tasks=request.tasks)))
        if earlier and (earlier.state in ("finished", "failed") or self._is_live(earlier)):
            if not self._is_connected(earlier.owner):
                self._ledger.apply(
                    feeding.FeedAdopted(partition.name, name, session.id, session.process)
                )
            return wire.FeedOpened(request.id, name, None)
        if partition.sealed:
            self._ledger.apply(facts.PartitionUnsealed(partition.name))
        at = earlier.position if earlier else wire.FeedOffset(request.run)
        position = wire.FeedOffset(request.run, at.next, at.ahead)
        self.start(partition, name, session.id, session.process, request.params, position)
        if request.key is None:
            self._opened_here = (self._opened_here & self._owners()) | {session.id}
        self._consumers.expect_feed(partition)
        self._feed_seeker.skip_ahead(partition, unread=True)
        return wire.FeedOpened(request.id, name, self._of(partition)[name].position)

    def start(
        self,
        partition: Partition,
        name: str,
        owner: str,
        process: str,
        params: wire.FeedParams,
        position: wire.FeedOffset,
    ) -> None:
        fact = feeding.FeedStarted(partition.name, name, owner, process, params, position)
        self._ledger.apply(fact)

    def end(self, request: wire.EndFeed) -> None:
        progress = self._ledger.feeding.find(request.partition, request.run)
        if progress is None or progress.state != "running":
            return
        partition = self._ledger.partitions[request.partition]
        if request.error is None:
            self._close(partition, progress, "finished")
            seal = wire.Seal(0, partition.name, progress.name)
            self._ledger.apply(partitions.seal(partition, seal))
        else:
            self._close(partition, progress, "failed", request.error)
            self._fail(partition, request.error)

    def wait(self, session: Session, request: wire.WaitFeed) -> None:
        partition, key = self._ledger.partitions.get(request.partition), (session, request.id)
        if partition is None or request.name not in self._of(partition):
            raise NotFound(f"partition {request.partition!r} was deleted, and its feed with it")
        explain = partial(self.explain, partition)
        wait = ParkedRequest(
            session, request.id, request.timeout, explain, partial(self._forget, key)
        )
        self._waits[key] = wait, partition, request.name

    # Events

    def recover(self) -> None:
        self._inherited = set(self._ledger.sessions.values())

    def meet(self, process: str) -> None:
        """If the job has outlived the last controller, nobody is starting its feeds again."""
        if process in self._inherited:
            self._inherited = set()
            self._opened_here = self._owners()

    def notice(self, partition: Partition) -> None:
        """The partition, or one of its consumers, has changed."""
        if partition.name in self._ledger.feeding.feeds:
            self._changed[partition.name] = None

    def part_with(self, session: Session, lost: str | None) -> None:
        for name, feeds in self._ledger.feeding.feeds.items():
            for progress in feeds.values():
                if progress.owner == session.id and progress.state == "running":
                    self._leave(self._ledger.partitions[name], progress, lost or "left it")

    def advance(self) -> None:
        self._sequencer.advance()
        while self._changed:
            name, _ = self._changed.popitem()
            if partition := self._ledger.partitions.get(name):
                self._look_at(partition)
        for key, (wait, partition, name) in list(self._waits.items()):
            progress = self._of(partition).get(name)
            if progress is None or self._ledger.partitions.get(partition.name) is not partition:
                wait.fail(NotFound(f"{partition} was deleted, and its feed with it"))
            elif progress.state == "running":
                continue
            elif progress.state == "finished":
                wait.answer(wire.Done(wait.request))
            else:
                wait.fail(ProducerFailed(f"the feed of {partition} failed: {progress.reason}"))
            self._forget(key)

    def explain(self, partition: Partition) -> str:
        running = [it for it in self._of(partition).values() if it.state == "running"]
        reasons = [self._explain(partition, progress) for progress in running]
        return "; ".join(reasons) or f"{partition} is not sealed, and no feed is running"

    # The rest

    def _of(self, partition: Partition) -> dict[str, FeedRecord]:
        return self._ledger.feeding.feeds.get(partition.name, {})

    def _owners(self) -> set[str]:
        every = self._ledger.feeding.feeds.values()
        return {it.owner for feeds in every for it in feeds.values() if it.owner}

    def _is_live(self, progress: FeedRecord) -> bool:
        return progress.state == "running" and self._is_connected(progress.owner)

    def _is_connected(self, session: str) -> bool:
        return session in self._sessions and self._sessions[session].expiry is None

    def _spare_name(self, partition: Partition) -> str:
        """A feed without a key is a new one, or else goes on with one that was restored."""
        feeds, number = self._of(partition), 0
        while (it := feeds.get(f"#{number}")) and (
            it.owner in self._opened_here or self._is_live(it)
        ):
            number += 1
        return f"#{number}"

    def _check_open(self, partition: Partition, earlier: FeedRecord | None) -> None:
        feeds = self._of(partition)
        if earlier and (earlier.state != "left" or partition.error == earlier.reason):
            return
        if partition.sealed:
            raise Sealed(f"{partition} is sealed and cannot be fed: delete it, or feed another")
        if not earlier and len(feeds) >= (partition.schema.declared.producers or 1):
            raise ConfigError(
                f"{partition} already has a feed: give both the same `key` to share or resume it, "
                f"declare({partition.name!r}, producers={len(feeds) + 1}) for another, or delete it"
            )

    def _look_at(self, partition: Partition) -> None:
        if partition.supply is None:
            partition.supply = partial(self.explain, partition)
        for progress in self._of(partition).values():
            if progress.state == "left" and self._has_run_dry(partition):
                self._fail(partition, progress.reason)

    def _has_run_dry(self, partition: Partition) -> bool:
        if partition.name in self._ledger.feeding.passes and not partition.schema.fields:
            return True  # its ranks are waiting to learn them
        return any(scheduler.idle for scheduler in self._consumers.schedulers(partition.name))

    def _leave(self, partition: Partition, progress: FeedRecord, how: str) -> None:
        reason = (
            f"the feed's owner, process {wire.show_process(progress.process)}, {how} before batch "
            f"{progress.next}: keep it open until its consumers are done, or await feed.wait()"
        )
        self._close(partition, progress, "left", reason)

    def _close(
        self, partition: Partition, progress: FeedRecord, state: FeedPhase, why: str = ""
    ) -> None:
        self._ledger.apply(feeding.FeedEnded(partition.name, progress.name, state, why))

    def _fail(self, partition: Partition, reason: str) -> None:
        if not partition.sealed:
            self._ledger.apply(facts.PartitionSealed(partition.name, None, reason, True))
            self._consumers.fail(partition.name, producer_failed(partition))

    def _forget(self, key: tuple[Session, int]) -> None:
        del self._waits[key]

    def _explain(self, partition: Partition, progress: FeedRecord) -> str:
        if not progress.owner:
            return f"the feed of {partition} has no owner, and goes on once `feed` is called again"
        feed = f"the feed of {partition}, in process {wire.show_process(progress.process)},"
        nbytes = self._sequencer.waiting_for_room(partition, progress)
        if nbytes is None:
            return f"{feed} waits for its source or its transform to give batch {progress.next}"
        buffer = self._sequencer.buffer_of(partition, progress)
        if not self._admission.fits(partition, nbytes):
            return f"{feed} has {self._admission.explain(partition, nbytes)}"
        reasons = [f"{feed} has filled its buffer of {show_size(buffer)}"]
        for name, scheduler in self._consumers.declared(partition):
            if reason := diagnosis.of_holder(
                partition, name, scheduler.membership if scheduler else None
            ):
                reasons.append(reason)
        return "; ".join(reasons)


def check_order(what: str, before: wire.FeedParams, after: wire.FeedParams) -> None:
    """Callers that share a feed, or resume one, must mean the same rows by a batch's number."""
    differences = [
        f"{name}={value!r}, not {after.order.get(name)!r}"
        for name, value in before.order.items()
        if value != after.order.get(name)
    ]
    if differences:
        raise ConfigError(
            f"{what} was opened with {', and '.join(differences)}: "
            "give the same source and arguments, or another `key`"
        )
