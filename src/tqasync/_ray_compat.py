"""Every use of Ray's private or experimental interfaces. Importing this does not import Ray."""

from collections.abc import Iterable, Iterator
from typing import Any

SHOW_ALL_GPUS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
"""Environment variables under which an actor sees the GPUs that it has not claimed."""


def copy_dataset(dataset: Any) -> Any:
    """Copy a Ray dataset along with its context, which can then be changed."""
    return dataset.copy(dataset, _deep_copy=True)


def termination_of(actor: Any) -> Any:
    """Return an object ref that resolves once a killed actor is dead."""
    return actor.__ray_terminate__.options(max_task_retries=0).remote()


def trainer_dataset_names() -> list[str]:
    """Read a trainer's dataset names from the calling actor: Ray tells no `DataConfig`."""
    from ray._private.worker import global_worker

    actors = getattr(global_worker, "actors", {}).values()
    return [name for actor in actors for name in getattr(actor, "_datasets", ())]


def batch_row_numbers(
    blocks: Iterable[int], size: int, shuffle: tuple[int, int] | None
) -> Iterator[Any]:
    """The numbers of the rows that `iter_batches` puts in each batch, for blocks of these sizes.

    `shuffle` is the size of the local shuffle buffer, and its seed.
    """
    import numpy as np
    import pyarrow as pa
    from ray.data._internal.batcher import Batcher, ShufflingBatcher

    batcher: Any = ShufflingBatcher(size, *shuffle) if shuffle else Batcher(size)
    start = 0
    for rows in blocks:
        batcher.add(pa.table({"row": np.arange(start, start + rows)}))
        start += rows
        while batcher.has_batch():
            yield batcher.next_batch()["row"].to_numpy()
    batcher.done_adding()
    while batcher.has_any():
        yield batcher.next_batch()["row"].to_numpy()
