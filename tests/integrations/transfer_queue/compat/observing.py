"""Records what a call returns, as JSON by which two packages can be compared."""

import asyncio
import inspect
import logging

import numpy as np
import torch
from tensordict import TensorDict, is_non_tensor

WIDENED = "widened by the shim, where the original rounds"


def describe(value):
    """Convert a value to JSON that keeps its types, layouts and order."""
    if isinstance(value, torch.Tensor) and value.is_nested:
        jagged = value.layout == torch.jagged
        ragged_axis = jagged and [isinstance(size, int) for size in value.shape].index(False)
        return {"nested": str(value.layout), "axis": ragged_axis, "rows": describe(value.unbind())}
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return f"{type(value).__name__} {value.dtype} {list(value.shape)} {value.tolist()}"
    if is_non_tensor(value):
        return {type(value).__name__: describe(value.tolist()), "size": list(value.batch_size)}
    if isinstance(value, TensorDict):
        return {"size": list(value.batch_size), "fields": describe(dict(value.items()))}
    if isinstance(value, dict):
        return {"dict": [[repr(key), describe(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {type(value).__name__: [describe(item) for item in value]}
    if type(value).__name__ == "KVBatchMeta":
        parts = [value.keys, value.tags, value.partition_id, value.fields, value.extra_info]
        return {"KVBatchMeta": describe(parts)}
    if type(value).__name__ == "BatchMeta":
        shapes = {
            name: [
                str(value.get_dtypes(name)),
                [shape and list(shape) for shape in value.get_shapes(name)],
            ]
            for name in value.field_names
        }
        parts = [value.global_indexes, value.partition_ids, value.production_status]
        tags = [sorted(tag.items()) for tag in value.custom_meta]
        return {"BatchMeta": describe([*parts, tags, value.extra_info]), "fields": shapes}
    return repr(value)


class Observer:
    """Makes calls, and records the outcome of each in `steps`."""

    def __init__(self):
        self.steps = []

    def __call__(self, label, call, *arguments, shown=lambda result: result, **keywords):
        """Make and record a call. Return its result, or None if it raised."""
        logger, widenings = logging.getLogger("tqasync.integrations.transfer_queue.columns"), []
        logger.addFilter(widenings.append)
        try:
            result = call(*arguments, **keywords)
            if inspect.iscoroutine(result):
                result = asyncio.run(result)
        except Exception as error:  # noqa: BLE001
            self.steps.append([label, f"raises {type(error).__name__}"])
            return None
        finally:
            logger.removeFilter(widenings.append)
        self.steps.append([label, WIDENED if widenings else describe(shown(result))])
        return result
