"""The journal's SQLite file: an identity, a base, and the entries written since that base.

All three are opaque bytes here. Opening only reads, so a file that is refused stays as it was.
"""

import sqlite3
import struct
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Final, NamedTuple

from xxhash import xxh3_64_digest

from tqasync._formats.common import check_format, sync_path
from tqasync.errors import ConfigError, DataLost, Error, Full

FORMAT: Final = 1

_APPLICATION: Final = int.from_bytes(b"tqjr")
_HEADER = struct.Struct(">16s44xI4xI")  # SQLite's: its magic, user_version and application_id
_PART = 16 << 20  # SQLite holds a value in memory whole, and none beyond a gigabyte
_DRAFT_PART = 1 << 20
_IDENTITY, _BASE, _ENTRY = range(3)
_SCHEMA = f"""
    PRAGMA auto_vacuum = FULL;
    PRAGMA application_id = {_APPLICATION};
    PRAGMA user_version = {FORMAT};
    CREATE TABLE records (
        number INTEGER PRIMARY KEY, kind INTEGER NOT NULL, data BLOB NOT NULL, digest BLOB NOT NULL
    );
"""


class Contents(NamedTuple):
    identity: bytes
    base: bytes
    entries: list[bytes]


class _Draft(NamedTuple):
    """A rebase under way: a thread writes the new file, while later entries collect here."""

    written: Future[int]
    abandoned: threading.Event
    entries: list[bytes]


class Journal:
    """Reads, appends to and compacts the journal of a state folder, which it keeps locked."""

    def __init__(self, folder: Path, *, fsync: bool) -> None:
        self.path = folder / "journal.sqlite"
        self._draft_path = self.path.with_suffix(".new")
        self._draft: _Draft | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="tqasync-journal")
        self._fsync = fsync
        self._db: sqlite3.Connection | None = None
        self._last = 0
        with self._translate_errors():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = _lock(folder)

    def damaged(self, reason: object) -> DataLost:
        """The error to raise for a journal that cannot be read."""
        return DataLost(
            f"the journal {self.path} is damaged ({reason!s:.200}), and was left as it is: "
            "restore a checkpoint with an empty state_dir"
        )

    def read(self) -> Contents | None:
        """Read and verify every record. None for a new folder."""
        with self._translate_errors():
            if not self.path.exists():
                return None
            self._check_header()
            with closing(sqlite3.connect(f"{self.path.as_uri()}?mode=ro", uri=True)) as db:
                records = db.execute("SELECT * FROM records ORDER BY number").fetchall()
        kinds: list[list[bytes]] = [[], [], []]
        for expected, (number, kind, data, digest) in enumerate(records):
            if number != expected or kind not in range(3) or digest != _digest(number, data):
                raise self.damaged(f"record {expected} is missing or fails its checksum")
            kinds[kind].append(data)
        if not kinds[_IDENTITY] or not kinds[_BASE]:
            raise self.damaged("its first records are missing")
        self._last = len(records) - 1
        return Contents(kinds[_IDENTITY][0], b"".join(kinds[_BASE]), kinds[_ENTRY])

    def create(self, identity: bytes, base: bytes) -> None:
        """Write a new journal atomically, so that a file that exists is either sound or damaged."""
        with self._translate_errors():
            _remove(self.path)
            self._write_draft(identity, [base])
            self._draft_path.replace(self.path)
            sync_path(self.path.parent)
        self._last = 1

    def set_identity(self, identity: bytes) -> None:
        with self._translate_errors():
            self._abandon_draft()  # or one that a killed controller has left
            _insert(self._writer(), 0, _IDENTITY, identity)

    def append(self, entry: bytes) -> None:
        with self._translate_errors():
            _insert(self._writer(), self._last + 1, _ENTRY, entry)
        self._last += 1
        if self._draft:
            self._draft.entries.append(entry)

    def rebase(self, base: bytes) -> None:
        """Replace the base and all entries, or, failing that, change nothing."""
        self._abandon_draft()
        starts = range(0, len(base), _PART)
        with self._translate_errors(), self._writer() as db:
            db.execute("BEGIN")
            db.execute("DELETE FROM records WHERE number > 0")
            for number, start in enumerate(starts, 1):
                _insert(db, number, _BASE, base[start : start + _PART])
        self._last = len(starts)

    @property
    def is_rebasing(self) -> bool:
        return self._draft is not None

    def begin_rebase(self, pieces: Iterable[bytes]) -> Future[int]:
        """`rebase` for a large base: a thread writes it to another file, while entries go on."""
        with self._translate_errors():
            [(identity,)] = self._writer().execute("SELECT data FROM records WHERE number = 0")
        abandoned = threading.Event()
        parts = _rechunk(takewhile(lambda _: not abandoned.is_set(), pieces))
        written = self._thread.submit(self._write_draft, identity, parts)
        self._draft = _Draft(written, abandoned, [])
        return written

    def end_rebase(self) -> tuple[int, int] | None:
        """If the new base is written, switch to its file. Returns the bytes of base and entries."""
        if not (self._draft and self._draft.written.done()):
            return None
        written, _, entries = self._draft
        try:
            with self._translate_errors():
                sizes = written.result(), sum(map(len, entries))
                with closing(sqlite3.connect(self._draft_path)) as db, db:
                    [(last,)] = db.execute("SELECT max(number) FROM records")
                    for number, entry in enumerate(entries, last + 1):
                        _insert(db, number, _ENTRY, entry)
                self._switch_to_draft(last + len(entries))
        finally:
            self._abandon_draft()
        return sizes

    def close(self) -> None:
        if self._draft:
            self._abandon_draft()
        self._thread.shutdown()
        if self._db:
            self._db.close()
        self._lock.close()

    def _write_draft(self, identity: bytes, parts: Iterable[bytes]) -> int:
        _remove(self._draft_path)
        self._draft_path.touch(mode=0o600)
        size = 0
        with closing(sqlite3.connect(self._draft_path)) as db, db:
            db.executescript(_SCHEMA)
            _insert(db, 0, _IDENTITY, identity)
            for number, part in enumerate(parts, 1):
                _insert(db, number, _BASE, part)
                size += len(part)
        return size

    def _switch_to_draft(self, last: int) -> None:
        self._writer().close()
        self._db = None
        if Path(f"{self.path}-wal").exists():  # SQLite would apply it to the new file
            raise ConfigError(f"another program has {self.path} open: close it")
        old = self.path.open("rb")
        try:
            self._draft_path.replace(self.path)
            self._last = last
            sync_path(self.path.parent)
        finally:
            self._thread.submit(old.close)  # which is what frees its blocks, and takes long

    def _abandon_draft(self) -> None:
        if draft := self._draft:
            self._draft = None
            draft.abandoned.set()
            wait([draft.written])
        with suppress(OSError):
            _remove(self._draft_path)

    def _writer(self) -> sqlite3.Connection:
        if self._db is None:
            self._db = sqlite3.connect(self.path, isolation_level=None)
            self._db.executescript(f"""
                PRAGMA journal_mode = WAL;
                PRAGMA synchronous = {"FULL" if self._fsync else "NORMAL"};
                PRAGMA journal_size_limit = {8 << 20};
            """)
        return self._db

    def _check_header(self) -> None:
        with self.path.open("rb") as file:
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        magic, version, application = _HEADER.unpack(header)
        if (magic, application) != (b"SQLite format 3\0", _APPLICATION) or not version:
            raise self.damaged("it does not begin as a journal does")
        check_format(f"the journal {self.path}", version, FORMAT)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_FULL:
                raise Full(f"the disk under {self.path} is full: free some space") from None
            if isinstance(error, OSError) or code in _ENVIRONMENT_ERRORS:
                raise ConfigError(
                    f"cannot use {self.path} ({error}): check that its disk has room and works, "
                    "and that this user may write there"
                ) from None
            raise self.damaged(error) from None


