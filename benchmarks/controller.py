"""Starts and stops `tqasync serve` as a user does."""

import subprocess
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

READY_TIMEOUT_S = 60
EXIT_TIMEOUT_S = 10


@dataclass(frozen=True)
class Controller:
    pid: int
    address: str = field(repr=False)
    seconds_to_ready: float


@contextmanager
def serve(*flags: str) -> Iterator[Controller]:
    """A controller process that is ready for clients, and is stopped when the block ends."""
    program = Path(sysconfig.get_path("scripts"), "tqasync")
    with TemporaryDirectory() as folder:
        address_file = Path(folder, "address")
        started = time.perf_counter()
        process = subprocess.Popen(
            [program, "serve", "--address-file", address_file, *flags], stdout=subprocess.DEVNULL
        )
        try:
            _wait_for(address_file, process)
            seconds_to_ready = time.perf_counter() - started
            yield Controller(process.pid, address_file.read_text().strip(), seconds_to_ready)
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
