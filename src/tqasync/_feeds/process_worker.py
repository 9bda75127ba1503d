"""Runs a feed worker in a child process.

Only jobs and answers cross its socket: rows go to storage.
"""

import asyncio
import inspect
import io
import itertools
import os
import pickle
import re
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.reduction import ForkingPickler
from typing import Any, cast

import torch

from tqasync._async.tasks import TaskSet, shielded
from tqasync._async.threads import GRACE
from tqasync._codec.torch_private import TensorUnpickler, select_gpu
from tqasync._feeds.worker import (
    Job,
    RestartNeeded,
    WorkerConfig,
    WorkerDied,
    WorkerMain,
    WorkFailed,
)
from tqasync._net.sockets import register_socket
from tqasync._torch.bootstrap import detach_from_parent, process_context

_FIRST_PING_TIMEOUT = 2.0
"""Seconds after which a silent fork is taken to have inherited a held lock, and is tried again.

Another thread holds torch's lock for as long as it draws random numbers, as in a dropout layer.
"""

_LEAST_SHARED_BYTES = 16 << 20

_CUDA_IN_FORK = re.compile(
    "Cannot re-initialize CUDA in forked subprocess"
    "|CUDA error: initialization"
    "|CUDA driver initialization failed"
)
"""What torch says where a fork uses CUDA after its parent has."""

_CUDA_ADVICE = (
    "a forked worker cannot use CUDA tensors: move the source's tensors to the CPU, pass the "
    'source as an iterator, or give `Processes` start_method="spawn"'
)

_PICKLE_ADVICE = (
    "a worker that {} gets its transform and its source by pickle, which failed with {!r}: define "
    'them at the top level of a module, or keep them off the GPU and pass start_method="fork"'
)


class ProcessLauncher:
    """Creates the workers of one slot, and chooses how they start.

    A fork starts at once and takes any function, but cannot use CUDA if its parent has. A worker
    that was given a GPU, or whose transform is a class and so is told of one, is spawned. Any other
    starts as on a host without GPUs, and is spawned only once it has failed to use CUDA.
    """

    def __init__(self, start_method: str | None, devices_given: bool) -> None:
        self._start_method = start_method
        self._devices_given = devices_given
        self._failed_in_fork = False

    def __call__(self, config: WorkerConfig) -> "ProcessWorker":
        has_gpu = config.device.type != "cpu"
        needs_gpu = has_gpu and (
            self._devices_given or self._failed_in_fork or inspect.isclass(config.transform)
        )
        method = self._start_method or ("spawn" if needs_gpu else None)
        on_failure = self._spawn_instead if has_gpu and method is None else None
        return ProcessWorker(config, process_context(method), needs_gpu, on_failure)

    def _spawn_instead(self) -> None:
        self._failed_in_fork = True
        raise RestartNeeded


class ProcessWorker:
    """The pool's handle on a child process, which serves its calls over a socket pair."""

    def __init__(
        self,
        config: WorkerConfig,
        context: Any,
        needs_gpu: bool,
        on_cuda_in_fork: Callable[[], None] | None,
    ) -> None:
        """`on_cuda_in_fork` may raise something else in place of that failure."""
        self._config = config
        self._context = context
        self._forks = context.get_start_method() == "fork"
        self._needs_gpu = needs_gpu
        self._on_cuda_in_fork = on_cuda_in_fork
        self._ids = itertools.count()
        self._pending: dict[int, asyncio.Future[object]] = {}
        self._process: Any = None
        self._writer: asyncio.StreamWriter | None = None
        self._listening: asyncio.Task[None] | None = None
        self._exit_reason: str | None = None

    async def launch(self) -> None:
        limit = _FIRST_PING_TIMEOUT if self._forks else None
        while True:
            await self._create_process()
            try:
                await asyncio.wait_for(self.ping(), limit)
                break
            except TimeoutError:
                await shielded(self.aclose())
                limit = limit and 1.5 * limit
        await self._call("launch")

    async def sample_datasets(self) -> dict[str, str]:
        return cast(dict[str, str], await self._call("sample_datasets"))

    async def start(self) -> None:
        await self._call("start")

    async def _create_process(self) -> None:
        self._exit_reason = None
        ours, theirs = socket.socketpair()
        register_socket(ours)
        config, name = self._config, f"tqasync-feed-{self._config.id}"
        if not self._forks:
            config = replace(config, source=_SpawnedSource(config.source))  # type: ignore[arg-type]
        arguments = (theirs, config, self._needs_gpu)
        process = self._context.Process(target=_main, args=arguments, name=name, daemon=True)
        try:
            with theirs:
                self._start_process(process)
            self._process = process
            reader, self._writer = await asyncio.open_unix_connection(sock=ours)
        except BaseException:
            ours.close()
            raise
        self._listening = asyncio.create_task(self._listen(reader))

    def _start_process(self, process: Any) -> None:
        try:
            process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            why = "uses a GPU" if self._needs_gpu else "is not forked"
            raise WorkFailed(_PICKLE_ADVICE.format(why, error)) from error

    async def process(self, job: Job) -> int:
        return cast(int, await self._call("process", job))

    async def checksum(self, job: Job) -> int:
        return cast(int, await self._call("checksum", job))

    async def ping(self) -> None:
        await self._call("ping")

    async def aclose(self) -> None:
        if self._writer and self._listening:
            with suppress(OSError):
                self._writer.write_eof()
            await asyncio.wait([self._listening], timeout=GRACE)
            self._writer.transport.abort()
            self._writer = None
        if self._process:
            self._process.kill()
            if self._listening:
                await asyncio.wait([self._listening])
            self._process.join()
            self._process.close()
            self._process = None

    async def _call(self, method: str, *arguments: Any) -> object:
        if self._exit_reason or not self._writer:
            raise WorkerDied(self._exit_reason)
        id = next(self._ids)
        to_cpu = self._forks or self._config.device.type == "cpu"
        _send(self._writer, (id, method, arguments), to_cpu=to_cpu)
        self._pending[id] = asyncio.get_running_loop().create_future()
        try:
            outcome = await self._pending[id]
        finally:
            del self._pending[id]
        if not isinstance(outcome, Exception):
            return outcome
        if self._forks and _CUDA_IN_FORK.search(str(outcome)):
            if self._on_cuda_in_fork:
                self._on_cuda_in_fork()
            raise WorkFailed(f"{_CUDA_ADVICE}; {outcome}")
        raise outcome

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        while message := await _receive(reader):
            id, outcome = message
            if (answer := self._pending.get(id)) and not answer.done():
                answer.set_result(outcome)
        self._process.join(GRACE)  # on the loop, since an exiting interpreter has no executors
        cause = _exit_cause(self._process)
        self._exit_reason = f"worker {self._config.id} (pid {self._process.pid}) {cause}"
        for answer in self._pending.values():
            if not answer.done():
                answer.set_result(WorkerDied(self._exit_reason))


