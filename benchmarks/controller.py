"""Starts and stops `tqasync serve` and `tqasync unit` as a user does."""

import os
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

PROGRAM = Path(sysconfig.get_path("scripts"), "tqasync")
READY_TIMEOUT_S = 60
EXIT_TIMEOUT_S = 10


@dataclass(frozen=True)
class Controller:
    pid: int
    address: str = field(repr=False)
    seconds_to_ready: float


@contextmanager
def serve(*flags: str, python: Path | None = None) -> Iterator[Controller]:
    """A controller process that is ready for clients, and is stopped when the block ends.

    `python` is a program that stands in for this interpreter, to run it on another host.
    """
    with TemporaryDirectory() as folder:
        address_file = Path(folder, "address")
        command = [python or sys.executable, PROGRAM, "serve", "--address-file", address_file]
        started = time.perf_counter()
        process = subprocess.Popen([*command, *flags], stdout=subprocess.DEVNULL)
        try:
            _wait_for(address_file, process)
            seconds_to_ready = time.perf_counter() - started
            yield Controller(process.pid, address_file.read_text().strip(), seconds_to_ready)
        finally:
            _stop(process)


@contextmanager
def unit(controller: Controller, python: Path) -> Iterator[None]:
    """A unit on the host of `python`, which is attached until the block ends."""
    variables = os.environ | {"TQASYNC_ADDRESS": controller.address}
    command = [python, PROGRAM, "unit"]
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                print(line.decode(), end="", file=sys.stderr)
                if line.startswith(b"unit "):
                    break
            else:
                raise ChildProcessError(f"tqasync unit exited with status {process.wait()}")
            yield
        finally:
            _stop(process)


def _wait_for(address_file: Path, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + READY_TIMEOUT_S
    while not address_file.exists():
        if process.poll() is not None:
            raise ChildProcessError(f"tqasync serve exited with status {process.returncode}")
        if time.monotonic() > deadline:
            raise TimeoutError(f"tqasync serve was not ready in {READY_TIMEOUT_S} s")
        time.sleep(0.005)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(EXIT_TIMEOUT_S)
    finally:
        process.kill()
        process.wait()
