"""Starts a run's processes, signals them by their ids, and gathers what they write down.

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

from tests.chaos.history import Diary, History, Log
from tests.chaos.pipeline import Post
from tests.chaos.traps import Traps

_PR_SET_PDEATHSIG = 1


@dataclass(eq=False)
class Member:
    """A part in the pipeline, and the process that now plays it."""

    role: str
    index: int
    work: object
    settings: dict
    proxy: object = None
    who: str = ""
    pid: int | None = None
    traps: Traps = field(default_factory=Traps)
    workers: list = field(default_factory=list)
    doomed: bool = False
    busy: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held by the fault that is at work on it."""


class Crew:
    def __init__(self, folder, seed, prepare):
        """`prepare` is called in each child with its role."""
        self.history = History()
        self.closing = multiprocessing.RawValue("b", 0)
        self.members = []
        self.processes = []
        """All that there ever were, with the loaders' workers."""

        self.crashed = asyncio.Event()
        self._folder, self._seed, self._prepare = folder, seed, prepare
        self._loop = asyncio.get_running_loop()
        self._serials = itertools.count(1)
        self._changed = asyncio.Event()
        self._file = (folder / "history.jsonl").open("wb")
        self._unfinished = b""
        self._reading, self._writing = os.pipe()
        self._alone = False
        os.set_blocking(self._reading, False)
        self._loop.add_reader(self._reading, self._listen)

    def playing(self, *roles):
        return [member for member in self.members if member.role in roles]

    async def until(self, condition):
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    # Processes

    def start(self, member, trap=""):
        serial = next(self._serials)
        member.who = f"{member.role} {member.index} #{serial}"
        member.workers, member.doomed = [], False
        self.set_trap(member, trap)
        if (pid := os.fork()) == 0:
            self._play(member, serial)
        member.pid = pid
        self.processes.append(psutil.Process(pid))
        ended = os.pidfd_open(pid)
        self._loop.add_reader(ended, self._reap, member, ended)

    def set_trap(self, member, place):
        member.doomed |= bool(place)
        member.traps.arm(place)

    async def kill(self, member):
        member.doomed = True
        self.signal(member, signal.SIGKILL)
        await self.gone(member)

    def signal(self, member, number):
        if member.pid:  # it is ours until it has been reaped
            os.kill(member.pid, number)

    async def gone(self, *members):
        await self.until(lambda: not any(member.pid for member in members))

    def _play(self, member, serial):
        diary = Diary(self._writing, member.who, serial)
        try:
            _leave_the_parent(keep=self._writing)
            logging.basicConfig(handlers=[Log(diary)], force=True)
            tempfile.tempdir = str(self._folder / "tmp")
            self._prepare(member.role)
            member.traps.lay()
            random = Random(f"{self._seed}/{serial}")
            work = member.work(Post(diary, random, member.index, member.settings, self.closing))
            if inspect.iscoroutine(work):
                asyncio.run(work)
        except BaseException:  # noqa: BLE001 - the checker judges it
            diary.crash()
        finally:
            os._exit(0)

    def _reap(self, member, ended):
        self._loop.remove_reader(ended)
        os.close(ended)
        code = os.waitstatus_to_exitcode(os.waitpid(member.pid, 0)[1])
        member.pid = None
        self._listen()  # its last words come before its end
        if code == -signal.SIGKILL and member.doomed:
            self.note("killed", member.who)
        elif code:
            self.note("crash", member.who, text=f"it ended with code {code}")
        self._changed.set()

    async def dismiss(self, patience):
        """Kill all that was started from here. What outlives that is noted, and killed too."""
        for member in self.members:
            await self.kill(member)
        os.close(self._writing)
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self.until(lambda: self._alone)  # every descendant holds the pipe
        survivors = [] if self._alone else list(filter(psutil.Process.is_running, self.processes))
        for process in survivors:
            _signal_safely(process, signal.SIGKILL)
        if not self._alone:
            self.note("left", kind="processes", things=[it.pid for it in survivors])
        self._loop.remove_reader(self._reading)
        os.close(self._reading)
        self._file.close()

    async def signal_worker(self, member, choose, number):
        """Signal one of a trainer's workers, once it has some. Returns how to signal it again."""
        while True:
            await self.until(lambda: member.workers)
            worker = choose(member.workers)
            if _signal_safely(worker, number):
                return lambda number: _signal_safely(worker, number)
            member.workers.remove(worker)

    # Records

    def note(self, what, who="the run", **details):
        self._add(json.dumps({"who": who, "what": what, **details}).encode())

    def _listen(self):
        with suppress(BlockingIOError):
            data = os.read(self._reading, 1 << 20)
            *lines, self._unfinished = (self._unfinished + data).split(b"\n")
            for line in lines:
                self._add(line)
            if not data:
                self._alone = True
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
        """A pid may have passed to a stranger by now, unless its parent is still the trainer."""
        for member in self.members:
            if member.who == who and worker.ppid() == member.pid:
                member.workers.append(worker)
                self.processes.append(worker)


def _signal_safely(process, number):
    """psutil refuses if the id has passed to another process."""
    try:
        process.send_signal(number)
    except psutil.NoSuchProcess:
        return False
    return True


def _leave_the_parent(keep):
    """A copy of a proxy's socket would keep a cut connection open."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a killed run leaves nobody
    gc.freeze()  # nothing of the parent's may be finalized here
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor not in (keep, null):
            os.dup2(null, descriptor)
    asyncio._set_running_loop(None)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
