"""Every use of Ray's private or experimental interfaces. Importing this does not import Ray."""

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
