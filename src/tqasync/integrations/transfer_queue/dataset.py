"""TransferQueue's `StreamingDataset`, and the hooks that it has by default."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import torch
from tensordict import TensorDict
from torch.utils.data import IterableDataset, get_worker_info

from tqasync._async.retry import exponential_backoff
from tqasync._settings import Settings
from tqasync.integrations.transfer_queue._connection import Job
from tqasync.integrations.transfer_queue._index_service import IndexService
from tqasync.integrations.transfer_queue._indexed import FIRST_PAUSE
from tqasync.integrations.transfer_queue._read_ahead import Batch, ReadAhead, Workers
from tqasync.integrations.transfer_queue.client import TransferQueueClient
from tqasync.integrations.transfer_queue.metadata import BatchMeta

logger = logging.getLogger(__name__)


def default_fetch_batch_fn(
    tq_client: TransferQueueClient,
    data_fields: list[str],
    batch_size: int,
    partition_id: str,
    task_name: str,
    sampling_config: dict[str, Any],
    batch_index: int,
) -> tuple[TensorDict | None, BatchMeta]:
    """The batch and its meta. None for the batch says that there is none yet."""
    config = sampling_config | {"batch_index": batch_index, "partition_id": partition_id}
    meta = tq_client.get_meta(
        data_fields, batch_size, partition_id, task_name=task_name, sampling_config=config
    )
    return tq_client.get_data(meta) if meta else None, meta


def chunk_batch_fn(
    td: TensorDict, batch_meta: BatchMeta, micro_batch_size: int = 1
) -> list[tuple[TensorDict, BatchMeta]]:
    """Micro-batches, of which the last may be smaller."""
    if not isinstance(td, TensorDict):
        raise TypeError(f"this hook cuts a TensorDict, not a {type(td).__name__}")
    size = td.batch_size[0] if td.batch_dims else 0
    if not isinstance(micro_batch_size, int) or not 0 < micro_batch_size <= size:
        raise ValueError(f"micro_batch_size is {micro_batch_size}, for a batch of {size} rows")
    # Only a jagged tensor can be sliced as it is.
    listed = {name: it.unbind(0) for name, it in td.items() if _is_strided_nest(it)}
    rest, parts = td.exclude(*listed), []
    for start in range(0, size, micro_batch_size):
        rows = slice(start, start + micro_batch_size)
        part = rest[rows]
        part.update({name: torch.nested.as_nested_tensor(it[rows]) for name, it in listed.items()})
        parts.append((part, batch_meta[rows]))
    return parts


def _is_strided_nest(column: object) -> TypeGuard[torch.Tensor]:
    return isinstance(column, torch.Tensor) and column.is_nested and column.layout == torch.strided


class StreamingDataset(IterableDataset[Any]):
    """Yields the micro-batches of batch 0, 1, 2 and so on, as their rows become ready.

    It keeps every batch in `buffer`, for `reset` to replay, until `step`. It ends only with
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
        self._workers: Workers | None = None  # its loader's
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
        """Go on to another partition, and let go of this one's batches."""
        if ahead := self._ahead:
            ahead.close()
            if unread := ahead.unread:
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
            self._ahead = ReadAhead(self._workers, self.buffer, self._fetch, self._process)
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
        """Ask until the batch is there. None at the end, or if told to stop."""
        longest = float(os.environ.get("TQ_STREAMING_DATASET_EMPTY_BATCH_SLEEP_INTERVAL", 0.25))
        waits, began, warn_at = exponential_backoff(FIRST_PAUSE, longest), time.monotonic(), None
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
            if (waited := time.monotonic() - began) >= warn_at:
                warn_at *= 2
                logger.warning(
                    "dp_rank %d of task %r has waited %.3g s for %d rows of partition %r with %s",
                    *(self.dp_rank, self.task_name, waited, self.batch_size),
                    *(self.partition_id, self.data_fields),
                )
            # The hook can only be asked again: its contract has no way to wait.
            if stop.wait(next(waits)):
                break
        return None

    def _is_exhausted(self, index: int) -> bool:
        assert self._tq_client is not None
        link, config = self._tq_client._link, self.sampling_config | {"batch_index": index}
        return Job(
            link, link.ask(IndexService.exhausted, self.partition_id, self.task_name, config)
        ).wait()