_ENVIRONMENT_ERRORS = (
    sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_BUSY,
)  # fmt: skip


def _lock(folder: Path) -> sqlite3.Connection:
    """Lock the folder against other controllers, including any in this process.

    SQLite's lock ends with its process, and passes to no forked child.
    """
    lock = sqlite3.connect(folder / "lock", timeout=0, isolation_level=None)
    try:
        lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except sqlite3.Error as error:
        lock.close()
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise OSError(f"its lock: {error}") from None
        raise ConfigError(
            f"another controller is using state_dir {folder}: stop it, or choose another folder"
        ) from None
    return lock


def _remove(database: Path) -> None:
    for suffix in ("", "-journal", "-wal", "-shm"):
        Path(f"{database}{suffix}").unlink(missing_ok=True)


def _rechunk(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Regroup pieces into parts large enough for a record, and too small to stall other threads."""
    part = bytearray()
    for piece in pieces:
        for start in range(0, len(piece), _DRAFT_PART):
            part += piece[start : start + _DRAFT_PART]
            if len(part) >= _DRAFT_PART:
                yield bytes(part)
                part.clear()
    yield bytes(part)


def _digest(number: int, data: object) -> bytes | None:
    return xxh3_64_digest(data, seed=number) if isinstance(data, bytes) else None


def _insert(db: sqlite3.Connection, number: int, kind: int, data: bytes) -> None:
    db.execute(
        "INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?)",
        (number, kind, data, _digest(number, data)),
    )
