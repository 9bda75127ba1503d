"""Runs a controller in a process that a test kills and starts again."""

import asyncio
import os
import resource
import signal
from contextlib import ExitStack, contextmanager

import tqasync
from tests.client.forked import child
from tqasync._server.service import run_service
from tqasync._settings import Settings


def _serve(pipe, settings):
    async def serve():
        async with run_service(Settings.load(**settings), {}) as service:
            pipe.send(service.address.reveal())
            await service.stopped

    # The fork has copied the test's running loop, and descriptors that it must not keep open.
    asyncio._set_running_loop(None)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor != pipe.fileno():
            os.dup2(0, descriptor)
    try:
        asyncio.run(serve())
    except tqasync.Error as error:
        pipe.send(error)


class Restartable:
    """A running controller, which keeps its settings from one start to the next."""

    def __init__(self, stack, settings):
        self._stack = stack
        self.settings = settings
        self.start()

    def start(self, **changes):
        self._child = self._stack.enter_context(child(_serve, self.settings | changes))
        self.address = self._child.hear()
        if isinstance(self.address, Exception):
            raise self.address

    def kill(self):
        self._child.kill()

    def restart(self):
        self.kill()
        self.start()

    def freeze(self):
        os.kill(self._child.process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self._child.process.pid, os.WSTOPPED)

    def thaw(self):
        os.kill(self._child.process.pid, signal.SIGCONT)

    def limit_files_to(self, size):
        resource.prlimit(self._child.process.pid, resource.RLIMIT_FSIZE, (size, size))


@contextmanager
def restartable(folder, **settings):
    defaults = {"state_dir": folder / "state", "storage": folder / "blobs", "grace": 0.2}
    with ExitStack() as stack:
        yield Restartable(stack, defaults | settings)
