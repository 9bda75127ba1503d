"""Writes the state machine's facts to the journal, compacts it, and recovers from it.

Replies are stored with the facts that they report. A client that missed one asks again, and is
given that reply, so that nothing is done twice.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from msgspec import Struct, field, msgpack

from tqasync import _wire as wire
from tqasync._controller.machine import Effects, StateMachine
from tqasync._controller.persistence import restore
from tqasync._controller.persistence.snapshot import Snapshot
from tqasync._controller.state import facts
from tqasync._formats.encoding import decode, encode, encode_in_pieces
from tqasync._formats.journal import Contents, Journal
from tqasync.errors import Error

logger = logging.getLogger("tqasync.controller.keeping.recorder")

_WORTH_COMPACTING = 2 << 20
# Writing a base of more rows, or deleting more bytes, is left to a thread.
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 50_000, 3 * _WORTH_COMPACTING
_REMOVING = (facts.RowsCleared, facts.PartitionDeleted, facts.RowsFinished, facts.RowsDropped)


class JournalEntry(Struct, array_like=True):
    """One commit: its facts, and the encoded messages that report them, by session."""

    facts: list[facts.Fact]
    sent: list[tuple[str, bytes]]


class JournalBase(Struct):
    """The start of a journal: a snapshot, and the effects that were pending when it was taken."""

    ledger: Snapshot = field(name="ledger", default=Snapshot())
    sent: list[tuple[str, bytes]] = field(name="said", default_factory=list)
    garbage: list[str] = field(name="garbage", default_factory=list)
    orphan_writers: list[str] = field(name="untidy", default_factory=list)


class PendingEffects(NamedTuple):
    """The effects that the driver has yet to complete."""

    sent: Iterable[tuple[str, wire.Message]]
    garbage: list[str]
    orphan_writers: list[str]


class JournalWriter:
    """Recovers a state machine from a journal's contents, and then appends its commits."""

    def __init__(self, machine: StateMachine, journal: Journal, contents: Contents | None) -> None:
        self._machine = machine
        self._journal = journal
        self._base = self._logged = self._base_rows = 0  # the first two in bytes
        self._shrunk = False  # whether rows may have gone since `_is_bloated` last looked
        self.wake: Callable[[], object] = lambda: None
        """Called from another thread when a `commit` is due, even one with no effects."""

        machine.ledger.journaled = True
        if contents:
            try:
                self._recover(contents)
            except Error:
                raise
            except restore.DAMAGE as error:
                raise journal.damaged(repr(error)) from None

    def _recover(self, contents: Contents) -> None:
        base = decode(JournalBase, contents.base)
        entries = [decode(JournalEntry, entry) for entry in contents.entries]
        self._machine.recover(base.ledger, (fact for entry in entries for fact in entry.facts))
        ledger, decoder = self._machine.ledger, msgpack.Decoder(wire.ToClient)
        ledger.blobs.garbage += base.garbage
        ledger.orphan_writers += base.orphan_writers
        for id, data in chain(base.sent, *(entry.sent for entry in entries)):
            if session := self._machine.sessions.get(id):
                session.restore_message(decoder.decode(data))
        self._base, self._logged = len(contents.base), sum(map(len, contents.entries))
        self._base_rows = sum(len(partition.ids) for partition in base.ledger.partitions)

    def commit(self, held: Sequence[Effects], pending: Callable[[], PendingEffects]) -> None:
        """Store these effects, which must be all since the last commit, in one transaction."""
        ledger = self._machine.ledger
        if ledger.reloaded:
            self.compact(pending())
            ledger.reloaded = False
            return
        if applied := [fact for effects in held for fact in effects.facts]:
            sent = _encode_for_resend(pair for effects in held for pair in effects.messages)
            entry = encode(JournalEntry(applied, sent))
            self._journal.append(entry)
            self._logged += len(entry)
            self._shrunk = self._shrunk or any(isinstance(fact, _REMOVING) for fact in applied)
        try:
            self._compact_if_bloated(pending)
        except Error as error:
            logger.warning("the journal could not be compacted, and goes on growing: %s", error)
            self._base_rows = self._logged = 0

    def compact(self, pending: PendingEffects) -> None:
        """Replace the whole journal with a new base."""
        base = encode(self._as_base(pending))
        self._journal.rebase(base)
        self._base, self._base_rows, self._logged = len(base), self._rows(), 0

    def _as_base(self, pending: PendingEffects) -> JournalBase:
        sent, garbage, writers = pending
        return JournalBase(self._machine.snapshot(), _encode_for_resend(sent), garbage, writers)

    def _compact_if_bloated(self, pending: Callable[[], PendingEffects]) -> None:
        """Compact a bloated journal: at once if it is small, or else on a thread."""
        if sizes := self._journal.end_rebase():
            self._base, self._logged = sizes
        if self._journal.is_rebasing or self._machine.ledger.pending_work or not self._is_bloated():
            return
        if (rows := self._rows()) <= _ROWS_AT_ONCE and self._base + self._logged <= _BYTES_AT_ONCE:
            self.compact(pending())
        else:
            written = self._journal.begin_rebase(encode_in_pieces(self._as_base(pending())))
            written.add_done_callback(lambda _: self.wake())
            self._base_rows = rows

    def _is_bloated(self) -> bool:
        """Whether a compaction is paid for: by as many bytes logged, or by half its rows gone."""
        shrunk, self._shrunk = self._shrunk, False
        if self._logged > max(self._base, _WORTH_COMPACTING):
            return True
        return shrunk and self._base > _WORTH_COMPACTING and 2 * self._rows() < self._base_rows

    def _rows(self) -> int:
        return sum(partition.table.rows for partition in self._machine.ledger.partitions.values())


def _encode_for_resend(sent: Iterable[tuple[str, wire.Message]]) -> list[tuple[str, bytes]]:
    """Encode the messages that the next controller may have to send again.

    Offers are made anew. Request 0 is one whose sender expects no reply.
    """
    return [
        (session, msgpack.encode(message))
        for session, message in sent
        if (
            message.id and not message.repeatable
            if isinstance(message, wire.Reply)
            else type(message) in (wire.Evict, wire.GroupEnded, wire.Rejoined)
        )
    ]
