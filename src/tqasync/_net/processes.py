"""Names this process for its peers, and tells whether a peer's process on this host has exited."""

import os
import socket
from pathlib import Path

from tqasync._wire import ProcessId


def this_process() -> ProcessId:
    return ProcessId(_pid_namespace(), os.getpid())


def has_exited(process: ProcessId | None) -> bool:
    """Whether a process is known to have exited. That is never known of one on another host."""
    return process is not None and process.namespace == _pid_namespace() and is_gone(process.pid)


def is_gone(pid: int) -> bool:
    """Whether no process with this id runs here. One that is yet to be reaped does not."""
    try:
        os.kill(pid, 0)
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    except (ProcessLookupError, OverflowError):
        return True
    except OSError:
        return False


def _pid_namespace() -> str:
    """Name the set of processes that share pids with this one. A container has its own."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()
