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
    rehearsal: SamplerReplay,
    partitions: Iterable[Partition],
    session_of: Callable[[MemberRecord], Session],
) -> None:
    for partition in partitions:
        for task in list(partition.tasks.values()):
            dealer = consumers.appoint(partition, task)
            dealer.roster.revive(session_of)
            try:
                _equip(ledger, consumers, rehearsal, dealer)
            except ConfigError as error:
                dealer.fail(error)
            dealer.roster.mend()
        ledger.stirred[partition.name] = None


def _equip(
    ledger: Ledger, consumers: Schedulers, rehearsal: SamplerReplay, dealer: TaskScheduler
) -> None:
    partition, task = dealer.partition, dealer.task
    if sampler := rehearsal.samplers.get(task):
        dealer.pool = ReadinessTracker(ledger, partition, task, sampler, rehearsal.fields[task])
    else:
        task.unready()
        if task not in rehearsal.samplers:
            return
        dealer.use(consumers.sampler_for(partition, task.plan))
    # The sampler must have seen the waiting rows, to tell them from those that now come back.
    assert dealer.pool is not None
    if dealer.pool.refresh():
        dealer.roster.undo_spoilt()
