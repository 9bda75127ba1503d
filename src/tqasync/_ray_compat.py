"""Every use of Ray's private or experimental interfaces. Importing this does not import Ray."""

import copy
import sys
from collections.abc import Iterable, Iterator
from typing import Any

SHOW_ALL_GPUS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
"""Environment variables under which an actor sees the GPUs that it has not claimed."""


def copy_dataset(dataset: Any) -> Any:
    """Copy a Ray dataset along with its context, which can then be changed."""
    return dataset.copy(dataset, _deep_copy=True)


def is_execution_options(value: object) -> bool:
    """Whether a value is Ray Data's own `ExecutionOptions`."""
    data = sys.modules.get("ray.data")
    return data is not None and isinstance(value, data.ExecutionOptions)


def with_execution_options(source: Any, options: Any) -> Any:
    """Return a copy of a Ray dataset that Ray runs with these options. Other sources are kept."""
    if not isinstance(source, sys.modules["ray.data"].Dataset):
        return source
    dataset = copy_dataset(source)
    dataset.context.execution_options = copy.deepcopy(options)
    return dataset


def collate_format(collate_fn: object) -> str:
    """The `batch_format` that Ray would give a `collate_fn`."""
    kinds = sys.modules.get("ray.data.collate_fn")
    if kinds and isinstance(collate_fn, kinds.ArrowBatchCollateFn):
        return "pyarrow"
    return "pandas" if kinds and isinstance(collate_fn, kinds.PandasBatchCollateFn) else "numpy"


def train_device() -> Any:
    """The torch device of this Ray Train worker, or None in any other process."""
    if "ray.train" not in sys.modules:
        return None
    from ray.train.utils import _in_ray_train_worker

    if not _in_ray_train_worker():
        return None
    from ray.train.torch import get_device

    return get_device()


def held_gpus() -> frozenset[tuple[str, int]]:
    """The node and the index of each GPU that a live actor holds, whole or in part."""
    from ray._private.state import state
    from ray._raylet import GlobalStateAccessor  # type: ignore[attr-defined]
    from ray.core.generated.gcs_pb2 import ActorTableData  # type: ignore[attr-defined]

    accessor = GlobalStateAccessor(state.gcs_options)
    accessor.connect()
    actors = map(ActorTableData.FromString, accessor.get_actor_table(None, "ALIVE"))
    return frozenset(
        (actor.node_id.hex(), gpu.index)
        for actor in actors
        for resource in actor.resource_mapping
        if resource.name == "GPU" or resource.name.startswith("GPU_group_")  # in a placement group
        for gpu in resource.resource_ids
    )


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
