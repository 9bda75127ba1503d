"""Handles `checkpoint` and `restore`: exports a snapshot in pages, and installs one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from itertools import accumulate, pairwise
from typing import Literal, NoReturn

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tqasync import _wire as wire
from tqasync._controller.persistence import capture, restore, snapshot_checks
from tqasync._controller.persistence.capture import BlobsCopy
from tqasync._controller.persistence.replacement import QueueReplacer
from tqasync._controller.persistence.snapshot import SavedPartition, Snapshot
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.sessions import Session, Sessions, WaitQueue
from tqasync._controller.state import Ledger, MemberRecord, facts
from tqasync._controller.state.incremental_work import CLEARING
from tqasync._controller.writes.capacity import CapacityLimiter
from tqasync._controller.writes.trimming import forget_lost
from tqasync._formats.encoding import decode, encode_in_pieces
from tqasync._sizes import show_size
from tqasync.errors import ConfigError, DataLost, Disconnected, Full

_PIECES, _BYTES = 32, 256 << 10  # of the state in one answer


class CheckpointExport:
    """A checkpoint that a client is reading: the pages left to send, and the blobs kept for it."""

    def __init__(
        self, ledger: Ledger, session: Session, state: Iterator[bytes], blobs: BlobsCopy
    ) -> None:
        self.session = session
        self._ledger = ledger
        self._partitions = list(ledger.partitions.values())
        self._saved = [each for each in self._partitions if each.name not in ledger.feeds.passes]
        self._kept = ledger.blobs.live()
        self._listed: list[int] = []
        self._released = 0
        self.pages = self._generate_pages(state, blobs)
        ledger.blobs.retain(self._kept.nonzero()[0])
        for partition in self._partitions:
            partition.readers += 1

    def release_blobs(self, blobs: int) -> None:
        """Unpin the first `blobs` of the listed blobs, which the client has copied."""
        if blobs > self._released:
            numbers = np.array(self._listed[self._released : blobs], np.int64)
            self._released += len(numbers)
            self._release(numbers)

    def end(self) -> None:
        self._release(self._kept.nonzero()[0])
        for partition in self._partitions:
            partition.readers -= 1

    def _release(self, numbers: NDArray[np.intp]) -> None:
        self._kept[numbers] = False
        self._ledger.blobs.release(numbers)

    def _generate_pages(
        self, state: Iterator[bytes], blobs: BlobsCopy
    ) -> Iterator[wire.CheckpointPage]:
        """Yield the pages of the encoded state, and then those that list the blobs."""
        while pieces := _take_page(state):
            yield wire.CheckpointPage(state=b"".join(pieces))
        for partition in self._saved:
            self._listed += blobs.numbers.pop(partition.usage, ())
        for unsaved in blobs.numbers.values() if self._saved else [self._kept.nonzero()[0]]:
            self._release(np.array(unsaved, np.intp))
        for entries in blobs.parts(self._listed):
            yield wire.CheckpointPage(
                blobs=[entry.name for entry in entries], sizes=[entry.extent for entry in entries]
            )


def _take_page(pieces: Iterator[bytes]) -> list[bytes]:
    """Take as many pieces as go into one page."""
    page, size = [], 0
    for piece in pieces:
        page.append(piece)
        size += len(piece)
        if len(page) == _PIECES or size >= _BYTES:
            break
    return page


@dataclass
class CheckpointHandler:
    """Runs one export at a time, and one replacing restore."""

    _ledger: Ledger
    _sessions: Sessions
    _schedulers: Schedulers
    _limiter: CapacityLimiter
    _replacer: QueueReplacer
    _export: CheckpointExport | None = None
    _restoring: Session | None = None  # the client that is copying a replacing checkpoint in
    parked: WaitQueue[Literal["export", "restore"]] = field(default_factory=WaitQueue)
    """Advance this only while every sampler has heard of every change."""

    # Taking one. Exports run one at a time, so the last to write a path has the latest state.

    def begin(self, session: Session, request: wire.BeginCheckpoint) -> None:
        """Park a request for a checkpoint until no other export, and no clear, is under way."""

        def explain() -> str:
            if self._export is None:
                return CLEARING
            process = self._export.session.process
            return f"process {wire.show_process(process)} is still writing another checkpoint"

        attempt = partial(self._begin, session, request.id)
        self.parked.park("export", session, request, attempt, explain)

    def _begin(self, session: Session, request: int) -> wire.CheckpointBegun | None:
        if self._export or self._ledger.pending_work:
            return None
        forget_lost(self._ledger)
        blobs = BlobsCopy(self._ledger.blobs)
        saved = _without_clients(capture.save(self._ledger, blobs, self._schedulers))
        self._export = CheckpointExport(self._ledger, session, encode_in_pieces(saved), blobs)
        session.holds[request] = self._end
        return wire.CheckpointBegun(request)

    def read_page(self, session: Session, request: wire.ReadCheckpoint) -> wire.CheckpointRead:
        if self._export is None or session.holds.get(request.checkpoint_id) != self._end:
            raise Disconnected("the controller restarted during a checkpoint: try again")
        return wire.CheckpointRead(request.id, next(self._export.pages, None))

    def release_blobs(self, session: Session, request: wire.ReleaseBlobs) -> None:
        if self._export and self._export.session is session:
            self._export.release_blobs(request.blobs)

    def _end(self) -> None:
        assert self._export is not None
        self._export.end()
        self._export = None

    # Restoring one

    def begin_restore(self, session: Session, request: wire.BeginRestore) -> None:
        """Park a replacing restore until no other is under way, so that one copy is stored."""
        self._check_fits(wire.Restore(request.id, request.state, request.sizes))
        digest, lineage = _digest(request.state), self._ledger.lineage

        def attempt() -> wire.RestoreBegun | None:
            if self._restoring or self._replacer.absent_peer(session, digest):
                return None
            overlaps = lineage < self._ledger.replaced_at
            is_done = self._replacer.joins_last(session, digest, overlaps=overlaps)
            if not is_done:
                self._restoring, session.holds[request.id] = session, self._end_restore
            return wire.RestoreBegun(request.id, is_done)

        def explain() -> str:
            peer = self._restoring or self._replacer.absent_peer(session, digest) or session
            process = f"process {wire.show_process(peer.process)}"
            if self._restoring:
                return f"{process} is still restoring a checkpoint"
            return f"{process} has just restored this checkpoint, and has lost its connection"

        self.parked.park("restore", session, request, attempt, explain)

    def _end_restore(self) -> None:
        self._restoring = None

    def restore(self, session: Session, request: wire.Restore) -> None:
        """Check that a checkpoint can be restored, and install it if its blobs are stored."""
        if not request.replace:
            self._check_empty()
        self._check_fits(request)
        if request.blobs is None:
            return
        if any(map(self._ledger.blobs.is_lost, request.blobs)):
            raise DataLost("a storage unit has gone with some of its rows: restore it again")
        if not request.replace:
            self._install(_read(request))
        # A peer may have loaded its state while this client copied.
        elif not self._replacer.joins_last(session, digest := _digest(request.state)):
            self._replacer.replace(session, digest, _read(request), self._load)

    def _check_empty(self) -> None:
        for partition in self._ledger.partitions.values():
            rows, tasks = partition.table.rows, partition.tasks.values()
            if rows or partition.groups.running or any(task.steps for task in tasks):
                raise ConfigError(
                    f"only an empty queue takes a checkpoint, and {partition} has {rows} rows "
                    "or work under way: pass replace=True, delete the partition, or restore into a "
                    "new queue"
                )

    def _check_fits(self, request: wire.Restore) -> None:
        """Load the checkpoint into a scratch ledger, to find damage and to measure its size."""
        trial = Ledger(self._ledger.limits)
        try:
            snapshot_checks.check(saved := _read(request))
            restore.load(trial, saved)
        except restore.DAMAGE as error:
            raise DataLost(f"its state is damaged ({error!r:.200})") from None
        # Work under way may have filled the queue to twice its capacity.
        if trial.usage.stored > 2 * self._limiter.capacity:
            raise Full(
                f"it holds {show_size(trial.usage.stored)}, and the queue has a capacity of "
                f"{show_size(self._limiter.capacity)}: raise `capacity`"
            )

    def _install(self, saved: Snapshot) -> None:
        """Load a checkpoint into an empty queue, whose members go on."""
        ledger, schedulers = self._ledger, self._schedulers
        names = [each.name for each in saved.partitions]
        rejoin = [
            schedulers.suspend(scheduler, member)
            for name in names
            for scheduler in schedulers.in_partition(name)
            for member in list(scheduler.members.values())
        ]
        for name in names:
            schedulers.forget(name)
        ledger.lineage += ledger.next_row > 0  # since the checkpoint brings those ids again
        self._load(saved)
        for join in rejoin:
            join()
        for session in self._sessions.values():
            session.send(wire.Restored(ledger.lineage, ledger.replaced_at))

    def _load(self, saved: Snapshot) -> None:
        """Load a checkpoint, whose partitions hold no rows here and have no schedulers."""
        ledger = self._ledger
        restore.load(ledger, saved)
        ledger.reloaded = ledger.is_restored = True
        partitions = [ledger.partitions[each.name] for each in saved.partitions]
        sampler_replay = restore.SamplerReplay(ledger, self._schedulers)
        sampler_replay.begin(saved)
        for partition in partitions:
            ledger.revise(partition)  # so that no client takes it for a schema that it has seen
            partition.groups.last_id = max(partition.groups.last_id, ledger.last_group)
        sampler_replay.rebuild_schedulers(partitions, _no_session)
        for partition in partitions:
            for group in list(partition.groups.running):
                ledger.apply(facts.GroupClosed(partition.name, group, complete=False))


def _digest(state: bytes) -> str:
    """Tell checkpoints apart. A state names its blobs, so it stands for their bytes too."""
    return blake2b(state, digest_size=16).hexdigest()


def _no_session(record: MemberRecord) -> NoReturn:
    raise AssertionError("a checkpoint has no consumers")


def _without_clients(saved: Snapshot) -> Snapshot:
    """A snapshot as a checkpoint holds it: with no sessions, members or passes."""

    def without_members(partition: SavedPartition) -> SavedPartition:
        tasks = [
            replace(task, members=[], closed=set(), departed={}, votes={}, just_loaded=False)
            for task in partition.tasks
        ]
        return replace(partition, tasks=tasks)

    # A pass belongs to its ranks, and is fed anew.
    passes = saved.feeds.passes
    partitions = [without_members(each) for each in saved.partitions if each.name not in passes]
    saved = replace(saved, feeds=saved.feeds.without_clients(), partitions=partitions)
    saved = replace(saved, lineage=0, replaced_at=0, abandoned_versions={}, last_restore=None)
    saved = replace(saved, fences={}, forgotten_fence=-1)
    return replace(saved, sessions={}, evictions={}, kept_for={}, garbage=[])


def _read(request: wire.Restore) -> Snapshot:
    """The state, with its blobs under their new names."""
    saved = _without_clients(decode(Snapshot, request.state))
    if saved.extents != request.sizes:
        raise ValueError("it lists other blobs than the checkpoint holds")
    if (names := request.blobs) is None:
        return saved
    if len(names) != len(request.sizes):
        raise ValueError("some of its blobs were not stored")
    counts = (len(partition.blobs.names) for partition in saved.partitions)
    bounds = pairwise([0, *accumulate(counts)])
    partitions = [
        replace(partition, blobs=replace(partition.blobs, names=names[start:stop]))
        for partition, (start, stop) in zip(saved.partitions, bounds, strict=True)
    ]
    return replace(saved, partitions=partitions)
