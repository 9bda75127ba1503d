"""Rebuilds what is no part of the ledger: dealers, with their samplers and their members."""

from collections.abc import Callable, Iterable

from tqasync._controller.persistence.sampler_replay import SamplerReplay
from tqasync._controller.scheduling.readiness import ReadinessTracker
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.sessions import Session
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.members import MemberRecord
from tqasync._controller.state.partition import Partition
from tqasync.errors import ConfigError


def rebuild_schedulers(
    ledger: Ledger,
    consumers: Schedulers,
    sampler_replay: SamplerReplay,
    partitions: Iterable[Partition],
    session_of: Callable[[MemberRecord], Session],
) -> None:
    for partition in partitions:
        for task in list(partition.tasks.values()):
            scheduler = consumers.appoint(partition, task)
            scheduler.membership.revive(session_of)
            try:
                _equip(ledger, consumers, sampler_replay, scheduler)
            except ConfigError as error:
                scheduler.fail(error)
            scheduler.membership.mend()
        ledger.dirty[partition.name] = None


def _equip(
    ledger: Ledger, consumers: Schedulers, sampler_replay: SamplerReplay, scheduler: TaskScheduler
) -> None:
    partition, task = scheduler.partition, scheduler.task
    if sampler := sampler_replay.samplers.get(task):
        scheduler.pool = ReadinessTracker(
            ledger, partition, task, sampler, sampler_replay.fields[task]
        )
    else:
        task.unready()
        if task not in sampler_replay.samplers:
            return
        scheduler.use(consumers.sampler_for(partition, task.config))
    # The sampler must have seen the waiting rows, to tell them from those that now come back.
    assert scheduler.pool is not None
    if scheduler.pool.refresh():
        scheduler.membership.undo_spoilt()
