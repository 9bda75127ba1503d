"""TransferQueue's `StreamingDataset`, with its default hooks and its prefetch threads."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, count
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import torch
from tensordict import TensorDict
from torch.utils.data import IterableDataset, get_worker_info

from tqasync._async.tasks import exponential_backoff
from tqasync._codec.torch_private import JaggedOffsets
from tqasync._settings import Settings
from tqasync.integrations.transfer_queue._index_service import IndexService
from tqasync.integrations.transfer_queue.client import FIRST_PAUSE, TooFewRows, TransferQueueClient
from tqasync.integrations.transfer_queue.metadata import BatchMeta

logger = logging.getLogger(__name__)

Batch: TypeAlias = tuple[Any, Any]


class WorkerOptions(NamedTuple):
    num_workers: int
    prefetch_factor: int
    initializer: Callable[[int], None] | None


def default_fetch_batch_fn(
    tq_client: TransferQueueClient,
    data_fields: list[str],
    batch_size: int,
    partition_id: str,
    task_name: str,
    sampling_config: dict[str, Any],
    batch_index: int,
) -> tuple[TensorDict | None, BatchMeta]:
    """Fetch a batch and its meta. The batch is None if there is none yet."""
    config = sampling_config | {"batch_index": batch_index, "partition_id": partition_id}
    meta = tq_client.get_meta(
        data_fields, batch_size, partition_id, task_name=task_name, sampling_config=config
    )
    return tq_client.get_data(meta) if meta else None, meta


def chunk_batch_fn(
    td: TensorDict, batch_meta: BatchMeta, micro_batch_size: int = 1
) -> list[tuple[TensorDict, BatchMeta]]:
    """Split a batch into micro-batches, of which the last may be smaller."""
    if not isinstance(td, TensorDict):
        raise TypeError(f"this hook cuts a TensorDict, not a {type(td).__name__}")
    size = td.batch_size[0] if td.batch_dims else 0
    if not isinstance(micro_batch_size, int) or not 0 < micro_batch_size <= size:
        raise ValueError(f"micro_batch_size is {micro_batch_size}, for a batch of {size} rows")
    # Torch slices no nested tensor, and neither does tensordict 0.10.
    nested = {key: value for key, value in td.items(include_nested=True) if _is_nested(value)}
    unbound = {key: value.unbind(0) for key, value in nested.items()}
    rest, parts = td.exclude(*nested), []
    for start in range(0, size, micro_batch_size):
        rows = slice(start, start + micro_batch_size)
        part = rest[rows]
        offsets: dict[tuple[int, ...], JaggedOffsets] = {}
        for key, column in nested.items():
            part[key] = _nest_like(column, unbound[key][rows], offsets)
        parts.append((part, batch_meta[rows]))
    return parts


def _is_nested(column: object) -> TypeGuard[torch.Tensor]:
    return isinstance(column, torch.Tensor) and column.is_nested


def _nest_like(
    column: torch.Tensor,
    rows: tuple[torch.Tensor, ...],
    offsets: dict[tuple[int, ...], JaggedOffsets],
) -> torch.Tensor:
    """Combine some of a nested column's rows, in its layout and with its ragged axis.

    Jagged columns of equal lengths share a tensor from `offsets`, so that torch can combine them.
    """
    if column.layout == torch.strided:
        return torch.nested.as_nested_tensor(list(rows))
    axis = [isinstance(size, int) for size in column.shape[1:]].index(False)
    if (lengths := tuple(row.shape[axis] for row in rows)) not in offsets:
        bounds = torch.tensor([0, *accumulate(lengths)], device=column.device)
        offsets[lengths] = JaggedOffsets(bounds, min(lengths), max(lengths))
    return offsets[lengths].jagged(torch.cat(rows, axis), axis + 1)


class StreamingDataset(IterableDataset[Any]):
    """Yields the micro-batches of batch 0, 1, 2 and so on, as their rows become ready.

    Every batch stays in `buffer`, for `reset` to replay, until `step`. Iteration ends only with
    `should_check_consumption_status`, once the task has consumed the whole partition.
    """

    def __init__(
        self,
        config: Any,
        batch_size: int,
        micro_batch_size: int,
        data_fields: list[str],
        partition_id: str,
        task_name: str,
        dp_rank: int,
        should_check_consumption_status: bool = False,
        fetch_batch_fn: Callable[..., Any] | None = None,
        process_batch_fn: Callable[..., Any] | None = None,
    ) -> None:
        if micro_batch_size < 1:
            raise ValueError(f"micro_batch_size must be at least 1, not {micro_batch_size}")
        if not len(data_fields):
            raise ValueError("data_fields must name at least one field")
        if dp_rank < 0:
            raise ValueError(f"dp_rank must be at least 0, not {dp_rank}")
        self.config = config
        self.batch_size = batch_size
        self.micro_batch_size = micro_batch_size
        self.data_fields = data_fields
        self.partition_id = partition_id
        self.task_name = task_name
        self.dp_rank = dp_rank
        self.should_check_consumption_status = should_check_consumption_status
        self.fetch_batch_fn: Callable[..., Any] = fetch_batch_fn or default_fetch_batch_fn
        self.process_batch_fn = process_batch_fn or chunk_batch_fn
        self.sampling_config = {"dp_rank": dp_rank, "task_name": task_name}
        self.buffer: list[Batch] = []
        self.batch_index = 0
        self._tq_client: TransferQueueClient | None = None
        self._workers: WorkerOptions | None = None  # set by its loader
        self._ahead: ReadAhead | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tq_client": None, "_workers": None, "_ahead": None}

    def __iter__(self) -> Iterator[Any]:
        if worker := get_worker_info():
            if worker.id:  # each process of a plain DataLoader would ask for the same batches
                return
            self._workers = self._ahead = None  # threads do not survive a fork
        if self._tq_client is None:
            self._create_client()
        try:
            while (parts := self._next_parts()) is not None:
                self.batch_index += 1
                yield from parts
        finally:
            if self._ahead:
                self._ahead.pause()

    def reset(self) -> None:
        """Start again from the first batch in `buffer`."""
        self.batch_index = 0

    def step(self, partition_id: str) -> None:
        """Move to another partition, and drop the buffered batches."""
        if ahead := self._ahead:
            ahead.close()
            if unread := len(ahead.unread):
                logger.warning(
                    "task %r leaves partition %r with %d batches that were read ahead, and so "
                    "consumed, but never yielded; num_workers=0 reads none ahead",
                    *(self.task_name, self.partition_id, unread),
                )
        self.buffer, self.batch_index, self.partition_id = [], 0, partition_id
        self._ahead = None

    def _create_client(self) -> None:
        info = self.config["controller"]["zmq_info"]
        self._tq_client = TransferQueueClient(f"dataset-{os.getpid()}", info)

    def _next_parts(self) -> Any:
        """The micro-batches of `batch_index`, or None at the end."""
        if self._ahead is None and self._workers:
            self._ahead = ReadAhead(self, self._workers)
        if self._ahead:
            return self._ahead.take(self.batch_index)
        while self.batch_index >= len(self.buffer):
            if (batch := self._fetch(len(self.buffer), threading.Event())) is None:
                return None
            self.buffer.append(batch)
        return self._process(self.buffer[self.batch_index])

    def _process(self, batch: Batch) -> Any:
        return self.process_batch_fn(*batch, micro_batch_size=self.micro_batch_size)

    def _fetch(self, index: int, stop: threading.Event) -> Batch | None:
        """Call the fetch hook until it gives a batch. None at the end, or once `stop` is set."""
        longest = float(os.environ.get("TQ_STREAMING_DATASET_EMPTY_BATCH_SLEEP_INTERVAL", 0.25))
        pauses, started, warn_at = exponential_backoff(FIRST_PAUSE, longest), time.monotonic(), None
        while not (self.should_check_consumption_status and self._is_exhausted(index)):
            data, meta = self.fetch_batch_fn(
                tq_client=self._tq_client,
                data_fields=self.data_fields,
                batch_size=self.batch_size,
                partition_id=self.partition_id,
                task_name=self.task_name,
                sampling_config=self.sampling_config,
                batch_index=index,
            )
            if data is not None:
                return data, meta
            warn_at = warn_at or Settings.load().warn_after
            if (waited := time.monotonic() - started) >= warn_at:
                warn_at *= 2
                logger.warning(
                    "dp_rank %d of task %r has waited %.3g s for %d rows of partition %r with %s",
                    *(self.dp_rank, self.task_name, waited, self.batch_size),
                    *(self.partition_id, self.data_fields),
                )
            # The hook can only be asked again: its contract has no way to wait.
            if stop.wait(next(pauses)):
                break
        return None

    def _is_exhausted(self, index: int) -> bool:
        assert self._tq_client is not None
        conn, config = self._tq_client._conn, self.sampling_config | {"batch_index": index}
        request = conn.rpc(IndexService.exhausted, self.partition_id, self.task_name, config)
        return conn.call(request)


class ReadAhead:
    """Prefetches a loader's batches: one thread fetches them in order, and others process them.

    A fetch consumes rows. Worker processes would each fetch at their own pace, and lose what they
    hold at a `break`. These threads put batches in the dataset's buffer, where the next loop finds
    them. They stay up to `num_workers * prefetch_factor` batches ahead.
    """

    def __init__(self, dataset: StreamingDataset, workers: WorkerOptions) -> None:
        self._dataset = dataset
        self._buffer = dataset.buffer
        self._depth = workers.num_workers * workers.prefetch_factor
        ids = count()

        def initialize() -> None:
            if workers.initializer:
                workers.initializer(next(ids))

        self._pool = ThreadPoolExecutor(workers.num_workers, "transfer-queue-worker", initialize)
        self.unread: dict[int, Future[list[Any]]] = {}  # fetched here, and not yet taken
        self._changed = threading.Condition()
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        self._running = False
        self._closed = False
        self._ended = False  # whether a fetch that the consumer was waiting for has found the end
        self._failure: BaseException | None = None
        self._wanted = 0  # how many batches the consumer has asked for

    def take(self, index: int) -> list[Any] | None:
        """Wait for a batch, and return its micro-batches, or None at the end."""
        self._ended = False
        # The fetch thread may need a restart: it stops at an end that it saw ahead of time, though
        # more rows may have come since, and at the `pause` of an older loop that is collected late.
        while not self._closed:
            if self._stop.is_set():
                self._join()
            with self._changed:
                self._wanted = index + 1
                self._changed.notify_all()
                if not self._running and self._failure is None:
                    self._start()
                self._changed.wait_for(lambda: index < len(self._buffer) or not self._running)
                if index < len(self._buffer):
                    parts = self.unread.pop(index, None) or self._submit(self._buffer[index])
                    break
                failure, self._failure = self._failure, None
                if failure:
                    raise failure
                if self._ended:
                    return None
        else:
            return None
        return parts.result()

    def pause(self) -> None:
        """Fetch no more until the next `take`. A hook that is running is not waited for."""
        with self._changed:
            self._stop.set()
            self._changed.notify_all()

    def close(self) -> None:
        self._closed = True
        self.pause()
        self._join()
        self._pool.shutdown(cancel_futures=True)

    def _start(self) -> None:
        self._running = True
        self._thread = threading.Thread(target=self._run, name="transfer-queue-fetch", daemon=True)
        self._thread.start()

    def _join(self) -> None:
        if self._thread:
            self._thread.join()
        self._stop.clear()

    def _submit(self, batch: Batch) -> Future[list[Any]]:
        return self._pool.submit(lambda: list(self._dataset._process(batch)))

    def _run(self) -> None:
        try:
            while self._wait_for_space() and self._fetch_next():
                pass
        except BaseException as error:  # noqa: BLE001 - the consumer raises it, after earlier batches
            self._failure = error
        finally:
            with self._changed:
                self._running = False
                self._changed.notify_all()

    def _wait_for_space(self) -> bool:
        """Wait until another batch may be fetched. Return False if paused instead."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._stop.is_set() or len(self._buffer) < self._wanted + self._depth
            )
            return not self._stop.is_set()

    def _fetch_next(self) -> bool:
        """Fetch a batch into the buffer, and return whether to keep fetching."""
        index = len(self._buffer)
        awaited = index < self._wanted
        try:
            batch = self._dataset._fetch(index, self._stop)
        except TooFewRows:
            if awaited:
                raise
            return True  # the wait counts only from when the consumer asks
        with self._changed:
            if batch is None:
                self._ended = awaited and not self._stop.is_set()
            else:
                self._buffer.append(batch)
                self.unread[index] = self._submit(batch)
                self._changed.notify_all()
        return batch is not None
