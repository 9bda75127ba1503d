"""Runs a loader's worker processes. They fetch and transform; they neither lease nor ack."""

import asyncio
import multiprocessing
import os
import pickle
import secrets
import socket
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch

from tqasync import _wire as wire
from tqasync._async.portal import LoopThread
from tqasync._async.threads import ThreadPool
from tqasync._client.context import ClientContext
from tqasync._client.fetch.buffers import BufferPool
from tqasync._client.fetch.reader import BatchReader
from tqasync._client.fetch.storage import StorageClient
from tqasync._client.streaming.mini_steps import batch_rows
from tqasync._client.streaming.options import StreamOptions
from tqasync._client.streaming.prefetcher import Share
from tqasync._codec.objects import ObjectCodec
from tqasync._codec.torch_private import set_worker_info
from tqasync._plugins import open_storage
from tqasync._torch import ipc
from tqasync._torch.bootstrap import detach_from_parent, init_worker, process_context
from tqasync.errors import ConfigError, Disconnected
from tqasync.protocols import Site


@dataclass(frozen=True)
class WorkerSetup:
    """What each worker starts with."""

    count: int
    dataset: Any
    transform: Callable[[Any], Any] | None
    init: Callable[[int], None] | None


class _ReadJob(NamedTuple):
    """One step for a worker to read, with all that it needs to reach storage."""

    site: Site
    allow_pickle: bool
    partition: str
    offer: wire.Offer
    pad: dict[str, Any]
    copy: bool
    records: bool


class LoaderWorkers:
    """A loader's pool of worker processes.

    Steps go to the workers round-robin, so that a seeded transform gives the same results.
    """

    def __init__(self, setup: WorkerSetup, context: Any) -> None:
        """`context` is one of multiprocessing's, or what `process_context` takes."""
        if isinstance(context, str | None):
            context = process_context(context)
        self._pid = os.getpid()
        self._buffers = BufferPool()
        self._workers: list[_Worker] = []
        seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_().item())
        try:
            for index in range(setup.count):
                self._workers.append(_Worker(context, setup, index, seed + index, self._buffers))
            for worker in self._workers:
                worker.receive()
        except BaseException:
            self.close()
            raise
        self._round_robin = cycle(self._workers)

    @property
    def alive(self) -> bool:
        return bool(self._workers) and all(worker.process.is_alive() for worker in self._workers)

    async def fetch(
        self, client: ClientContext, options: StreamOptions, offer: wire.Offer
    ) -> Share:
        worker = next(self._round_robin)
        allow_pickle = client.settings.allow_pickle
        job = _ReadJob(
            client.site,
            allow_pickle,
            options.key[0],
            offer,
            options.fillers,
            options.copy,
            options.writes_record,
        )
        return await asyncio.get_running_loop().run_in_executor(worker.thread, worker.run, job)

    def close(self) -> None:
        if os.getpid() == self._pid:
            workers, self._workers = self._workers, []
            for worker in workers:
                worker.process.kill()  # it holds nothing that needs closing
            for worker in workers:
                worker.close()
            self._buffers.close()


class _Worker:
    """One worker process, and the thread that waits for its answers."""

    def __init__(
        self, context: Any, setup: WorkerSetup, index: int, seed: int, buffers: BufferPool
    ) -> None:
        self._index = index
        self._buffers = buffers
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)  # whatever `socket.setdefaulttimeout` was given
        weakref.finalize(self, self._socket.close).atexit = False
        self.thread = ThreadPoolExecutor(1, f"tqasync-worker-{index}")
        self.process = context.Process(target=_main, args=(theirs, setup, index, seed), daemon=True)
        with theirs:
            try:
                self.process.start()
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise ConfigError(
                    f"a spawned loader worker needs a transform that can be pickled ({error}): "
                    "define it at the top level of a module"
                ) from error

    def run(self, job: _ReadJob) -> Share:
        with suppress(OSError):  # receiving will say what became of the worker
            ipc.send(self._socket, job)
        return self.receive()

    def receive(self) -> Share:
        try:
            result: Share | BaseException = ipc.receive(self._socket, self._buffers)
        except MemoryError:
            self.process.kill()  # the rest of its answer would pass for the next one
            self.process.join()
            raise
        except (EOFError, OSError) as error:
            self.process.join(1)
            raise Disconnected(
                f"loader worker {self._index} (pid {self.process.pid}) stopped answering, with "
                f"exit code {self.process.exitcode}; iterate again to resume with new workers"
            ) from error
        if isinstance(result, BaseException):
            raise result
        return result

    def close(self) -> None:
        self.process.join()
        self.thread.shutdown(wait=False, cancel_futures=True)  # the socket closes with `self`


def run_transform(transform: Callable[[Any], Any], batch: Any) -> Any:
    try:
        return transform(batch)
    except StopIteration as error:  # it would pass for the end of the data
        raise RuntimeError(f"the transform raised {error!r}") from error


def _main(sock: socket.socket, setup: WorkerSetup, index: int, seed: int) -> None:
    """Set up a worker process as a `DataLoader` would, and serve jobs until the socket closes."""
    detach_from_parent()
    sock.setblocking(True)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    init_worker(seed)
    set_worker_info(index, setup.count, seed, setup.dataset)
    readers: dict[str, BatchReader] = {}
    buffers, threads = BufferPool(), ThreadPool()

    async def read(job: _ReadJob) -> Share:
        queue, offer = job.site.queue, job.offer
        if queue not in readers:
            storage = await open_storage(replace(job.site, writer=secrets.token_hex(8)))
            objects = ObjectCodec(allow_pickle=job.allow_pickle)
            readers[queue] = BatchReader(StorageClient(storage), objects, buffers, threads)
        reader = readers[queue]
        if offer.mini_steps or job.records:
            layout, copy = offer.layout, job.copy or job.records
            rows = await reader.fetch(job.partition, layout, offer.row_metadata, copy=copy)
            columns = await rows.columns(threads) if job.records else None
            return await reader.select(rows, batch_rows(offer), pad=job.pad), columns
        batches = await reader.read(
            job.partition,
            offer.layout,
            offer.row_metadata,
            offer.micro_batches,
            pad=job.pad,
            copy=job.copy,
        )
        return batches, None

    def start() -> Share:
        if setup.init:
            setup.init(index)
        return [], None

    def serve(job: _ReadJob) -> Share:
        batches, columns = thread.call(read(job))
        if transform := setup.transform:
            batches = [run_transform(transform, batch) for batch in batches]
        return batches, columns

    thread = LoopThread("tqasync-reader")
    _send_result(sock, index, start)
    with suppress(EOFError, OSError):
        while True:
            _send_result(sock, index, partial(serve, ipc.receive(sock, buffers)))


def _send_result(sock: socket.socket, index: int, work: Callable[[], Share]) -> None:
    """Send the main process what `work` returns or raises."""
    try:
        ipc.send(sock, work())
    except Exception as error:  # noqa: BLE001 - it is raised again in the main process
        try:
            portable = pickle.loads(pickle.dumps(error))
        except Exception:  # noqa: BLE001 - not every exception can be pickled
            portable = RuntimeError(repr(error))
        portable.add_note(f"raised in loader worker {index}:\n{traceback.format_exc()}")
        ipc.send(sock, portable)


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
