"""Collects events from the handlers, and answers `status` from them."""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import wraps
from itertools import takewhile
from typing import Concatenate, ParamSpec, TypeAlias, TypeVar

from msgspec import msgpack

from tqasync import _wire as wire
from tqasync._controller.feed_interface import Feeds, is_fed, is_managed, pass_of
from tqasync._controller.monitoring.diagnosis import BottleneckFinder, Causes, Diagnosis
from tqasync._controller.monitoring.faults import FaultFinder, SilentUnit
from tqasync._controller.monitoring.history import PartitionHistory
from tqasync._controller.monitoring.stalls import StallFinder, latest_consumers
from tqasync._controller.monitoring.thresholds import patience
from tqasync._controller.monitoring.waits import ADMISSION, BOOKKEEPING, CONSUMERS, RATE_LIMIT, ROOM
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.sessions import ParkedRequest, Session, Sessions
from tqasync._controller.state import Ledger, Partition
from tqasync._controller.state.incremental_work import IncrementalWork, SlicedWork
from tqasync._controller.timers import TimerQueue
from tqasync._controller.writes.capacity import CapacityLimiter
from tqasync._controller.writes.groups import GroupHandler
from tqasync.errors import Error
from tqasync.status import Finding, PartitionStatus, Status, UnitStatus
from tqasync.status._snapshot import counters_of, merge_partitions, top_partitions

logger = logging.getLogger("tqasync.controller.monitor.monitor")

P = ParamSpec("P")
T = TypeVar("T")

Readings: TypeAlias = dict[str, tuple[object, PartitionStatus]]
"""The partitions that have been read for one status."""

Histories: TypeAlias = int | Collection[str]
"""The partitions whose last minutes a status has: so many of the top ones, or those named."""

_AT_ONCE, _PER_SLICE = 64, 16  # partitions
_MAX_TAGS = 256  # of a partition, whose writers are remembered
_ALREADY_EXPLAINED = ("failed", "unknown_field", "absent_rank", "no_places")


def _guarded(
    method: Callable[Concatenate["Monitor", P], T],
) -> Callable[Concatenate["Monitor", P], T | None]:
    """Log a method's exception and return None: a bug in the monitor must not stop the queue."""

    @wraps(method)
    def guarded(self: "Monitor", /, *arguments: P.args, **more: P.kwargs) -> T | None:
        try:
            return method(self, *arguments, **more)
        except Exception as error:
            if self.failure is None:
                logger.exception("monitoring has failed, and its figures may be wrong from now on")
            self.failure = repr(error)
            return None

    return guarded


