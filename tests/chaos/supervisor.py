"""Starts a run's processes, signals them by their ids, and collects their records.

Each is a fork of this one, which has imported everything, so that a restart takes milliseconds.
"""

import asyncio
import ctypes
import gc
import inspect
import itertools
import json
import logging
import multiprocessing
import os
import signal
import tempfile
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

import psutil
import torch

from tests.chaos.history import History, LogHandler, Recorder
from tests.chaos.jobs.common import Context
from tests.chaos.traps import Traps

_PR_SET_PDEATHSIG = 1
_SYS_PIDFD_OPEN = 434  # on every architecture


@dataclass(eq=False)
class Child:
    """One part of a job or of its queue, and the process that now runs it."""

    role: str
    index: int
    work: object
    settings: dict
    proxy: object = None
    host: object = None
    who: str = ""
    pid: int | None = None
    traps: Traps = field(default_factory=Traps)
    workers: list = field(default_factory=list)
    expects_kill: bool = False
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while a fault is being injected into this child."""


class Supervisor:
    """Owns the children and their history. `prepare` is called in each child."""

    def __init__(self, folder, seed, prepare, load):
        self.history = History()
        self.closing = multiprocessing.RawValue("b", 0)
        self.children = []
        self.processes = []
        """Every process that was ever started, the loaders' workers included."""

        self.crashed = asyncio.Event()
        self._folder, self._seed, self._prepare = folder, seed, prepare
        self._load = load
        self._loop = asyncio.get_running_loop()
        self._serials = itertools.count(1)
        self._changed = asyncio.Event()
        self._file = (folder / "history.jsonl").open("wb")
        self._partial_line = b""
        self._reading, self._writing = os.pipe()
        self._pipe_closed = False
        os.set_blocking(self._reading, False)
        self._loop.add_reader(self._reading, self._read_records)

    def with_role(self, *roles):
        return [child for child in self.children if child.role in roles]

    async def wait_until(self, condition):
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    # Processes

    def start(self, child, trap=""):
        serial = next(self._serials)
        child.who = f"{child.role} {child.index} #{serial}"
        child.workers, child.expects_kill = [], False
        self.set_trap(child, trap)
        if (pid := os.fork()) == 0:
            self._run_child(child, serial)
        ended = _open_pidfd(pid)
        child.pid = pid
        self.processes.append(psutil.Process(pid))
        self._loop.add_reader(ended, self._reap, child, ended)

    def set_trap(self, child, trap):
        child.expects_kill |= bool(trap)
        child.traps.arm(trap)

    async def kill(self, child):
        child.expects_kill = True
        self.signal(child, signal.SIGKILL)
        await self.wait_exited(child)

    def signal(self, child, number):
        if child.pid:  # it is ours until it has been reaped
            os.kill(child.pid, number)

    async def wait_exited(self, *children):
        await self.wait_until(lambda: not any(child.pid for child in children))

    def _run_child(self, child, serial):
        recorder = Recorder(self._writing, child.who, serial)
        try:
            if child.host:
                _enter_namespaces(child.host.pid)
            _detach_from_parent(keep=self._writing)
            logging.basicConfig(handlers=[LogHandler(recorder)], force=True)
            tempfile.tempdir = str(self._folder / "tmp")
            self._prepare()
            child.traps.lay()
            random = Random(f"{self._seed}/{serial}")
            shared = self.closing, self._folder, self._load
            work = child.work(Context(recorder, random, child.index, child.settings, *shared))
            if inspect.iscoroutine(work):
                asyncio.run(work)
        except BaseException:  # noqa: BLE001 - the checker judges it
            recorder.crash()
        finally:
            os._exit(0)

    def _reap(self, child, ended):
        self._loop.remove_reader(ended)
        os.close(ended)
        code = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
        child.pid = None
        self._read_records()  # its last records come before its exit
        if code == -signal.SIGKILL and child.expects_kill:
            self.note("killed", child.who)
        elif code:
            self.note("crash", child.who, text=f"it ended with code {code}")
        self._changed.set()

    async def stop_all(self, timeout):
        """Kill every child. A descendant that outlives them is recorded, and killed too."""
        for child in self.children:
            await self.kill(child)
        os.close(self._writing)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self.wait_until(lambda: self._pipe_closed)  # every descendant holds the pipe
        survivors = (
            [] if self._pipe_closed else list(filter(psutil.Process.is_running, self.processes))
        )
        for process in survivors:
            _signal_safely(process, signal.SIGKILL)
        if not self._pipe_closed:
            self.note("left", kind="processes", things=[process.pid for process in survivors])
        self._loop.remove_reader(self._reading)
        os.close(self._reading)
        self._file.close()

    async def signal_worker(self, child, choose, number):
        """Signal one of a child's workers, once it has some. Returns how to signal it again."""
        while True:
            await self.wait_until(lambda: child.workers)
            worker = choose(child.workers)
            if _signal_safely(worker, number):
                return lambda number: _signal_safely(worker, number)
            child.workers.remove(worker)

    # Records

    def note(self, what, who="the run", **details):
        self._add(json.dumps({"who": who, "what": what, **details}).encode())

    def _read_records(self):
        with suppress(BlockingIOError):
            data = os.read(self._reading, 1 << 20)
            *lines, self._partial_line = (self._partial_line + data).split(b"\n")
            for line in lines:
                self._add(line)
            if not data:
                self._pipe_closed = True
                self._loop.remove_reader(self._reading)
            self._changed.set()

    def _add(self, line):
        self._file.write(b'{"at": %.3f, %s\n' % (self._loop.time(), line[1:]))
        self.history.add(record := json.loads(line))
        if record["what"] == "crash":
            self.crashed.set()
        elif record["what"] == "worker":
            with suppress(psutil.NoSuchProcess):
                self._adopt(record["who"], psutil.Process(record["pid"]))

    def _adopt(self, who, worker):
        """Track a child's worker, unless its pid has already passed to another process."""
        for child in self.children:
            if child.who == who and worker.ppid() == child.pid:
                child.workers.append(worker)
                self.processes.append(worker)


def _open_pidfd(pid):
    """`os.pidfd_open`, which conda-forge's Python lacks."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).syscall(_SYS_PIDFD_OPEN, pid, 0)) < 0:
        raise OSError(ctypes.get_errno(), f"cannot watch process {pid}")
    return descriptor


def _signal_safely(process, number):
    """Signal the process, and return whether it still existed. psutil detects a reused id."""
    try:
        process.send_signal(number)
    except psutil.NoSuchProcess:
        return False
    return True


def _enter_namespaces(pid):
    """Move this process, which must have only one thread, to the host of another."""
    libc = ctypes.CDLL(None, use_errno=True)
    for kind in ("user", "net"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            if libc.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace of {pid}")


def _detach_from_parent(keep):
    """Drop what the fork inherited: a copy of a proxy's socket would keep a cut connection open."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a killed run leaves no process
    gc.freeze()  # nothing of the parent's may be finalized here
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor not in (keep, null):
            os.dup2(null, descriptor)
    asyncio._set_running_loop(None)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
