"""Makes a process kill itself at a chosen point in the product, once it is told to.

A kill from outside would seldom land in a window as narrow as that between a commit and its
replies. A trap only watches, and changes nothing until it springs.
"""

import functools
import multiprocessing
import os
import signal

from tqasync import _wire as wire
from tqasync._client.connection import Connection
from tqasync._controller import journal_writer
from tqasync._controller.driver import ControllerDriver
from tqasync._controller.gc import BlobCollector
from tqasync._controller.persistence.checkpoints import CheckpointHandler
from tqasync._controller.persistence.restore import SamplerReplay
from tqasync._controller.state import facts
from tqasync._formats import journal
from tqasync._formats.checkpoint_file import CheckpointWriter


def _always(*arguments):
    return True


def _states(kind, that=_always):
    def test(journal_writer, held, pending):
        return any(
            isinstance(fact, kind) and that(fact) for effects in held for fact in effects.facts
        )

    return test


def _inserts_a_base(db, number, kind, data):
    return kind == journal._BASE


def _is_a_write(connection, timeout, kind, *arguments):
    return kind is wire.Write


def _installs_a_checkpoint(connection, timeout, kind, *arguments):
    return kind is wire.Restore and len(arguments) > 2


def _has_restored(journal_writer, held, pending):
    return journal_writer._machine.ledger.reloaded


_COMMIT = journal_writer.JournalWriter, "commit"
_OF = {
    "a put": _states(facts.RowsWritten, lambda fact: fact.partition == "prompts" and not fact.keys),
    "a step": _states(facts.LeaseGranted),
    "an ack": _states(facts.RowsFinished),
    "a group": _states(facts.GroupOpened | facts.GroupClosed),
    "a version": _states(facts.VersionSet),
    "a load": _states(facts.StateLoaded),
    "a restore": _has_restored,
}

# Kill point -> the function's owner and name, the calls that count, and whether it runs first.
RUNNING = {
    **{f"before committing {what}": (*_COMMIT, test, False) for what, test in _OF.items()},
    **{f"after committing {what}": (*_COMMIT, test, True) for what, test in _OF.items()},
    "in a compaction": (journal, "_insert", _inserts_a_base, True),
    "after a compaction": (journal.Journal, "rebase", _always, True),
    "within an export": (CheckpointHandler, "read_page", _always, True),
    "before a sweep": (BlobCollector, "delete", _always, False),
}
STARTING = {
    "in its replay": (SamplerReplay, "begin", _always, True),
    "after taking its identity": (journal.Journal, "set_identity", _always, True),
    "on greeting its first client": (ControllerDriver, "serve", _always, False),
    "after its first commit": (journal.Journal, "append", _always, True),
}
WRITING = {
    "between storing and committing": (Connection, "send", _is_a_write, False),
    "within a checkpoint": (CheckpointWriter, "finish", _always, False),
    "within a restore": (Connection, "send", _installs_a_checkpoint, False),
}


def in_controller(subjects):
    """The kill points of a running controller that every job reaches, and those of `subjects`."""
    endings = (*subjects, "a step", "an ack", "a compaction", "a sweep")
    return [point for point in RUNNING if point.endswith(endings)]


class Traps:
    """The kill points of one process. Its parent arms them, through shared memory."""

    def __init__(self):
        self._armed = multiprocessing.RawArray("c", 64)

    def arm(self, point):
        self._armed.value = point.encode()

    def lay(self):
        for point, (owner, name, *when) in (RUNNING | STARTING | WRITING).items():
            setattr(owner, name, self._trapped(getattr(owner, name), point.encode(), *when))

    def _trapped(self, function, point, counts, runs_first):
        @functools.wraps(function)
        def trapped(*arguments, **options):
            if self._armed.value == point and counts(*arguments):
                if runs_first:
                    function(*arguments, **options)
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return trapped
