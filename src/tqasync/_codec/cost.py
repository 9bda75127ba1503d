"""Tells at a glance whether work on some rows would hold up an event loop."""

from collections.abc import Mapping
from typing import Any, Final

import numpy as np
import torch
from tensordict import TensorDictBase, is_non_tensor

from tqasync.meta import BatchMeta

MANY_ROWS: Final = 1 << 16
"""From here on, even a glance at each row takes long."""

# In the bytes that could be copied in the same time:
_LONG = 16 << 20
_ROW = 8 << 10  # of a list
_NUMBER = 256

_HOST_TYPES = (int, float, str, bytes, type(None), range, np.generic, BatchMeta)


def is_for_a_thread(columns: dict[str, Any]) -> bool:
    effort = 0
    for values in columns.values():
        plain = type(values) is torch.Tensor and values.layout is torch.strided
        if not (plain and values.is_cpu and values.is_contiguous()):
            effort += _effort(values)
    return effort >= _LONG and not _on_a_side_stream()


def _effort(values: Any) -> int:
    """The first row of a list stands for the others."""
    if not isinstance(values, list) or not values:
        return _to_copy(values)
    first = values[0]
    if isinstance(first, int | float):
        return len(values) * _NUMBER
    within = len(first) * _NUMBER if isinstance(first, list) else _to_copy(first)
    return len(values) * (_ROW + within)


def _to_copy(value: Any) -> int:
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
    """Another thread's copy would not wait for the kernels that this one has launched."""
    cuda: Any = torch.cuda
    return bool(cuda.is_initialized() and cuda.current_stream() != cuda.default_stream())
