"""What the rules tell of their work, and the snapshot that comes of it."""

import heapq
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from tqasync import wire
from tqasync.controller.admission import Admission
from tqasync.controller.consumers import Consumers
from tqasync.controller.ledger import Ledger
from tqasync.controller.monitor.report import Report
from tqasync.controller.monitor.verdict import Inquiry
from tqasync.controller.monitor.watch import Watch
from tqasync.controller.partition import Partition
from tqasync.controller.rollouts import Rollouts
from tqasync.controller.sessions import Clock
from tqasync.status import Finding, PartitionStatus, Status, UnitStatus


class Monitor:
    def __init__(
        self,
        ledger: Ledger,
        clock: Clock,
        consumers: Consumers,
        admission: Admission,
        rollouts: Rollouts,
    ) -> None:
        self._ledger = ledger
        self._clock = clock
        self._consumers = consumers
        self._admission = admission
        self._rollouts = rollouts
        self._watches: dict[str, Watch] = {}
        self._stirred: dict[Watch, None] = {}  # those that have changed in this second
        self._second_ends = math.inf
        self._blocked: dict[str, int] = {}  # waiting puts, by partition
        self._verdict: tuple[float, tuple[Finding, ...]] = -math.inf, ()
        self.units: Callable[[], Mapping[str, UnitStatus]] = dict
        """Lists the storage units, whose bytes the ledger knows."""

    # What the rules tell. These lie on the path of every put and step.

    def tick(self, now: float) -> None:
        """Call this before anything happens at `now`."""
        if now >= self._second_ends:
            for watch in self._stirred:
                watch.record(self._second_ends)
            self._stirred.clear()
            self._second_ends = math.inf

    def observe(self, name: str) -> None:
        """A partition has changed, and its consumers have gone as far as they can."""
        if partition := self._ledger.partitions.get(name):
            self._stir(partition).observe(self._consumers.dealers(name), self._clock.now)
        else:
            self._watches.pop(name, None)

    def observe_producers(self) -> None:
        """The puts and groups that still wait are blocked."""
        lines = self._admission.blocked() + self._rollouts.blocked()
        if not lines and not self._blocked:
            return
        before, self._blocked = self._blocked, {}
        for name, count in lines:
            self._blocked[name] = self._blocked.get(name, 0) + count
        for name in before.keys() ^ self._blocked.keys():
            if partition := self._ledger.partitions.get(name):
                watch = self._stir(partition)
                watch.blocked = watch.blocked.then(self._clock.now, name in self._blocked)

    def trace_rows(self, name: str, source: wire.TaskKey) -> None:
        """A consumer of this task adds rows to that partition."""
        if partition := self._ledger.partitions.get(name):
            self._stir(partition).sources[source[:2]] = None

    def trace_write(self, intent: wire.Intent) -> None:
        source = intent.consumes.task if intent.consumes else intent.origin
        if source is None or (partition := self._ledger.partitions.get(intent.partition)) is None:
            return
        if source[0] != partition.name:
            self.trace_rows(partition.name, source)
        elif task := partition.tasks.get(source):
            writers = self._stir(partition).writers
            for name in intent.fields:
                if name not in task.plan.fields:
                    writers[name] = source[1]

    def _stir(self, partition: Partition) -> Watch:
        watch = self._watches.get(partition.name)
        if watch is None or watch.fill is not partition.fill:
            watch = self._watches[partition.name] = Watch(partition, self._clock.now)
        if watch not in self._stirred:
            self._stirred[watch] = None
            watch.stirred_at = self._clock.now
            self._second_ends = math.floor(self._clock.now) + 1
        return watch

    # What is asked

    def status(self, histories: int = 0) -> Status:
        """`histories` is for how many partitions, the busiest, to add the last minutes."""
        ledger, now = self._ledger, self._clock.now
        partitions = {name: self._report(it) for name, it in ledger.partitions.items()}
        diagnosis = Inquiry(partitions, ledger, self._consumers).findings()
        named = {finding.partition for finding in diagnosis}
        for name in heapq.nlargest(
            histories, partitions, lambda name: (name in named, _activity(partitions[name]))
        ):
            partitions[name] = replace(partitions[name], history=self._watches[name].history(now))
        held = ledger.blobs.bytes_by_unit
        units = {id: replace(it, bytes=held.get(id, 0)) for id, it in self.units().items()}
        return Status(partitions, ledger.usage.held, self._admission.capacity, units, diagnosis)

    def _report(self, partition: Partition) -> PartitionStatus:
        name = partition.name
        if name not in self._watches or self._watches[name].fill is not partition.fill:
            self.observe(name)
        report = Report(self._watches[name], self._consumers.dealers(name), self._clock.now)
        return report.partition(self._admission.capacity_of(partition), self._blocked.get(name, 0))

    def slow_stage(self, partition: str) -> Finding | None:
        """For the message of a wait. Thousands may ask at once, so an answer stands a while."""
        if self._clock.now >= self._verdict[0] + max(len(self._watches) / 50, 1):
            self._verdict = self._clock.now, self.status().diagnosis
        slow = ("slow_task", "slow_field", "slow_producers")
        about = (it for it in self._verdict[1] if it.partition == partition and it.kind in slow)
        return next(about, None)


def _activity(partition: PartitionStatus) -> tuple[float, int]:
    return partition.rate + sum(task.rate for task in partition.tasks.values()), partition.bytes
