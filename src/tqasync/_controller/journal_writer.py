"""Writes what the rules do to a journal, and brings new rules to where the journal ends.

Replies are stored with the facts that they report. A client that missed one asks again, and is
given that reply, so that nothing is done twice.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from msgspec import Struct, field, msgpack

from tqasync import _wire as wire
from tqasync._controller.machine import Effects, StateMachine
from tqasync._controller.persistence import restore
from tqasync._controller.persistence.snapshot import Snapshot
from tqasync._controller.state import facts
from tqasync._formats.encoding import Decoder, encode, encode_in_pieces
from tqasync._formats.journal import Contents, Journal
from tqasync.errors import Error

logger = logging.getLogger("tqasync.controller.keeping.recorder")

_WORTH_COMPACTING = 2 << 20
# Writing a base of more rows, or deleting more bytes, is left to a thread.
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 50_000, 3 * _WORTH_COMPACTING
_REMOVING = (facts.RowsCleared, facts.PartitionDeleted, facts.RowsFinished, facts.RowsDropped)


class JournalEntry(Struct, array_like=True):
    facts: list[facts.Fact]
    said: list[tuple[str, bytes]]


class JournalBase(Struct):
    ledger: Snapshot = field(name="ledger", default=Snapshot())
    said: list[tuple[str, bytes]] = field(name="said", default_factory=list)
    garbage: list[str] = field(name="garbage", default_factory=list)
    untidy: list[str] = field(name="untidy", default_factory=list)


class PendingEffects(NamedTuple):
    """What the core has yet to see through."""

    said: Iterable[tuple[str, wire.Message]]
    garbage: list[str]
    untidy: list[str]


class JournalWriter:
    def __init__(self, rules: StateMachine, journal: Journal, contents: Contents | None) -> None:
        self._rules = rules
        self._journal = journal
        self._base = self._base_rows = self._logged = 0
        self._shrunk = False
        self.wake: Callable[[], object] = lambda: None
        """Called from another thread when there is cause for a `commit`, even of no turn."""

        rules.ledger.journaled = True
        if contents:
            try:
                self._recover(contents)
            except Error:
                raise
            except restore.DAMAGE as error:
                raise journal.damaged(repr(error)) from None

    def _recover(self, contents: Contents) -> None:
        base = Decoder[JournalBase](JournalBase).decode(contents.base)
        entries = list(map(Decoder[JournalEntry](JournalEntry).decode, contents.entries))
        self._rules.recover(base.ledger, (fact for entry in entries for fact in entry.facts))
        ledger, said = self._rules.ledger, defaultdict(list)
        ledger.blobs.garbage += base.garbage
        ledger.untidy += base.untidy
        for session, data in chain(base.said, *(entry.said for entry in entries)):
            said[session].append(data)
        decoder = msgpack.Decoder(wire.ToClient)
        for session in ledger.sessions:
            self._rules.recall(session, map(decoder.decode, said[session]))
        self._base, self._logged = len(contents.base), sum(map(len, contents.entries))
        self._base_rows = sum(len(partition.ids) for partition in base.ledger.partitions)

    def commit(self, turns: Sequence[Effects], unfinished: Callable[[], PendingEffects]) -> None:
        """Store these turns, which must be all since the last commit, in one transaction."""
        ledger = self._rules.ledger
        if ledger.reloaded:
            self.compact(unfinished())
            ledger.reloaded = False
            return
        if stated := [fact for turn in turns for fact in turn.facts]:
            entry = encode(
                JournalEntry(stated, _worth_keeping(it for t in turns for it in t.messages))
            )
            self._journal.append(entry)
            self._logged += len(entry)
            self._shrunk = self._shrunk or any(isinstance(fact, _REMOVING) for fact in stated)
        try:
            self._keep_small(unfinished)
        except Error as error:
            logger.warning("the journal could not be compacted, and goes on growing: %s", error)
            self._base_rows = self._logged = 0

    def compact(self, unfinished: PendingEffects) -> None:
        base = encode(self._as_base(unfinished))
        self._journal.rebase(base)
        self._base, self._base_rows, self._logged = len(base), self._rows(), 0

    def _as_base(self, unfinished: PendingEffects) -> JournalBase:
        said, garbage, untidy = unfinished
        return JournalBase(self._rules.snapshot(), _worth_keeping(said), garbage, untidy)

    def _keep_small(self, unfinished: Callable[[], PendingEffects]) -> None:
        if sizes := self._journal.end_rebase():
            self._base, self._logged = sizes
        if self._journal.is_rebasing or self._rules.ledger.chores or not self._is_bloated():
            return
        if (rows := self._rows()) <= _ROWS_AT_ONCE and self._base + self._logged <= _BYTES_AT_ONCE:
            self.compact(unfinished())
        else:
            written = self._journal.begin_rebase(encode_in_pieces(self._as_base(unfinished())))
            written.add_done_callback(lambda _: self.wake())
            self._base_rows = rows

    def _is_bloated(self) -> bool:
        """Each compaction is paid for by as many bytes logged, or by half its rows gone."""
        shrunk, self._shrunk = self._shrunk, False
        if self._logged > max(self._base, _WORTH_COMPACTING):
            return True
        return shrunk and self._base > _WORTH_COMPACTING and 2 * self._rows() < self._base_rows

    def _rows(self) -> int:
        return sum(partition.table.rows for partition in self._rules.ledger.partitions.values())


def _worth_keeping(said: Iterable[tuple[str, wire.Message]]) -> list[tuple[str, bytes]]:
    """Offers are made anew. Request 0 is one whose sender expects no reply."""
    return [
        (session, msgpack.encode(it))
        for session, it in said
        if (it.id and not it.repeatable if isinstance(it, wire.Reply) else type(it) is wire.Evict)
    ]
