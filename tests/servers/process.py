"""A server process whose log can be waited on."""

import os
import shutil
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest


def free_ports(count: int) -> list[int]:
    """Ports that a server can take, and that the system gives to nobody else for a minute."""
    return [_port_in_time_wait() for _ in range(count)]


def _port_in_time_wait() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()  # the end that closes first keeps its port
        return listener.getsockname()[1]


class Process:
    """Runs a command, and collects its output in a thread."""

    def __init__(self, command: list[str], folder: Path) -> None:
        # Where util-linux is installed, the server dies with a test run that is killed.
        prefix = ["setpriv", "--pdeathsig", "KILL"] if shutil.which("setpriv") else []
        self._name = Path(command[0]).name
        self._process = subprocess.Popen(
            [*prefix, *command],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        self._log: list[str] = []
        self._ended = False
        self._changed = threading.Condition()
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def wait_for(self, text: str) -> None:
        """Wait until the server logs `text`, or fail the test with the end of its log."""

        def logged() -> bool:
            return any(text in line for line in self._log)

        with self._changed:
            self._changed.wait_for(lambda: self._ended or logged(), timeout=60)
            if logged():
                return
        self.kill()
        pytest.fail(f"{self._name} never logged {text!r}:\n{''.join(self._log[-30:])}")

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Suspend the server, so that it keeps its sockets and answers nothing."""
        self._process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED)  # until then, its other threads run
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._reader.join()

    def _read_log(self) -> None:
        with self._process.stdout as lines:
            for line in lines:
                with self._changed:
                    self._log.append(line)
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()
