"""Runs coroutines in a child process that holds one resource open."""

import asyncio
import multiprocessing
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

Resource = TypeVar("Resource")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

# A forked child would inherit torch's threads, and share its parent's pages.
SPAWN = multiprocessing.get_context("spawn")

REPLY_TIMEOUT_S = 600
EXIT_TIMEOUT_S = 30


class WorkerFailed(Exception):
    """A worker raised, died or stopped answering."""


class Worker(Generic[Resource]):
    """Enters `resource()` in a new process, and leaves it when the `with` block ends.

    `python` is a program that stands in for this interpreter, to run it on another host.
    """

    def __init__(
        self,
        name: str,
        resource: Callable[[], AbstractAsyncContextManager[Resource]],
        python: Path | None = None,
    ) -> None:
        self._python = python or sys.executable
        self._pipe, self._far_end = SPAWN.Pipe()
        self._process = SPAWN.Process(name=name, target=_main, args=(resource, self._far_end))
        self._busy = False

    def __enter__(self) -> Self:
        # The setting is the whole module's, and is read only while a process starts.
        SPAWN.set_executable(str(self._python))
        try:
            self._process.start()
        finally:
            SPAWN.set_executable(sys.executable)
        self._far_end.close()
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        # An idle worker leaves when its pipe closes. A busy one may be waiting for ever.
        if self._busy:
            self._process.terminate()
        self._process.join(EXIT_TIMEOUT_S)
        self._process.kill()
        self._process.join()

    @property
    def pid(self) -> int:
        assert self._process.pid is not None, "the worker has not been entered"
        return self._process.pid

    def start(
        self,
        job: Callable[Concatenate[Resource, Arguments], Awaitable[object]],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Self:
        """Begin `job(resource, ...)` in the worker; `gather` collects what it returns."""
        self._pipe.send((job, args, kwargs))
        self._busy = True
        return self

    def call(
        self,
        job: Callable[Concatenate[Resource, Arguments], Awaitable[Result]],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Run `job(resource, ...)` in the worker, and wait for it."""
        result: Result = gather(self.start(job, *args, **kwargs))[0]
        return result

    def _receive(self) -> Any:
        try:
            reply = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise WorkerFailed(f"{self._process.name} has exited; see its output above") from None
        self._busy = False
        return reply


def gather(*workers: Worker[Any], timeout: float = REPLY_TIMEOUT_S) -> list[Any]:
    """The results of the jobs that these workers have started.

    The first failure is raised at once, because the other jobs may be waiting on that one.
    """
    results: dict[Worker[Any], Any] = {}
    while busy := [worker for worker in workers if worker._busy]:
        ready = wait([worker._pipe for worker in busy], timeout)
        if not ready:
            names = " and ".join(worker._process.name for worker in busy)
            raise WorkerFailed(f"no answer from {names} in {timeout:g} s")
        results |= {worker: worker._receive() for worker in busy if worker._pipe in ready}
    return [results[worker] for worker in workers]


def _main(resource: Callable[[], AbstractAsyncContextManager[object]], pipe: Connection) -> None:
    asyncio.run(_run_jobs(resource, pipe))


async def _run_jobs(
    resource: Callable[[], AbstractAsyncContextManager[object]], pipe: Connection
) -> None:
    async with resource() as held:
        while True:
            try:
                # The loop keeps running between jobs, as it does in a real program.
                job, args, kwargs = await asyncio.to_thread(pipe.recv)
            except EOFError:
                return
            pipe.send(await job(held, *args, **kwargs))
