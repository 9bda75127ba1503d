"""The base of a large queue is written by a thread, while the journal goes on."""

import sqlite3
import threading
from contextlib import closing

import pytest
import torch

import tqasync
from tqasync._formats.journal import Journal


class SlowBase:
    """A base whose last piece comes when the test says so."""

    def __init__(self):
        self.resume = threading.Event()

    def __iter__(self):
        yield b"new " * 500_000
        self.resume.wait()
        yield b"base"


@pytest.fixture
def journal(tmp_path):
    with closing(Journal(tmp_path, fsync=False)) as opened:
        opened.create(b"identity", b"old base")
        opened.append(b"before")
        yield opened


def finish(journal, base, written):
    base.resume.set()
    written.exception()
    return journal.end_rebase()


def test_entries_go_on_while_a_base_is_written_and_then_follow_it(journal):
    written = journal.begin_rebase(base := SlowBase())
    journal.append(b"during")
    assert journal.end_rebase() is None
    assert journal.read() == (b"identity", b"old base", [b"before", b"during"])

    assert finish(journal, base, written) == (2_000_004, 6)
    journal.append(b"after")
    assert journal.read() == (b"identity", b"".join(base), [b"during", b"after"])


def test_a_base_that_is_overtaken_by_another_is_given_up(journal):
    journal.begin_rebase(base := SlowBase())
    base.resume.set()
    journal.rebase(b"latest")
    assert journal.end_rebase() is None
    assert journal.read() == (b"identity", b"latest", [])
    assert not list(journal.path.parent.glob("*.new*"))


def test_a_journal_that_another_program_reads_is_not_replaced(journal):
    written = journal.begin_rebase(base := SlowBase())
    with closing(sqlite3.connect(journal.path)) as other:
        other.execute("SELECT count(*) FROM records").fetchall()
        with pytest.raises(tqasync.ConfigError, match="another program has"):
            finish(journal, base, written)
    journal.append(b"after")
    assert journal.read() == (b"identity", b"old base", [b"before", b"after"])


async def test_a_large_queue_outlasts_a_kill_during_its_compaction_and_one_after(controller):
    path, rows = controller.settings["state_dir"] / "journal.sqlite", 0

    async def put(count):
        nonlocal rows
        await tq.put("p", {"x": torch.arange(rows, rows := rows + count)})

    async with tqasync.connect(controller.address) as tq:
        first = path.stat().st_ino
        await put(150_000)
        controller.restart()
        while path.stat().st_ino == first:
            await put(1)
        await put(1)
        controller.restart()
        assert torch.equal((await tq.get(await tq.find("p")))["x"], torch.arange(rows))
