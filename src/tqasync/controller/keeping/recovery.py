"""Rebuilds what is no part of the ledger: dealers, with their samplers and their members."""

from collections.abc import Callable, Iterable

from tqasync.controller.books.attendance import Attendee
from tqasync.controller.books.ledger import Ledger
from tqasync.controller.books.partition import Partition
from tqasync.controller.dealing.consumers import Consumers
from tqasync.controller.dealing.dealer import Dealer
from tqasync.controller.dealing.pool import Pool
from tqasync.controller.keeping.rehearsal import Rehearsal
from tqasync.controller.sessions import Session
from tqasync.errors import ConfigError


def revive(
    ledger: Ledger,
    consumers: Consumers,
    rehearsal: Rehearsal,
    partitions: Iterable[Partition],
    session_of: Callable[[Attendee], Session],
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


def _equip(ledger: Ledger, consumers: Consumers, rehearsal: Rehearsal, dealer: Dealer) -> None:
    partition, task = dealer.partition, dealer.task
    if sampler := rehearsal.samplers.get(task):
        dealer.pool = Pool(ledger, partition, task, sampler, rehearsal.fields[task])
    else:
        task.unready()
        if task not in rehearsal.samplers:
            return
        dealer.use(consumers.sampler_for(partition, task.plan))
    # The sampler must have seen the waiting rows, to tell them from those that now come back.
    assert dealer.pool is not None
    if dealer.pool.refresh():
        dealer.roster.undo_spoilt()