def _exit_cause(process: Any) -> str:
    code = process.exitcode
    if code is None:
        return "closed its socket"
    if code >= 0:
        return f"died with exit code {code}"
    hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"


@dataclass
class _SpawnedSource:
    """Unpickles as its source, in which small tensors are copies.

    Torch would move each to shared memory, which holds a file descriptor in both processes.
    """

    source: object

    class Pickler(ForkingPickler):
        def reducer_override(self, value: Any) -> Any:
            private = isinstance(value, torch.UntypedStorage) and not value.is_shared()
            if private and 0 < value.nbytes() < _LEAST_SHARED_BYTES:
                data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(value)
                return _storage_of, (data.numpy(),)
            return NotImplemented

    def __reduce__(self) -> Any:
        return pickle.loads, (bytes(self.Pickler.dumps(self.source)),)


def _storage_of(array: Any) -> torch.UntypedStorage:
    return torch.from_numpy(array).untyped_storage()


class _Pickler(pickle.Pickler):
    to_cpu = False
    """Whether to send CUDA tensors as CPU tensors: a forked worker cannot use CUDA."""

    def reducer_override(self, value: Any) -> Any:
        """Copy a row that is a view of a large tensor, which would bring all of it along."""
        if self.to_cpu and isinstance(value, torch.Tensor) and value.is_cuda:
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)  # type: ignore[no-untyped-call]
        plain = type(value) is torch.Tensor and value.layout == torch.strided
        if plain and not value.is_nested and value.untyped_storage().nbytes() > 2 * value.nbytes:
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _send(writer: asyncio.StreamWriter, message: Any, *, to_cpu: bool = False) -> None:
    frame = io.BytesIO()
    pickler = _Pickler(frame, pickle.HIGHEST_PROTOCOL)
    pickler.to_cpu = to_cpu
    pickler.dump(message)
    if not writer.is_closing():
        writer.write(frame.tell().to_bytes(8) + frame.getbuffer())


async def _receive(reader: asyncio.StreamReader) -> Any:
    """Return the next message, or None once the socket has closed."""
    try:
        size = int.from_bytes(await reader.readexactly(8))
        frame = await reader.readexactly(size)
    except (asyncio.IncompleteReadError, OSError):
        return None
    return TensorUnpickler(io.BytesIO(frame)).load()


def _main(sock: socket.socket, config: WorkerConfig, needs_gpu: bool) -> None:
    detach_from_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    register_socket(sock)
    if not needs_gpu:
        try:
            select_gpu(config.device)
        except RuntimeError:  # this is a fork, and its parent has used CUDA
            config = replace(config, device=torch.device("cpu"))
    asyncio.new_event_loop().run_until_complete(_serve(sock, config))
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(0)  # a transform may be in a call that never returns


async def _serve(sock: socket.socket, config: WorkerConfig) -> None:
    """Answer calls until the socket closes: when the owner stops the worker, or dies."""
    reader, writer = await asyncio.open_unix_connection(sock=sock)
    main, tasks = WorkerMain(config), TaskSet()

    async def answer(id: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            _send(writer, (id, await getattr(main, method)(*arguments)))
        except (WorkFailed, WorkerDied) as failure:
            _send(writer, (id, failure))

    while message := await _receive(reader):
        tasks.start(answer(*message))
    with suppress(TimeoutError):
        async with asyncio.timeout(GRACE):
            await tasks.cancel()
            await main.aclose()
