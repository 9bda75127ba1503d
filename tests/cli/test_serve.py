"""`tqasync serve` as a real process: how it starts, and what its clients see when it ends."""

import asyncio
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

import tqasync
from tests.logs import capture_warnings
from tqasync import Disconnected
from tqasync._net.address import Address

COMMAND = [sys.executable, "-m", "tqasync", "serve"]
HOW = {"task": "t", "fields": ["x"], "batch_size": 2}


@pytest.fixture
def serve():
    """Starts a controller, and returns once it has said that it is ready."""
    with ExitStack() as stack:

        def start(*flags, **variables):
            process = subprocess.Popen(
                [*COMMAND, *map(str, flags)],
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                umask=0,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            process.banner = process.stderr.readline()
            assert process.banner.startswith("serving "), process.banner + process.stderr.read()
            return process

        yield start


def what_would_outlive(process):
    """Its children, and the shared memory that it maps by name."""
    process = psutil.Process(process.pid)
    return [
        *process.children(),
        *(area for area in process.memory_maps() if "/dev/shm/" in area.path),
    ]


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)


async def waiting_calls(tq):
    """A consumer that lacks rows and a put that lacks room."""
    await tq.declare("p", capacity=8)
    await tq.put("p", {"x": [1]})
    with capture_warnings() as warnings:
        calls = [anext(tq.stream("p", **HOW)), tq.put("p", {"x": [2]})]
        tasks = [asyncio.create_task(call) for call in calls]
        await warnings.next()
    return tasks


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
async def test_it_publishes_its_address_and_stops_cleanly_on_a_signal(serve, tmp_path, number):
    path = tmp_path / "run" / "address"
    process = serve("--address-file", path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(path.parent.iterdir()) == [path]
    address = Address.parse(path.read_text())
    assert process.banner.startswith(f"serving tq://***@127.0.0.1:{address.port} ")
    assert not [area for area in psutil.Process(process.pid).memory_maps() if "torch" in area.path]

    async with tqasync.connect(path.read_text()) as tq:
        calls = await waiting_calls(tq)
        process.send_signal(number)
        for call in calls:
            with pytest.raises(Disconnected, match=f"has stopped: it received {number.name}"):
                await call
    assert (process.communicate(), process.returncode) == (("", ""), 0)
    assert not path.exists()


async def test_flags_come_before_variables(serve):
    variables = {"TQASYNC_CAPACITY": "1MB", "TQASYNC_ADVERTISE_HOST": "localhost"}
    process = serve("--capacity", "3MB", "--no-shared-memory", **variables)
    address = Address.parse(process.stdout.readline())
    assert address.host == "localhost"
    async with tqasync.connect(address.reveal().replace("localhost", "127.0.0.1")) as tq:
        assert (await tq.status()).capacity == 3 << 20
        assert (await tq.get(await tq.put("p", {"x": [1]})))["x"].tolist() == [1]


async def test_a_killed_controller_is_named_and_the_next_starts_in_its_place(serve, tmp_path):
    path = tmp_path / "address"
    process = serve("--address-file", path, TQASYNC_TOKEN="chosen")
    address = path.read_text()
    assert Address.parse(address).token == "chosen"
    async with tqasync.connect(address, reconnect_timeout=0.05) as tq:
        calls = await waiting_calls(tq)
        assert what_would_outlive(process) == []
        process.kill()
        for call in (*calls, tq.status()):
            with pytest.raises(Disconnected, match=r"lost the controller at tq://\*\*\*@"):
                await call
    assert process.communicate() == ("", "")

    serve("--address-file", path, "--port", Address.parse(address).port)
    with pytest.raises(tqasync.Unauthorized):
        await tqasync.connect(address)
    async with tqasync.connect(path.read_text()) as tq:
        assert (await tq.status()).partitions == {}


async def test_a_frozen_controller_is_named_and_serves_again_once_it_thaws(serve, monkeypatch):
    process = serve()
    async with tqasync.connect(process.stdout.readline(), warn_after=0.1) as tq:
        meta = await tq.put("p", {"x": [1]})
        freeze(process)
        with capture_warnings() as warnings, monkeypatch.context() as patch:
            patch.setattr("tqasync._client.connection.SLACK", 0.05)
            status = asyncio.create_task(tq.status())
            await warnings.next("does not answer; is it stopped?")
            for call in (tq.get(meta, timeout=0), tq.put("p", {"x": [2, 3]}, timeout=0)):
                with pytest.raises(Disconnected, match="does not answer; is it stopped"):
                    await call
        process.send_signal(signal.SIGCONT)
        await status
        assert (await tq.get(await tq.find("p")))["x"].tolist() in ([1], [1, 2, 3])
        await tq.clear("p")
        assert (await tq.status()).bytes == 0


def test_a_wrong_setting_is_one_line_and_a_failure(tmp_path):
    def run(flags):
        return subprocess.run([*COMMAND, *flags], capture_output=True, text=True, timeout=60)

    (tmp_path / "file").touch()
    with ThreadPoolExecutor() as pool:
        cases = {
            ("--capacity", "much"): "--capacity (or TQASYNC_CAPACITY): 'much' is not a size",
            ("--storage", "tape://drive"): "unknown storage scheme 'tape'",
            ("--address-file", str(tmp_path / "file" / "a")): "cannot write the address file",
        }
        for result, message in zip(pool.map(run, cases), cases.values(), strict=True):
            (line,) = result.stderr.splitlines()
            assert (result.returncode, result.stdout) == (1, "")
            assert line.startswith(f"tqasync: {message}")
