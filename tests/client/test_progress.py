"""The progress bar of a stream and of a loader."""

import io
import re
import sys

import pytest

import tqasync
from tqasync import Rank

HOW = {"task": "t", "fields": ["x"], "batch_size": 2}


class Terminal(io.StringIO):
    def isatty(self):
        return True


def counts(text):
    return re.findall(r"([\d,/]+) rows(?!/)", text)


async def test_the_total_appears_once_the_partition_is_sealed(tq, capsys):
    await tq.put("p", {"x": list(range(7))})
    async for _, meta in tq.stream("p", progress=True, **HOW):
        if meta.step == 0:
            assert capsys.readouterr().err == "t  2 rows\n"
            await tq.seal("p")
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith(f"t  {'━' * 24} 100%  7/7 rows")


async def test_a_stream_that_resumes_goes_on_where_the_task_stood(tq, capsys):
    await tq.put("p", {"x": list(range(10))})
    await tq.seal("p")
    async for _ in tq.stream("p", max_steps=3, **HOW):
        pass
    assert capsys.readouterr().err == ""
    async with tq.stream("p", progress=True, **HOW) as stream:
        await anext(stream)
    assert counts(capsys.readouterr().err)[0] == "8/10"


async def test_a_rank_counts_the_rows_of_all_ranks_up_to_its_own_step(tq, capsys):
    await tq.put("p", {"x": list(range(12))})
    await tq.seal("p")
    async with tq.stream("p", rank=Rank(1, 2), progress=True, **HOW) as late:
        async for _ in tq.stream("p", rank=Rank(0, 2), **HOW):
            pass
        await anext(late)
        assert counts(capsys.readouterr().err) == ["4/12"]


def test_a_loader_redraws_one_line_on_a_terminal_and_ends_it(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with tqasync.sync.open(capacity="1MB") as tq:
        tq.put("p", {"x": list(range(6))})
        tq.seal("p")
        dataset = tqasync.StreamingDataset(tq.address, "p", **HOW | {"task": "\x1b[2J"})
        assert len(list(tqasync.StreamingDataLoader(dataset, progress=True))) == 3
    shown = terminal.getvalue()
    assert (shown[:8], shown.count("\n"), shown[-1]) == ("\r\\x1b[2J", 1, "\n")
    assert (counts(shown)[0], counts(shown)[-1]) == ("2/6", "6/6")


async def read_all(tq, **arguments):
    return [meta async for _, meta in tq.stream("p", progress=True, **HOW | arguments)]


@pytest.fixture
async def sealed(tq):
    await tq.put("p", {"x": list(range(6))})
    await tq.seal("p")


async def test_a_notebook_gets_one_redrawn_line_without_escape_codes(tq, sealed, monkeypatch):
    notebook = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stderr", notebook)
    await read_all(tq)
    shown = notebook.getvalue()
    assert (shown[:4], shown.count("\n"), "\x1b" in shown) == ("\rt  ", 1, False)
    assert counts(shown)[-1] == "6/6"


async def test_a_bar_never_wraps_on_a_narrow_terminal(tq, sealed, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("COLUMNS", "30")
    monkeypatch.setenv("TERM", "xterm")
    await read_all(tq, task="a long name with spaces " * 3)
    lines = re.sub(r"\x1b\[[\d;]*m", "", terminal.getvalue()).removesuffix("\n").split("\r")
    assert {len(line) for line in lines[1:]} == {29}


async def test_two_bars_leave_the_prints_of_the_loop_alone(tq, sealed, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    async for _, meta in tq.stream("p", progress=True, **HOW):
        print("step", meta.step)
        await read_all(tq, task=f"inner {meta.step}")
    assert capsys.readouterr().out == "step 0\nstep 1\nstep 2\n"
    finished = [line.rpartition("\r")[2] for line in terminal.getvalue().split("\n")[:-1]]
    assert [line.split("  ")[0] for line in finished] == ["inner 0", "inner 1", "inner 2", "t"]
    assert [counts(line) for line in finished] == [["6/6"]] * 4


async def test_a_broken_stderr_does_not_stop_a_stream(tq, sealed, monkeypatch):
    class Broken(Terminal):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stderr", Broken())
    assert len(await read_all(tq)) == 3
