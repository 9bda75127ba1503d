"""Signals end `serve` and `unit` at any moment, and each tells the other why."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import AsyncExitStack, suppress

import pytest

import tqasync


@pytest.fixture
async def start():
    async def end(process):
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()

    async def start(*words, **variables):
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "tqasync", *words,
            env=os.environ | variables, stdout=pipe, stderr=pipe,
        )  # fmt: skip
        stack.push_async_callback(end, process)
        return process

    async with AsyncExitStack() as stack:
        yield start


async def test_a_controller_and_its_units_tell_each_other_why_they_stop(start):
    controller = await start("serve", "--capacity", "1MB")
    address = (await controller.stdout.readline()).decode()
    first, second = [await start("unit", TQASYNC_ADDRESS=address) for _ in range(2)]
    for process in (controller, first, second):
        await process.stderr.readline()

    first.send_signal(signal.SIGINT)
    assert b"has left, as it received SIGINT" in await controller.stderr.readline()
    controller.terminate()
    assert (await second.stderr.read()).endswith(b"has stopped: it received SIGTERM\n")
    assert [await process.wait() for process in (controller, first, second)] == [0, 0, 0]


async def test_a_signal_ends_a_start_that_waits(start):
    called = asyncio.Queue()
    mute = await asyncio.start_server(lambda _, writer: called.put_nowait(writer), "127.0.0.1")
    async with mute:
        port = mute.sockets[0].getsockname()[1]
        controller = await start("serve", "--storage", f"redis://127.0.0.1:{port}")
        connection = await called.get()
        controller.terminate()
        assert (await controller.communicate(), controller.returncode) == ((b"", b""), 0)
        connection.close()


async def test_every_call_can_time_out_on_a_frozen_controller(start, monkeypatch):
    controller = await start("serve", "--capacity", "1MB")
    async with tqasync.connect((await controller.stdout.readline()).decode()) as tq:
        await tq.put("p", {"x": [1]})
        stream = tq.stream("p", task="t", fields=["x"], batch_size=1, ack="manual")
        _, meta = await anext(stream)
        controller.send_signal(signal.SIGSTOP)
        await asyncio.to_thread(os.waitid, os.P_PID, controller.pid, os.WSTOPPED | os.WNOWAIT)
        with monkeypatch.context() as patch:
            patch.setattr("tqasync._client.connection.SLACK", 0)
            calls = [call(meta, timeout=0) for call in (tq.ack, tq.release, tq.clear)]
            calls += [call("p", timeout=0) for call in (tq.declare, tq.find, tq.seal, tq.delete)]
            calls += [call("p", 1, timeout=0) for call in (tq.drop_group, tq.set_version)]
            errors = await asyncio.gather(*calls, tq.status(timeout=0), return_exceptions=True)
        controller.send_signal(signal.SIGCONT)
        assert {type(error) for error in errors} == {tqasync.Disconnected}
        assert all("does not answer" in str(error) for error in errors)


def test_a_duplicate_signal_while_the_interpreter_exits_is_ignored():
    program = """
import atexit, os, signal, sys
from tqasync.cli import main

class Ready:
    def write(self, text):
        if text.strip():
            os.kill(os.getpid(), signal.SIGTERM)

    def flush(self):
        pass

atexit.register(os.kill, os.getpid(), signal.SIGTERM)
sys.argv, sys.stdout = ["tqasync", "serve"], Ready()
main()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
