"""Tells at a glance whether work on some rows would hold up an event loop."""

from collections.abc import Mapping
from typing import Any, Final

import numpy as np
import torch
from tensordict import TensorDictBase, is_non_tensor

from tqasync.meta import BatchMeta

MANY_ROWS: Final = 1 << 16
"""From this many rows on, any Python loop over them holds up the event loop."""

# Costs, in the bytes that could be copied in the same time:
_THREAD_COST = 16 << 20
_ROW_COST = 8 << 10  # of a list
_NUMBER_COST = 256

_HOST_TYPES = (int, float, str, bytes, type(None), range, np.generic, BatchMeta)


def is_for_a_thread(columns: dict[str, Any]) -> bool:
    """Whether encoding these columns would hold up the event loop, and a thread can do it."""
    cost = 0
    for values in columns.values():
        plain = type(values) is torch.Tensor and values.layout is torch.strided
        if not (plain and values.is_cpu and values.is_contiguous()):
            cost += _encode_cost(values)
    return cost >= _THREAD_COST and not _on_a_side_stream()


def _encode_cost(values: Any) -> int:
    """Estimate the cost of encoding a column. The first row of a list stands for the others."""
    if not isinstance(values, list) or not values:
        return _copy_cost(values)
    first = values[0]
    if isinstance(first, int | float):
        return len(values) * _NUMBER_COST
    within = len(first) * _NUMBER_COST if isinstance(first, list) else _copy_cost(first)
    return len(values) * (_ROW_COST + within)


def _copy_cost(value: Any) -> int:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        return 0 if value.is_cpu and value.is_contiguous() else value.nbytes
    if isinstance(value, np.ndarray):
        return 0 if value.flags.c_contiguous else value.nbytes
    return len(value) if isinstance(value, str | bytes) else 0


def wait_for_current_stream(values: Any) -> None:
    """Wait for this thread's CUDA stream, so that another thread may read the values' tensors."""
    if _on_a_side_stream() and _may_hold_cuda_tensors(values):
        torch.cuda.current_stream().synchronize()


def _may_hold_cuda_tensors(values: Any) -> bool:
    """Search containers for a CUDA tensor. An object of an unknown type counts as one."""
    pending = [values]
    seen: dict[int, Any] = {}  # a container may contain itself
    while pending:
        value = pending.pop()
        if isinstance(value, _HOST_TYPES) or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            if value.is_cuda:
                return True
        elif isinstance(value, np.ndarray):
            pending.extend(value.flat if value.dtype == object else ())
        elif is_non_tensor(value):
            pending.append(value.tolist())
        elif isinstance(value, Mapping | TensorDictBase):
            pending.extend(value.values())
        elif isinstance(value, list | tuple | set):
            pending.extend(value)
        else:
            return True
    return False


def _on_a_side_stream() -> bool:
    """Whether this thread's CUDA stream is not the default one.

    Another thread's copy would not wait for the kernels that this one has launched.
    """
    cuda: Any = torch.cuda
    return bool(cuda.is_initialized() and cuda.current_stream() != cuda.default_stream())
