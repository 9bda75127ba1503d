"""What the rules tell of their work, and the snapshot that comes of it."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from typing import Concatenate, ParamSpec, TypeAlias, TypeVar

from tqasync import _wire as wire
from tqasync._controller.feeds.sequencer import BatchSequencer
from tqasync._controller.monitoring.diagnosis import BottleneckFinder, gravest_first
from tqasync._controller.monitoring.history import PartitionHistory
from tqasync._controller.monitoring.status_builder import StatusBuilder
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.sessions import TimerQueue
from tqasync._controller.state.incremental_work import Chore
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.partition import Partition
from tqasync._controller.writes.capacity import CapacityLimiter
from tqasync._controller.writes.groups import GroupHandler
from tqasync.errors import Error
from tqasync.status import Finding, PartitionStatus, Status, UnitStatus
from tqasync.status._cardinality import counters_of, foremost, together

logger = logging.getLogger("tqasync.controller.monitor.monitor")

P = ParamSpec("P")
T = TypeVar("T")

Readings: TypeAlias = dict[str, tuple[object, PartitionStatus]]
"""The partitions that have been read for one status."""

_AT_ONCE, _IN_A_TURN = 64, 16  # partitions
_TOLD_BY_A_WAIT = ("failed", "unknown_field", "absent_rank", "no_places")


def _harmless(
    method: Callable[Concatenate["Monitor", P], T],
) -> Callable[Concatenate["Monitor", P], T | None]:
    """No rule depends on the monitor, so a bug here must not stop the queue."""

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


class Monitor:
    def __init__(
        self,
        ledger: Ledger,
        clock: TimerQueue,
        consumers: Schedulers,
        admission: CapacityLimiter,
        rollouts: GroupHandler,
        sequencer: BatchSequencer,
    ) -> None:
        self._ledger = ledger
        self._clock = clock
        self._consumers = consumers
        self._admission = admission
        self._rollouts = rollouts
        self._sequencer = sequencer
        self._watches: dict[str, PartitionHistory] = {}
        self._dirty: dict[PartitionHistory, None] = {}  # those that have changed in this second
        self._second_ends = math.inf
        self._blocked: dict[str, int] = {}  # waiting groups and feeds, by partition
        self._past_passes: dict[str, PartitionStatus] = {}
        self._causes: dict[str, list[Finding]] = {}
        self._causes_expire = -math.inf
        self.failure: str | None = None
        """The last bug that it has met."""

        self.units: Callable[[], Mapping[str, UnitStatus]] = dict
        """Lists the storage units, whose bytes the ledger knows."""

    # What the rules tell. These lie on the path of every put and step.

    @_harmless
    def tick(self, now: float) -> None:
        """Call this before anything happens at `now`."""
        if now >= self._second_ends:
            dirty, second = self._dirty, self._second_ends
            self._dirty, self._second_ends = {}, math.inf
            for watch in dirty:
                watch.record(second)

    @_harmless
    def observe(self, name: str) -> None:
        """A partition has changed, and its consumers have gone as far as they can."""
        if partition := self._ledger.partitions.get(name):
            self._stir(partition).observe(self._consumers.schedulers(name), self._clock.now)
        elif (watch := self._watches.pop(name, None)) and watch.dataset:
            left, past = counters_of(self._report(watch)), self._past()
            earlier = past.get(watch.dataset)
            past[watch.dataset] = together(earlier, left) if earlier else left

    @_harmless
    def observe_producers(self) -> None:
        """The puts, groups and feeds that still wait are blocked."""
        lines, turned = self._rollouts.blocked() + self._sequencer.blocked(), self._admission.turned
        if not (lines or turned or self._blocked):
            return
        self._admission.turned = set()
        before, self._blocked = self._blocked, {}
        for name, count in lines:
            self._blocked[name] = self._blocked.get(name, 0) + count
        for name in turned | (before.keys() ^ self._blocked.keys()):
            if partition := self._ledger.partitions.get(name):
                watch = self._stir(partition)
                watch.blocked = watch.blocked.then(self._clock.now, self._blocked_puts(name) > 0)

    def _blocked_puts(self, partition: str) -> int:
        return self._admission.waiting[partition] + self._blocked.get(partition, 0)

    @_harmless
    def trace_rows(self, name: str, source: wire.TaskKey) -> None:
        """A consumer of this task adds rows to that partition."""
        partitions = self._ledger.partitions
        if name in partitions and source[:2] not in (watch := self._stir(partitions[name])).sources:
            watch.sources = {it: None for it in (*watch.sources, source[:2]) if it[0] in partitions}

    @_harmless
    def trace_write(self, header: wire.WriteHeader) -> None:
        source = header.consumes.task if header.consumes else header.origin
        if source is None or (partition := self._ledger.partitions.get(header.partition)) is None:
            return
        if source[0] != partition.name:
            self.trace_rows(partition.name, source)
        elif task := partition.tasks.get(source):
            writers = self._stir(partition).writers
            for name in header.fields:
                if name not in task.config.fields:
                    writers[name] = source[1]

    def _stir(self, partition: Partition) -> PartitionHistory:
        watch = self._watches.get(partition.name)
        if watch is None or watch.fill is not partition.fill:
            shard = self._ledger.feeding.passes.get(partition.name)
            watch = PartitionHistory(partition, shard.dataset if shard else None, self._clock.now)
            self._watches[partition.name] = watch
        if watch not in self._dirty:
            self._dirty[watch] = None
            watch.dirty_at = self._clock.now
            self._second_ends = math.floor(self._clock.now) + 1
        return watch

    # What is asked

    @property
    def takes_turns(self) -> bool:
        """Whether there are so many partitions that a status should `read_ahead`."""
        return len(self._ledger.partitions) > _AT_ONCE

    def read_ahead(self, readings: Readings) -> Chore:
        """Read a few partitions in each turn, each of them at one instant."""
        names = list(self._ledger.partitions) if self.takes_turns else []
        for start in range(0, len(names), _IN_A_TURN):
            yield
            self._read(names[start : start + _IN_A_TURN], readings)

    def status(self, histories: int = 0, readings: Readings | None = None) -> Status:
        """`histories` is for how many partitions, the busiest, to add the last minutes."""
        if (status := self._status(histories, readings or {})) is None:
            raise Error(f"the queue goes on, but a bug keeps it from telling how: {self.failure}")
        return status

    @_harmless
    def _status(self, histories: int, readings: Readings) -> Status:
        ledger, now = self._ledger, self._clock.now
        partitions, causes = self._inquire(readings)
        diagnosis = gravest_first(causes)
        for name in foremost(partitions, diagnosis, histories):
            partitions[name] = replace(partitions[name], history=self._watches[name].history(now))
        held = ledger.blobs.bytes_by_unit
        units = {id: replace(it, bytes=held.get(id, 0)) for id, it in self.units().items()}
        capacity, past = self._admission.capacity, dict(self._past())
        return Status(partitions, ledger.usage.held, capacity, units, diagnosis, past)

    @_harmless
    def slow_stage(self, partition: str) -> Finding | None:
        """For the message of a wait. Thousands may ask at once, so an answer stands a while."""
        if self._clock.now >= self._causes_expire:
            self._causes_expire = self._clock.now + max(len(self._watches) / 50, 1)
            _, self._causes = self._inquire({})
        causes = self._causes.get(partition, ())
        news = (it for it in causes if it.partition != partition or it.kind not in _TOLD_BY_A_WAIT)
        return next(news, None)

    @_harmless
    def _read(self, names: list[str], readings: Readings) -> None:
        for partition in filter(None, map(self._ledger.partitions.get, names)):
            self._reading(partition, readings)

    def _reading(self, partition: Partition, readings: Readings) -> PartitionStatus:
        """An earlier one stands, unless it would lack a field or a task."""
        name, shape = partition.name, (partition.fill, partition.schema, len(partition.tasks))
        if name not in readings or readings[name][0] != shape:
            if name not in self._watches or self._watches[name].fill is not partition.fill:
                self.observe(name)
            readings[name] = shape, self._report(self._watches[name])
        return readings[name][1]

    def _inquire(
        self, readings: Readings
    ) -> tuple[dict[str, PartitionStatus], dict[str, list[Finding]]]:
        ledger, watches = self._ledger, self._watches
        partitions = {name: self._reading(it, readings) for name, it in ledger.partitions.items()}
        crowded = self._admission.waiting
        return partitions, BottleneckFinder(
            partitions, watches, ledger, crowded, self._clock.now
        ).causes()

    def _report(self, watch: PartitionHistory) -> PartitionStatus:
        capacity = self._admission.capacity_of(watch.partition)
        blocked_puts = self._blocked_puts(watch.partition.name)
        return StatusBuilder(watch, self._clock.now).partition(capacity, blocked_puts)

    def _past(self) -> dict[str, PartitionStatus]:
        """The deleted passes of each dataset, for as long as some manager has it."""
        catalogs = self._ledger.feeding.catalogs.values()
        for name in list(self._past_passes):
            if not any(name in catalog.datasets for catalog in catalogs):
                del self._past_passes[name]
        return self._past_passes