@dataclass(eq=False)
class Monitor:
    """Keeps a history for each partition, and builds the queue's status and diagnosis."""

    _ledger: Ledger
    _clock: TimerQueue
    _sessions: Sessions
    _schedulers: Schedulers
    _limiter: CapacityLimiter
    _groups: GroupHandler
    _feeds: Feeds
    _warn_after: float

    def __post_init__(self) -> None:
        self._histories: dict[str, PartitionHistory] = {}
        self._with_producers: dict[str, PartitionHistory] = {}  # which a session's end may concern
        self._dirty: dict[PartitionHistory, None] = {}  # those that have changed in this second
        self.second_ends = math.inf
        """When `end_second` is due. Infinite while nothing has changed."""

        self.advanced: dict[str, None] = {}
        """The partitions that have advanced since `observe`."""

        self.is_behind = False
        """Whether the state machine has advanced since `observe`."""

        self._blocked: dict[str, int] = {}  # waiting groups and feeds, by partition
        self._past_passes: dict[str, PartitionStatus] = {}
        self._silent_units: dict[str, float] = {}  # since when
        self._causes: Causes = {}
        self._causes_expire = -math.inf
        self.pending_work = IncrementalWork()
        """Statuses that are being read. No request waits for these, as some do for the ledger's."""

        self.failure: str | None = None
        """The last exception that the monitor has caught in itself."""

        self.units: Callable[[], Mapping[str, UnitStatus]] = dict
        """Lists the storage units, whose bytes the ledger knows."""

    # Events. These lie on the path of every put and step.

    @_guarded
    def end_second(self) -> None:
        """Sample the second that has ended. Call this before anything happens in a later one."""
        dirty, second = self._dirty, self.second_ends
        self._dirty, self.second_ends = {}, math.inf
        for history in dirty:
            history.record(second)

    @_guarded
    def observe(self) -> None:
        """Note who waits after an advance. Answers need not wait for this, but the clock must."""
        names, self.advanced, self.is_behind = self.advanced, {}, False
        for name in names:
            self._observe_partition(name)
        self._observe_producers()

    def _observe_partition(self, name: str) -> None:
        if partition := self._ledger.partitions.get(name):
            self._touch(partition).observe(self._schedulers.in_partition(name), self._clock.now)
            return
        self._with_producers.pop(name, None)
        if (history := self._histories.pop(name, None)) and history.dataset:
            left, past = counters_of(self._build_status(history)), self._past()
            earlier = past.get(history.dataset)
            past[history.dataset] = merge_partitions(earlier, left) if earlier else left

    def _observe_producers(self) -> None:
        """Count the puts, groups and feeds that are still parked as blocked."""
        groups = self._groups.blocked() if self._groups.parked else []
        changed = self._limiter.changed
        blocked = groups + self._feeds.blocked()
        if not (blocked or changed or self._blocked):
            return
        self._limiter.changed = set()
        before, self._blocked = self._blocked, {}
        for name, count in blocked:
            self._blocked[name] = self._blocked.get(name, 0) + count
        opening = {name for name, _ in groups}
        for name in changed.union(before, self._blocked):
            if partition := self._ledger.partitions.get(name):
                cause = self._blockage(partition, opens_groups=name in opening)
                history = self._histories.get(name)
                if history is None or history.blocked.cause != cause or name in changed:
                    history = self._touch(partition)
                    history.blocked = history.blocked.then(self._clock.now, bool(cause), cause)

    def _blockage(self, partition: Partition, *, opens_groups: bool) -> str:
        """What a partition's producers wait for. Empty if none of them waits."""
        if partition.held_back_by and self._blocked_puts(partition.name):
            return RATE_LIMIT
        if self._limiter.waiting[partition.name]:
            return BOOKKEEPING if partition.name in self._limiter.short_of_bookkeeping else ROOM
        if opens_groups:
            return ROOM if partition.admits_groups else ADMISSION
        return CONSUMERS if partition.name in self._blocked else ""

    def _blocked_puts(self, partition: str) -> int:
        return self._limiter.waiting[partition] + self._blocked.get(partition, 0)

    @_guarded
    def trace_group(self, session: Session, request: wire.OpenGroup) -> None:
        """Note who opens a group, and which task's row it consumes."""
        if partition := self._ledger.partitions.get(request.partition):
            source = request.consumes.task if request.consumes else None
            self._trace_rows(partition, session, source)

    @_guarded
    def trace_write(self, session: Session, request: wire.Reserve | wire.Write) -> None:
        """Note whom a write comes from, and which fields and tags a task writes."""
        header = request.header
        if (partition := self._ledger.partitions.get(header.partition)) is None:
            return
        source = header.consumes.task if header.consumes else header.origin
        if source is None:
            known = self._with_producers.get(partition.name)
            is_known = known and known.coverage is partition.coverage and session in known.producers
            if not (is_known and known in self._dirty):  # its advance may be postponed
                self._trace_rows(partition, session, None)
        elif source[0] != partition.name:
            self._trace_rows(partition, session, source)
        elif task := partition.tasks.get(source):
            history = self._touch(partition)
            for name in header.fields:
                if name not in task.config.fields:
                    history.writers[name] = source[1]
            tags = request.tags if isinstance(request, wire.Write) else None
            if tags and tags[0] and len(history.tag_writers) < _MAX_TAGS:
                for name in msgpack.decode(tags[0]):
                    if name not in task.tags:
                        history.tag_writers[name] = source[1]

    def _trace_rows(
        self, partition: Partition, session: Session, source: wire.TaskKey | None
    ) -> None:
        """Note that a client adds rows to a partition, as a consumer of task `source` if given."""
        history, partitions = self._touch(partition), self._ledger.partitions
        history.producers[session] = None
        self._with_producers[partition.name] = history
        if source and source[:2] not in history.sources:
            sources = (*history.sources, source[:2])
            history.sources = {key: None for key in sources if key[0] in partitions}

    @_guarded
    def end_session(self, session: Session, lost: str | None) -> None:
        """Note the producers and the feeds that go with a session. Call this before they do."""
        departure = session.departure(lost)
        for name, history in list(self._with_producers.items()):
            if session in history.producers:
                del history.producers[session]
                if lost or not history.producers:
                    history.producer_departure = departure
            if not history.producers:
                del self._with_producers[name]
        for name, feed in self._ledger.running_feeds():
            if feed.owner == session.id and name in self._histories:
                self._histories[name].feed_left_at = departure.time

    def note_unit_silence(self, unit: str, seconds: float) -> None:
        """Note for how long a storage unit's host has been silent. 0 says that it answers again."""
        self._silent_units.pop(unit, None)
        if seconds:
            self._silent_units[unit] = self._clock.now - seconds

    def _touch(self, partition: Partition) -> PartitionHistory:
        """The partition's history, created if need be, and marked as changed in this second."""
        history = self._histories.get(partition.name)
        if history is None or history.coverage is not partition.coverage:
            dataset_pass = pass_of(self._ledger, partition.name)
            dataset = dataset_pass.dataset if dataset_pass else None
            history = PartitionHistory(partition, dataset, self._clock.now)
            self._histories[partition.name] = history
        if history not in self._dirty:
            self._dirty[history] = None
            history.dirty_at = self._clock.now
            self.second_ends = math.floor(self._clock.now) + 1
        return history

    # Queries

    @property
    def reads_in_slices(self) -> bool:
        """Whether there are so many partitions that a status should `read_ahead`."""
        return len(self._ledger.partitions) > _AT_ONCE

    def answer(self, session: Session, request: wire.GetStatus) -> wire.StatusReply | None:
        """Answer `status`: at once, or, where the partitions are many, between other requests."""
        limits = self._ledger.limits
        if not self.reads_in_slices:
            return wire.StatusReply(request.id, self.status())
        if len(session.holds) >= limits.max_requests:
            raise limits.too_many_requests()
        awaited = "the status of every partition"
        parked = ParkedRequest(session, request.id, None, lambda: awaited, lambda: None)
        self.pending_work.append(self._answer_in_slices(parked))
        return None

    def _answer_in_slices(self, parked: ParkedRequest) -> SlicedWork:
        session, limits, readings = parked.session, self._ledger.limits, Readings()
        yield from takewhile(lambda _: parked.is_open, self.read_ahead(readings))
        if not parked.is_open:
            return
        try:
            if session.backlog > limits.max_backlog:
                raise limits.too_much_unread(session.backlog)
            reply = wire.StatusReply(parked.request, self.status(readings=readings))
        except Error as error:
            parked.fail(error)
        else:
            parked.answer(reply)
            session.backlog += len(msgpack.encode(reply))

    def read_ahead(self, readings: Readings) -> SlicedWork:
        """Read a few partitions in each slice, each of them at one instant."""
        names = list(self._ledger.partitions) if self.reads_in_slices else []
        for start in range(0, len(names), _PER_SLICE):
            yield
            self._read(names[start : start + _PER_SLICE], readings)

    def status(self, histories: Histories = 0, readings: Readings | None = None) -> Status:
        """The queue's status, with the last minutes of some partitions."""
        if (status := self._status(histories, readings or {})) is None:
            raise Error(f"the queue goes on, but a bug keeps it from telling how: {self.failure}")
        return status

    @_guarded
    def _status(self, histories: Histories, readings: Readings) -> Status:
        ledger, now = self._ledger, self._clock.now
        partitions, (diagnosis, _) = self._diagnose(readings)
        if isinstance(histories, int):
            histories = top_partitions(partitions, diagnosis, histories)
        for name in partitions.keys() & histories:
            partitions[name] = replace(partitions[name], history=self._histories[name].series(now))
        held = ledger.blobs.bytes_by_unit
        units = {id: replace(unit, bytes=held.get(id, 0)) for id, unit in self.units().items()}
        capacity, past = self._limiter.capacity, dict(self._past())
        return Status(partitions, ledger.usage.stored, capacity, units, diagnosis, past)

    @_guarded
    def slow_stage(self, partition: str) -> Finding | None:
        """What holds a partition up. Thousands of requests may ask at once, so it is cached."""
        if self._clock.now >= self._causes_expire:
            self._causes_expire = self._clock.now + max(len(self._histories) / 50, 1)
            self._causes = self._diagnose({})[1].causes
        for cause in self._causes.get(partition, ()):
            if cause.partition != partition or cause.kind not in _ALREADY_EXPLAINED:
                return cause
        return None

    @_guarded
    def _read(self, names: list[str], readings: Readings) -> None:
        self.observe()
        for partition in filter(None, map(self._ledger.partitions.get, names)):
            self._reading(partition, readings)

    def _reading(self, partition: Partition, readings: Readings) -> PartitionStatus:
        """A partition's status. An earlier reading stands, unless it lacks a field or a task."""
        name, shape = partition.name, (partition.coverage, partition.schema, len(partition.tasks))
        if name not in readings or readings[name][0] != shape:
            history = self._histories.get(name)
            if history is None or history.coverage is not partition.coverage:
                self._observe_partition(name)
            readings[name] = shape, self._build_status(self._histories[name])
        return readings[name][1]

    def _diagnose(self, readings: Readings) -> tuple[dict[str, PartitionStatus], Diagnosis]:
        """Each partition's status, and the findings that explain it."""
        self.observe()
        ledger, histories = self._ledger, self._histories
        partitions = {
            name: self._reading(each, readings) for name, each in ledger.partitions.items()
        }
        now, least = self._clock.now, patience(self._warn_after)
        latest = latest_consumers(histories)
        datasets = {
            name for name, each in partitions.items() if each.sealed or is_fed(ledger, name)
        }
        stalls = dict(StallFinder(histories, self._paced(), latest, datasets, least, now).stalls())
        units = self._describe_silent_units()
        faults = FaultFinder(partitions, ledger, self._sessions, units, stalls, latest, least, now)
        finder = BottleneckFinder(
            partitions, histories, ledger, self._feeds, self._limiter, faults, stalls, now
        )
        return partitions, finder.diagnose()

    def _describe_silent_units(self) -> list[SilentUnit]:
        """The silent units that hold rows. Those that have been dropped are forgotten."""
        units = self.units() if self._silent_units else {}
        self._silent_units = {id: time for id, time in self._silent_units.items() if id in units}
        held = self._ledger.blobs.bytes_by_unit
        return [
            SilentUnit(id, units[id].host, held[id], self._clock.now - since)
            for id, since in self._silent_units.items()
            if id in held
        ]

    def _paced(self) -> dict[str, set[str]]:
        """For each process, the partitions in which it waits for admission or for a version."""
        paced: dict[str, set[str]] = {}
        for (partition, _, _), waiters in self._groups.parked.items():
            for waiter in waiters.values():
                paced.setdefault(waiter.parked.session.process, set()).add(partition.name)
        return paced

    def _build_status(self, history: PartitionHistory) -> PartitionStatus:
        capacity = self._limiter.capacity_of(history.partition)
        blocked_puts = self._blocked_puts(history.partition.name)
        return history.status(self._clock.now, capacity, blocked_puts)

    def _past(self) -> dict[str, PartitionStatus]:
        """The deleted passes of each dataset, for as long as some manager has it."""
        for name in list(self._past_passes):
            if not is_managed(self._ledger, name):
                del self._past_passes[name]
        return self._past_passes
