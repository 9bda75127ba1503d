"""TransferQueue's `StreamingDataLoader`."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from tqasync._codec.torch_private import pin_batch
from tqasync.integrations.transfer_queue.dataset import Batch, StreamingDataset, WorkerOptions


class StreamingDataLoader(DataLoader[Any]):
    """Yields a dataset's micro-batches in order, whatever `num_workers` is.

    Its workers are threads, which keep up to `num_workers * prefetch_factor` batches ready.
    """

    dataset: StreamingDataset

    def __init__(
        self,
        dataset: StreamingDataset,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
    ) -> None:
        super().__init__(
            dataset,
            batch_size=None,
            num_workers=num_workers,
            collate_fn=collate_fn or _identity,
            pin_memory=pin_memory,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        workers = WorkerOptions(self.num_workers, self.prefetch_factor or 0, self.worker_init_fn)
        self.dataset._workers = workers if self.num_workers else None
        pin = self.pin_memory and torch.accelerator.is_available()
        for item in self.dataset:
            collated = self.collate_fn(item)
            yield pin_batch(collated) if pin else collated

    def check_worker_number_rationality(self) -> None:
        """Skip torch's warning of more processes than cores: these workers are threads."""

    def reset(self) -> None:
        self.dataset.reset()

    def step(self, partition_id: str) -> None:
        self.dataset.step(partition_id)

    def get_buffer(self) -> list[Batch]:
        return self.dataset.buffer


def _identity(item: Any) -> Any:
    return item
