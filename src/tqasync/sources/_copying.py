"""Copies of users' values, whose owners may change them while they wait to be put."""

import copy
from typing import Any

import numpy as np

_ATOMS = (bool, int, float, str, bytes)


def copied(value: Any) -> Any:
    """Its dicts, lists, arrays and tensors are new. Objects of other kinds are shared."""
    if isinstance(value, _ATOMS):
        return value
    if type(value) is dict:
        return {key: copied(it) for key, it in value.items()}
    if isinstance(value, list):
        items = copy.copy(value)  # a column's class tells its field
        if not set(map(type, items)).issubset(_ATOMS):
            items[:] = map(copied, value)
        return items
    if isinstance(value, np.ndarray):
        return value.copy()
    is_torchs = type(value).__module__.startswith(("torch", "tensordict"))
    return value.clone() if is_torchs and hasattr(value, "clone") else value
