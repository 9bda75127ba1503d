"""`tqasync status`, `top` and `peek`, and what every command has in common."""

import asyncio
import json
import os
import pty
import subprocess
import sys
from contextlib import asynccontextmanager
from importlib import metadata

import psutil
import pytest
import torch

import tqasync
from tests.status.running import Restartable
from tests.status.staged import AWKWARD
from tqasync.cli import main

ESCAPED = r'<img src=x onerror=alert(1)>[red]"\x1b[2J\n\u202e'


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command on a thread, which spares it the imports. Gives its exit, output and error."""

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["tqasync", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return lambda *arguments: asyncio.to_thread(command, *arguments)


@asynccontextmanager
async def on_a_terminal(*arguments, **variables):
    """Gives the process, a way to wait for what it shows, and its keyboard."""
    ours, theirs = pty.openpty()
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tqasync", *arguments),
        env=os.environ | {"TERM": "xterm", "COLUMNS": "200", "LINES": "50"} | variables,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
    )
    screen = asyncio.StreamReader(limit=1 << 24)
    loop = asyncio.get_running_loop()
    loop.add_reader(ours, lambda: screen.feed_data(os.read(ours, 1 << 16)))

    async def shows(text):
        return (await screen.readuntil(text.encode())).decode()

    try:
        yield process, shows, ours
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
        loop.remove_reader(ours)
        os.close(ours)
        os.close(theirs)


async def test_status_prints_the_snapshot_as_text_or_json(tq, run):
    await tq.declare("p", tasks=["t"])
    await tq.put("p", {"x": [1, 2, 3], ("obs", "rgb"): torch.zeros(3, 2)})
    code, text, _ = await run("status", "--address", tq.address)
    assert (code, text.splitlines()[0]) == (0, "● nothing is held up")
    assert "p  3 rows · 48 B" in text
    _, text, _ = await run("status", "--json", "--address", tq.address)
    p = json.loads(text)["partitions"]["p"]
    assert (p["rows"], p["tasks"]["t"]["pending"], p["fields"]["obs.rgb"]["rows"]) == (3, 3, 3)


async def test_peek_shows_shapes_values_and_tags_and_consumes_nothing(tq, run, monkeypatch):
    monkeypatch.setenv("TQASYNC_ADDRESS", tq.address)
    await tq.declare("p", tasks=["t"])
    data = {"ids": [torch.arange(9), torch.arange(2), torch.arange(1)], "text": [AWKWARD, "b", "c"]}
    meta = await tq.put("p", data, keys=["k", "l", "m"], tags=[{"[red]": "\x1b"}, {}, {}])
    await tq.update(meta[1], {("score", "rm"): [0.25]})
    before = await tq.status()
    code, text, _ = await run("peek", "p", "-n", "2")
    assert (code, [" ".join(line.split()) for line in text.splitlines() if line]) == (
        0,
        [
            "p 2 of 3 rows",
            "id 0 key 'k'",
            "ids int64 [9] [0, 1, 2, 3, 4, 5, …]",
            f"text str {AWKWARD!r}",
            r"[red] tag '\x1b'",
            "id 1 key 'l'",
            "ids int64 [2] [0, 1]",
            "text str 'b'",
            "score.rm float32 0.25",
        ],
    )
    assert "id 2" in (await run("peek", "p", "--key", "m"))[1]
    assert await tq.status() == before


async def test_peek_loads_no_pickle_unless_it_is_told_to(run):
    async with tqasync.open(capacity="1MB", allow_pickle=True) as tq:
        await tq.put("p", {"x": [range(3)]})
        peek = ("peek", "p", "--address", tq.address)
        assert "pass --allow-pickle" in (await run(*peek))[1]
        assert "range(0, 3)" in (await run(*peek, "--allow-pickle"))[1]


async def test_a_failure_is_one_line_without_the_token(tq, run):
    wrong, dead = tq.address.replace("@", "x@"), Restartable().address
    for arguments, message in {
        ("status",): "no address",
        ("status", "--address", dead): "no controller answers at tq://***@",
        ("status", "--address", wrong): "refused the token",
        ("peek", AWKWARD, "--address", tq.address): f"there is no partition '{ESCAPED}",
    }.items():
        line, output, _ = await run(*arguments)  # Python prints it, and exits with 1
        assert (line.startswith("tqasync: "), message in line, output) == (True, True, "")
        assert line.isprintable()
    for arguments in (("stats",), ("top", "--interval", "0"), ("peek",), ("top", dead)):
        code, output, error = await run(*arguments)
        assert (code, output, error.count("\n")) == (2, "", 1)
        assert (error.endswith(" --help.\n"), "fixed" in error) == (True, False)


async def test_a_controller_that_cannot_make_a_snapshot_is_not_called_gone(tq, run, monkeypatch):
    monkeypatch.setattr(
        "tqasync._controller.monitoring.history.PartitionHistory.age", lambda *_: 1 / 0
    )
    await tq.put("p", {"x": [1]})
    line, _, _ = await run("status", "--address", tq.address)
    assert line.startswith("tqasync: the queue goes on, but a bug")


async def test_the_command_tells_its_version_and_what_it_can_do(run):
    assert await run("--version") == (0, f"tqasync {metadata.version('tqasync')}\n", "")
    code, text, _ = await run()
    assert code == 0
    assert [name for name in ("serve", "unit", "status", "top", "peek") if name not in text] == []


async def test_top_says_that_the_controller_is_gone_and_goes_on_when_it_returns():
    controller = Restartable()
    top = on_a_terminal("top", "--interval", "0.05", TQASYNC_ADDRESS=controller.address)
    async with top as (process, shows, keyboard):
        await shows("waiting for the controller")
        async with controller.open() as tq:
            await tq.put(AWKWARD, {"x": [1]})
            await shows(ESCAPED)
        await shows("lost the controller")
        async with controller.open() as tq:
            await tq.put("second", {"x": [1]})
            await shows("second")
        assert not [
            area for area in psutil.Process(process.pid).memory_maps() if "torch" in area.path
        ]
        os.write(keyboard, b"q")
        await shows("\x1b[?1049l")  # the screen is given back
        assert await process.wait() == 0


def test_a_command_starts_without_what_only_some_need():
    program = "import sys, tqasync.cli; print(*{'prometheus_client', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], timeout=120).split() == []


async def test_serve_prints_the_link_to_a_terminal():
    async with on_a_terminal("serve", TQASYNC_TOKEN="a b") as (_, shows, _):
        await shows("watch it at http://127.0.0.1:")
        assert (await shows("\n")).strip().endswith("/#token=a%20b")


async def test_delete_removes_a_partition_and_names_one_that_is_not_there(tq, run):
    await tq.put("p", {"x": [1, 2]})
    await tq.put("q", {"x": [1]})
    code, text, _ = await run("delete", "p", "--address", tq.address)
    assert (code, text) == (0, "deleted partition 'p', which held 2 rows\n")
    assert list((await tq.status()).partitions) == ["q"]
    code, *_ = await run("delete", "p", "--address", tq.address)
    assert code == "tqasync: there is no partition 'p'; the queue has 'q'"


async def test_commands_take_the_address_from_a_file(tq, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TQASYNC_ADDRESS", "which the file overrides")
    (tmp_path / "address").write_text(f"{tq.address}\n")
    (tmp_path / "other").write_bytes(b"\xff")
    await tq.put("p", {"x": [1]})
    for command in (["status"], ["peek", "p"], ["checkpoint", "saved"], ["delete", "p"]):
        assert (await run(*command, "--address-file", "address"))[0] == 0
    refusals = {
        "there is no address file missing": ["missing"],
        "other holds no address": ["other"],
        "cannot read the address file .: Is a directory": ["."],
        "and not both": ["address", "--address", tq.address],
    }
    for message, flags in refusals.items():
        for command in (["unit"], ["feed", "a.jsonl", "--partition=p"], ["status"]):
            assert message in (await run(*command, "--address-file", *flags))[0]


async def test_top_follows_the_address_file_to_a_new_controller(tmp_path):
    file = tmp_path / "address"
    async with on_a_terminal("top", "--interval=0.05", f"--address-file={file}") as (_, shows, _):
        await shows("waiting for the controller")
        for name in ("first_partition", "second_partition"):
            async with tqasync.open() as tq:
                await tq.put(name, {"x": [1]})
                file.write_text(tq.address)
                await shows(name)
